"""The insides of Gymnasium's wrappers and environments."""

from typing import Any

from gymnasium.wrappers import TimeLimit


def time_limit_of(wrapper: TimeLimit) -> int:
    """Its ``spec`` tells this only for an environment from ``gymnasium.make``."""
    return wrapper._max_episode_steps


def has_sutton_barto_reward(cart_pole: Any) -> bool:
    return bool(cart_pole._sutton_barto_reward)
