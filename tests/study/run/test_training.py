"""What a run does: checks, scores, seeds and faults."""

import time

import numpy as np
import pytest

from sb3_a2c_variants.study import Study, StudyError, make_model
from sb3_a2c_variants.study.run import recorder, training
from tests.study.conftest import TINY, run_here, tiny_study

OURS = {"algorithm": "A2CVariant"}
WEIGHTS = {"measures": ["./my_env.py:weight_sum"]}


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("{algorithm: A2C}", "line 3: A2C has no argument 'bootstrap_steps'. It belongs to A2CVariant"),
        ("{gae_lamda: 1}", r"line 6: A2CVariant has no argument 'gae_lamda'. Did you mean 'gae_lambda'\?"),
        ("{gamma: 1.5}", r"line 6: gamma.*1.5.*\(variant 'last' on CartPole-v1\)"),
        ("{normalize: {norm_rewards: no}}", r"line 6: unknown normalize setting .* Did you mean 'norm_reward'\?"),
        ("{seed: 3}", "same seeds"),
        ("{normalize: {norm_obs: 'false'}}", "line 6: norm_obs is 'false', but must be true or false"),
        ("{normalize: {clip_obs: '5'}}", "line 6: clip_obs is '5', but must be a number"),
        ("{policy_kwargs: {ortho_init: flase}}", "line 6: ortho_init is 'flase'"),
        ("{policy: MlpLstmPolicy, policy_kwargs: {shared_lstm: 'no'}}", "line 6: shared_lstm is 'no'"),
        ("{policy_kwargs: {net_arch: {pi: [8], fv: [8]}}}", "line 6: unknown part of net_arch 'fv'"),
        ("{policy_kwargs: {net_arch: 64}}", "line 6: net_arch is 64"),
        ("{policy_kwargs: {activation_fn: 3}}", "line 6: torch.nn has no '3'"),
        ("{policy_kwargs: {lr_schedule: 1}}", "line 6: .* is given its lr_schedule automatically"),
        ("{policy_kwargs: {optimizer_kwargs: {centered: 'false'}}}", "line 6: centered is 'false'"),
        ("{policy_kwargs: {optimizer_class: Adam, optimizer_kwargs: {lr: 1}}}", "line 6: Adam is given its lr"),
        ("{env_kwargs: {sutton_barto_reward: flase}}", "line 6: sutton_barto_reward is 'flase'"),
        ("{wrappers: [{TimeAwareObservation: {flatten: 'off'}}]}", "line 6: flatten is 'off'"),
        ("{env: './my_env.py:Constant', env_kwargs: {length: '7'}}", "line 6: length is '7'"),
        ("{env: CartPol-v1}", "Did you mean: `CartPole`"),
        ("{env: 'builtins:dict'}", "not a subclass of Env"),
        ("{wrappers: ['builtins:print']}", "not a subclass of Wrapper"),
        ("{policy_kwargs: {activation_fn: Relu}}", r"Did you mean 'ReLU'\?"),
        ("{env_kwargs: {wind: 1}}", "unexpected keyword argument 'wind'"),
        ("{use_masking: true}", "action_masks"),
        ("{env: Pendulum-v1, stop_at: threshold}", "no reward_threshold"),
        ("{vectorize: gymnasium, wrappers: [FlattenObservation]}", "Use `dummy`"),
    ],
)
def test_every_variant_is_checked_before_any_run(home, last, message):
    text = f"envs: [CartPole-v1]\nsteps: 10\nbase: {{bootstrap_steps: 2}}\nvariants:\n  first: {{}}\n  last: {last}"
    (home / "study.yaml").write_text(text)
    with pytest.raises(StudyError, match=message):
        run_here(Study.load(home / "study.yaml"), home)
    assert not (home / "out" / "runs").exists()


