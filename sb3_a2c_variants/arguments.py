"""What each argument may be, and the errors that say so."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from sb3_a2c_variants import schedules


class Rule(NamedTuple):
    allowed: str
    accepts: Callable[[Any], bool]


def _number(allowed: str, in_range: Callable[[float], bool], kind: type = Real) -> Rule:
    # The first test spares a schedule's result the slower look-up of an abstract base class.
    def accepts(value: Any) -> bool:
        is_number = (type(value) is float and kind is Real) or (isinstance(value, kind) and type(value) is not bool)
        return is_number and in_range(value)

    return Rule(allowed, accepts)


def _whole(lowest: int) -> Rule:
    return _number(f"a whole number of at least {lowest}", lambda value: value >= lowest, Integral)


def _one_of(*choices: str | None) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda value: isinstance(value, str | None) and value in choices)


def _either(*rules: Rule) -> Rule:
    return Rule(", or ".join(rule.allowed for rule in rules), lambda value: any(rule.accepts(value) for rule in rules))


def _scheduled(number: Rule) -> Rule:
    def accepts(value: Any) -> bool:
        schedule = schedules.parse(value) if isinstance(value, str) else value
        if isinstance(schedule, schedules.Schedule):
            return all(map(number.accepts, schedule.extremes()))
        # A user's function may keep state, so it is not tried here; each of its results is checked instead.
        return callable(value) or number.accepts(value)

    return Rule(f"{number.allowed}, or a schedule of such numbers", accepts)


def _is_device(value: Any) -> bool:
    import torch as th  # Here, so that checking a study's settings does not wait for it.

    try:
        return value == "auto" or bool(th.device(value))
    except (RuntimeError, TypeError):
        return False


def initial_auto_coefficient(ent_coef: Any) -> float | None:
    """Where ``"auto"`` or ``"auto_0.01"`` starts; ``None`` for any other value."""
    if not isinstance(ent_coef, str) or not ent_coef.startswith("auto"):
        return None
    try:
        start = 0.01 if ent_coef == "auto" else float(ent_coef.removeprefix("auto_"))
    except ValueError:
        return None
    return start if 0 < start < math.inf else None


NONE = _one_of(None)
FLAG = Rule("True or False", lambda value: isinstance(value, Integral | np.bool_) and value in (0, 1))
FINITE = _number("a finite number", math.isfinite)
NOT_NEGATIVE = _number("a finite number of at least 0", lambda value: 0 <= value < math.inf)
POSITIVE = _number("a number above 0", lambda value: value > 0)
FRACTION = _number("a number from 0 to 1", lambda value: 0 <= value <= 1)
KEYWORDS = _either(NONE, Rule("a dictionary", lambda value: isinstance(value, Mapping)))
AUTO = Rule("'auto', or 'auto_0.01' with a start above 0", lambda value: initial_auto_coefficient(value) is not None)

# What a schedule may return, for each argument that takes one.
SCHEDULED = {
    "learning_rate": NOT_NEGATIVE,
    "critic_learning_rate": NOT_NEGATIVE,
    "ent_coef": FINITE,
    "target_entropy": FINITE,
}

RULES = {
    "learning_rate": _scheduled(NOT_NEGATIVE),
    "critic_learning_rate": _either(NONE, _scheduled(NOT_NEGATIVE)),
    "ent_coef": _either(AUTO, _scheduled(FINITE)),
    "target_entropy": _either(_one_of("auto"), _scheduled(FINITE)),
    "n_steps": _whole(1),
    "bootstrap_steps": _either(NONE, _whole(1)),
    "gamma": FRACTION,
    "gae_lambda": FRACTION,
    "vf_coef": NOT_NEGATIVE,
    "max_grad_norm": Rule("a number above 0; float('inf') turns clipping off", POSITIVE.accepts),
    "rms_prop_eps": _number("a finite number above 0", lambda value: 0 < value < math.inf),
    "sde_sample_freq": _whole(-1),
    "stats_window_size": _whole(1),
    "verbose": _either(_whole(0), FLAG),
    "seed": _either(NONE, _number("a whole number from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32, Integral)),
    "tensorboard_log": _either(NONE, Rule("a folder's path", lambda value: isinstance(value, str | os.PathLike))),
    "rollout_buffer_class": _either(NONE, Rule("a RolloutBuffer class", lambda value: isinstance(value, type))),
    "rollout_buffer_kwargs": KEYWORDS,
    "policy_kwargs": KEYWORDS,
    "device": Rule("'auto', 'cpu', 'cuda', 'cuda:1' or another torch device", _is_device),
    "engine": _one_of("auto", "numba", "torch"),
    "backend": _one_of("thread", "process"),
    "n_workers": _either(NONE, _whole(1)),
    "max_worker_restarts": _whole(0),
    "silence_warning": POSITIVE,
    "total_timesteps": _number("a number", lambda value: not math.isnan(value)),
    "log_interval": _either(NONE, _whole(1)),
    "every_steps": _either(NONE, POSITIVE),
    "every_minutes": _either(NONE, POSITIVE),
    "keep": _whole(1),
    **dict.fromkeys(["use_rms_prop", "use_sde", "normalize_advantage", "use_masking"], FLAG),
    **dict.fromkeys(["full_episodes", "baseline", "stop_gradient", "vtrace"], FLAG),
}


def check(**given: Any) -> None:
    """Raise a ``ValueError`` that names the first argument whose value is not allowed."""
    for name, value in given.items():
        try:
            if RULES[name].accepts(value):
                continue
            detail = ""
        except (ValueError, OverflowError) as error:
            detail = f" {error}"
        raise ValueError(f"{name}={value!r:.200} is not allowed: it must be {RULES[name].allowed}.{detail}")


def refuse_unknown(given: Iterable[str], known: Iterable[str], taker: str) -> None:
    """Raise a ``TypeError`` for the first name that is not known, with the nearest one that is."""
    known = sorted(known)
    for name in given:
        if name not in known:
            nearest = get_close_matches(name, known, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes {', '.join(known)}."
            raise TypeError(f"{taker} has no argument {name!r}. {hint}")


def scheduled_value(name: str, schedule: schedules.ScheduleLike, progress_remaining: float, steps: int) -> float:
    """The present value of the argument ``name``, checked."""
    if type(schedule) is float:
        return schedule
    if type(schedule) is schedules.Constant:
        return schedule.value
    value: Any = schedules.value_at(schedule, progress_remaining, steps)
    # An array or a tensor of one number will do.
    number = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
    if not SCHEDULED[name].accepts(number):
        raise ValueError(
            f"The schedule for {name} returned {value!r} with {progress_remaining:.3g} of the run remaining. "
            f"It must return {SCHEDULED[name].allowed}."
        )
    return float(number)


class Checked:
    """
    A model's attribute that is checked whenever it is set, and then tells the model's ``_setting_changed``.

    It has no ``__get__``, so reading it is as fast as reading any attribute.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, model: Any, value: Any) -> None:
        check(**{self.name: value})
        earlier = vars(model).get(self.name)
        try:
            self._put(model, value)
        except ValueError:  # It does not go with the model's other settings.
            self._put(model, earlier)
            raise

    def _put(self, model: Any, value: Any) -> None:
        vars(model)[self.name] = value
        model._setting_changed(self.name)
