"""Legal input on which stock goes wrong. Most tests train beside a twin that is the same problem, said plainly."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_a2c_variants.common.spaces import map_parts
from tests.long_runs import OwnForward, learned, small_model
from tests.toy_envs import Diary, copies, diaries


class IntWidth(FlattenExtractor):
    """For MultiDiscrete observations, SB3 gives the width as a NumPy integer, which torch's LSTM refuses."""

    @property
    def features_dim(self):
        return int(super().features_dim)


POLICIES = {
    "numba": {"engine": "numba"},
    "torch": {"engine": "torch"},
    "masks": {"use_masking": True},
    "LSTM": {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 4, "features_extractor_class": IntWidth}},
    "own forward": {"policy": OwnForward},
}
STARTS = {"discrete": -2, "multi_discrete": np.array([5, -1])}
PLAIN = {"discrete": spaces.Discrete(4), "multi_discrete": spaces.MultiDiscrete([3, 4])}


def assert_same_training(env, twin, **settings):
    models = [small_model(each, stop_gradient=False, **settings).learn(60) for each in (env, twin)]
    np.testing.assert_array_equal(*map(learned, models))
    env.close(), twin.close()
    return models


def moved(space, start):
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(space.n, start=start)
    return spaces.MultiDiscrete(space.nvec, start=start)


class Shifted(gym.Wrapper):
    def __init__(self, kind):
        super().__init__(Diary(PLAIN[kind], PLAIN[kind]))
        self.start = STARTS[kind]
        self.observation_space = self.action_space = moved(PLAIN[kind], self.start)

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        return observation + self.start, info

    def step(self, action):
        assert action in self.action_space
        observation, *rest = super().step(action - self.start)
        return observation + self.start, *rest


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", STARTS)
def test_spaces_with_a_start_train_and_predict_as_those_without(kind, policy):
    plain = diaries(observations=PLAIN[kind], actions=PLAIN[kind])
    model, twin = assert_same_training(copies(lambda: Shifted(kind), 3), plain, **POLICIES[policy])
    batch = np.array([twin.observation_space.sample() for _ in range(20)])
    for observation in (batch, batch[0]):
        for deterministic in (True, False):
            th.manual_seed(0)
            action = model.predict(observation + STARTS[kind], deterministic=deterministic)[0]
            th.manual_seed(0)
            expected = twin.predict(observation, deterministic=deterministic)[0] + STARTS[kind]
            np.testing.assert_array_equal(action, expected, strict=True)


@pytest.mark.parametrize("kind", STARTS)
def test_a_start_inside_a_dict(engine, kind):
    def in_dict(env):
        return gym.wrappers.TransformObservation(env, lambda x: {"x": x}, spaces.Dict(x=env.observation_space))

    envs = [copies(lambda: in_dict(Shifted(kind)), 3), copies(lambda: in_dict(Diary(PLAIN[kind], PLAIN[kind])), 3)]
    assert_same_training(*envs, policy="MultiInputPolicy", engine=engine)


class Thrifty(Diary):
    """It returns the same arrays, and the same info, at every step."""

    arrays, info = None, {}

    def _into_arrays(self, observation):
        self.arrays = observation if self.arrays is None else self.arrays
        map_parts(lambda array, new: np.copyto(array, new) if np.ndim(array) else None, self.arrays, observation)
        return self.arrays

    def reset(self, **kwargs):
        return self._into_arrays(super().reset(**kwargs)[0]), {}

    def step(self, action):
        observation, *rest, _ = super().step(action)
        return self._into_arrays(observation), *rest, self.info


class OwnDummy(DummyVecEnv):
    def step_wait(self):
        return super().step_wait()


STACKS = {
    "dummy": lambda make: DummyVecEnv([make] * 2),
    "subclass": lambda make: OwnDummy([make] * 2),
    "wrapped": lambda make: VecFrameStack(VecNormalize(DummyVecEnv([lambda: Monitor(make())] * 2)), 2),
    "processes": lambda make: SubprocVecEnv([make] * 2, start_method="fork"),
    "monitored processes": lambda make: SubprocVecEnv([lambda: Monitor(make())] * 2, start_method="fork"),
    "vector": lambda make: gym.vector.SyncVectorEnv([make] * 2, copy=False),
    "same-step vector": lambda make: gym.vector.SyncVectorEnv([make] * 2, autoreset_mode="SameStep"),
}