def test_a_fault_in_the_users_file_is_shown_with_its_line(home):
    (home / "my_env.py").write_text("import math\nmath.tao")
    with pytest.raises(StudyError, match=r"my_env\.py, line 2: AttributeError"):
        run_here(tiny_study(home), home)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("entropy", "1", "'entropy', which the curves"), ("f", "{'seed': 1}", "'seed'"), ("f", "None", "return a number")],
)
def test_a_measure_that_would_be_lost_is_refused(home, name, value, message):
    (home / "my_measures.py").write_text(f"def {name}(model, env):\n    return {value}")
    with pytest.raises(StudyError, match=message):
        run_here(tiny_study(home, base={"measures": [f"./my_measures.py:{name}"]}), home)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("gamma: 0,9", "gamma is '0,9', but must be a number"),
        ("n_steps: 0", "n_steps is 0, but must be a whole number"),
        ("n_steps: 2.5", "n_steps is 2.5, but must be a whole number"),
        ("learning_rate: fast", "Cannot read the schedule"),
    ],
)
def test_stocks_arguments_are_checked_for_it(home, setting, message):
    (home / "study.yaml").write_text(f"envs: [CartPole-v1]\nsteps: 10\nbase:\n  algorithm: A2C\n  {setting}")
    with pytest.raises(StudyError, match=f"line 5: {message}"):
        run_here(Study.load(home / "study.yaml"), home)


def test_scores_are_raw_returns(home):
    shaped = {"normalize": True, "wrappers": [{"ClipReward": {"max_reward": 0.1}}], "frame_stack": 2}
    variants = {"shaped": shaped, "longer": {"env_kwargs": {"length": 7}}, "cut": {"max_episode_steps": 3}}
    variants["cut as in gym.make"] = {"env_kwargs": {"max_episode_steps": 2}}
    results = run_here(tiny_study(home, "Constant", seeds=1, variants=variants), home)
    assert list(results.runs["final"]) == list(results.runs["area"]) == [5, 7, 3, 2]


@pytest.mark.parametrize(
    ("parts", "scaled", "keys"),
    [
        ("speed", True, None),
        ("gear", False, None),
        (["gear", "speed"], True, ["speed"]),
        (["gear", "speed", "view"], True, ["speed"]),
        (["gear", "view"], False, None),
    ],
    ids=str,
)
def test_normalize_scales_rewards_and_only_those_observations_that_it_can(parts, scaled, keys, home, monkeypatch):
    monkeypatch.chdir(home)
    policy = "MlpPolicy" if isinstance(parts, str) else "MultiInputPolicy"
    model = make_model("./my_env.py:Cockpit", policy=policy, normalize=True, env_kwargs={"parts": parts}).learn(20)
    env = model.get_vec_normalize_env()
    assert (env.norm_obs, env.norm_obs_keys, round(env.ret_rms.count)) == (scaled, keys, 20)
    assert ("NatureCNN" in repr(model.policy)) == ("view" in parts)


@pytest.mark.parametrize(
    ("parts", "normalize", "expected"),
    [
        (["gear", "view"], {"norm_obs_keys": ["view"]}, (True, ["view"])),
        (["gear", "speed"], {"norm_obs": False}, (False, None)),
        (["gear", "speed"], {"clip_obs": 5}, (True, ["speed"])),
    ],
    ids=str,
)
def test_a_users_own_choice_of_observations_to_scale_stands(parts, normalize, expected, home, monkeypatch):
    monkeypatch.chdir(home)
    settings = {"policy": "MultiInputPolicy", "normalize": normalize, "env_kwargs": {"parts": parts}}
    env = make_model("./my_env.py:Cockpit", **settings).get_vec_normalize_env()
    assert (env.norm_obs, env.norm_obs_keys) == expected


