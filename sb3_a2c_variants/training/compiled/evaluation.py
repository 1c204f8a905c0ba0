"""Episodes for a score, in compiled code: a rollout of whole episodes from which nothing is learnt."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.engines import EngineSelector
from sb3_a2c_variants.engines.noise import Noise, TorchNoise
from sb3_a2c_variants.engines.numba.engine import NumbaEngine
from sb3_a2c_variants.envs import CompiledVecEnv
from sb3_a2c_variants.envs.stepping import Stepper
from sb3_a2c_variants.training.compiled.rollout import CompiledRollout


class _NoNoise(TorchNoise):
    """A Gaussian's mean, and the likeliest discrete action."""

    def for_steps(self, steps: int, count: int, normal: bool) -> np.ndarray:
        return np.zeros((steps, count if normal else 0))


def episode_returns(
    engines: EngineSelector, env: VecEnv, count: int, seed: int, longest: int, masking: bool, deterministic: bool
) -> list[float] | None:
    """
    The return of one episode in each of the first ``count`` copies, with the actions that ``predict`` would take.

    ``None`` if they must be played step by step. So they must if there is no action, or no end: that path says why.
    """
    if type(env) is not CompiledVecEnv or Stepper(env, str).compiled_env is None:
        return None
    engine: Any = engines.current()
    if not (isinstance(engine, NumbaEngine) and engine.is_composable):
        return None
    env.seed(seed)
    position: Any = env.reset(), np.ones(env.num_envs)
    rollout = CompiledRollout(env, engine, None, masking, window=count)
    noise: Noise = _NoNoise() if deterministic else TorchNoise()
    start, steps, returns, lengths = noise.mark(), 0, [0.0] * count, np.arange(env.num_envs) // count
    batch = env.batch
    try:
        while steps < longest and not lengths.all() and rollout.run(batch.copies, position, noise, 0.0, lengths):
            for total, _, index in rollout.episodes():
                returns[int(index)] = total
            steps, position = steps + rollout.steps_taken, rollout.position()
    except Exception as error:
        raise batch.explained(error) from None
    if lengths.all() and steps <= longest:
        return returns
    noise.rewind(start)
    return None
