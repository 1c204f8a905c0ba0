import numpy as np
import pytest
import torch

from sb3_a2c_variants.presets.settings import MAX_ENVS
from sb3_a2c_variants.study import Study, StudyError
from sb3_a2c_variants.study.spec.run_setup import MAX_SEED, evaluation_seed, training_seed

HEAD = "envs: [CartPole-v1]\nsteps: 100\n"


def load(home, text):
    (home / "study.yaml").write_text(text, encoding="utf-8")
    return Study.load(home / "study.yaml")


def test_later_layers_win_and_mappings_merge(home):
    (home / "mine.yaml").write_text("base: {gamma: 0.1, n_steps: 1, vf_coef: 1, n_envs: 1, ent_coef: 1, steps: 7}")
    study = load(
        home,
        """
        envs:
          CartPole-v1:
          short: {env: CartPole-v1, max_episode_steps: 9, vf_coef: 3, n_envs: 3, seeds: [4, 5]}
        seeds: 3
        base: {preset: ./mine.yaml, n_steps: 2, vf_coef: 2, n_envs: 2, ent_coef: 2, policy_kwargs: {ortho_init: false}}
        variants:
          mine: {n_envs: 4, envs: {short: {n_steps: 6}}}
        grid: {ent_coef: [5], policy_kwargs.net_arch: [[8]]}
        """,
    )
    plain, short = study.cells
    assert short.variant == "mine, ent_coef=5, policy_kwargs.net_arch=[8]"
    assert (plain.seeds, short.seeds) == ([0, 1, 2], [4, 5])
    assert short.setup.settings == plain.setup.settings | {"max_episode_steps": 9, "vf_coef": 3, "n_steps": 6}
    assert plain.setup.settings == {
        **{"env": "CartPole-v1", "algorithm": "A2CVariant", "policy": "MlpPolicy", "steps": 7},
        **{"gamma": 0.1, "n_steps": 2, "vf_coef": 2, "n_envs": 4, "ent_coef": 5},
        "policy_kwargs": {"ortho_init": False, "net_arch": [8]},
        "eval": {"episodes": 10, "every": 1, "deterministic": True},
    }


def test_a_variant_can_have_a_grid_of_its_own(home):
    study = load(home, HEAD + "variants:\n  stock: {algorithm: A2C}\n  n: {grid: {bootstrap_steps: [1, null]}}")
    assert [cell.variant for cell in study.cells] == ["stock", "n, bootstrap_steps=1", "n, bootstrap_steps=null"]
    assert study.cells[2].setup.settings["bootstrap_steps"] is None
    assert study.baseline_name == "stock"


def test_python_gives_the_same_study_as_a_file(home):
    from_file = load(
        home,
        HEAD + "baseline: gamma=1.0\nseeds: [0, 1]\ngrid: {gamma: [0.5, 1.0]}\n"
        "base: {policy_kwargs: {activation_fn: torch.nn.modules.activation:ReLU, net_arch: [4, 4]}}",
    )
    from_python = Study(
        "CartPole-v1",
        steps=np.int64(100),
        seeds=range(2),
        base={"policy_kwargs": {"activation_fn": torch.nn.ReLU, "net_arch": (4, 4)}},
        grid={"gamma": np.linspace(0.5, 1, 2)},
        baseline="gamma=1.0",
        root=home,
    )
    assert from_python.cells == from_file.cells
    assert from_python.baseline_name == from_file.baseline_name == "gamma=1.0"


@pytest.mark.parametrize("name", ["none", "off", "1e-3", "0.10", "e\u0301leve\u0301"])
def test_names_that_look_like_values_stay_text(home, name):
    study = load(home, HEAD + f"name: {name}\nbaseline: {name}\nvariants:\n  first:\n  {name}:")
    assert (study.name, study.baseline_name) == (name, study.cells[1].variant)


@pytest.mark.parametrize("envs", ["{A-v0: {steps: 2, seeds: 2}, B-v0: }", "[A-v0: {steps: 2, seeds: 2}, B-v0]"])
def test_steps_and_seeds_from_the_caller_replace_those_of_every_layer(home, envs):
    variants = "{a: {}, steps: {steps: 3, envs: {B-v0: {steps: 4}}}}"
    load(home, f"envs: {envs}\nbase: {{steps: 1, env_kwargs: {{steps: 5}}}}\nvariants: {variants}")
    cells = Study.load(home / "study.yaml", steps=9, seeds=[7]).cells
    assert [(cell.setup.settings["steps"], cell.seeds) for cell in cells] == [(9, [7])] * 4
    assert cells[0].setup.settings["env_kwargs"] == {"steps": 5}