@pytest.mark.parametrize("stack", STACKS)
def test_a_reused_observation_array_does_not_spoil_the_bootstrap(engine, stack):
    assert_same_training(STACKS[stack](Thrifty), STACKS[stack](Diary), engine=engine)


@pytest.mark.parametrize("stack", ["dummy", "processes"])
def test_nor_do_reused_arrays_in_a_dict(stack):
    space = spaces.Dict(x=spaces.Box(-1, 1, (2,)), y=spaces.Box(-1, 1, (3,)))
    envs = [STACKS[stack](lambda kind=kind: kind(space)) for kind in (Thrifty, Diary)]
    assert_same_training(*envs, policy="MultiInputPolicy")


class ThriftyBatches(VecEnvWrapper):
    """A ``VecEnv`` that writes each step into the arrays of the one before, as simulators of many worlds do."""

    arrays = None

    def reset(self):
        self.arrays = self.venv.reset(), np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        return self.arrays[0]

    def step_wait(self):
        *arrays, infos = self.venv.step_wait()
        for array, new in zip(self.arrays, arrays, strict=True):
            array[:] = new
        return *self.arrays, infos


@pytest.mark.parametrize("full_episodes", [False, True])
def test_nor_does_a_vec_env_that_reuses_its_arrays(engine, full_episodes):
    assert_same_training(ThriftyBatches(diaries()), diaries(), engine=engine, full_episodes=full_episodes)


@pytest.mark.parametrize("stack", ["dummy", "subclass", "processes", "vector"])
@pytest.mark.parametrize("kind", [int, np.uint8, bool])
def test_integer_rewards_do_not_truncate_the_bootstrap(engine, stack, kind):
    def paying(kind):
        return STACKS[stack](lambda: gym.wrappers.TransformReward(Diary(), lambda reward: kind(reward > 0)))

    assert_same_training(paying(kind), paying(float), engine=engine)


def test_one_sample_is_not_normalized(engine):
    models = [small_model(diaries(1), n_steps=1, normalize_advantage=each, engine=engine) for each in (True, False)]
    np.testing.assert_array_equal(*(learned(model.learn(20)) for model in models))


@pytest.mark.parametrize("actions", ["discrete", "multi_discrete", "multi_binary"])
@pytest.mark.parametrize("size", [1e4, 3e38])
@pytest.mark.parametrize("use_masking", [False, True])
def test_huge_logits_give_a_certain_choice(engine, actions, size, use_masking):
    model = small_model(diaries(actions=actions), ent_coef=0.1, use_masking=use_masking, engine=engine)
    bias = model.policy.action_net.bias.data
    bias[:] = th.linspace(-1, 0.9, len(bias)) * size
    model.learn(30)
    logged = model.logger.name_to_value
    assert (logged["train/entropy"], logged["train/policy_loss"]) == (0, 0)
    assert np.isfinite(learned(model)).all()


@pytest.mark.parametrize(
    ("use_rms_prop", "given", "kind", "others"),
    [
        (True, {"alpha": 0.5, "weight_decay": 0.1}, th.optim.RMSprop, {"eps": 1e-5}),
        (True, {"eps": 0.1}, th.optim.RMSprop, {"alpha": 0.99}),
        (False, {"betas": (0.5, 0.6), "eps": 0.1}, th.optim.Adam, {}),
    ],
)
def test_optimizer_kwargs_count_without_optimizer_class(engine, use_rms_prop, given, kind, others):
    def trained(**policy_kwargs):
        return learned(small_model(use_rms_prop=use_rms_prop, policy_kwargs=policy_kwargs, engine=engine).learn(45))

    with_class = trained(optimizer_class=kind, optimizer_kwargs=given | others)
    np.testing.assert_array_equal(trained(optimizer_kwargs=given), with_class)
    assert not np.array_equal(trained(), with_class)
