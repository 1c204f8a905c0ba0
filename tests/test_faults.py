"""A fault stops training with an error that says where it is, and leaves a model that can go on."""

import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.checkpoint import AutoCheckpoint, latest_checkpoint
from sb3_a2c_variants.envs import VectorEnvAdapter
from sb3_a2c_variants.envs.statistics import running_statistics
from tests.long_runs import At, async_vector, cartpoles, in_processes, learned, small_model
from tests.toy_envs import Diary, diaries


class Faulty(gym.Wrapper):
    """Once, at its step number ``when``, it passes a quantity through ``spoil``. Every fourth step hits a limit."""

    def __init__(self, quantity=None, when=None, spoil=None, observations="vector"):
        super().__init__(Diary(observations, time_limit=4, end_chance=0))
        self.quantity, self.when, self.spoil, self.steps = quantity, when, spoil, 0

    def _passed(self, quantity, value):
        if (quantity, self.steps) != (self.quantity, self.when):
            return value
        self.when = None
        return value | {"z": self.spoil(value["z"])} if isinstance(value, dict) else self.spoil(value)

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        return self._passed("reset", observation), info

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        return self._passed("observation", observation), self._passed("reward", reward), *rest


def sync_vector(makers):
    return VectorEnvAdapter(gym.vector.SyncVectorEnv(makers))


STACKS = {
    "plain": DummyVecEnv,
    "normalized": lambda makers: VecNormalize(DummyVecEnv(makers)),
    "stacked and normalized": lambda makers: VecNormalize(VecFrameStack(DummyVecEnv(makers), 2)),
    "normalized and stacked": lambda makers: VecFrameStack(VecNormalize(DummyVecEnv(makers)), 2),
    "processes": lambda makers: VecNormalize(SubprocVecEnv(makers, start_method="fork")),
    "vector": lambda makers: VecNormalize(sync_vector(makers)),
}
# Three environments and 30 steps: the tenth step is the last of the last rollout, and the eighth ends an episode.
FAULTS = [
    ("observation", 7, "observation"),
    ("observation", 10, "observation"),
    ("observation", 8, "terminal observation"),
    ("reset", 8, "observation"),
    ("reset", 0, "observation"),
    ("reward", 6, "reward"),
    ("reward", 10, "reward"),
]


def second_is(stack, *fault, observations="vector"):
    sound = lambda: Faulty(observations=observations)  # noqa: E731
    return stack([sound, lambda: Faulty(*fault, observations=observations), sound])


def assert_finite_statistics(model):
    if normalizer := model.get_vec_normalize_env():
        for each in running_statistics(normalizer).values():
            assert np.isfinite([each.mean, each.var]).all()
        assert np.isfinite(normalizer.returns).all()


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(("quantity", "when", "named"), FAULTS)
def test_a_number_that_is_not_finite_is_located_and_touches_nothing(engine, stack, quantity, when, named):
    bad = [np.nan, np.inf, -np.inf][when % 3]
    expected = small_model(second_is(STACKS[stack]), engine=engine).learn(15 if when else 0)
    model = small_model(second_is(STACKS[stack], quantity, when, lambda value: value + bad), engine=engine)
    with pytest.raises(FloatingPointError, match=f"The {named} of environment 1 at step {3 * when} is NaN or inf"):
        model.learn(30)
    np.testing.assert_array_equal(learned(model), learned(expected))
    assert_finite_statistics(model)

    assert np.isfinite(learned(model.learn(30, reset_num_timesteps=False))).all()
    assert_finite_statistics(model)
    model.env.close(), expected.env.close()


@pytest.mark.parametrize(("when", "named"), [(7, "observation"), (8, "terminal observation")])
def test_the_key_of_a_dict_is_named(engine, when, named):
    env = second_is(DummyVecEnv, "observation", when, lambda value: value * np.nan, observations="dict")
    model = small_model(VecNormalize(env, norm_obs_keys=["z"]), policy="MultiInputPolicy", engine=engine)
    with pytest.raises(FloatingPointError, match=f"The {named} 'z' of environment 1 at step {3 * when}"):
        model.learn(30)
    assert_finite_statistics(model)