def test_a3c_with_its_default_workers_has_four_environments(home):
    assert load(home, HEAD + "base: {algorithm: A3C, n_workers: null}").cells[0].setup.settings["n_envs"] == 4


def test_a_lambda_is_refused_because_it_cannot_be_recorded():
    with pytest.raises(StudyError, match=r"learning_rate .* Give a schedule as text"):
        Study("CartPole-v1", steps=10, base={"learning_rate": lambda progress: progress})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "varients: {}", r"line 3: unknown key 'varients'. Did you mean 'variants'\?"),
        (HEAD + "normalize: true", r"line 3: normalize is a setting: put it under `base:`"),
        (HEAD + "eval:\n  episode: 3", r"line 4: unknown eval setting 'episode'. Did you mean 'episodes'\?"),
        (HEAD + "eval: {every: 1}\nbase: {steps: 1e6}", "line 3: every is 1, .* limit of 10,000 evaluations"),
        (HEAD + "base:\n  n_envs: 2\nvariants:\n  a: {n_envs: 0}", "line 6: n_envs is 0, but must be a whole number"),
        (HEAD + "base: {algorithm: DQN}", "line 3: algorithm is 'DQN', but must be one of A2CVariant"),
        (HEAD + "base: {preset: zoo_a2c}", r"line 3: unknown preset 'zoo_a2c'. Did you mean 'zoo-a2c'\?"),
        (HEAD + "variants: {stock: {}}\nbaseline: stok", r"line 4: the baseline 'stok' .* Did you mean 'stock'\?"),
        (HEAD + "baseline: false", "line 3: the baseline 'false' .* argument of that name goes under `base:`"),
        (HEAD + "base: {eval.episode: 3}", "line 3: unknown eval setting 'episode'"),
        (HEAD + "variants: {a: }\ngrid: {gamma: [0, 1]}\nbaseline: a", "Choose from: a, gamma=0; a, gamma=1"),
        (HEAD + "baseline: none", "line 3: the baseline 'none' is not a variant"),
        (HEAD + "base: {algorithm: A3C, n_workers: 0}", "line 3: n_workers is 0"),
        (HEAD + "variants: {a: {}, b: {score_range: [0, 1]}}", "line 3: score_range is the same for all"),
        (HEAD + "variants: [a, b]", "line 3: variants is .* must be a mapping"),
        (HEAD + 'variants: {"a\\e[2J": {}}', "control character"),
        (HEAD + "variants: {a: {envs: {CartPole-v0: {}}}}", r"unknown environment .* Did you mean 'CartPole-v1'\?"),
        (HEAD + "variants: {a: {gamma: 1}}\ngrid: {gamma: [0]}", "line 4: gamma is set by both"),
        (HEAD + "grid: {gamma: 0.9}", "line 3: gamma is 0.9, but must be a list"),
        (HEAD + "grid: {gamma: [1, 1]}", "comes up twice"),
        (HEAD + "grid:\n" + "".join(f"  a{n}: [1, 2, 3, 4]\n" for n in range(30)), "more than the limit of 2,000"),
        (HEAD + "seeds: 60_000\ngrid: {gamma: [0, 1]}", "more than the limit of 100,000 runs"),
        (HEAD + "seeds: [1, 1]", "line 3: seeds must be a count, or a list of different"),
        (HEAD + "seeds: true", "line 3: seeds is True"),
        ("envs: [CartPole-v1]\nsteps: 100,000", "line 2: steps is '100,000', but must be a whole number"),
        ("envs: [CartPole-v1]", "no steps are given"),
        ("envs: [A-v0, A-v0]\nsteps: 1", "listed twice"),
        ("envs: [./absent.py:Env]\nsteps: 1", "names a file that is not there"),
        (HEAD + "name: [a]", "line 3: name is .* must be text"),
        (HEAD + "base: {tensorboard_log: '${LOGS}'}", "line 3: tensorboard_log cannot hold a variable"),
        (HEAD + "base: {env_kwargs: {key: ${KEY}}}", "line 3: .* put a variable in quotes"),
        (HEAD + "variants: {a: {envs: {CartPole-v1: {score_range: [0, 1]}}}}", "line 3: score_range is the same"),
        ("steps: 1\nenvs: {(all): {env: A-v0}}", "line 2: the report uses the name"),
        ("steps: 1", "names no environment"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_mistakes_are_named_with_their_place(home, text, message):
    with pytest.raises(StudyError, match=message):
        load(home, text)


def test_no_two_seeds_share_a_stream():
    starts = sorted(start(seed) for seed in (0, 1, 2, MAX_SEED) for start in (training_seed, evaluation_seed))
    assert np.diff([*starts, 2**31]).min() >= MAX_ENVS
