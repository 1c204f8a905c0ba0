"""A file on the bare environment gives the actions that the environment gets from the model and its wrappers."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from torch.distributions import Distribution

from sb3_a2c_variants.cli import main
from sb3_a2c_variants.envs.statistics import made_usable
from sb3_a2c_variants.runs import export, open_run
from tests.runs.exporting.conftest import TOYS, train
from tests.runs.exporting.toys import ACTIONS, LENGTH, Shifted, Toy

EPISODES = 3
# With this learning rate no bias grows, so each action depends on its observation.
TINY = 1e-6
# The whole of what a user needs to run a file. It takes, for each step, the inputs other than the state.
RUNNER = """
def actions_of(path, steps):
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    inputs = {each.name: each for each in session.get_inputs()}
    state, actions = [], []
    if "state" in inputs:
        dtype = np.float64 if inputs["state"].type == "tensor(double)" else np.float32
        state = [np.zeros((len(steps[0]["action_masks"]), inputs["state"].shape[1]), dtype)]
    for step in steps:
        step = step | dict(zip(["state"], state))
        action, *state = session.run(None, {name: step[name] for name in inputs})
        actions.append(action)
    return np.stack(actions, 1)
"""


def named(name, value):
    if not isinstance(value, dict | tuple):
        return {name: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: array for key, part in items for inner, array in named(f"{name}.{key}", part).items()}


def raw_steps(make):
    """A batch for each step, with a row for each episode."""
    envs = [make() for _ in range(EPISODES)]
    observations, steps = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)], []
    for _ in range(LENGTH):
        rows = [named("observation", each) for each in observations]
        rows = [row | {"action_masks": env.unwrapped.action_masks()} for row, env in zip(rows, envs, strict=True)]
        steps.append({name: np.array([row[name] for row in rows]) for name in rows[0]})
        observations = [env.step(env.action_space.sample())[0] for env in envs]
    return steps


def in_this_process(path, steps):
    namespace = {}
    exec(RUNNER, namespace)
    return namespace["actions_of"](path, steps)


def without_torch(path, steps):
    script = f"""