@pytest.mark.parametrize("observations", ["vector", "dict"])
@pytest.mark.parametrize(("quantity", "when"), [("reset", 0), ("observation", 3)])
def test_a_huge_but_finite_observation_leaves_the_statistics_finite(observations, quantity, when):
    env = second_is(DummyVecEnv, quantity, when, lambda value: value + np.float32(1e30), observations=observations)
    env = VecNormalize(env, norm_obs_keys=["z"] if observations == "dict" else None)
    model = small_model(env, policy="MultiInputPolicy" if observations == "dict" else "MlpPolicy").learn(15)
    # One of the 18 observations is huge.
    np.testing.assert_allclose([*running_statistics(env).values()][-1].var, 1e60 * 17 / 18**2, rtol=1e-4)
    assert_finite_statistics(model)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("quantity", ["observation", "reward"])
def test_a_number_too_large_for_float32_counts_as_infinite(quantity):
    env = second_is(DummyVecEnv, quantity, 3, lambda value: value + 1e60, observations="float64")
    with pytest.raises(FloatingPointError, match=f"The {quantity} of environment 1 at step 9"):
        small_model(env).learn(30)


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_rms_prop": False}, {"ent_coef": "auto"}, {"policy_kwargs": {"optimizer_kwargs": {"momentum": 0.9}}}],
    ids=str,
)
def test_a_gradient_that_is_not_finite_is_located_and_touches_nothing(tmp_path, engine, settings):
    def spoil(model):
        model.rollout_buffer.advantages[1, 2] = np.nan

    settings |= {"engine": "auto" if "policy_kwargs" in settings else engine}
    expected, model = small_model(**settings).learn(15), small_model(**settings)
    with pytest.raises(FloatingPointError, match="The gradient of environment 2 at step 21 is NaN"):
        model.learn(30, [At(30, spoil, "rollout_end"), AutoCheckpoint(tmp_path, every_steps=1)])
    for survivor in (model, A2CVariant.load(latest_checkpoint(tmp_path))):
        np.testing.assert_array_equal(learned(survivor), learned(expected))
        assert (survivor._n_updates, survivor.learner.tuner) == (1, expected.learner.tuner)
    assert np.isfinite(learned(model.learn(30, reset_num_timesteps=False))).all()


@pytest.mark.parametrize("actions", ["discrete", "multi_binary", "box"])
def test_a_policy_that_has_diverged_sends_no_action(engine, actions):
    model = small_model(diaries(actions=actions), engine=engine)
    model.policy.action_net.bias.data[1] = np.nan
    with pytest.raises(FloatingPointError, match="policy output of environment 0 at step 3"):
        model.learn(15)
    assert not model.env.envs[0].unwrapped.transitions
    with pytest.raises(ValueError, match="policy's output is NaN"):
        model.predict(np.zeros(3), deterministic=True)


@pytest.mark.parametrize("stack", ["plain", "normalized", "processes", "vector"])
@pytest.mark.parametrize(("quantity", "when"), [("observation", 3), ("observation", 4), ("reset", 0), ("reset", 4)])
@pytest.mark.parametrize("spoil", [lambda value: value[:1], lambda value: np.tile(value, 2)], ids=["short", "long"])
def test_an_observation_of_the_wrong_shape_is_an_error(stack, quantity, when, spoil):
    model = small_model(second_is(STACKS[stack], quantity, when, spoil))
    before = learned(model)
    with pytest.raises(ValueError, match="shape"):
        model.learn(15)
    np.testing.assert_array_equal(learned(model), before)
    model.env.close()


