"""Greedy episodes in compiled code: a rollout without noise, from which nothing is learnt."""

from contextlib import suppress
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.engines import EngineSelector
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.engines.numba.engine import NumbaEngine
from sb3_a2c_variants.envs import CompiledVecEnv
from sb3_a2c_variants.envs.stepping import Stepper
from sb3_a2c_variants.training.compiled.rollout import CompiledRollout

STEPS_AT_A_TIME = 50


class _NoNoise(Noise):
    """A Gaussian's mean, and the likeliest discrete action."""

    def __init__(self) -> None:
        pass

    def for_steps(self, steps: int, count: int, normal: bool) -> np.ndarray:
        return np.zeros((steps, count if normal else 0))


def greedy_returns(engines: EngineSelector, env: VecEnv, masking: bool, seed: int, longest: int) -> list[float] | None:
    """
    The return of one episode in each copy, the first of which has this seed.

    ``None`` if they must be played step by step. So they must after any fault, which that path then reports.
    """
    if type(env) is not CompiledVecEnv or Stepper(env, str).compiled_env is None:
        return None
    engine: Any = engines.current()
    if not (isinstance(engine, NumbaEngine) and engine.is_composable):
        return None
    env.seed(seed)
    position: Any = env.reset(), np.ones(env.num_envs)
    rollout = CompiledRollout(env, engine, STEPS_AT_A_TIME, masking, window=STEPS_AT_A_TIME * env.num_envs)
    returns: dict[int, float] = {}
    with suppress(Exception):
        for _ in range(longest // STEPS_AT_A_TIME):
            if not rollout.run(env.batch.copies, position, _NoNoise(), gamma=0.0):
                break
            for total, _, index in rollout.episodes():
                returns.setdefault(int(index), total)
            if len(returns) == env.num_envs:
                return [returns[index] for index in range(env.num_envs)]
            position = rollout.tables.observations[-1], rollout.tables.episode_starts[-1]
    return None
