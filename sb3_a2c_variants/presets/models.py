"""Build a model from settings, once its environments are known."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.rules import key_in, refuse_unknown_keys
from sb3_a2c_variants.common.spaces import fits_a_cnn, parts
from sb3_a2c_variants.envs.statistics import normalizers
from sb3_a2c_variants.presets.arguments import constructor_arguments
from sb3_a2c_variants.presets.environments import make_envs, normalized
from sb3_a2c_variants.presets.loading import Preset, load_preset
from sb3_a2c_variants.presets.settings import SETTINGS, STOCK_ALGORITHMS, Settings, checked, merge

# The cases that may stand under `when`. A later one wins.
CASES: dict[str, Callable[[VecEnv], bool]] = {
    "always": lambda envs: True,
    "continuous_actions": lambda envs: isinstance(envs.action_space, gym.spaces.Box),
    "discrete_actions": lambda envs: not isinstance(envs.action_space, gym.spaces.Box),
    "images": lambda envs: any(map(fits_a_cnn, parts(envs.observation_space).values())),
    "dict_observations": lambda envs: isinstance(envs.observation_space, gym.spaces.Dict),
    "normalized_observations": lambda envs: any(each.norm_obs for each in normalizers(envs)),
}
STOCKS_N_STEPS = 5
MAKING_ENVS = ("vectorize", "wrappers", "frame_stack", "env_kwargs", "max_episode_steps")
# What a study does with a model. In a preset these are passed over.
RUNNING = ("env", "preset", "algorithm", "steps", "eval", "measures", "stop_at", "score_range")


def from_preset(algorithm: Any, preset: Preset, env: Any, given: Settings) -> Any:
    """The work of ``A2CVariant.from_preset``."""
    if misplaced := [name for name in RUNNING if name in given]:
        raise TypeError(f"from_preset has no argument {misplaced[0]!r}. That is a setting of a study, or of `train`.")
    if not (isinstance(env, str) or callable(env) or hasattr(env, "observation_space")):
        raise TypeError(
            "from_preset takes an id, an environment, a class or function that makes one, or a VecEnv, "
            f"not {env!r:.80}. For a list of functions, pass DummyVecEnv(functions)."
        )
    base = load_preset(preset, env if isinstance(env, str) else _id_of(env))
    if base.get("algorithm") in STOCK_ALGORITHMS:
        raise SettingsError(f"the preset is for stock {base['algorithm']}. Use study.make_model, or another preset.")
    settings, is_a3c = checked(merge(base, given)), "n_workers" in algorithm.argument_names()
    if is_a3c and "n_envs" not in given and isinstance(settings.get("n_workers"), int):
        settings["n_envs"] = max(settings.get("n_envs", 1), settings["n_workers"])

    if isinstance(env, str) or callable(env):
        envs = make_envs(env, settings, settings.get("seed"))
    else:
        envs = algorithm.wrap_env(env, settings.get("verbose", 0))
        unusable = [name for name in MAKING_ENVS if name in settings]
        if given.get("n_envs", envs.num_envs) != envs.num_envs:
            unusable.append("n_envs")
        if unusable:
            raise SettingsError(
                f"{unusable[0]} cannot be applied to an environment that is already made. Pass its id, or its class."
            )
    if not normalizers(envs):
        envs = normalized(envs, settings.get("normalize", False), settings.get("gamma"))
    if "n_envs" in base and not {"n_steps", "rollout_size"} & given.keys() and "rollout_size" not in base:
        batch_size = base.get("n_steps", STOCKS_N_STEPS) * base["n_envs"]
        settings["n_steps"] = max(round(batch_size / envs.num_envs), settings.get("bootstrap_steps") or 1)
    # A3C gives each worker a copy of a single environment, so each has one environment, as ``envs`` has.
    is_copied = is_a3c and isinstance(env, gym.Env) and not normalizers(envs)
    arguments = constructor_arguments(fitted(settings, envs, is_a3c and not is_copied), Path.cwd())
    return algorithm(env=env if is_copied else envs, **arguments)


def fitted(settings: Settings, envs: VecEnv, is_a3c: bool) -> Settings:
    """The settings with those of each case under them that holds for ``envs``, and with the rollout's length."""
    cases = settings.get("when", {})
    refuse_unknown_keys(cases, CASES, "case")
    for name, case in cases.items():
        SETTINGS.require(name, case)
        if too_late := [key for key in (*MAKING_ENVS, *RUNNING, "n_envs", "normalize", "when") if key in case]:
            raise SettingsError(f"{too_late[0]} cannot depend on a case. Move it out.", key_in(case, too_late[0]))
    chosen = [cases[name] for name, holds in CASES.items() if name in cases and holds(envs)]
    settings = checked(merge(*chosen, settings))
    network = settings.get("policy_kwargs")
    if isinstance(network, dict) and network.get("log_std_init") == "auto":
        # Each further dimension adds noise to the reward, so each gets a little less of it.
        log_std = -math.log(math.prod(envs.action_space.shape or ())) / 4
        settings = merge(settings, {"policy_kwargs": {"log_std_init": log_std}})
    if "rollout_size" in settings and "n_steps" not in settings:
        # Each of A3C's workers makes its own updates.
        workers = (settings.get("n_workers") or envs.num_envs) if is_a3c else 1
        settings["n_steps"] = max(round(settings["rollout_size"] * workers / envs.num_envs), 1)
    return settings


def _id_of(env: Any) -> str | None:
    """For a preset that has settings for each of some environments."""
    spec = env.get_attr("spec", 0)[0] if isinstance(env, VecEnv) and _has_spec(env) else getattr(env, "spec", None)
    return getattr(spec, "id", None)


def _has_spec(env: VecEnv) -> bool:
    try:
        return env.has_attr("spec")
    except NotImplementedError:  # A third party's VecEnv need not offer attributes.
        return False
