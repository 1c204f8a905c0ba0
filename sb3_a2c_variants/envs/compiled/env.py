"""The base class of a compiled environment. By itself it is a Gymnasium environment in plain Python."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from sb3_a2c_variants.common.rules import NONE, whole
from sb3_a2c_variants.envs.compiled.checks import check_observation, check_step, observation_limits, refuse_spaces


class CompiledEnv(gym.Env):
    """
    A simulator whose changing part is one array. Give it the two spaces, ``state_size`` and the methods below.

    As a Gymnasium environment it runs those methods as they are. :class:`CompiledVecEnv` compiles them with Numba,
    together with the methods and functions that they call. They may read the attributes that hold numbers, NumPy
    arrays, tuples or text, and may change nothing but ``state``.
    """

    state_size: int
    """How many numbers the state has."""
    max_episode_steps: int | None = None
    """The time limit, if there is one."""

    edits: ClassVar[int] = 0
    """Counts the assignments to all instances, so that a batch can tell at a glance whether it must read them again."""

    def reset_state(self, state: np.ndarray, rng: np.random.Generator) -> None:
        """Begin an episode by writing into ``state``, a float64 array that holds zeros."""

    def step_state(self, state: np.ndarray, action: Any, rng: np.random.Generator) -> tuple[Any, ...]:
        """Change ``state`` in place. Return ``reward, terminated``, or ``reward, terminated, truncated``."""
        raise NotImplementedError

    def observe(self, state: np.ndarray) -> Any:
        """The observation, as a number, a tuple, a list or an array. By default it is the state."""
        return state

    def allowed_actions(self, state: np.ndarray) -> Any:
        """Optional, for ``use_masking=True``: a boolean for each action. It becomes ``action_masks()``."""
        return ()

    # Gymnasium's interface

    @cached_property
    def state(self) -> np.ndarray:
        """The present state. A batch works on this very array, so ``render()`` can read it."""
        return np.zeros(self.state_size)

    @cached_property
    def episode_totals(self) -> np.ndarray:
        """The return and the length of the episode so far."""
        return np.zeros(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise ValueError(f"{type(self).__name__}.reset() takes no options. Set an attribute that it reads instead.")
        prepare(self)
        super().reset(seed=seed)
        self.state[:] = self.episode_totals[:] = 0
        if self.reset_state(self.state, self.np_random) is not None:  # type: ignore[func-returns-value]
            raise ValueError("reset_state() must return nothing. Write into its array, as in state[0] = 1.")
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        space: Any = self.action_space
        action = np.array(action, space.dtype).reshape(space.shape)[()]
        outcome = self.step_state(self.state, action, self.np_random)
        if not (isinstance(outcome, tuple) and len(outcome) in (2, 3)):
            raise ValueError(f"step_state() must return `reward, terminated`, not {outcome!r:.80}.")
        reward, terminated, *truncated = outcome
        check_step(self.state, float(reward))
        self.episode_totals[:] += reward, 1
        is_late = self.max_episode_steps is not None and self.episode_totals[1] >= self.max_episode_steps
        return self._observation(), float(reward), bool(terminated), bool(is_late or any(truncated)), {}

    @property
    def action_masks(self) -> Callable[[], np.ndarray]:
        """The method that sb3-contrib and ``use_masking`` look for. It exists if ``allowed_actions`` is defined."""
        if type(self).allowed_actions is CompiledEnv.allowed_actions:
            raise AttributeError(f"{type(self).__name__} has no action_masks(). Define allowed_actions(self, state).")
        return lambda: np.array(self.allowed_actions(self.state), bool).ravel()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        CompiledEnv.edits += 1

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        CompiledEnv.edits += 1

    def _observation(self) -> Any:
        space: Any = self.observation_space
        numbers = np.array(self.observe(self.state), float, order="C").ravel()
        check_observation(numbers, len(numbers), *observation_limits(space))
        observation = numbers.astype(space.dtype).reshape(space.shape)[()]
        if self.render_mode == "human":
            self.render()
        return observation


def prepare(env: CompiledEnv) -> None:
    """Check that the class is complete, and make ``state`` an array that compiled code can work on."""
    name = type(env).__name__
    if missing := [each for each in ("observation_space", "action_space", "state_size") if not hasattr(env, each)]:
        raise ValueError(f"{name} has no {missing[0]}. Set it in the class or in __init__.")
    if type(env).step_state is CompiledEnv.step_state:
        raise ValueError(f"{name} needs a method step_state(self, state, action, rng).")
    whole(1).check(state_size=env.state_size)
    (NONE | whole(1)).check(max_episode_steps=env.max_episode_steps)
    refuse_spaces(env.observation_space, env.action_space)
    fits = np.shape(env.state) == (env.state_size,)
    state = np.require(env.state, float, ["C", "A", "W", "E"]) if fits else np.zeros(env.state_size)
    if state is not env.state:
        env.state = state
