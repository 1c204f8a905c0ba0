"""What ``VecNormalize`` does to a step, in compiled calls. Its own code takes longer than most environments do."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants.common.kernels import lean_kernel
from sb3_a2c_variants.common.spaces import Observations
from sb3_a2c_variants.envs.checks import Step

NUMBER = (float, int)


class NormalizeShortcut:
    """It works in float64. SB3 squares observations in their own type, where 1e20 overflows."""

    def __init__(self, env: VecNormalize) -> None:
        self._env: Any = env

    def step(self, step: Step) -> Step:
        env = self._env
        observations, rewards, dones, infos = step
        env.old_reward = rewards
        observations = self._normalized(observations)
        if env.training:
            env.returns = env.returns * env.gamma + rewards
            _update(env.ret_rms, env.returns)
        scaled = _scaled(rewards, env.ret_rms, False, env.epsilon, env.clip_reward) if env.norm_reward else None
        for index in dones.nonzero()[0].tolist():
            env.returns[index] = 0
            if "terminal_observation" in (info := infos[index]):
                info["terminal_observation"] = env.normalize_obs(info["terminal_observation"])
        return observations, env.normalize_reward(rewards) if scaled is None else scaled, dones, infos

    def reset(self, observations: Observations) -> Observations:
        self._env.returns = np.zeros(self._env.num_envs)
        return self._normalized(observations)

    def _normalized(self, observations: Observations) -> Observations:
        env, scaled = self._env, None
        env.old_obs = observations
        if env.norm_obs and isinstance(observations, dict):
            if env.training:
                for key, statistics in env.obs_rms.items():
                    _update(statistics, observations[key])
        elif env.norm_obs:
            if env.training:
                _update(env.obs_rms, observations)
            scaled = _scaled(observations, env.obs_rms, True, env.epsilon, env.clip_obs)
        return env.normalize_obs(observations) if scaled is None else scaled


def _update(statistics: RunningMeanStd, batch: np.ndarray) -> None:
    # New arrays, as SB3 makes them: whoever kept the old ones must not see them change.
    mean, var = np.array(statistics.mean, float, order="C"), np.array(statistics.var, float, order="C")
    batch = np.ascontiguousarray(batch, float)
    if mean.shape == var.shape == batch.shape[1:]:
        _add_batch(mean.ravel(), var.ravel(), float(statistics.count), batch.reshape(len(batch), -1))
        statistics.mean, statistics.var, statistics.count = mean[()], var[()], statistics.count + len(batch)
    else:
        statistics.update(batch)


def _scaled(batch: np.ndarray, statistics: RunningMeanStd, centre: bool, epsilon: Any, clip: Any) -> np.ndarray | None:
    """``None`` where NumPy's broadcasting is needed, as for an array of limits."""
    mean, var = np.asarray(statistics.mean, float), np.asarray(statistics.var, float)
    if not (mean.shape == var.shape == batch.shape[1:] and isinstance(epsilon, NUMBER) and isinstance(clip, NUMBER)):
        return None
    rows, out = np.ascontiguousarray(batch, float).reshape(len(batch), -1), np.empty(batch.shape, np.float32)
    _scale(rows, mean.ravel(), var.ravel(), centre, float(epsilon), float(clip), out.ravel())
    return out


@lean_kernel
def _add_batch(mean: np.ndarray, var: np.ndarray, count: float, batch: np.ndarray) -> None:
    """Welford's update, a row at a time."""
    assert len(mean) == len(var) == batch.shape[1]
    for row in range(len(batch)):
        share = 1 / (count + row + 1)
        for j in range(len(mean)):
            gap = batch[row, j] - mean[j]
            mean[j] += share * gap
            var[j] = (1 - share) * (var[j] + share * gap * gap)


@lean_kernel
def _scale(
    batch: np.ndarray, mean: np.ndarray, var: np.ndarray, centre: bool, epsilon: float, clip: float, out: np.ndarray
) -> None:
    assert len(mean) == len(var) == batch.shape[1]
    for row in range(len(batch)):
        for j in range(len(mean)):
            scaled = (batch[row, j] - (mean[j] if centre else 0.0)) / math.sqrt(var[j] + epsilon)
            out[row * len(mean) + j] = min(max(scaled, -clip), clip)
