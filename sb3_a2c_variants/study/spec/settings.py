"""The settings of one run: completed with their defaults, and in the form in which they are stored and shown."""

import json
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sb3_a2c_variants.common.errors import Key
from sb3_a2c_variants.common.rules import instance_of, key_in, refuse_unknown_keys
from sb3_a2c_variants.common.secrets import VARIABLE, hidden
from sb3_a2c_variants.presets.loading import with_preset
from sb3_a2c_variants.presets.settings import RUN_RULES, Settings, checked, count, merge
from sb3_a2c_variants.study.errors import StudyError

MAX_EVALUATIONS = 10_000
DEFAULT_EVALUATIONS = 20
#: The settings whose values go to the user's environments, where ``${NAME}`` may stand.
FOR_ENVIRONMENTS = ("env_kwargs", "wrappers")
_EVAL_RULES = {
    "episodes": count(1, 10_000),
    "every": count(1),
    "deterministic": instance_of(bool, "true (greedy actions) or false (sampled)"),
}


def complete(layers: Sequence[Settings], root: Path, default_steps: int | None = None) -> Settings:
    """Put the preset and the defaults under the layers of settings, and check those that a study reads itself."""
    settings = checked(with_preset(layers, checked(merge(*layers))["env"], root))
    if settings.setdefault("steps", default_steps) is None:
        raise StudyError(f"no steps are given for {settings['env']}. Add a line such as `steps: 100_000`.")
    for key, value in settings.items():
        if key not in FOR_ENVIRONMENTS and any(map(VARIABLE.search, texts_in(value))):
            raise StudyError(f"{key} cannot hold a variable: only env_kwargs and the arguments of wrappers can.", key)

    evaluation = settings.get("eval", {})
    refuse_unknown_keys(evaluation, _EVAL_RULES, "eval setting")
    for key, value in evaluation.items():
        _EVAL_RULES[key].require(key, value)
    every = evaluation.get("every", math.ceil(settings["steps"] / DEFAULT_EVALUATIONS))
    if settings["steps"] / every > MAX_EVALUATIONS:
        message = f"every is {every}, which gives a run more than the limit of {MAX_EVALUATIONS:,} evaluations."
        raise StudyError(message, key_in(evaluation, "every"))

    n_envs = 1
    if settings.get("algorithm") == "A3C":
        n_envs = 4 if settings.get("n_workers") is None else settings["n_workers"]
        RUN_RULES["n_envs"].require(key_in(settings, "n_workers"), n_envs)
    defaults = {
        "algorithm": "A2CVariant",
        "n_envs": n_envs,
        "eval": {"episodes": 10, "every": every, "deterministic": True},
    }
    return merge(defaults, {} if "when" in settings else {"policy": "MlpPolicy"}, settings)


def plain(value: Any, key: str) -> Any:
    """A value given from Python as the data that a file would hold. A class or function becomes ``module:name``."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {_as_key(name): plain(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, key) for item in value]
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist(), key)
    name = getattr(value, "__qualname__", "")
    if name.isidentifier() and value.__module__ != "__main__":
        return f"{value.__module__}:{name}"
    raise StudyError(
        f"{key} is {value!r:.80}, which cannot be recorded or sent to another process. Give a schedule as text, "
        "and a class or function from an importable module or as './file.py:Name'."
    )


def _as_key(name: Any) -> str:
    if isinstance(name, bool) or not isinstance(name, str | numbers.Integral):
        raise StudyError(f"the key {name!r:.80} cannot be recorded. Use text or a whole number.")
    return name if isinstance(name, str) else Key(str(name), number=int(name))


def stored(settings: Settings) -> Settings:
    """Settings as a results folder holds them: without secrets, and with infinity as text, since JSON has none."""
    return json.loads(json.dumps(hidden(settings)), parse_constant=lambda word: word.replace("Infinity", ".inf"))


def show(value: Any) -> str:
    """A stored value as a study file would have it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")


def texts_in(value: Any) -> Iterator[str]:
    """Each string among the values, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