import pickle, sys
sys.modules.update(dict.fromkeys(["torch", "sb3_a2c_variants", "stable_baselines3", "gymnasium", "onnx"]))
{RUNNER}
pickle.dump(actions_of(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)"""
    given = pickle.dumps((str(path), steps))
    return pickle.loads(subprocess.check_output([sys.executable, "-I", "-c", script], input=given))


def assert_acts_as_the_run(path, run, wrap=lambda env: env, actions_of=in_this_process):
    saved = open_run(run)
    names = saved.stage.settings["env_kwargs"]
    with saved.environments() as env:
        (received,) = env.get_attr("received")  # `train` imports the toys afresh, so ours may be another list.
    received.clear()
    saved.play(EPISODES, seed=0, n_envs=1)
    space = ACTIONS[names["actions"]]
    wanted = np.reshape(received, (EPISODES, LENGTH, *space.shape))
    actions = actions_of(path, raw_steps(lambda: wrap(Toy(**names))))

    assert len(np.unique(wanted.reshape(EPISODES * LENGTH, -1), axis=0)) > 1, "the test would pass for a constant"
    assert actions.shape == wanted.shape and actions.dtype == space.dtype
    assert all(action in space for episode in actions for action in episode)
    assert np.all(np.abs(actions - wanted) <= 1e-3 * np.ptp(wanted, axis=(0, 1)))
    return actions


def test_auto_with_float64_in_several_dimensions(out):
    run = train("grid", "wide", preset="auto", steps=600)
    description = export(run, out)
    assert_acts_as_the_run(out, run)
    assert description.splitlines() == [
        "in   observation  float64 [batch, 2, 3]  as Toy returns it",
        "out  action       float64 [batch, 2, 2]  the likeliest, as Toy takes it",
    ]
    assert onnx.load(out).doc_string == description
    onnx.checker.check_model(out, full_check=True)
    assert list(out.parent.iterdir()) == [out]
    assert b".py" not in out.read_bytes() and str(Path(__file__).parents[3]).encode() not in out.read_bytes()


def test_a3c_with_masks_and_discrete_spaces_that_start_elsewhere(out):
    run = train("discrete", "discrete", algorithm="A3C", n_workers=2, n_envs=2, use_masking=True, learning_rate=TINY)
    export(run, out, check_steps=50)
    actions = assert_acts_as_the_run(out, run)
    masks = np.stack([step["action_masks"] for step in raw_steps(lambda: Toy("discrete", "discrete"))], 1)
    assert np.take_along_axis(masks, actions[..., None] - 7, 2).all() and not masks.all()


@pytest.mark.parametrize(("actions", "use_masking"), [("dials", True), ("bits", True), ("bits", False)])
def test_discrete_actions_in_several_dimensions(out, actions, use_masking):
    run = train("box", actions, use_masking=use_masking, learning_rate=TINY, policy_kwargs={"net_arch": []})
    export(run, out, check_steps=50)
    assert_acts_as_the_run(out, run)


def test_an_lstm_on_a_dict_runs_without_torch(out):
    network = {"n_lstm_layers": 2, "lstm_hidden_size": 8, "net_arch": []}
    normalize = {"norm_obs_keys": ["far", "lone"], "clip_obs": 0.7}
    run = train("dict", policy="MultiInputLstmPolicy", policy_kwargs=network, normalize=normalize, learning_rate=TINY)
    export(run, out, check_steps=50)
    assert_acts_as_the_run(out, run, actions_of=without_torch)


def test_stock_ppo_on_stacked_images(out):
    wrappers = [{"GrayscaleObservation": {"keep_dim": True}}]
    network = {"features_extractor_kwargs": {"features_dim": 32}}
    settings = {"algorithm": "PPO", "n_steps": 16, "batch_size": 16, "n_epochs": 1, "steps": 16, "learning_rate": TINY}
    run = train("image", "box", policy="CnnPolicy", policy_kwargs=network, wrappers=wrappers, frame_stack=3, **settings)
    assert "uint8 [batch, 36, 40, 3]" in export(run, out, check_steps=30)
    assert_acts_as_the_run(out, run)


def test_stock_a2c_with_squashed_gsde_and_offsets_that_float32_would_lose(out):
    wrappers = [{"RescaleAction": {"min_action": -3, "max_action": 5}}, f"{TOYS}:Shaped"]
    settings = {"algorithm": "A2C", "use_sde": True, "policy_kwargs": {"squash_output": True}, "learning_rate": 1e-3}
    run = train("far", "wide", wrappers=wrappers, normalize=True, **settings)
    normalizer = pickle.loads((run / "vecnormalize.pkl").read_bytes())
    normalizer.obs_rms.mean[:], normalizer.obs_rms.var[:] = 1e9 + 2, 1  # It takes long to forget its first mean of 0.
    (run / "vecnormalize.pkl").write_bytes(pickle.dumps(made_usable(normalizer)))
    assert export(run, out, check_steps=50).splitlines()[2:] == [
        "In the file, so leave off your environment: RescaleAction, VecNormalize",
        "Left out, as they changed no observation or action during the check: Shaped",
    ]
    assert_acts_as_the_run(out, run)


def test_an_own_extractor_under_gymnasiums_wrappers(out):
    wrappers = [
        {"FilterObservation": {"filter_keys": ["table", "pair"]}},
        "FlattenObservation",
        {"RescaleObservation": {"min_obs": -1, "max_obs": 3}},
        "NormalizeObservation",
        {"FrameStackObservation": {"stack_size": 3}},
    ]
    network = {"features_extractor_class": f"{TOYS}:Extractor", "share_features_extractor": False}
    run = train("nested", wrappers=wrappers, policy_kwargs=network, learning_rate=TINY)
    export(run, out, check_steps=50)
    assert_acts_as_the_run(out, run)


def test_an_own_policy_above_a_wrapper_that_the_user_keeps(out):
    Distribution.set_default_validate_args(True)  # As in a new process. torch's compiler turns it off for good.
    wrappers = [f"{TOYS}:Shifted", {"FrameStackObservation": {"stack_size": 2, "padding_type": "zero"}}]
    run = train(policy=f"{TOYS}:OwnPolicy", wrappers=wrappers, learning_rate=TINY)
    description = export(run, out, keep_wrapper="Shifted", check_steps=50)
    actions = assert_acts_as_the_run(out, run, wrap=Shifted)
    assert {-0.2, 0.1} <= set(actions[..., 0].astype(float).round(6).flat)  # Some were clipped.
    assert "as Shifted returns it" in description and "Keep around your environment: Shifted" in description
    metadata = onnxruntime.InferenceSession(out).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["wrapper_statistics"]) == [{"mean": [0.5, 0.25, 0]}]


def test_a_compiled_environment(out):
    run = train(env="Pendulum-v1", vectorize="compiled", max_episode_steps=20)
    assert "float32 [batch, 3]  as Pendulum returns it" in export(run, out, check_steps=50)


def test_the_command_on_a_vector_environment_with_a_frame_stack(out, capfd):
    run = train(env="CartPole-v1", vectorize="gymnasium", n_envs=2, frame_stack=2)
    assert main(["export", str(run), "--best", "--out", str(out), "--check-steps", "1e2"]) == 0
    description = onnx.load(out).doc_string
    assert "float32 [batch, 4]  as the vector environment returns it" in description
    ending = f"It agrees with predict() on 100 steps of real episodes.\nFile: {out}\n"
    assert capfd.readouterr() == (f"{description}\n{ending}", "")
