"""
The layer that the adapter puts under a vector environment's wrappers.

There it sees rewards before any wrapper changes them. It also implements ``reset_mask`` for environments that lack it,
so the wrappers above hear of each reset in the usual way.

Checkpoints store the names of these classes and of their attributes.
"""

import time
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import TransformObservation

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.envs.guards import guard_for_good
from sb3_a2c_variants.envs.remote import drop_stale_replies
from sb3_a2c_variants.envs.vector.infos import Info

SAME_STEP_FORM = (
    'gymnasium.make_vec(id, n, vectorization_mode="sync" or "async", vector_kwargs={"autoreset_mode": "SameStep"})'
)


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """The mode of ``env``. ale-py writes its own into ``VectorEnv.metadata``, so that dictionary says nothing."""
    declared = None if env.metadata is VectorEnv.metadata else env.metadata.get("autoreset_mode")
    mode = getattr(env, "autoreset_mode", declared)
    if mode is None:
        raise ValueError(
            f"{type(env).__name__} does not say how it resets finished environments. Give its class a dictionary "
            'of its own: metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}, or SAME_STEP or DISABLED.'
        )
    return AutoresetMode(mode)


class Source(VectorWrapper):
    """Any vector environment that keeps Gymnasium's contract. Subclasses deal with the ways of one library."""

    env: Any
    #: Known to restart only what it is asked to, and never to write into ``infos`` that it has returned.
    trusted = False

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.same_step = autoreset_mode(env) is AutoresetMode.SAME_STEP
        self._created = time.time()
        self._returns = np.zeros(env.num_envs)
        self._steps = 0
        self._first_steps = [0] * env.num_envs

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        if options and "reset_mask" in options:
            return self.restart(options["reset_mask"])
        self._returns[:] = 0
        self._first_steps = [self._steps] * self.num_envs
        return self.reset_all(seed, options)

    def reset_all(self, seed: int | None, options: Info | None) -> tuple[Any, Info]:
        return self.env.reset(seed=seed, options=options)

    def restart(self, mask: np.ndarray) -> tuple[Any, Info]:
        """Begin an episode where ``mask`` is true; return the whole batch."""
        # A dictionary of its own: Gymnasium pops the mask, which would hide it from the wrappers above.
        return self.env.reset(options={"reset_mask": mask})

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, Info]:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        if infos and not self.trusted:
            infos = deepcopy(infos)
        self._returns += self.raw_rewards(rewards, infos)
        self._steps += 1
        return observations, rewards, terminated, truncated, infos

    def raw_rewards(self, rewards: np.ndarray, infos: Info) -> np.ndarray:
        return rewards

    def end_episode(self, index: int, info: Info) -> Info | None:
        """``Monitor``'s record for an environment that is done, or ``None`` if only a life has ended."""
        episode = {
            "r": self._returns.item(index),
            "l": self._steps - self._first_steps[index],
            "t": time.time() - self._created,
        }
        self._returns[index] = 0
        self._first_steps[index] = self._steps
        return episode


class CartPoleSource(Source):
    """Gymnasium's batched CartPole, whose own ``reset`` ignores the mask."""

    trusted = True

    @staticmethod
    def fits(env: VectorEnv) -> bool:
        # A subclass with its own step or reset may have state that `restart` does not know.
        return type(env).step is CartPoleVectorEnv.step and not overridden(env, CartPoleVectorEnv, "reset")

    def restart(self, mask: np.ndarray) -> tuple[Any, Info]:
        env = self.env
        (finished,) = mask.nonzero()
        env.state[:, finished] = env.np_random.uniform(env.low, env.high, (4, len(finished)))
        env.steps[finished] = 0
        env.prev_done[finished] = False
        return env.state.T.astype(np.float32), {}


class SubEnvironments(Source):
    """``SyncVectorEnv`` and ``AsyncVectorEnv``: ordinary environments, each with wrappers and attributes."""

    trusted = True

    def __init__(self, env: SyncVectorEnv | AsyncVectorEnv) -> None:
        super().__init__(env)
        if isinstance(env, SyncVectorEnv):
            if self.same_step:
                # Gymnasium keeps the last observation uncopied while it resets, which may overwrite it.
                env.envs = [TransformObservation(sub_env, deepcopy, None) for sub_env in env.envs]
        elif not env.shared_memory and autoreset_mode(env) is AutoresetMode.NEXT_STEP:
            raise ValueError(
                "With shared_memory=False, AsyncVectorEnv resets a finished environment again after it was reset, "
                f"which would be learnt as a transition. Keep shared_memory=True, or use {SAME_STEP_FORM}."
            )
        else:
            guard_for_good(env)
        self._known_attributes: set[str] = set()
        # Monitor or RecordEpisodeStatistics lies further down still, under reward clipping and episodic lives.
        self._monitored = self.has("get_episode_rewards") or self.has("return_queue")

    def reset_all(self, seed: int | None, options: Info | None) -> tuple[Any, Info]:
        if isinstance(self.env, AsyncVectorEnv):
            drop_stale_replies(self.env)
        return super().reset_all(seed, options)

    def end_episode(self, index: int, info: Info) -> Info | None:
        return info.get("episode") if self._monitored else super().end_episode(index, info)

    def has(self, name: str) -> bool:
        """Ask this before anything else: a missing attribute kills the workers of ``AsyncVectorEnv``."""
        if name not in self._known_attributes and all(self.env.call("has_wrapper_attr", name)):
            self._known_attributes.add(name)
        return name in self._known_attributes

    def get(self, name: str) -> Sequence[Any]:
        # Gymnasium's `get_attr` would call a method rather than return it.
        return self.env.call("get_wrapper_attr", name)
