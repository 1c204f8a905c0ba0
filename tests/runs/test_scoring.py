import json
import pickle
import random
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats
from stable_baselines3 import A2C, PPO

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.cli import main
from sb3_a2c_variants.runs import evaluate, open_run
from sb3_a2c_variants.study import StudyError
from sb3_a2c_variants.study.spec.run_setup import evaluation_seed
from tests.runs.conftest import plain_returns, quick, shop

pytestmark = pytest.mark.filterwarnings("ignore:.*VecNormalize", "ignore:.*precision lowered")

RULES = "def base_stock(observation):\n    return 3 - observation[0]\n"


def base_stock(seen):
    return np.clip([3 - seen[-1][0]], 0, 4)


@pytest.mark.parametrize("algorithm", [A2CVariant, A3C, A2C, PPO])
def test_the_returns_are_those_of_a_plain_loop(algorithm):
    settings = {"normalize": True, "frame_stack": 2, "learning_rate": 0.01, "n_steps": 4, "steps": 80}
    settings["wrappers"] = [{"RescaleAction": {"min_action": -1.0, "max_action": 1.0}}]
    run = quick(algorithm=algorithm.__name__, **settings | ({"batch_size": 4} if algorithm is PPO else {}))
    model = algorithm.load(run / "model.zip")
    rms = (model.get_vec_normalize_env() or pickle.loads((run / "vecnormalize.pkl").read_bytes())).obs_rms

    def act(seen):
        stacked = np.concatenate([np.zeros(2), *seen])[-4:]
        scaled = np.clip((stacked - rms.mean) / np.sqrt(rms.var + 1e-8), -10, 10)
        return 2 + 2 * model.predict(scaled, deterministic=True)[0]

    score = evaluate(run, episodes=19, seed=7)
    expected = plain_returns(shop(), act, range(7, 26))
    assert score.returns == pytest.approx(expected, abs=1e-4)
    interval = stats.ttest_1samp(expected, 0).confidence_interval()
    assert (score.mean, score.low, score.high) == pytest.approx((np.mean(expected), *interval), abs=1e-4)


def test_an_lstm_carries_its_state_through_an_episode_and_no_further():
    network = {"lstm_hidden_size": 8, "net_arch": []}
    wrappers = [{"RescaleAction": {"min_action": -1.0, "max_action": 1.0}}]
    run = quick(policy="MlpLstmPolicy", policy_kwargs=network, wrappers=wrappers, learning_rate=0.02)
    model = A2CVariant.load(run / "model.zip")

    def act(seen):
        state = None
        for observation in seen:
            action, state = model.predict(observation, state, deterministic=True)
        return 2 + 2 * action

    expected = plain_returns(shop(), act, range(18))
    assert evaluate(run, episodes=18, seed=0).returns == pytest.approx(expected, abs=1e-4)
    assert plain_returns(shop(), lambda seen: act(seen[-1:]), range(18)) != pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("./shop.py:Shop", {"preset": "auto", "steps": 512, "eval": {"episodes": 20, "every": 512}}),
        ("./shop.py:Shop", {"wrappers": ["NormalizeObservation"], "n_envs": 2, "learning_rate": 0.05}),
        ("./my_env.py:NoisyBox", {"use_sde": True, "eval": {"episodes": 3, "every": 40, "deterministic": False}}),
        ("./my_env.py:Masked", {"use_masking": True}),
        ("./my_env.py:Cockpit", {"policy": "MultiInputPolicy", "env_kwargs": {"parts": ["gear", "view"]}}),
        ("CartPole-v1", {"vectorize": "gymnasium", "n_envs": 2}),
        ("CartPole-v1", {"vectorize": "compiled", "n_envs": 2}),
    ],
    ids=["auto", "learning wrapper", "sampled", "masks", "images", "batched", "compiled"],
)
def test_it_gives_the_runs_own_last_and_best_scores(env, settings):
    run = quick(env, seed=2, **settings)
    scores = json.loads((run / "run.json").read_text())["curve"]["score"]
    own = json.loads((run / "setup.json").read_text())["settings"]["eval"]
    same = {"episodes": own["episodes"], "deterministic": own["deterministic"], "seed": evaluation_seed(2)}
    assert evaluate(run, **same).mean == scores[-1]
    assert evaluate(run, best=True, **same).mean == max(scores)


