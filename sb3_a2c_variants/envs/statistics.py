"""``VecNormalize``'s statistics are part of a model: without them its weights mean nothing."""

import warnings
from copy import deepcopy

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize

from sb3_a2c_variants.spaces import parts

NEVER_UPDATED = RunningMeanStd().count


def running_statistics(wrapper: VecNormalize) -> list[RunningMeanStd]:
    """Those of the returns, then those of the observations."""
    observed = vars(wrapper).get("obs_rms", {})
    return [wrapper.ret_rms, *(observed.values() if isinstance(observed, dict) else [observed])]


def with_statistics(env: VecEnv, saved: VecNormalize, overwrite: bool = False) -> VecEnv:
    """
    ``env`` with the statistics that a loaded model was trained under.

    :param overwrite: Replace even statistics that the environment's own ``VecNormalize`` has gathered.
    """
    present = unwrap_vec_normalize(env)
    if present is None:
        return _wrapped(env, saved)
    ours, theirs = running_statistics(saved), running_statistics(present)
    if saved.norm_obs != present.norm_obs or (saved.norm_obs and _shapes(ours) != _shapes(theirs)):
        raise ValueError(
            f"The model was trained under VecNormalize(norm_obs={saved.norm_obs}, norm_obs_keys={saved.norm_obs_keys}) "
            f"on {saved.observation_space}, and this environment's is set up otherwise. Build it as it was."
        )
    if overwrite or present.ret_rms.count <= NEVER_UPDATED:
        for source, target in zip(ours, theirs, strict=False):
            vars(target).update(deepcopy(vars(source)))
    elif not all(np.array_equal(a.var, b.var) for a, b in zip(ours, theirs, strict=False)):
        warnings.warn(
            "The environment's VecNormalize has statistics of its own, which are kept. They differ from those saved "
            "with the model; to get those, pass a new VecNormalize.",
            stacklevel=4,
        )
    return env


def _wrapped(env: VecEnv, saved: VecNormalize) -> VecEnv:
    inner = env.venv if isinstance(env, VecTransposeImage) and not _fits(env, saved) else env
    if not _fits(inner, saved):
        raise ValueError(
            f"The model was trained under VecNormalize on {saved.observation_space}, which this environment lacks. "
            "Put a new VecNormalize where it was among the wrappers, and the saved statistics will be loaded into it."
        )
    wrapper = deepcopy(saved)
    wrapper.set_venv(inner)
    if saved.norm_obs:
        warnings.warn(
            "The model was trained under VecNormalize, so the environment has been wrapped in one with the saved "
            "statistics. Step model.get_env(), not the environment that was passed.",
            stacklevel=5,
        )
    return wrapper


def _fits(env: VecEnv, saved: VecNormalize) -> bool:
    found, wanted = parts(env.observation_space), parts(saved.observation_space)
    return found.keys() == wanted.keys() and all(found[key].shape == wanted[key].shape for key in wanted)


def _shapes(statistics: list[RunningMeanStd]) -> list[tuple[int, ...]]:
    return [np.shape(each.mean) for each in statistics]
