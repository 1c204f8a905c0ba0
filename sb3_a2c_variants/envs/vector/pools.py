"""The compiled thread pools of ale-py and envpool. Neither package is imported here."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from threadpoolctl import ThreadpoolController

from sb3_a2c_variants.common.system import usable_cores
from sb3_a2c_variants.compat.envpool import reseeded
from sb3_a2c_variants.envs.vector.infos import Info
from sb3_a2c_variants.envs.vector.source import Source

# Random play loses a life well within this in the games that have several.
LIFE_PROBE_STEPS = 1000
OMP_PAUSE_SOFT = 1
ALE_FORM = 'gymnasium.make_vec("ale_py:ALE/Pong-v5", n)'


def _comes_from(env: object, module: str) -> bool:
    return any(cls.__module__ == module for cls in type(env).__mro__)


@cache
def _openmp_pauses() -> list[Callable[[int], int]]:
    libraries = ThreadpoolController().select(user_api="openmp").lib_controllers
    return [each.dynlib.omp_pause_resource_all for each in libraries if hasattr(each.dynlib, "omp_pause_resource_all")]


class PoolSource(Source, ABC):
    """What the two pools have in common."""

    trusted = True

    def __init__(self, env: VectorEnv, batch_size: int, is_atari: bool) -> None:
        if batch_size != env.num_envs:
            raise ValueError(
                f"batch_size={batch_size} steps only some of the {env.num_envs} environments at a time, but a rollout "
                "needs a step from each. Leave batch_size out."
            )
        super().__init__(env)
        self._is_atari = is_atari
        self._needs_every_core = is_atari and env.num_envs >= usable_cores()
        self._may_owe_a_reply = False

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        # After Ctrl-C between a command and its reply, envpool would stay a step behind, and ale-py would hang.
        if self._may_owe_a_reply:
            self.env = self._new_pool()
        self._may_owe_a_reply = True
        result = super().reset(seed=seed, options=options)
        self._may_owe_a_reply = False
        return result

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, Info]:
        if self._needs_every_core:
            # After a convolution, torch's threads spin for milliseconds on the cores that the emulators need.
            for pause in _openmp_pauses():
                pause(OMP_PAUSE_SOFT)
        self._may_owe_a_reply = True
        step = super().step(actions)
        self._may_owe_a_reply = False
        return step

    @abstractmethod
    def _new_pool(self) -> VectorEnv:
        """Another with the same settings."""

    def _pool_seed(self, seed: int) -> int:
        """Environment i gets seed + i in 32 signed bits; SB3's seeds are unsigned."""
        return seed % (2**31 - self.num_envs)


