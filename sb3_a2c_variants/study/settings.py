"""The settings of one run: those that a study reads itself, their checks, and how layers of them merge.

Any other setting is an argument of the algorithm, and is checked by constructing it.
"""

import math
import numbers
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sb3_a2c_variants.presets import load_preset
from sb3_a2c_variants.study.errors import StudyError, key_in, part_of, refuse_unknown

Settings = dict[str, Any]
Rule = tuple[Callable[[Any], bool], str]

ALGORITHMS = ("A2CVariant", "A3C", "A2C", "PPO")
STOCK_ALGORITHMS = ("A2C", "PPO")
VECTORIZERS = ("dummy", "subprocess", "gymnasium", "envpool")
MAX_ENVS = 8192
MAX_EVALUATIONS = 10_000
DEFAULT_EVALUATIONS = 20


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def whole(low: int, high: int = 10**12) -> Rule:
    return (
        lambda value: is_number(value) and isinstance(value, int) and low <= value <= high,
        f"a whole number from {low} to {high:,}, written like 20000, 20_000 or 2e4, without quotes",
    )


def _one_of(choices: tuple[str, ...]) -> Rule:
    return lambda value: value in choices, f"one of {', '.join(choices)}"


def _is_wrapper(value: Any) -> bool:
    with_arguments = isinstance(value, dict) and len(value) == 1 and isinstance(*value.values(), dict)  # type: ignore[call-arg]
    return with_arguments or isinstance(value, str)


def _is_range(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(is_number, value)) and value[0] < value[1]


TEXT: Rule = (lambda value: isinstance(value, str) and bool(value.strip()), "a name")
MAPPING: Rule = (lambda value: isinstance(value, dict), "a mapping of `name: value`")

RUN_RULES: dict[str, Rule] = {
    "env": TEXT,
    "algorithm": _one_of(ALGORITHMS),
    "policy": TEXT,
    "preset": TEXT,
    "steps": whole(1),
    "n_envs": whole(1, MAX_ENVS),
    "vectorize": _one_of(VECTORIZERS),
    "normalize": (lambda value: isinstance(value, bool | dict), "true, false or a mapping of VecNormalize's arguments"),
    "frame_stack": whole(1, 1024),
    "wrappers": (
        lambda value: isinstance(value, list) and all(map(_is_wrapper, value)),
        "a list such as [FlattenObservation, {ClipReward: {min_reward: -1, max_reward: 1}}]",
    ),
    "env_kwargs": MAPPING,
    "max_episode_steps": whole(1),
    "eval": MAPPING,
    "measures": (
        lambda value: isinstance(value, list) and all(isinstance(item, str) for item in value),
        "a list such as [./measures.py:value_error]",
    ),
    "stop_at": (lambda value: is_number(value) or value == "threshold", "a score, or `threshold`"),
    "score_range": (_is_range, "[low, high], the scores that count as 0 and 1"),
}
EVAL_RULES: dict[str, Rule] = {
    "episodes": whole(1, 10_000),
    "every": whole(1),
    "deterministic": (lambda value: isinstance(value, bool), "true (greedy actions) or false (sampled)"),
}


def require(key: str, value: Any, rule: Rule) -> None:
    holds, allowed = rule
    if not holds(value):
        raise StudyError(f"{key} is {value!r:.80}, but must be {allowed}.", key)


def plain(value: Any, key: str) -> Any:
    """A value given from Python as data that JSON can hold; a class or function becomes its ``module:name``."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {name if isinstance(name, str) else str(name): plain(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, key) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist(), key)
    name = getattr(value, "__qualname__", "")
    if name.isidentifier() and value.__module__ != "__main__":
        return f"{value.__module__}:{name}"
    raise StudyError(
        f"{key} is {value!r:.80}, which cannot be recorded or sent to another process. Give a schedule as text, "
        "and a class or function from an importable module or as './file.py:Name'."
    )


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Later layers win. Mappings such as ``policy_kwargs`` merge key by key, and ``a.b: 1`` means ``a: {b: 1}``."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            outer, dot, inner = key.partition(".")
            if dot:
                key, value = part_of(key, outer), merge({part_of(key, inner): value})
            earlier = merged.pop(key, None)  # so that the later key, and its place, is the one kept
            both_mappings = isinstance(earlier, dict) and isinstance(value, dict)
            merged[key] = merge(earlier, value) if both_mappings else value
    return merged


def complete(given: Settings, root: Path, default_steps: int | None = None) -> Settings:
    """Put the preset and the defaults under the given settings, and check those that a study reads itself."""
    settings = _checked(given)
    if "preset" in settings:
        try:
            preset = load_preset(settings.pop("preset"), settings["env"], root)
        except StudyError as error:
            raise StudyError(str(error), key_in(given, "preset")) from error
        settings = _checked(merge(preset, {key: value for key, value in given.items() if key != "preset"}))
    if settings.setdefault("steps", default_steps) is None:
        raise StudyError(f"no steps are given for {settings['env']}. Add a line such as `steps: 100_000`.")

    evaluation = settings.get("eval", {})
    refuse_unknown(evaluation, EVAL_RULES, "eval setting")
    for key, value in evaluation.items():
        require(key, value, EVAL_RULES[key])
    every = evaluation.get("every", math.ceil(settings["steps"] / DEFAULT_EVALUATIONS))
    if settings["steps"] / every > MAX_EVALUATIONS:
        message = f"every is {every}, which gives a run more than the limit of {MAX_EVALUATIONS:,} evaluations."
        raise StudyError(message, key_in(evaluation, "every"))

    n_envs = 1
    if settings.get("algorithm") == "A3C":
        n_envs = 4 if settings.get("n_workers") is None else settings["n_workers"]
        require(key_in(settings, "n_workers"), n_envs, RUN_RULES["n_envs"])
    defaults = {
        "algorithm": "A2CVariant",
        "policy": "MlpPolicy",
        "n_envs": n_envs,
        "eval": {"episodes": 10, "every": every, "deterministic": True},
    }
    return _checked(merge(defaults, settings))


def _checked(settings: Settings) -> Settings:
    """``null`` takes back a setting of the study's own; for the algorithm it is ``None``."""
    kept = {key: value for key, value in settings.items() if value is not None or key not in RUN_RULES or key == "env"}
    for key, value in kept.items():
        if key in RUN_RULES:
            require(key, value, RUN_RULES[key])
    return kept