def test_evaluation_sees_normalised_observations_and_leaves_the_statistics_alone(home, monkeypatch):
    monkeypatch.chdir(home)
    setup = tiny_study(home, base={"normalize": True}).cells[0].setup
    model, seen = make_model("./my_env.py:Noisy", normalize=True, **TINY), []
    model.env.obs_rms.mean[:] = 5
    model.predict = lambda observations, *rest: (seen.append(observations), (np.zeros(2, int), None))[1]
    recorder.evaluate(model, setup, 0)
    assert np.min(seen) >= -6 and np.max(seen) <= -4
    assert list(model.env.obs_rms.mean) == [5, 5]


@pytest.mark.parametrize("algorithm", ["A2C", "A2CVariant"])
@pytest.mark.parametrize(("env", "more"), [("Noisy", {"normalize": True}), ("NoisyBox", {"use_sde": True})])
def test_evaluating_does_not_change_the_run(home, monkeypatch, algorithm, env, more):
    settings = TINY | more | {"algorithm": algorithm, "n_envs": 2}
    study = tiny_study(home, env, settings | WEIGHTS, seeds=[3], eval={"every": 10, "deterministic": False})
    curve = run_here(study, home).curves
    monkeypatch.chdir(home)
    unwatched = make_model(f"./my_env.py:{env}", seed=3, **settings).learn(40)
    assert list(curve["steps"]) == [0, 10, 20, 30, 40]
    assert curve["weight_sum"].iloc[-1] == sum(w.detach().double().sum().item() for w in unwatched.policy.parameters())


def test_variants_share_seeds_and_seeds_share_no_stream(home):
    variants = {name: {"gamma": gamma, "env_kwargs": {"log": str(home / name)}} for name, gamma in (("a", 1), ("b", 0))}
    run_here(tiny_study(home, "Counted", {"n_envs": 8}, seeds=[1, 2], variants=variants), home)
    a, b = (np.loadtxt(home / name, int)[:, 0].tolist() for name in variants)
    assert a == b
    check, evaluations = 2, 2 * 2
    assert len(set(a)) == check + evaluations + 2 * 8


def test_greedy_and_sampled_scores_differ(home):
    variants = {"greedy": {}, "sampled": {"eval": {"deterministic": False}}}
    results = run_here(tiny_study(home, base=WEIGHTS, seeds=1, variants=variants), home)
    greedy, sampled = (curve.reset_index() for _, curve in results.curves.groupby("variant"))
    assert greedy["weight_sum"].equals(sampled["weight_sum"])
    assert not greedy["score"].equals(sampled["score"])


def test_the_clock_stands_still_during_evaluation(home, monkeypatch):
    clock = time.perf_counter
    evaluate, skipped = recorder.evaluate, []
    monkeypatch.setattr(recorder, "evaluate", lambda *arguments: (skipped.append(1e6), evaluate(*arguments))[1])
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped))
    seconds = run_here(tiny_study(home, seeds=1), home).curves["seconds"]
    assert len(skipped) == 3 and 0 == seconds[0] < seconds[1] < seconds[2] < 1e6


def test_what_a3cs_threads_do_during_an_evaluation_is_on_the_clock(home, monkeypatch):
    evaluate, worked = recorder.evaluate, []
    monkeypatch.setattr(recorder, "evaluate", lambda *arguments: (worked.append(1e6), evaluate(*arguments))[1])
    monkeypatch.setattr(time, "process_time", lambda: time.thread_time() + sum(worked))
    seconds = run_here(tiny_study(home, base={"algorithm": "A3C", "n_workers": 1}, seeds=1), home).curves["seconds"]
    assert [round(each / 1e6) for each in seconds] == [0, 0, 1]


def test_updates_and_batch_size_are_counted_for_each_algorithm(home):
    ppo = {"algorithm": "PPO", "n_steps": 10, "batch_size": 5, "n_epochs": 3, "clip_range": "lin_0.2"}
    variants = {"stock": {}, "ours": OURS, "ppo": ppo, "episodes": OURS | {"full_episodes": True, "n_envs": 4}}
    results = run_here(tiny_study(home, base={"n_envs": 2}, seeds=1, variants=variants), home)
    assert list(results.differences["updates"]) == [4, 4, 2 * 3 * 4, 2]
    assert list(results.differences["batch size"]) == [10, 10, 5, 20]
    assert results.curves.query("steps > 0")["entropy"].to_numpy() == pytest.approx(np.log(2), abs=0.01)


