"""Every space trains or is refused with a remedy, and so is everything that ``predict`` is given."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecTransposeImage

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.common.errors import EnvironmentFault
from sb3_a2c_variants.common.spaces import refuse_unsupported, refuse_unusable_keys
from tests.long_runs import learned, small_model
from tests.toy_envs import IMAGE, Diary, diaries

BOX, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
GRID = spaces.MultiDiscrete([[2, 3], [2, 2]])


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (GRID, CHOICE, "observation_space is MultiDiscrete(?s:.*)FlattenObservation"),
        (spaces.Tuple([BOX, CHOICE]), CHOICE, "is Tuple.*FlattenObservation"),
        (spaces.Dict(x=spaces.Dict(y=BOX)), CHOICE, "key 'x' is Dict.*FlattenObservation"),
        (spaces.Dict(view=BOX, mission=spaces.Text(9)), CHOICE, "key 'mission' is Text.*FilterObservation"),
        (spaces.Dict(), CHOICE, "is Dict.*TransformObservation"),
        (spaces.Sequence(BOX), CHOICE, "is Sequence.*TransformObservation"),
        (spaces.Graph(BOX, None), CHOICE, "is Graph.*TransformObservation"),
        (spaces.OneOf([BOX, CHOICE]), CHOICE, "is OneOf.*TransformObservation"),
        ((2,), CHOICE, "gymnasium.spaces"),
        (BOX, GRID, "action_space is MultiDiscrete(?s:.*)TransformAction"),
        (BOX, spaces.MultiBinary([2, 3]), r"Use MultiBinary\(6\)"),
        (BOX, spaces.MultiDiscrete([100, 100], np.int8), "Leave out its dtype"),
        (BOX, spaces.Box(0, np.inf, (1,)), "finite bounds"),
        (BOX, spaces.Dict(x=BOX), "action_space is Dict.*TransformAction"),
        (BOX, spaces.Tuple([BOX]), "action_space is Tuple"),
        (BOX, spaces.Text(3), "action_space is Text"),
    ],
)
def test_a_space_that_no_policy_takes_is_named_with_a_remedy(observations, actions, message):
    with pytest.raises(ValueError, match=message):
        refuse_unsupported(observations, actions)


def test_so_are_images_with_their_channels_at_different_ends():
    env = gym.Env()
    shapes = {"front": (3, 36, 36), "rear": (36, 36, 3)}
    env.observation_space = spaces.Dict({key: spaces.Box(0, 255, shape, np.uint8) for key, shape in shapes.items()})
    env.action_space = CHOICE
    with pytest.raises(ValueError, match=r"'front'.*channels first.*'rear'.*np\.moveaxis"):
        A2CVariant("MultiInputPolicy", env)
    as_they_are = VecTransposeImage(DummyVecEnv([lambda: env]), skip=True)  # For an extractor of the user's.
    assert A2CVariant.wrap_env(as_they_are) is as_they_are


@pytest.mark.parametrize("key", ["arm.angle", "", "type", "values", 3])
def test_so_is_a_key_that_torch_refuses(key):
    with pytest.raises((KeyError, TypeError)):
        th.nn.ModuleDict({key: th.nn.Flatten()})
    with pytest.raises(ValueError, match=f"key {key!r}.*Rename it"):
        refuse_unusable_keys(spaces.Dict({key: BOX}))


ODD_OBSERVATIONS = [
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 1, (2,), bool),
    spaces.Box(-1, 1, (2,), np.float16),
    spaces.Box(0, 9, (1, 2, 1, 2), np.uint64),
    spaces.Box(-np.inf, np.inf, (1,)),
    spaces.Discrete(1),
    spaces.Discrete(200, dtype=np.uint8),
    spaces.MultiDiscrete([100, 100], np.int8),
    spaces.MultiDiscrete([3]),
    spaces.MultiBinary([2, 3]),
    spaces.Dict(x=spaces.Box(-1, 1, ()), y=spaces.MultiBinary([2, 2])),
]
ODD_ACTIONS = [
    spaces.Box(-1, 1, ()),
    spaces.Box(-1, 1, (2, 3)),
    spaces.Box(-3, 3, (2,), np.int32),
    spaces.Box(-1, 1, (2,), np.float64),
    spaces.Box(1, 1, (1,)),
    spaces.Discrete(1),
    spaces.Discrete(3, dtype=np.int8),
    spaces.MultiDiscrete([1]),
    spaces.MultiBinary(1),
]


@pytest.mark.parametrize(
    ("observations", "actions"),
    [(each, CHOICE) for each in ODD_OBSERVATIONS] + [(BOX, each) for each in ODD_ACTIONS],
    ids=str,
)
def test_every_other_space_trains_alike_on_both_engines(observations, actions):
    refuse_unsupported(observations, actions)
    policy = "MultiInputPolicy" if isinstance(observations, spaces.Dict) else "MlpPolicy"
    models = [small_model(Diary(observations, actions), policy=policy, engine=each) for each in ("numba", "torch")]
    np.testing.assert_allclose(*(learned(model.learn(15)) for model in models), atol=1e-4)
    for model in models:
        assert model.predict(observations.sample())[0].shape == actions.shape


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e60])
@pytest.mark.parametrize("observations", ["vector", "discrete", "dict"])
def test_predict_refuses_a_number_that_is_not_finite(engine, observations, bad):
    policy = "MultiInputPolicy" if observations == "dict" else "MlpPolicy"
    model = small_model(diaries(observations=observations), policy=policy, engine=engine)
    given = {"vector": [[0, 0, 0], [0, bad, 0]], "discrete": bad, "dict": {"a": 0, "m": [0, 1], "z": [0, bad]}}
    with pytest.raises(EnvironmentFault, match=r"given to predict\(\) holds a NaN or an infinity"):
        model.predict(given[observations])


@pytest.mark.parametrize(
    ("observations", "given", "message"),
    [
        ("vector", np.zeros(4), r"has shape \(4,\).*of shape \(3,\)"),
        ("vector", np.zeros((1, 1, 3)), "has shape"),
        ("vector", None, "is None"),
        ("vector", {"x": 1}, "not an array of numbers"),
        ("vector", th.zeros(3, requires_grad=True), "detach"),
        ("vector", (np.zeros(3), {}), "Pass the observation alone"),
        ("dict", ({}, {}), "Pass the observation alone"),
        ("dict", {"a": 0, "m": [0, 1]}, "has no key 'z'"),
        ("dict", np.zeros(3), "must be a dictionary"),
        (IMAGE, np.zeros((36, 36)), r"of shape \(1, 36, 36\)"),
    ],
)
def test_predict_names_what_is_wrong_with_an_observation(observations, given, message):
    model = small_model(Diary(observations), policy="MultiInputPolicy" if observations == "dict" else "MlpPolicy")
    with pytest.raises(ValueError, match=message):
        model.predict(given)