@pytest.mark.filterwarnings("ignore:.*ERROR")
@pytest.mark.parametrize(("quantity", "when"), [("observation", 3), ("reset", 0)])
def test_an_async_vector_does_not_broadcast_an_observation(quantity, when):
    model = small_model(second_is(async_vector, quantity, when, lambda value: value[:1]))
    with pytest.raises(ValueError, match=r"environment 1 has shape \(1,\)"):
        model.learn(15)
    with pytest.raises(RuntimeError, match=r"lost a process.*set_env\(\)"):
        model.learn(15)
    model.env.close()


@pytest.mark.parametrize("space", [spaces.Discrete(5, start=2), spaces.MultiDiscrete([3, 2], start=[2, 4])], ids=str)
@pytest.mark.parametrize("when", [3, 4, 5])
@pytest.mark.parametrize("outside", [1, 7, -(2**40)])
def test_an_observation_outside_its_discrete_space_is_an_error(engine, space, when, outside):
    env = second_is(DummyVecEnv, "observation", when, lambda value: value * 0 + outside, observations=space)
    model = small_model(env, engine=engine)
    with pytest.raises(ValueError, match="is outside"):
        model.learn(15)
    with pytest.raises(ValueError, match="is outside"):
        model.predict(space.sample() * 0 + outside)
    assert model._n_updates == 0


EDITS = {
    "shorter": lambda array: array[:-1],
    "longer": lambda array: np.concatenate([array, array]),
    "narrower": lambda array: array[..., :-1],
    "wider": lambda array: np.concatenate([array, array], axis=-1),
    "empty": lambda array: array[:0],
}


@pytest.mark.parametrize("actions", ["multi_discrete", "box"])
@pytest.mark.parametrize("name", ["observations", "actions", "advantages", "returns", "values", "episode_starts"])
def test_a_callbacks_misshapen_array_never_reaches_compiled_code_unchecked(engine, actions, name):
    for edit in EDITS.values():
        model = small_model(diaries(actions=actions), engine=engine, stop_gradient=False)
        buffer, before = model.rollout_buffer, learned(model)
        with pytest.raises((ValueError, AssertionError, RuntimeError)):
            model.learn(15, At(0, lambda _: setattr(buffer, name, edit(getattr(buffer, name))), "rollout_end"))  # noqa: B023
        np.testing.assert_array_equal(learned(model), before)


@pytest.mark.parametrize("action", [-1, 4, 2**40])
def test_a_callbacks_action_outside_the_space_is_an_error(engine, action):
    model = small_model(diaries(), engine=engine)
    with pytest.raises(ValueError, match="outside the action space"):
        model.learn(15, At(0, lambda model: model.rollout_buffer.actions.fill(action), "rollout_end"))


# Training on


class Counter(gym.Env):
    """It shows how many steps and resets it has seen, and pays that number, so a stale observation stands out."""

    observation_space, action_space = spaces.Box(0, 1e6, (1,)), spaces.Discrete(2)

    def __init__(self, fails_at=None, fail=None):
        self.calls, self.fails_at, self.fail = 0, fails_at, fail

    def reset(self, *, seed=None, options=None):
        self.calls += 1
        return np.float32([self.calls]), {}

    def step(self, action):
        self.calls += 1
        if self.calls == self.fails_at:
            self.fail()
        return np.float32([self.calls]), self.calls - 1, False, False, {}


def throw(*_):
    raise ZeroDivisionError


def press_ctrl_c(*_):
    os.kill(os.getpid(), signal.SIGINT)


