"""``VecNormalize``'s statistics are part of a model: without them its weights mean nothing."""

import warnings
from copy import copy, deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize

from sb3_a2c_variants.common.spaces import parts
from sb3_a2c_variants.envs.layers import layers

NEVER_UPDATED = RunningMeanStd().count


def normalizers(env: VecEnv) -> list[VecNormalize]:
    """Every ``VecNormalize`` in a stack, outermost first."""
    return [layer for layer in layers(env) if isinstance(layer, VecNormalize)]


def running_statistics(wrapper: VecNormalize, unused_too: bool = False) -> dict[str, RunningMeanStd]:
    """
    Those of the returns, then those of the observations, always in the same order.

    :param unused_too: Include the observations' even if ``norm_obs`` has been switched off.
    """
    observed = vars(wrapper).get("obs_rms", {}) if wrapper.norm_obs or unused_too else {}
    if isinstance(observed, dict):
        return {"returns": wrapper.ret_rms} | {f"observation {key!r}": observed[key] for key in sorted(observed)}
    return {"returns": wrapper.ret_rms, "observations": observed}


def to_store(wrapper: VecNormalize | None) -> VecNormalize | None:
    """SB3 pickles it without the layers under it, so a second ``VecNormalize`` among those goes into an attribute."""
    if wrapper is None or (inner := _next_inner(wrapper)) is None:
        return wrapper
    stored: Any = made_usable(copy(wrapper))
    stored.inner_normalizer = to_store(inner)
    return stored


def _next_inner(wrapper: VecNormalize) -> VecNormalize | None:
    return vars(wrapper).get("inner_normalizer") if wrapper.venv is None else unwrap_vec_normalize(wrapper.venv)


def made_usable(unpickled: VecNormalize | None) -> VecNormalize | None:
    """Until it has an environment, an unpickled ``VecNormalize`` can be neither copied nor saved again."""
    if unpickled is not None:
        unpickled.class_attributes, unpickled.returns = {}, np.zeros(unpickled.num_envs)
        made_usable(_next_inner(unpickled))
    return unpickled


def with_statistics(env: VecEnv, trained: VecNormalize | None, overwrite: bool = False) -> VecEnv:
    """
    ``env`` with the statistics that a model was trained under.

    :param overwrite: Replace even statistics that the environment's own ``VecNormalize`` has gathered.
    """
    present = unwrap_vec_normalize(env)
    if trained is None or present is trained:
        return env
    if (inner := _next_inner(trained)) is not None:
        if present is None or _next_inner(present) is None:
            raise ValueError(
                "The model was trained under several VecNormalize wrappers, and this environment has fewer. "
                "Put new ones where they were, and the statistics will be loaded into them."
            )
        with_statistics(present.venv, inner, overwrite)
    if present is None:
        return _wrapped(env, trained)
    if _describe(trained) != _describe(present):
        raise ValueError(
            f"The model was trained under a VecNormalize of {_describe(trained)}, and this environment has one of "
            f"{_describe(present)}. Give it the same norm_obs and norm_obs_keys, and the same place among the wrappers."
        )
    pairs = list(zip(running_statistics(trained).values(), running_statistics(present).values(), strict=True))
    if overwrite or present.ret_rms.count <= NEVER_UPDATED:
        present.clip_obs, present.epsilon = trained.clip_obs, trained.epsilon
        for source, target in pairs:
            vars(target).update(deepcopy(vars(source)))
    elif not all(np.array_equal(source.var, target.var) for source, target in pairs):
        warnings.warn(
            "The environment's VecNormalize has statistics of its own, which are kept. They differ from those that "
            "the model was trained under; to get those, pass a new VecNormalize.",
            stacklevel=4,
        )
    return env


def _wrapped(env: VecEnv, trained: VecNormalize) -> VecEnv:
    # SB3 transposes raw images, but not normalised ones.
    inner = env.venv if isinstance(env, VecTransposeImage) and _shapes(env) != _shapes(trained) else env
    if _shapes(inner) != _shapes(trained):
        raise ValueError(
            f"The model was trained under VecNormalize on {trained.observation_space}, which this environment lacks. "
            "Put a new VecNormalize where it was among the wrappers, and the statistics will be loaded into it."
        )
    wrapper = deepcopy(trained)
    wrapper.set_venv(inner)
    wrapper.action_space = inner.action_space  # So that a wrong one is still noticed.
    if trained.norm_obs:
        warnings.warn(
            "The model was trained under VecNormalize, so the environment has been wrapped in one with those "
            "statistics. Step model.get_env(), not the environment that was passed.",
            stacklevel=5,
        )
    return wrapper


def _shapes(env: VecEnv) -> dict[str | None, tuple[int, ...]]:
    return {key: part.shape for key, part in parts(env.observation_space).items()}


def _describe(wrapper: VecNormalize) -> str:
    return " and ".join(f"{name} {np.shape(each.mean)}" for name, each in running_statistics(wrapper).items())