def test_an_a3c_score_stands_at_the_steps_that_its_weights_have_seen(home):
    base = {"algorithm": "A3C", "n_workers": 2, "n_envs": 4, "steps": 4000}
    curve = run_here(tiny_study(home, base=base, seeds=1, eval={"episodes": 2, "every": 400}), home).curves
    assert len(curve) > 2 and curve["steps"].is_monotonic_increasing
    assert list(curve["steps"]) == list(curve["updates"] * 10)


def test_a_run_stops_at_its_score(home):
    base = {"learning_rate": 0.05, "stop_at": 12, "steps": 2000, "eval": {"deterministic": False, "episodes": 8}}
    results = run_here(tiny_study(home, base=base, seeds=1), home)
    scores = results.curves["score"]
    assert scores.iloc[-1] >= 12 > scores.iloc[:-1].max()
    assert results.time_to_score()["steps"][0] == results.runs["steps"][0] < 2000


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_masks_hold_in_evaluation(home, policy):
    study = tiny_study(home, "Masked", OURS | {"use_masking": True, "policy": policy}, seeds=1)
    assert set(run_here(study, home).curves["score"]) == {5}


@pytest.mark.parametrize("vectorize", ["gymnasium", "envpool"])
def test_batched_environments_are_seeded_and_limited(home, vectorize):
    pytest.importorskip(vectorize)
    base = OURS | {"vectorize": vectorize, "n_envs": 4, "eval": {"deterministic": False}}
    variants = {"a": {}, "twin": {"stats_window_size": 7}, "cut": {"max_episode_steps": 4}}
    scores = run_here(tiny_study(home, base=base, envs="CartPole-v1", variants=variants), home).curves
    scores = scores.groupby(["variant", "seed"])["score"].apply(list)
    assert scores["a", 0] == scores["twin", 0] != scores["a", 1]
    assert scores["cut", 0] == [4, 4, 4]


def test_an_endless_evaluation_is_an_error(home, monkeypatch):
    monkeypatch.setattr("sb3_a2c_variants.study.run.episodes.MAX_EPISODE_STEPS", 50)
    results = run_here(tiny_study(home, base={"env_kwargs": {"length": -1}}, seeds=1), home)
    assert "Set max_episode_steps" in results.runs["error"][0]


def test_faults_are_recorded_and_the_study_goes_on(home):
    variants = {
        "broken": {"env_kwargs": {"fault": "raise"}},
        "stock NaN": {"env_kwargs": {"fault": "nan"}},
        "our NaN": OURS | {"env_kwargs": {"fault": "nan"}},
        "sound": {},
    }
    runs = run_here(tiny_study(home, "Faulty", seeds=1, variants=variants), home).runs
    assert list(runs["status"]) == ["failed", "failed", "failed", "done"]
    assert runs["error"][0] == "RuntimeError: the <simulator> broke"