def assert_trains_on(model):
    def check_rollout():
        np.testing.assert_array_equal(buffer.observations[:, :, 0], buffer.rewards)
        assert (np.diff(buffer.rewards, axis=0) == 1).all()
        checked.append(model.num_timesteps)

    updates, buffer, checked, callback = model._n_updates, model.rollout_buffer, [], At(np.inf)
    callback._on_rollout_end = check_rollout
    model.learn(20, callback, reset_num_timesteps=False)
    assert model._n_updates - updates == len(checked) >= 2


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """Also where the tests were started in the background, which makes Python ignore it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize("event", ["rollout_start", "step", "rollout_end"])
@pytest.mark.parametrize("fail", [throw, press_ctrl_c])
def test_training_goes_on_after_a_fault_in_a_callback(engine, event, fail):
    model = small_model(DummyVecEnv([Counter] * 2), engine=engine)
    with pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
        model.learn(100, At(14, fail, event))
    assert_trains_on(model)


@pytest.mark.parametrize("stop", [2, 14, 20])
def test_training_goes_on_after_a_callbacks_stop(engine, stop):
    assert_trains_on(small_model(DummyVecEnv([Counter] * 2), engine=engine).learn(100, At(stop)))


@pytest.mark.parametrize("fail", [throw, press_ctrl_c])
def test_training_goes_on_after_a_fault_between_two_environments(engine, fail):
    model = small_model(DummyVecEnv([Counter, lambda: Counter(9, fail), Counter]), engine=engine)
    with pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
        model.learn(100)
    assert_trains_on(model)


@pytest.mark.parametrize("whole_job", [False, True], ids=["to the learner", "to every process, as in a terminal"])
@pytest.mark.parametrize("stack", [partial(SubprocVecEnv, start_method="fork"), async_vector], ids=["SB3", "Gymnasium"])
def test_training_goes_on_after_ctrl_c_while_waiting_for_processes(whole_job, stack):
    def interrupt():
        os.kill(os.getppid(), signal.SIGINT)
        if whole_job:
            press_ctrl_c()

    model = small_model(stack([Counter, lambda: Counter(9, interrupt), Counter]))
    with pytest.raises(KeyboardInterrupt):
        model.learn(100)
    assert_trains_on(model)
    model.env.close()


def test_a_lost_process_is_named_and_new_environments_go_on():
    model = small_model(in_processes(Counter)).learn(10)
    for process in model.env.processes:
        process.kill(), process.join()
    with pytest.raises(RuntimeError, match=r"lost a process.*set_env\(\)"):
        model.learn(10)
    model.set_env(DummyVecEnv([Counter] * 2))
    assert_trains_on(model)


@pytest.mark.parametrize("settings", [{"engine": "numba"}, {"policy_kwargs": {"optimizer_kwargs": {"momentum": 0.9}}}])
def test_ctrl_c_at_any_moment_leaves_the_weights_of_a_whole_update(settings):
    history, unbroken = set(), small_model(**settings)
    earlier = signal.signal(signal.SIGALRM, press_ctrl_c)
    try:
        for delay in np.random.default_rng(0).uniform(0.001, 0.02, 25):
            model = small_model(cartpoles(), **settings).learn(15)
            with pytest.raises(KeyboardInterrupt):
                # Pressed again after 2 s: Python drops an interrupt that lands in a finalizer of earlier garbage.
                signal.setitimer(signal.ITIMER_REAL, delay, 2)
                model.learn(np.inf, reset_num_timesteps=False)
            signal.setitimer(signal.ITIMER_REAL, 0)
            while unbroken._n_updates <= model._n_updates:
                history.add(learned(unbroken.learn(15, reset_num_timesteps=False)).tobytes())
            assert learned(model).tobytes() in history
            model.learn(30, reset_num_timesteps=False)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def test_ctrl_c_on_the_way_out_of_no_grad_leaves_autograd_on(monkeypatch):
    def interrupted_exit(*_):
        raise KeyboardInterrupt

    model = A2CVariant("MlpPolicy", "CartPole-v1", engine="torch")
    monkeypatch.setattr(th.no_grad, "__exit__", interrupted_exit)
    with pytest.raises(KeyboardInterrupt):
        model.learn(5)
    assert th.is_grad_enabled()


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_the_torch_engine_trains_the_same_under_no_grad(policy):
    expected = A2CVariant(policy, "CartPole-v1", engine="torch", seed=0).learn(20)
    with th.no_grad():
        model = A2CVariant(policy, "CartPole-v1", engine="torch", seed=0).learn(20)
    th.testing.assert_close(model.policy.state_dict(), expected.policy.state_dict())
