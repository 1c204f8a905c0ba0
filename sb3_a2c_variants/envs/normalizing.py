"""``VecNormalize``'s step as one compiled call. Its own takes longer than most environments do."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants.common.kernels import lean_kernel
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import map_parts
from sb3_a2c_variants.envs.checks import Step


def is_plain(env: VecNormalize) -> bool:
    """Whether :func:`normalize` does all that this wrapper's own step would."""
    observed = [env.obs_rms] if "obs_rms" in vars(env) else []  # A dictionary of them for a Dict space.
    return (
        type(env) is VecNormalize
        and not overridden(env, type(env))
        and all(type(each) is RunningMeanStd for each in [env.ret_rms, *observed])
    )


def normalize(env: VecNormalize, step: Step) -> Step:
    """Update the wrapper's statistics with the step of the environments under it, and normalise that step."""
    observations, rewards, dones, infos = step
    env.old_obs, env.old_reward = observations, rewards
    if env.norm_obs:
        observations = _scaled(env, env.obs_rms, observations, env.training, True, env.clip_obs)  # type: ignore[arg-type]
    else:  # A wrapper above may edit them in place, and one below may have kept them.
        observations = map_parts(np.copy, observations)
    if env.training:
        env.returns = env.returns * env.gamma + rewards
        _update(env.ret_rms, env.returns.reshape(-1, 1))
    rewards = _scaled(env, env.ret_rms, rewards, False, False, env.clip_reward) if env.norm_reward else rewards.copy()
    for index in dones.nonzero()[0].tolist():
        env.returns[index] = 0
        if "terminal_observation" in (info := infos[index]):
            info["terminal_observation"] = env.normalize_obs(info["terminal_observation"])
    return observations, rewards, dones, infos


def in_float64(env: VecNormalize, call: Callable[[], Any]) -> Any:
    """Make a call of the wrapper's own. It would square observations in their own type, where 1e20 overflows."""
    observed = vars(env).get("obs_rms")
    everyone = observed.values() if isinstance(observed, dict) else [observed]
    plain = [each for each in everyone if type(each) is RunningMeanStd and "update" not in vars(each)]
    for each in plain:
        vars(each)["update"] = partial(_update_in_float64, each)
    try:
        return call()
    finally:
        for each in plain:
            vars(each).pop("update", None)


def _update_in_float64(statistics: RunningMeanStd, batch: np.ndarray) -> None:
    RunningMeanStd.update(statistics, np.asarray(batch, float))


def _update(statistics: RunningMeanStd, batch: np.ndarray) -> None:
    # New arrays, as SB3 makes them: whoever kept the old ones must not see them change.
    mean, var = np.array(statistics.mean, float), np.array(statistics.var, float)
    _add_batch(mean.reshape(-1), var.reshape(-1), float(statistics.count), batch)
    statistics.mean, statistics.var, statistics.count = mean[()], var[()], statistics.count + len(batch)


def _scaled(
    env: VecNormalize, statistics: RunningMeanStd, array: np.ndarray, update: bool, centre: bool, clip: float
) -> np.ndarray:
    batch = np.ascontiguousarray(array, float).reshape(len(array), -1)
    if update:
        _update(statistics, batch)
    out = np.empty(array.shape, np.float32)
    mean, var = np.asarray(statistics.mean, float).ravel(), np.asarray(statistics.var, float).ravel()
    _scale(batch, mean, var, centre, float(env.epsilon), float(clip), out.ravel())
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
