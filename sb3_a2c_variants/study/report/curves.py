"""Learning curves: which runs count, their area, and many runs on one axis."""

from collections.abc import Collection
from typing import Any

import numpy as np

Curve = dict[str, np.ndarray]
Record = dict[str, Any]

MAX_POINTS = 51


def scored_curves(records: list[Record], budget: int, worst: float) -> dict[int, Curve]:
    """By seed, the curves of the runs that finished or diverged.

    Leaving a diverged run out would flatter its variant, so it has the score ``worst`` for the rest of its budget.
    """
    curves = {}
    for run in records:
        curve = {name: np.array(values, float) for name, values in run["curve"].items()}
        if run["status"] == "diverged" and np.isfinite(worst):
            steps, seconds = (np.nextafter(max(curve.get(axis, [0])), np.inf) for axis in ("steps", "seconds"))
            rest = {"steps": [steps, max(steps, budget)], "seconds": [seconds] * 2, "score": [worst] * 2}
            curve = {name: np.append(curve.get(name, []), rest.get(name, [np.nan] * 2)) for name in curve | rest}
        elif run["status"] != "done":
            continue
        curves[run["seed"]] = curve
    return curves


def area(curve: Curve, start: float, end: float) -> float:
    """The mean height of the learning curve between two steps. A run that stopped early keeps its last score."""
    inside = curve["steps"][(start < curve["steps"]) & (curve["steps"] < end)]
    steps = np.concatenate([[start], inside, [end]])
    scores = np.interp(steps, curve["steps"], curve["score"])
    return float(np.trapezoid(scores, steps) / (end - start) if start < end else curve["score"][-1])


def aligned(curves: Collection[Curve], x: str, y: str = "score") -> tuple[np.ndarray, np.ndarray]:
    """Shared positions along ``x``, and each run's ``y`` there, as (positions, runs). An ended run stays level."""
    known = [(curve[x][~np.isnan(curve[y])], curve[y][~np.isnan(curve[y])]) for curve in curves if y in curve]
    known = [(xs, ys) for xs, ys in known if len(xs)]
    if not known:
        return np.empty(0), np.empty((0, 0))
    positions = max((xs for xs, _ in known), key=lambda xs: xs[-1])
    if x == "seconds":  # one run that the machine held up must not stretch its variant's curve
        positions = np.linspace(0, np.median([xs[-1] for xs, _ in known]), MAX_POINTS)
    elif len(positions) > MAX_POINTS:
        positions = np.linspace(positions[0], positions[-1], MAX_POINTS)
    return positions, np.stack([np.interp(positions, xs, ys) for xs, ys in known], axis=-1)
