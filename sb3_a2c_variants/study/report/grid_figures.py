"""Scores over a grid: a curve for one argument, a heat map for more."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_a2c_variants.study.report.analysis import Analysis
from sb3_a2c_variants.study.report.figures import COLOURS, MAX_PANELS, add_legend, line_styles, panels
from sb3_a2c_variants.study.report.statistics import MIN_SEEDS
from sb3_a2c_variants.study.report.summary import METRICS
from sb3_a2c_variants.study.report.tables import number, scope_name
from sb3_a2c_variants.study.spec.settings import show

Points = dict[tuple[str, ...], str]  # the variant at each point of a grid

MAX_TICKS = 25
MAX_NUMBERED_CELLS = 100


def grid_figures(results: Analysis) -> Iterator[tuple[str, Figure]]:
    """A title and a figure for each grid. Variants that share a grid of one argument share its figure."""
    grids: dict[tuple[str, ...], dict[str, Points]] = {}
    for variant in results.variants:
        cell = results.cells[results.envs[0], variant]
        if cell["point"]:
            family = grids.setdefault(tuple(cell["point"]), {}).setdefault(cell["family"], {})
            family[tuple(map(show, cell["point"].values()))] = variant
    for keys, families in grids.items():
        if len(keys) == 1:
            yield keys[0], _curves(results, keys[0], dict(itertools.islice(families.items(), len(COLOURS))))
        else:
            for name, points in itertools.islice(families.items(), len(COLOURS)):
                yield ": ".join(filter(None, (name, " and ".join(keys)))), _heat_maps(results, keys, points)


def _cases(results: Analysis, height: float) -> tuple[Figure, list[tuple[Axes, str, str, Any]]]:
    """A panel for each environment and metric, with its rows of the summary."""
    shown = results.scopes[:MAX_PANELS]
    figure, axes = panels(len(shown) * len(METRICS), len(METRICS), height)
    summary = results.summary.set_index(["env", "variant"])
    cases = []
    for panel, (scope, metric) in zip(axes, itertools.product(shown, METRICS), strict=True):
        panel.set_title(f"{METRICS[metric]}: {scope_name(scope)}")
        cases.append((panel, scope, metric, summary.xs(scope)))
    return figure, cases


def _curves(results: Analysis, key: str, families: dict[str, Points]) -> Figure:
    """The values stand evenly spaced, as listed: a grid may mix numbers, text and null."""
    values = list(dict.fromkeys(value for points in families.values() for (value,) in points))
    styles = line_styles(list(families))
    figure, cases = _cases(results, 2.7)
    for panel, scope, metric, summary in cases:
        runs = results.strata(scope, metric)
        for family, points in families.items():
            positions = [values.index(value) for (value,) in points]
            rows, colour = summary.loc[list(points.values())], styles[family]["color"]
            panel.plot(positions, rows[metric], marker="o", markersize=4, **styles[family])
            panel.fill_between(positions, rows[f"{metric}_low"], rows[f"{metric}_high"], color=colour, alpha=0.12, lw=0)
            for position, variant in zip(positions, points.values(), strict=True):
                if variant in runs and min(map(len, runs[variant])) < MIN_SEEDS:
                    dots = np.concatenate(runs[variant])
                    panel.plot(np.full(len(dots), position), dots, ".", color=colour, alpha=0.4, markersize=3)
        _ticks(panel.xaxis, key, values)
    if len(families) > 1:
        add_legend(figure, styles)
    return figure


def _heat_maps(results: Analysis, keys: tuple[str, ...], points: Points) -> Figure:
    """The last argument runs across, and every mix of the others down."""
    rows = list(dict.fromkeys(point[:-1] for point in points))
    columns = list(dict.fromkeys(point[-1] for point in points))
    figure, cases = _cases(results, max(2.7, 1 + 0.22 * min(len(rows), MAX_TICKS)))
    for panel, _, metric, summary in cases:
        scores = summary.loc[list(points.values()), metric].to_numpy(float).reshape(len(rows), len(columns))
        image = panel.imshow(scores, cmap="cividis", aspect="auto", interpolation="none")
        figure.colorbar(image)
        if scores.size <= MAX_NUMBERED_CELLS and len(columns) <= 8:
            for (row, column), score in np.ndenumerate(scores):
                colour = "black" if score > np.dot(image.get_clim(), (0.45, 0.55)) else "white"
                panel.text(column, row, number(score), ha="center", va="center", color=colour, fontsize=8)
        _ticks(panel.xaxis, keys[-1], columns)
        _ticks(panel.yaxis, ", ".join(keys[:-1]), [", ".join(row) for row in rows])
        panel.grid(False)
    return figure


def _ticks(axis: Any, name: str, labels: list[str]) -> None:
    stride = -(-len(labels) // MAX_TICKS)
    crowded = axis.axis_name == "x" and len(labels) * max(map(len, labels)) > 48
    slant = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(range(0, len(labels), stride), labels[::stride], **slant)
    axis.set_label_text(name)