def test_a_rule_plays_the_same_episodes_in_the_bare_environment(capsys):
    Path("rules.py").write_text(RULES)
    quick(frame_stack=3, wrappers=[{"RescaleAction": {"min_action": -1.0, "max_action": 1.0}}], normalize=True)
    words = ["evaluate", "./rules.py:base_stock", "run", "--episodes", "2e1", "--env-kwargs.demand", "3"]
    assert main([*words, "--json"]) == 0
    rule, model = json.loads(capsys.readouterr().out)
    assert rule["returns"] == pytest.approx(plain_returns(shop(demand=3), base_stock, range(10_000, 10_020)), abs=1e-5)
    paired = stats.ttest_rel(model["returns"], rule["returns"]).confidence_interval()
    assert list(model["difference"].values()) == pytest.approx([model["mean"] - rule["mean"], *paired])

    assert main(words) == 0
    header, first, second, *_ = capsys.readouterr().out.splitlines()
    assert "Gain" in header and float(first.split()[1]) == pytest.approx(rule["mean"], abs=0.01)
    assert float(second.split()[6]) == pytest.approx(model["difference"]["mean"], abs=0.01)


def test_json_is_alone_on_the_output_and_has_no_interval_for_few_episodes(capsys, project):
    with (project / "shop.py").open("a") as file:
        file.write(
            "class Loud(Shop):\n    def step(self, action):\n        print('!')\n        return super().step(action)"
        )
    quick("./shop.py:Loud")
    capsys.readouterr()
    assert main(["evaluate", "run", "--episodes", "2", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["mean"] == np.mean(found["returns"]) and len(found["returns"]) == 2 and found["low"] is None


def test_a_rule_may_keep_state_and_read_the_masks():
    steps = []

    def allowed(observation, episode_start, action_masks):
        steps.append(episode_start)
        return action_masks.argmax()

    assert evaluate(allowed, env="./my_env.py:Masked", episodes=3).returns == [5, 5, 5]
    assert steps == [True, False, False, False, False] * 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(o):\n    return 2", r"returned 2, which is not an action of Discrete\(2\)"),
        ("def f(o):\n    return 0.5", "returned 0.5"),
        ("def f(o):\n    pass", "returned None"),
        ("def f(o):\n    return [0, 1]", r"returned \[0, 1\]"),
        ("def f(o):\n    return o[9]", r"rules\.py, line 2: IndexError"),
        ("def f(o, level):\n    return 0", "function of one observation: missing .* 'level'"),
        ("def f(o)\n    return 0", r"SyntaxError.*rules\.py, line 1"),
        ("def g(o):\n    return 0", "has no 'f'"),
        ("", "has no 'f'. It defines nothing"),
        ("f = 1", "must be a function"),
    ],
)
def test_a_wrong_rule_is_named(source, message):
    Path("rules.py").write_text(source)
    with pytest.raises(StudyError, match=message):
        evaluate("./rules.py:f", env="CartPole-v1", episodes=1)


def test_runs_on_batched_and_single_environments_play_the_same_episodes():
    runs = [quick("CartPole-v1", out=kind, vectorize=kind, n_envs=2) for kind in ("gymnasium", "dummy")]
    for run, score in zip(runs, evaluate(runs, episodes=6, seed=0), strict=True):
        act = partial(A2CVariant.load(run / "model.zip").predict, deterministic=True)
        assert score.returns == plain_returns(gym.make("CartPole-v1"), lambda seen, f=act: f(seen[-1])[0], range(6))


def test_runs_of_different_environments_need_one_to_share():
    runs = [quick(out="low", env_kwargs={"demand": 1.0}), quick(out="high")]
    with pytest.raises(StudyError, match=r"demand is 1.0 and unset. Choose one for both with --env-kwargs\.demand"):
        evaluate(runs)
    scores = evaluate(runs, episodes=5, env_kwargs={"demand": 0.0})
    assert all(max(score.returns) <= 0 for score in scores)


