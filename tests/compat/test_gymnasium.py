import gymnasium as gym

from sb3_a2c_variants.compat.gymnasium import has_sutton_barto_reward, time_limit_of


def test_the_private_attributes_hold_the_arguments():
    env = gym.make("CartPole-v1", max_episode_steps=7, sutton_barto_reward=True)
    assert time_limit_of(env) == 7
    assert has_sutton_barto_reward(env.unwrapped) and not has_sutton_barto_reward(gym.make("CartPole-v1").unwrapped)
