"""What a value may be, and the errors that say so. Constructors and study files are checked by the same rules."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from numbers import Integral, Real
from textwrap import shorten
from typing import Any, NamedTuple

from sb3_a2c_variants.common.errors import SettingsError


class Rule(NamedTuple):
    """
    :param allowed: Ends the sentence "it must be ...".
    :param accepts: May raise a ``ValueError`` that says more.
    """

    allowed: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(f"{self.allowed}, or {other.allowed}", lambda value: self.accepts(value) or other.accepts(value))

    def complaint(self, name: str, value: Any) -> str | None:
        """The message for a value that is not allowed."""
        try:
            if self.accepts(value):
                return None
            detail = ""
        except (ValueError, OverflowError) as error:
            detail = f" {error}"
        return f"{name}={value!r:.200} is not allowed: it must be {self.allowed}.{detail}"

    def check(self, **given: Any) -> None:
        for name, value in given.items():
            if message := self.complaint(name, value):
                raise ValueError(message)

    def require(self, key: str, value: Any) -> None:
        """Check a setting. If ``key`` was read from a file, the error gives its line."""
        if self.complaint(key, value):
            raise SettingsError(f"{key} is {value!r:.80}, but must be {self.allowed}.", key)


def number(allowed: str, in_range: Callable[[float], bool], kind: type = Real) -> Rule:
    # The first test spares a schedule's result the slower look-up of an abstract base class.
    def accepts(value: Any) -> bool:
        is_number = (type(value) is float and kind is Real) or (isinstance(value, kind) and type(value) is not bool)
        return is_number and in_range(value)

    return Rule(allowed, accepts)


def whole(lowest: int, highest: float = math.inf) -> Rule:
    span = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest:,}"
    return number(f"a whole number {span}", lambda value: lowest <= value <= highest, Integral)


def one_of(*choices: str | None) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda value: isinstance(value, str | None) and value in choices)


def instance_of(kind: Any, allowed: str) -> Rule:
    return Rule(allowed, lambda value: isinstance(value, kind))


def _is_flag(value: Any) -> bool:
    is_numpys = type(value).__module__ == "numpy" and type(value).__name__ == "bool"
    return is_numpys or (isinstance(value, Integral) and value in (0, 1))


NONE = one_of(None)
FLAG = Rule("True or False", _is_flag)
FINITE = number("a finite number", math.isfinite)
NOT_NEGATIVE = number("a finite number of at least 0", lambda value: 0 <= value < math.inf)
POSITIVE = number("a number above 0", lambda value: value > 0)
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
MAPPING = instance_of(Mapping, "a dictionary")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The closest of the known words or, with none close, all of them."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {choices[close[0]]!r}?"
    separator = "; " if any("," in choice for choice in choices) else ", "
    return f"Choose from: {shorten(separator.join(choices.values()), 700)}."


@cache
def keywords_of(kind: type, base: type) -> frozenset[str]:
    """Those of every constructor from ``kind``'s up to ``base``'s."""
    constructors = [vars(each).get("__init__") for each in kind.__mro__ if issubclass(each, base)]
    parameters = [each for it in filter(None, constructors) for each in inspect.signature(it).parameters.values()]
    return frozenset(each.name for each in parameters if "VAR" not in each.kind.name) - {"self"}


def refuse_unknown_arguments(given: Iterable[str], known: Iterable[str], taker: str) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            raise TypeError(f"{taker} has no argument {name!r}. {suggestion(name, known)}")


def refuse_unknown_keys(keys: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for key in keys:
        if key not in known:
            raise SettingsError(f"unknown {what} {key!r}. {suggestion(key, known)}", key)


def key_in(keys: Iterable[str], name: str) -> str:
    """The mapping's own key of that name, which knows its line."""
    return next((key for key in keys if key == name), name)
