import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from sb3_contrib.common.wrappers import ActionMasker

from sb3_a2c_variants.envs import VectorEnvAdapter
from tests.envs.vector.test_adapter import MODES, Corridor, Dice, adapted


def masked_dice():
    return ActionMasker(Dice(), lambda env: np.arange(3) == env.time % 3)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", MODES)
def test_masks_belong_to_the_observation_just_returned(mode, kind):
    env = adapted(masked_dice, mode, kind)
    assert is_masking_supported(env)
    env.reset()
    times = np.zeros(3)
    for _ in range(12):
        times = (times + 1) * ~env.step(np.zeros(3, int))[2]
        np.testing.assert_array_equal(get_action_masks(env).argmax(1), times % 3)
    env.close()


def test_masks_of_a_batch_are_split_by_environment():
    class Masked(VectorWrapper):
        def action_masks(self):
            return np.eye(3, 2, dtype=bool)

        def step(self, actions):
            raise AssertionError("No action may be taken without looking at the mask.")

    assert not is_masking_supported(VectorEnvAdapter(Corridor()))
    env = VectorEnvAdapter(Masked(Corridor()))
    np.testing.assert_array_equal(get_action_masks(env), np.eye(3, 2))
    with pytest.raises(ValueError, match="Leave out indices"):
        env.env_method("action_masks", indices=[1])


@pytest.mark.parametrize("form", ["sync", "async", "vector_entry_point"])
def test_attributes_are_read_and_set_and_a_missing_one_does_no_harm(form):
    env = VectorEnvAdapter(gym.make_vec("CartPole-v1", 2, form))
    assert env.has_attr("gravity") and not env.has_attr("wind")
    with pytest.raises(AttributeError, match="wind"):
        env.get_attr("wind")
    with pytest.raises(AttributeError, match="blow"):
        env.env_method("blow")
    env.set_attr("force_mag", 0.0)
    assert env.get_attr("force_mag") == [0, 0] and env.get_attr("force_mag", 1) == [0]
    before = env.reset()
    np.testing.assert_allclose(env.step([1, 1])[0][:, 1], before[:, 1], atol=0.01)
    env.close()


def test_sync_environments_are_reached_one_by_one():
    env = adapted(masked_dice)
    env.reset()
    env.set_attr("time", 2, indices=[1])
    assert env.get_attr("time") == [0, 2, 0]
    assert env.env_method("action_masks", indices=1)[0].tolist() == [False, False, True]
    assert callable(env.get_attr("action_masks")[0])
    assert env.env_is_wrapped(ActionMasker) == [True] * 3
    assert env.env_is_wrapped(gym.wrappers.TimeLimit, 0) == [False]


@pytest.mark.parametrize("form", ["sync", "vector_entry_point"])
def test_frames_are_tiled(form):
    env = VectorEnvAdapter(gym.make_vec("CartPole-v1", 4, form, render_mode="rgb_array"))
    env.reset()
    assert env.render().shape == (800, 1200, 3)
