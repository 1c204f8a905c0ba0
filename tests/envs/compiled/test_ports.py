"""The built-in environments against Gymnasium's."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_a2c_variants.envs import CompiledVecEnv
from tests.envs.compiled.simulators import assert_same_steps, compiled, plain

ACROBOT = [4, 4, 13, 29]
# The arguments, attributes to set, and a box of states that reaches past every limit and goal.
CLASSIC = [
    ("CartPole-v1", {}, {}, [2.6, 3, 0.25, 3]),
    ("CartPole-v1", {"sutton_barto_reward": True}, {"gravity": 4.0, "tau": 0.05}, [2.6, 3, 0.25, 3]),
    ("CartPole-v1", {}, {"kinematics_integrator": "semi-implicit"}, [2.6, 3, 0.25, 3]),
    ("Acrobot-v1", {}, {}, ACROBOT),
    ("Acrobot-v1", {}, {"torque_noise_max": 0.5, "LINK_MASS_2": 1.5, "LINK_LENGTH_1": 0.8}, ACROBOT),
    ("MountainCar-v0", {"goal_velocity": 0.02}, {}, [1.25, 0.08]),
    ("MountainCarContinuous-v0", {}, {}, [1.25, 0.08]),
    ("Pendulum-v1", {"g": 7.0}, {"m": 1.5, "l": 0.7}, [10, 9]),
]


@pytest.mark.parametrize(("env_id", "arguments", "attributes", "box"), CLASSIC)
def test_from_the_same_state_and_action_a_step_is_gymnasiums(env_id, arguments, attributes, box):
    ours, theirs, rng = compiled(env_id, 1, **arguments), plain(env_id, 1, **arguments), np.random.default_rng(0)
    port, original = ours.envs[0], theirs.envs[0].unwrapped
    for name, value in attributes.items():
        setattr(port, name, value)
        setattr(original, name, value)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)

    def anywhere():
        original.state = port.state[:] = rng.uniform(-np.array(box), box)
        space = original.action_space
        return rng.uniform(-3, 3, (1, 1)).astype(np.float32) if space.shape else rng.integers(space.n, size=1)

    terminations, truncations = assert_same_steps(ours, theirs, 1000, tolerance=2e-6, choose=anywhere)
    assert truncations == 5 if env_id == "Pendulum-v1" else terminations > 20


@pytest.mark.parametrize(
    ("env_id", "arguments"),
    [
        ("CartPole-v0", {}),
        ("MountainCar-v0", {}),
        ("FrozenLake-v1", {"map_name": "8x8"}),
        ("FrozenLake-v1", {"is_slippery": False, "max_episode_steps": 5}),
        ("CliffWalkingSlippery-v1", {"max_episode_steps": 60}),
        ("Taxi-v4", {"is_rainy": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_one_seed_gives_gymnasiums_episodes(env_id, arguments):
    ours, theirs = compiled(env_id, 2, **arguments), plain(env_id, 2, **arguments)
    assert sum(assert_same_steps(ours, theirs, 450, tolerance=1e-6)) >= 4


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_a_port_is_drawn_as_the_original_is(env_id):
    ours, theirs = (make(env_id, 1, render_mode="rgb_array") for make in (compiled, plain))
    ours.reset(), theirs.reset()
    np.testing.assert_array_equal(ours.render(), theirs.render())


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("Blackjack-v1", {}, "BlackjackEnv is not a CompiledEnv, and has no built-in port"),
        ("Taxi-v4", {"env_kwargs": {"fickle_passenger": True}}, "fickle passenger"),
        (type("Mine", (gym.envs.classic_control.CartPoleEnv,), {}), {}, "Mine is not a CompiledEnv"),
        ("CartPole-v1", {"wrapper_class": gym.wrappers.NormalizeReward}, "skip the wrapper NormalizeReward"),
    ],
)
def test_what_a_port_would_get_wrong_is_refused(env, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_vec_env(env, vec_env_cls=CompiledVecEnv, **arguments)


def test_a_monitors_file_is_not_left_empty(tmp_path):
    with pytest.raises(ValueError, match="VecMonitor"):
        make_vec_env("CartPole-v1", monitor_dir=str(tmp_path), vec_env_cls=CompiledVecEnv)
