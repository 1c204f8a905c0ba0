"""Build a run's model and environments from its settings."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import stable_baselines3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

import sb3_a2c_variants
from sb3_a2c_variants.common.rules import FRACTION, suggestion
from sb3_a2c_variants.presets.arguments import constructor_arguments
from sb3_a2c_variants.presets.environments import make_envs, normalized
from sb3_a2c_variants.presets.models import fitted
from sb3_a2c_variants.presets.settings import NUMBER, RUN_RULES, STOCK_ALGORITHMS, Settings, count
from sb3_a2c_variants.presets.signatures import TRUE_OR_FALSE
from sb3_a2c_variants.schedules import as_schedule
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.run.user_code import activate
from sb3_a2c_variants.study.spec.run_setup import Setup, training_seed

_STOCK_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")


def algorithm_class(name: str) -> Any:
    return getattr(stable_baselines3 if name in STOCK_ALGORITHMS else sb3_a2c_variants, name)


def argument_defaults(algorithm: str) -> dict[str, Any]:
    """The arguments that a study may give the algorithm, with their defaults."""
    inherited = argument_defaults("A2CVariant") if algorithm == "A3C" else {}
    return inherited | {
        name: parameter.default
        for name, parameter in inspect.signature(algorithm_class(algorithm)).parameters.items()
        if parameter.default is not parameter.empty and name not in ("env", "seed") and not name.startswith("_")
    }


def build_envs(setup: Setup, seed: int, **changes: Any) -> VecEnv:
    """The setup's environments, not normalised. ``changes`` replace settings."""
    set_random_seed(seed)  # For an environment that draws from a global generator.
    return make_envs(setup.settings["env"], setup.settings | changes, seed, setup.root)


def build_model(setup: Setup, seed: int, checkpoint: Path | None = None) -> Any:
    """The model of one run, with its environments: untrained, or as a checkpoint has it."""
    if setup.files:
        activate(setup)
    settings = setup.settings
    algorithm = algorithm_class(settings["algorithm"])
    env = build_envs(setup, training_seed(seed))
    try:
        env = normalized(env, settings.get("normalize", False), settings.get("gamma"))
        if checkpoint is None:
            arguments = _arguments(setup, fitted(settings, env, settings["algorithm"] == "A3C"))
            arguments["device"] = setup.device
            model = algorithm(env=env, seed=training_seed(seed), **arguments)
        else:
            model = algorithm.load_checkpoint(checkpoint, env=env, device=setup.device)
    except BaseException:
        _close(env)
        raise
    if not model.verbose and model.tensorboard_log is None:
        model.set_logger(Logger(None, []))  # The default makes a folder for each run, with nothing to write there.
    return model


@contextmanager
def closing(model: Any) -> Iterator[Any]:
    """Close the model's workers and environments when the block ends."""
    try:
        yield model
    finally:
        if hasattr(model, "close"):
            model.close()
        _close(model.env)


def _close(env: VecEnv) -> None:
    inner = env.unwrapped
    if isinstance(inner, SubprocVecEnv) and (inner.waiting or not all(each.is_alive() for each in inner.processes)):
        # After an error within a step, close() would wait for answers that have been read or will never come.
        for process, pipe in zip(inner.processes, inner.remotes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        inner.closed = True
    env.close()


def _arguments(setup: Setup, given: Settings) -> Settings:
    algorithm, settings = given["algorithm"], dict(given)
    defaults = argument_defaults(algorithm)
    for key, value in given.items():
        if key not in defaults and key not in RUN_RULES:
            raise StudyError(f"{algorithm} has no argument {key!r}. {_remedy(key, defaults)}", key)
        if key in defaults and setup.is_stock:
            settings[key] = _for_stock(key, value, defaults[key])
    return constructor_arguments(settings, setup.root)


def _remedy(key: str, defaults: Settings) -> str:
    if key in ("seed", "seeds"):
        return "A study gives every variant the same seeds: set `seeds` at the top, or for an environment."
    if key == "keep_models":
        return "That is a key of the whole study: put it at the top of the file."
    for other in ("A2CVariant", "A3C", "PPO"):
        if key in argument_defaults(other):
            return f"It belongs to {other}: set it only in the variants of that algorithm."
    return suggestion(key, [*defaults, *RUN_RULES])


def _for_stock(key: str, value: Any, default: Any) -> Any:
    """Stock reads no schedule text, and would take ``gamma: high`` only to fail in training."""
    if key in _STOCK_SCHEDULES and isinstance(value, str):
        try:
            return as_schedule(value)
        except ValueError as error:
            raise StudyError(str(error), key) from error
    if isinstance(default, bool):
        TRUE_OR_FALSE.require(key, value)
    elif isinstance(default, int):
        count(min(default, 1)).require(key, value)
    elif key in ("gamma", "gae_lambda"):
        FRACTION.require(key, value)
    elif NUMBER.accepts(default) or (key in ("clip_range_vf", "target_kl") and value is not None):
        NUMBER.require(key, value)
    return value
