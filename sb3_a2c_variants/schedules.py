"""
Schedules as plain data: each has a text form, such as ``"cosine(0.01, 0)"``, and is saved as that text.

For one of your own, subclass :class:`Schedule`. Only those in ``BY_NAME`` have a text form.
"""

import ast
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

ScheduleLike: TypeAlias = float | str | Callable[[float], float]

MAX_TEXT_LENGTH = 10_000
EXAMPLES = (
    '"linear(0.01, 0)", "cosine(0.01, 0)", "exponential(0.1, 0.001)", "piecewise((0, 0.1), (0.5, 0.01), (1, 0))", '
    '"linear(0.01, 0, steps=500000)" or "lin_0.01"'
)


def _finite(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{value!r} is not a finite number")
    return float(value)


@dataclass(frozen=True)
class Schedule(ABC):
    """
    A value that changes as training goes on. It can stand wherever SB3 takes a schedule.

    :param steps: Run over this many of the model's ``num_timesteps``, then hold the last value.
        ``None``: run over one call of ``learn()``.
    """

    steps: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.steps is not None:
            if _finite(self.steps) < 1 or self.steps != int(self.steps):
                raise ValueError(f"steps must be a whole number of at least 1, not {self.steps!r}")
            object.__setattr__(self, "steps", int(self.steps))
        for name in self._own_fields():
            object.__setattr__(self, name, self._checked(getattr(self, name)))

    @abstractmethod
    def at(self, elapsed: float) -> float:
        """The value once the fraction ``elapsed``, from 0 to 1, of the schedule has passed."""

    def extremes(self) -> Sequence[float]:
        """Values among which are the schedule's lowest and highest."""
        return self.at(0.0), self.at(1.0)

    def __call__(self, progress_remaining: float, num_timesteps: int | None = None) -> float:
        if self.steps is None or (num_timesteps is None and progress_remaining == 1):
            return self.at(min(max(1.0 - progress_remaining, 0.0), 1.0))
        if num_timesteps is None:
            raise ValueError(f'"{self}" follows num_timesteps, which only A2CVariant and A3C supply. Remove "steps=".')
        return self.at(min(num_timesteps / self.steps, 1.0))

    @property
    def has_text_form(self) -> bool:
        """``False`` for a user's subclass, which :func:`parse` does not know."""
        return type(self) in BY_NAME.values()

    def __str__(self) -> str:
        arguments = [*map(repr, self._arguments()), *([f"steps={self.steps}"] if self.steps else [])]
        return f"{type(self).__name__.lower()}({', '.join(arguments)})"

    def _own_fields(self) -> list[str]:
        return [own.name for own in fields(self) if not own.kw_only]

    def _arguments(self) -> Sequence[Any]:
        return [getattr(self, name) for name in self._own_fields()]

    def _checked(self, argument: Any) -> Any:
        return _finite(argument)


@dataclass(frozen=True)
class Constant(Schedule):
    """Always ``value``."""

    value: float

    def at(self, elapsed: float) -> float:
        return self.value


@dataclass(frozen=True)
class Linear(Schedule):
    """A straight line from ``start`` to ``end``."""

    start: float
    end: float

    def at(self, elapsed: float) -> float:
        return self.start * (1 - elapsed) + self.end * elapsed


@dataclass(frozen=True)
class Cosine(Linear):
    """Half a cosine wave from ``start`` to ``end``: slow at both ends."""

    def at(self, elapsed: float) -> float:
        return super().at((1 - math.cos(math.pi * elapsed)) / 2)


@dataclass(frozen=True)
class Exponential(Schedule):
    """From ``start`` to ``end``, both above zero, by the same factor in each step."""

    start: float
    end: float

    def at(self, elapsed: float) -> float:
        return self.start ** (1 - elapsed) * self.end**elapsed

    def _checked(self, argument: Any) -> float:
        if _finite(argument) <= 0:
            raise ValueError(f"an exponential schedule needs both ends above zero, not {argument!r}")
        return float(argument)


@dataclass(frozen=True, init=False)
class Piecewise(Schedule):
    """Straight lines through ``(fraction elapsed, value)`` points, level before the first and after the last."""

    points: tuple[tuple[float, float], ...]

    def __init__(self, *points: tuple[float, float], steps: int | None = None) -> None:
        object.__setattr__(self, "points", points)
        super().__init__(steps=steps)

    def at(self, elapsed: float) -> float:
        fractions, values = zip(*self.points, strict=True)
        return float(np.interp(elapsed, fractions, values))

    def extremes(self) -> Sequence[float]:
        return [value for _, value in self.points]

    def _arguments(self) -> Sequence[Any]:
        return self.points

    def _checked(self, argument: Any) -> tuple[tuple[float, float], ...]:
        if len(argument) < 2 or not all(isinstance(point, tuple | list) and len(point) == 2 for point in argument):
            raise ValueError("a piecewise schedule needs at least two (fraction elapsed, value) pairs")
        points = tuple((_finite(elapsed), _finite(value)) for elapsed, value in argument)
        if not all(0 <= before < after <= 1 for (before, _), (after, _) in itertools.pairwise(points)):
            raise ValueError("the fractions of a piecewise schedule must rise, and lie between 0 and 1")
        return points


BY_NAME: dict[str, Callable[..., Schedule]] = {
    kind.__name__.lower(): kind for kind in (Constant, Linear, Cosine, Exponential, Piecewise)
}


@lru_cache(maxsize=256)
def parse(text: str) -> Schedule:
    """Read a schedule's text form. The text is parsed, never evaluated."""
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"A schedule's text may have {MAX_TEXT_LENGTH} characters, and this one has {len(text)}.")
    try:
        return _parse(text.strip())
    except (ValueError, TypeError, OverflowError, SyntaxError, RecursionError, MemoryError) as error:
        cause = error if isinstance(error, ValueError | TypeError) else "it is not well formed"
        raise ValueError(f"Cannot read the schedule {text!r}: {cause}. Write it like {EXAMPLES}.") from None


def _parse(text: str) -> Schedule:
    if text.startswith("lin_"):
        return Linear(float(text.removeprefix("lin_")), 0.0)
    node = ast.parse(text, mode="eval").body
    if not isinstance(node, ast.Call):
        return Constant(_literal(node))
    name = ast.unparse(node.func)
    if name not in BY_NAME:
        raise ValueError(f"{name!r} is not one of {', '.join(BY_NAME)}")
    keywords = {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords}
    if len(keywords) < len(node.keywords):
        raise ValueError("an argument is given twice")
    return BY_NAME[name](*map(_literal, node.args), **keywords)


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"{ast.unparse(node)!r} is not a number") from None


def as_schedule(value: ScheduleLike) -> Callable[[float], float]:
    """A function of remaining progress, as SB3 wants it, from a number, a text form or such a function."""
    if isinstance(value, str):
        return parse(value)
    return value if callable(value) else Constant(value)


def value_at(schedule: ScheduleLike, progress_remaining: float, num_timesteps: int) -> float:
    """The present value of a number or of any form of schedule."""
    if isinstance(schedule, str):
        schedule = parse(schedule)
    if not callable(schedule):
        return schedule
    if isinstance(schedule, Schedule):
        return schedule(progress_remaining, num_timesteps)
    return schedule(progress_remaining)