def test_a_long_run_goes_on_from_its_checkpoint_to_the_same_curve(home, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_MINUTES", 1e-9)
    faulty = {"env_kwargs": {"fault": "raise", "flag": str(home / "flag")}, "learning_rate": "lin_0.01"}
    study = tiny_study(home, "Faulty", OURS | WEIGHTS | faulty | {"normalize": True}, seeds=1, keep_models=False)
    whole = study.run(home / "whole", jobs=0, progress=False).curves
    (home / "flag").touch()
    assert list(run_here(study, home).runs["status"]) == ["failed"]
    (home / "flag").unlink()
    evaluate, evaluated = recorder.evaluate, []
    monkeypatch.setattr(recorder, "evaluate", lambda *given: (evaluated.append(1), evaluate(*given))[1])
    resumed = run_here(study, home, retry_failed=True).curves
    assert len(evaluated) == 1
    assert resumed.drop(columns="seconds").equals(whole.drop(columns="seconds"))
    assert resumed["seconds"].is_monotonic_increasing
    assert not list(home.glob("out/**/*.zip"))


@pytest.mark.parametrize("algorithm", ["A2C", "A2CVariant", "A3C"])
def test_evaluation_has_the_statistics_of_a_normalising_wrapper(home, algorithm):
    (home / "far.py").write_text(
        "from my_env import Constant\n"
        "class Far(Constant):\n"
        "    def observe(self):\n"
        "        return super().observe() + 8\n"
        "def mean_and_count(model, env):\n"
        "    rms = env.get_attr('obs_rms')[0]\n"
        "    return {'mean': rms.mean[0], 'count': rms.count, 'trained': model.env.get_attr('obs_rms')[0].count}"
    )
    base = {"algorithm": algorithm, "n_envs": 4, "steps": 400, "measures": ["./far.py:mean_and_count"]}
    study = tiny_study(
        home, base=base | {"wrappers": ["NormalizeObservation"]}, envs="./far.py:Far", seeds=1, eval={"every": 200}
    )
    last = run_here(study, home).curves.iloc[-1]
    assert last["mean"] == pytest.approx(8, abs=0.5) and last["count"] == last["trained"] > 1


def test_a_run_that_diverges_is_a_result(home):
    variants = {"stock": {}, "ours": OURS}
    runs = run_here(tiny_study(home, base={"learning_rate": 1e38}, seeds=1, variants=variants), home).runs
    assert list(runs["status"]) == ["diverged"] * 2


def test_an_error_in_an_environments_process_fails_the_run(home):
    (home / "second.py").write_text(
        "from my_env import Faulty\n"
        "class Second(Faulty):\n"
        "    def reset(self, *, seed=None, options=None):\n"
        "        self.fault = 'raise' if seed == 1 else self.fault\n"
        "        return super().reset(seed=seed)"
    )
    base = {"n_envs": 2, "vectorize": "subprocess", "steps": 100}
    (run,) = run_here(tiny_study(home, base=base, envs="./second.py:Second", seeds=1), home).runs.itertuples()
    assert run.status == "failed" and "an environment's process ended" in run.error


def test_infinity_is_read_and_stored_as_plain_json(home):
    (home / "study.yaml").write_text("envs: [CartPole-v1]\nsteps: 10\nseeds: 1\ngrid: {max_grad_norm: [.inf, 1]}")
    results = run_here(Study.load(home / "study.yaml"), home)
    assert list(results.runs["status"]) == ["done"] * 2
    assert list(results.differences["max_grad_norm"]) == [".inf", "1"]
    assert not any("Infinity" in path.read_text() for path in home.glob("out/**/*.json"))


def test_an_environment_gets_its_data_as_it_was_written(home, monkeypatch):
    (home / "keeper.py").write_text(
        "from my_env import Constant\nclass Keeper(Constant):\n    def __init__(self, data):\n        self.data = data"
    )
    (home / "mine.yaml").write_text("base:\n  env_kwargs: {data: {BRK.B: 1, 0: 1, '1': 1, x.y: {a.b: 1}}}")
    monkeypatch.chdir(home)
    changes = {"env_kwargs": {"data": {2: 2, "x.y": {"c": 2}}}, "env_kwargs.data.BRK.B": 2, "env_kwargs.data.0": 2}
    (data,) = make_model("./keeper.py:Keeper", preset="mine.yaml", **changes).env.get_attr("data")
    assert data == {"BRK.B": 2, 0: 2, "1": 1, 2: 2, "x.y": {"a.b": 1, "c": 2}}