def test_sampling_is_seeded_and_leaves_the_callers_generators_alone():
    run = quick()
    before = random.getstate(), np.random.get_state()[1].tolist()
    first, second, greedy = (evaluate(run, episodes=4, deterministic=flag).returns for flag in (False, False, True))
    assert first == second != greedy
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_no_environment_is_stepped_past_its_episodes(monkeypatch):
    A2C("MlpPolicy", "CartPole-v1", seed=0).save("model")
    kind, calls = type(gym.make("CartPole-v1").unwrapped), []
    step = kind.step
    monkeypatch.setattr(kind, "step", lambda *given: (calls.append(1), step(*given))[1])
    returns = evaluate("model", env="CartPole-v1", episodes=16, deterministic=False).returns
    assert len(calls) == sum(returns) < 16 * max(returns)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "there is no run at absent"),
        ([".."], "is not one run. Name one, such as ../project"),
        (["empty"], "holds no model"),
        (["./rules.PY:f", "--env", "CartPole-v1"], "must end in .py"),
        (["model.zip"], "Name that with --env"),
        (["model.zip", "--env", "Acrobot-v1"], "was trained on observations of Box"),
        (["model.zip", "--env", "CartPol-v1"], "Did you mean"),
        (["model.zip", "--env", "CartPole-v1", "--best"], "is one model"),
        (["model.zip", "--env", "CartPole-v1", "--episodes", "0"], "episodes is 0"),
        (["model.zip", "--env", "CartPole-v1", "--env-kwarg.a", "1"], "Did you mean 'env_kwargs'?"),
        (["model.zip", "--env", "CartPole-v1", "--env-kwargs.wind", "1"], "wind"),
        (["./shop.py:Shop"], "must be a function"),
        (["./shop.py"], "name the function too"),
        (["./absent.py:f", "--env", "CartPole-v1"], "not there"),
        (["my_env.zip", "--env", "CartPole-v1"], "is damaged"),
    ],
)
def test_bad_input_is_one_line(words, message, capsys):
    A2C("MlpPolicy", "CartPole-v1").save("model")
    Path("empty").mkdir()
    Path("my_env.zip").write_text("no zip")
    assert main(["evaluate", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


UNSEEDED = """
from shop import Shop, np

class Own(Shop):
    def __init__(self):
        super().__init__()
        self.np_random = np.random.default_rng(42)

    def reset(self, *, seed=None, options=None):
        return super().reset()

class Global(Shop):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=np.random.randint(10**6))
"""


def test_an_environment_that_ignores_its_seed_does_not_play_one_episode_many_times():
    Path("unseeded.py").write_text(UNSEEDED)
    assert len(set(evaluate(quick("./unseeded.py:Own"), episodes=8).returns)) == 8


@pytest.mark.parametrize("name", ["Own", "Global"])
def test_all_play_the_same_episodes_of_an_environment_that_ignores_its_seed(name):
    Path("unseeded.py").write_text(UNSEEDED)
    model = open_run(run := quick(f"./unseeded.py:{name}")).model
    rule, score = evaluate([lambda observation: model.predict(observation, deterministic=True)[0], run], episodes=8)
    assert score.returns == rule.returns and len(set(rule.returns)) == 8


@pytest.mark.filterwarnings("ignore:.*rewards reach")
def test_two_projects_environments_of_one_name_are_not_taken_for_one(project, monkeypatch):
    first = quick().resolve()
    (other := project.parent / "other").mkdir()
    (other / "shop.py").write_text(Path("shop.py").read_text().replace("reward = ", "reward = 1000 + "))
    monkeypatch.chdir(other)
    runs = [first, quick()]
    with pytest.raises(StudyError, match=r"would not play the same episodes: env is .*--env\."):
        evaluate(runs)
    assert all(score.mean > 2000 for score in evaluate(runs, episodes=2, env="./shop.py:Shop"))
