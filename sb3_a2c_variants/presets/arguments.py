"""Turn settings into an algorithm's constructor arguments."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.references import resolve_class
from sb3_a2c_variants.common.rules import key_in, refuse_unknown_keys, whole
from sb3_a2c_variants.presets.settings import RUN_RULES, SETTINGS, Settings, list_of
from sb3_a2c_variants.presets.signatures import check_arguments

# For each argument that takes a class: its base class, and the module in which a bare name is looked up.
_CLASSES: dict[str, tuple[type, str]] = {
    "activation_fn": (torch.nn.Module, "torch.nn"),
    "optimizer_class": (torch.optim.Optimizer, "torch.optim"),
    "features_extractor_class": (BaseFeaturesExtractor, "stable_baselines3.common.torch_layers"),
    "rollout_buffer_class": (RolloutBuffer, "stable_baselines3.common.buffers"),
}
_POLICIES = A2C.policy_aliases | RecurrentPPO.policy_aliases
_WIDTHS = list_of(whole(1), "a list of layer widths such as [64, 64], or one under each of `pi` and `vf`")


def constructor_arguments(settings: Settings, root: Path) -> Settings:
    """The settings that are the algorithm's, ``policy`` included, with classes in place of their names.

    :param root: The folder that ``./file.py:Class`` is relative to.
    """
    policy = settings.get("policy", "MlpPolicy")
    if isinstance(policy, str) and not policy.isidentifier():
        policy = resolve_class(policy, BasePolicy, root, key=key_in(settings, "policy"))
    arguments = _with_classes({key: value for key, value in settings.items() if key not in RUN_RULES}, root)
    if arguments.get("rollout_buffer_class"):
        _check_options(arguments, "rollout_buffer", 3)
    if arguments.get("policy_kwargs") is not None:
        SETTINGS.require(key_in(arguments, "policy_kwargs"), arguments["policy_kwargs"])
        arguments["policy_kwargs"] = _with_classes(arguments["policy_kwargs"], root)
        _check_policy(_POLICIES.get(policy, policy), arguments)
    return _with_plain_keys({"policy": policy, **arguments})


def _with_classes(arguments: Settings, root: Path) -> Settings:
    resolved = dict(arguments)
    for key, value in arguments.items():
        if key in _CLASSES and value is not None and not callable(value):
            base, home = _CLASSES[key]
            resolved[key] = resolve_class(str(value).removeprefix("nn."), base, root, home, key)
    return resolved


def _check_policy(policy: Any, arguments: Settings) -> None:
    given = arguments["policy_kwargs"]
    if "use_sde" in given:
        raise SettingsError("use_sde belongs beside policy_kwargs, not in it.", key_in(given, "use_sde"))
    if isinstance(policy, type):  # The algorithm refuses an unknown name itself.
        check_arguments(policy, given, reserved=3)
    if isinstance(layers := given.get("net_arch"), dict):
        refuse_unknown_keys(layers, ("pi", "vf"), "part of net_arch")
        for key, widths in layers.items():
            _WIDTHS.require(key, widths)
    elif layers is not None and not (isinstance(layers, list) and len(layers) == 1 and isinstance(layers[0], dict)):
        _WIDTHS.require(key_in(given, "net_arch"), layers)
    is_sb3s = policy in _POLICIES.values()
    if is_sb3s or given.get("features_extractor_class"):
        _check_options(given, "features_extractor", 1, CombinedExtractor, NatureCNN)
    _check_options(given, "optimizer", 2, torch.optim.Adam, torch.optim.RMSprop)


def _check_options(arguments: Settings, part: str, reserved: int, *defaults: type) -> None:
    """Check ``PART_kwargs`` against ``PART_class``. With no class given, they must suit one of the defaults."""
    key, kind = key_in(arguments, f"{part}_kwargs"), arguments.get(f"{part}_class")
    if arguments.get(key) is None or not isinstance(kind, type | None):
        return
    SETTINGS.require(key, arguments[key])
    *others, last = [kind] if kind else defaults
    for taker in others:
        with suppress(SettingsError):
            return check_arguments(taker, arguments[key], reserved)
    check_arguments(last, arguments[key], reserved)


def _with_plain_keys(value: Any) -> Any:
    """A model's file must not hold our own class of key."""
    if type(value) is dict:
        return {str(key) if isinstance(key, str) else key: _with_plain_keys(item) for key, item in value.items()}
    return [_with_plain_keys(item) for item in value] if type(value) is list else value