class AleSource(PoolSource):
    """ale-py's ``AtariVectorEnv``."""

    @staticmethod
    def fits(env: object) -> bool:
        return _comes_from(env, "ale_py.vector_env")

    def __init__(self, env: Any) -> None:
        super().__init__(env, env.batch_size, is_atari=True)
        if env.spec is None:
            warnings.warn(
                "Unless it was given reward_clipping=False, this AtariVectorEnv keeps the real rewards to itself, and "
                f"episode returns will not be game scores. They always are with {ALE_FORM}.",
                stacklevel=4,
            )
        # A pool that clips would hide the real rewards, so we make one that does not, and clip here.
        self._clips = env.spec is not None and env.spec.kwargs.get("reward_clipping", True)
        if self._clips:
            self.env = self._new_pool()
        if not self.same_step and self._plays_on_after_done():
            raise ValueError(
                "With life_loss_info=True, ale-py ends an episode in mid-game, where a reset would begin a new "
                'game. Add autoreset_mode="SameStep".'
            )

    def _new_pool(self) -> VectorEnv:
        if self.env.spec is None:
            raise RuntimeError(
                "The AtariVectorEnv was interrupted and cannot go on. The model is whole: give it new environments "
                f"with set_env(). Those from {ALE_FORM} are replaced without that."
            )
        return gymnasium.make_vec(self.env.spec, reward_clipping=False)

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, Info]:
        observations, rewards, terminated, truncated, infos = super().step(actions)
        return observations, np.sign(rewards) if self._clips else rewards, terminated, truncated, infos

    def _plays_on_after_done(self) -> bool:
        """Whether ``life_loss_info`` is on. The pool does not tell its settings, so lose a life and look."""
        _, infos = self.env.reset()
        lives = infos["lives"]
        if lives.max() <= 1:
            return False
        for _ in range(LIFE_PROBE_STEPS):
            _, _, terminated, _, infos = self.env.step(self.action_space.sample())
            if (lost := infos["lives"] < lives).any():
                break
        after = self.env.step(self.action_space.sample())[-1]
        return bool((lost & terminated & (self._game_starts(after) == self._game_starts(infos))).any())

    @staticmethod
    def _game_starts(infos: Info) -> np.ndarray:
        return infos["frame_number"] - infos["episode_frame_number"]

    def reset_all(self, seed: int | None, options: Info | None) -> tuple[Any, Info]:
        observations, infos = super().reset_all(seed and self._pool_seed(seed), options)
        self._games = self._game_starts(infos)
        return observations, infos

    def end_episode(self, index: int, info: Info) -> Info | None:
        if self.same_step:
            game = self._game_starts(info)
            if game == self._games[index]:
                return None
            self._games[index] = game
        return super().end_episode(index, info)


class EnvpoolSource(PoolSource):
    """A pool from ``envpool.make_gymnasium``."""

    @staticmethod
    def fits(env: object) -> bool:
        return _comes_from(env, "envpool.python.envpool")

    def __init__(self, env: Any) -> None:
        config = env.config
        if not isinstance(env, VectorEnv):
            raise TypeError("This pool does not have Gymnasium's vector interface. Use envpool.make_gymnasium(...).")
        super().__init__(env, config["batch_size"], is_atari="reward_clip" in config)
        if config["max_num_players"] != 1:
            raise ValueError("This pool has several players in each environment. Choose a task with one player.")
        self._episodic_life = config.get("episodic_life", False)

    def reset_all(self, seed: int | None, options: Info | None) -> tuple[Any, Info]:
        if seed is not None:
            self.env = reseeded(self.env, self._pool_seed(seed))
        self._observations, self._infos = super().reset_all(None, options)
        return self._observations, self._infos

    def _new_pool(self) -> VectorEnv:
        # The same seed would replay the run's first episodes.
        return reseeded(self.env, self._pool_seed(self.env.config["seed"] + self.num_envs * (1 + self._steps)))

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, Info]:
        step = super().step(actions)
        self._observations, _, _, self._truncated, self._infos = step
        return step

    def raw_rewards(self, rewards: np.ndarray, infos: Info) -> np.ndarray:
        return infos["reward"] if self._is_atari else rewards

    def end_episode(self, index: int, info: Info) -> Info | None:
        if self._episodic_life and not info["terminated"] and not self._truncated[index]:
            return None
        return super().end_episode(index, info)

    def restart(self, mask: np.ndarray) -> tuple[Any, Info]:
        (finished,) = mask.nonzero()
        if self._episodic_life:
            # `reset` would begin a new game. The pool's own reset, which ignores the action, goes to the next life.
            observations, *_, infos = self.env.step(np.zeros_like(finished), finished)
        else:
            observations, infos = self.env.reset(finished.astype(np.int32))
        # The pool answers only for the environments that it was asked about.
        rows = infos["env_id"]
        return _with_rows(self._observations, rows, observations), _with_rows(self._infos, rows, infos)

    def render(self) -> Any:
        return self.env.render(self.env.all_env_ids if self.render_mode == "rgb_array" else None)


def _with_rows(batch: Any, rows: np.ndarray, values: Any) -> Any:
    if isinstance(values, dict):
        return {key: _with_rows(batch[key], rows, value) for key, value in values.items()}
    batch = batch.copy()
    batch[rows] = values
    return batch
