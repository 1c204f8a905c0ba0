"""Build a run's model from its settings."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import sb3_a2c_variants
from sb3_a2c_variants.schedules import as_schedule
from sb3_a2c_variants.study.environments import training_env
from sb3_a2c_variants.study.errors import StudyError, suggestion
from sb3_a2c_variants.study.run_setup import Setup, training_seed
from sb3_a2c_variants.study.settings import RUN_RULES, STOCK_ALGORITHMS, Settings, is_number, require, whole
from sb3_a2c_variants.study.sources import activate, resolve_class

# Arguments that take a class: what it must be, and where a bare name is looked up.
_CLASSES: dict[str, tuple[type, str]] = {
    "activation_fn": (torch.nn.Module, "torch.nn"),
    "optimizer_class": (torch.optim.Optimizer, "torch.optim"),
    "features_extractor_class": (BaseFeaturesExtractor, "stable_baselines3.common.torch_layers"),
    "rollout_buffer_class": (RolloutBuffer, "stable_baselines3.common.buffers"),
}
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


def build_model(setup: Setup, seed: int, checkpoint: Path | None = None) -> Any:
    """The model of one run, with its environments: untrained, or as a checkpoint has it."""
    activate(setup.files, setup.root)
    algorithm, arguments = algorithm_class(setup.settings["algorithm"]), _arguments(setup)
    policy = setup.settings["policy"]
    if not policy.isidentifier():
        policy = resolve_class(policy, BasePolicy, setup.root)
    env = training_env(setup, training_seed(seed))
    try:
        if checkpoint is None:
            model = algorithm(policy, env, seed=training_seed(seed), **arguments)
        else:
            model = algorithm.load_checkpoint(checkpoint, env=env)
    except BaseException:
        env.close()
        raise
    if not model.verbose and model.tensorboard_log is None:
        model.set_logger(Logger(None, []))  # the default makes a folder for each run, with nothing to write there
    return model


@contextmanager
def closing(model: Any) -> Iterator[Any]:
    try:
        yield model
    finally:
        if hasattr(model, "close"):
            model.close()
        model.env.close()


def _arguments(setup: Setup) -> Settings:
    algorithm = setup.settings["algorithm"]
    defaults = argument_defaults(algorithm)
    arguments = {key: value for key, value in setup.settings.items() if key not in RUN_RULES}
    for key, value in arguments.items():
        if key not in defaults:
            raise StudyError(f"{algorithm} has no argument {key!r}. {_remedy(key, defaults)}", key)
        if algorithm in STOCK_ALGORITHMS:
            arguments[key] = _for_stock(key, value, defaults[key])
    if isinstance(arguments.get("policy_kwargs"), dict):
        arguments["policy_kwargs"] = _with_classes(arguments["policy_kwargs"], setup)
    return _with_classes(arguments, setup)


def _remedy(key: str, defaults: Settings) -> str:
    if key in ("seed", "seeds"):
        return "A study gives every variant the same seeds: set `seeds` at the top, or for an environment."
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
        require(key, value, (lambda given: isinstance(given, bool), "true or false"))
    elif isinstance(default, int):
        require(key, value, whole(min(default, 1)))
    elif is_number(default):
        require(key, value, (is_number, "a number"))
    return value


def _with_classes(arguments: Settings, setup: Setup) -> Settings:
    resolved = {str(key): value for key, value in arguments.items()}
    for key, (base, home) in _CLASSES.items():
        if isinstance(resolved.get(key), str):
            resolved[key] = resolve_class(resolved[key].removeprefix("nn."), base, setup.root, home)
    return resolved
