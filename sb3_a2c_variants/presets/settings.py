"""The settings that describe a run and its environments, and how layers of settings merge.

Any other setting is an argument of the algorithm.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from sb3_a2c_variants.common.errors import Key
from sb3_a2c_variants.common.rules import FINITE, Rule, instance_of, whole

Settings = dict[str, Any]

ALGORITHMS = ("A2CVariant", "A3C", "A2C", "PPO")
STOCK_ALGORITHMS = ("A2C", "PPO")
VECTORIZERS = ("dummy", "subprocess", "gymnasium", "envpool", "compiled")
MAX_ENVS = 8192


def count(lowest: int, highest: int = 10**12) -> Rule:
    rule = whole(lowest, highest)
    return rule._replace(allowed=f"{rule.allowed}, written like 20000, 20_000 or 2e4, without quotes")


def list_of(item: Rule, allowed: str) -> Rule:
    return Rule(allowed, lambda value: isinstance(value, list | tuple) and all(map(item.accepts, value)))


def _choice(choices: tuple[str, ...]) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def _is_wrapper(value: Any) -> bool:
    if isinstance(value, dict):
        return len(value) == 1 and all(isinstance(arguments, dict) for arguments in value.values())
    return isinstance(value, str | type)


def _is_range(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(FINITE.accepts, value)) and value[0] < value[1]


NAME = Rule("a name", lambda value: isinstance(value, str) and bool(value.strip()))
NUMBER = Rule("a number", lambda value: isinstance(value, Real) and not isinstance(value, bool))
SETTINGS = instance_of(dict, "a mapping of `name: value`")

RUN_RULES: dict[str, Rule] = {
    "env": NAME,
    "algorithm": _choice(ALGORITHMS),
    "policy": NAME | instance_of(type, "a class"),
    "preset": NAME,
    "steps": count(1),
    "n_envs": count(1, MAX_ENVS),
    "rollout_size": count(1),
    "when": SETTINGS,
    "vectorize": _choice(VECTORIZERS),
    "normalize": instance_of(bool | dict, "true, false or a mapping of VecNormalize's arguments"),
    "frame_stack": count(1, 1024),
    "wrappers": list_of(
        Rule("a wrapper", _is_wrapper),
        "a list such as [FlattenObservation, {ClipReward: {min_reward: -1, max_reward: 1}}]",
    ),
    "env_kwargs": SETTINGS,
    "max_episode_steps": count(1),
    "eval": SETTINGS,
    "measures": list_of(NAME, "a list such as [./measures.py:value_error]"),
    "stop_at": Rule("a score, or `threshold`", lambda value: FINITE.accepts(value) or value == "threshold"),
    "score_range": Rule("[low, high], the scores that count as 0 and 1", _is_range),
}


def checked(settings: Settings) -> Settings:
    """Check the settings in ``RUN_RULES``, and drop those that are ``None``: that takes back an earlier layer's."""
    kept = {key: value for key, value in settings.items() if value is not None or key not in RUN_RULES or key == "env"}
    for key, value in kept.items():
        if key in RUN_RULES:
            RUN_RULES[key].require(key, value)
    return kept


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Later layers win, and mappings such as ``policy_kwargs`` merge key by key.

    At the top of a layer, ``a.b: 1`` means ``a: {b: 1}``. Further down, a dot is part of the key.
    """
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            merged = _merged(merged, _nested(key, value, merged))
    return merged


def _nested(key: str, value: Any, earlier: Any) -> Settings:
    outer, dot, inner = key.partition(".")
    earlier = earlier if isinstance(earlier, dict) else {}
    if not dot or key in earlier:
        return {key: value}
    place = getattr(key, "place", None)
    return {Key(outer, place): _nested(Key(inner, place), value, earlier.get(outer))}


def _merged(earlier: Settings, later: Settings) -> Settings:
    merged = dict(earlier)
    for key, value in later.items():
        # The later key is the one kept, for its line. A key such as 0 stays a number when `a.0` sets it.
        kept = next((old for old in merged if old == key and getattr(old, "number", None) is not None), key)
        old = merged.pop(key, None)
        merged[kept] = _merged(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return merged
