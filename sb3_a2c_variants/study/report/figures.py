"""The report's figures."""

import itertools
import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from sb3_a2c_variants.study.report import statistics
from sb3_a2c_variants.study.report.analysis import Analysis
from sb3_a2c_variants.study.report.curves import aligned
from sb3_a2c_variants.study.report.summary import METRICS
from sb3_a2c_variants.study.report.tables import number, scope_name
from sb3_a2c_variants.study.spec.cells import POOLED

STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "text.parse_math": False,  # a variant may be called $x$
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "pdf.fonttype": 42,  # publishers refuse Type 3
}
# Okabe and Ito's colours for colour-blind readers, their pale yellow last. Dashes tell the lines apart in grey.
COLOURS = ("#000000", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#C5B800")
DASHES = ("-", "-", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), "-", (0, (2.5, 1.5)), (0, (5, 1, 1, 1, 1, 1)))
WIDTH = 10
MAX_PANELS = 9
MAX_ROWS = 30
AXIS_NAMES = {"steps": "Environment steps", "seconds": "Seconds of training"}


def best(results: Analysis, count: int) -> list[str]:
    """The baseline and the variants with the largest area under the curve, in the study's order."""
    overall = results.summary[results.summary["env"] == results.scopes[0]]
    ranked = overall.sort_values("area", ascending=False, kind="stable")["variant"]
    chosen = list(dict.fromkeys([results.baseline, *ranked]))[:count]
    return [results.baseline, *(name for name in results.variants if name in chosen[1:])]


def line_styles(names: list[str]) -> dict[str, dict[str, Any]]:
    looks = itertools.cycle(zip(COLOURS, DASHES, strict=True))
    return {name: {"color": colour, "linestyle": dash} for name, (colour, dash) in zip(names, looks, strict=False)}


def variant_styles(results: Analysis) -> dict[str, dict[str, Any]]:
    return line_styles(best(results, len(COLOURS)))


def panels(count: int, columns: int, height: float = 2.7, **shared: Any) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH, rows * height + 0.5), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def add_legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> None:
    labels = [textwrap.fill(name, 45) for name in styles]
    columns = max(1, min(len(labels), 130 // (max(map(len, labels)) + 10)))
    columns = math.ceil(len(labels) / math.ceil(len(labels) / columns))  # rows of even length
    lines = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(lines, labels, loc="outside upper center", ncols=columns, handlelength=3)


def learning_curves(results: Analysis, x: str) -> Figure:
    envs, styles = results.envs[:MAX_PANELS], variant_styles(results)
    figure, axes = panels(len(envs), 2 if len(envs) == 4 else min(len(envs), 3), 3.6 if len(envs) < 3 else 2.7)
    for panel, env in zip(axes, envs, strict=True):
        for variant, style in styles.items():
            if curves := results.scored[env, variant].values():
                positions, scores = aligned(curves, x)
                value, low, high = statistics.iqm_interval([scores], resamples=2000)
                panel.plot(positions, value, **style)
                panel.fill_between(positions, low, high, color=style["color"], alpha=0.12, linewidth=0)
                for curve in curves if len(curves) < statistics.MIN_SEEDS else ():
                    panel.plot(curve[x], curve["score"], color=style["color"], alpha=0.35, linewidth=0.6)
        label(panel, env, x, "Score")
    add_legend(figure, styles)
    return figure


def diagnostics(results: Analysis, quantities: dict[str, str]) -> Figure:
    """Each quantity's IQM over the runs, by steps."""
    styles = variant_styles(results)
    cases = list(itertools.product(results.envs[:MAX_PANELS], quantities))
    figure, axes = panels(len(cases), min(len(quantities), 3) if len(quantities) > 1 else min(len(cases), 3))
    for panel, (env, quantity) in zip(axes, cases, strict=True):
        heights = []
        for variant, style in styles.items():
            positions, values = aligned(results.scored[env, variant].values(), "steps", quantity)
            if values.size:
                middle = statistics.iqm(values)
                heights += list(middle[positions > 0])
                panel.plot(positions, middle, **style)
        if heights and quantity != "entropy" and 0 < 30 * min(heights) < max(heights):
            panel.set_yscale("log")
            panel.yaxis.set_major_formatter("{x:g}")
            panel.minorticks_off()
        label(panel, env, "steps", quantities[quantity])
    add_legend(figure, styles)
    return figure


def comparison(results: Analysis) -> Figure:
    """Final score, area and probability of improvement over the whole study, with every run as a dot."""
    scope, names = results.scopes[0], best(results, MAX_ROWS)
    summary = results.summary[results.summary["env"] == scope].set_index("variant")
    figure, (*score_axes, chance_axis) = panels(3, 3, 0.6 + 0.36 * len(names), sharey=True)
    for panel, (metric, title) in zip(score_axes, METRICS.items(), strict=True):
        runs = results.strata(scope, metric)
        for row, name, colour in _rows(results, names):
            dots = np.concatenate(runs.get(name, [[]]))
            panel.plot(dots, row + np.linspace(0.18, 0.34, len(dots)), ".", color=colour, alpha=0.4, markersize=3)
            _point_and_bar(panel, summary.loc[name], metric, row, color=colour)
        panel.set(title=title, xlabel="Normalised score" if scope == POOLED else f"Score on {scope}")
        panel.xaxis.set_major_locator(MaxNLocator(5))
    for row, name, colour in _rows(results, names):
        _point_and_bar(chance_axis, summary.loc[name], "final_improves", row - 0.15, color=colour)
        _point_and_bar(chance_axis, summary.loc[name], "area_improves", row + 0.15, color=colour, markerfacecolor="w")
    chance_axis.axvline(0.5, color="grey", linewidth=0.8)
    chance_axis.set(title="P(improves on the baseline)", xlabel="Filled: final score. Open: area", xlim=(-0.03, 1.03))
    _name_rows(score_axes[0], names)
    return figure


def speed(results: Analysis) -> Figure:
    envs, names = results.envs[:MAX_PANELS], best(results, MAX_ROWS)
    medians = results.runs.groupby(["env", "variant"])["steps_per_second"].median()
    figure, axes = panels(len(envs), min(len(envs), 3), 0.5 + 0.26 * len(names), sharey=True)
    for panel, env in zip(axes, envs, strict=True):
        speeds = [medians[env, name] for name in names]
        bars = panel.barh(range(len(names)), speeds, 0.65, color=[colour for *_, colour in _rows(results, names)])
        panel.bar_label(bars, [number(value, 0) for value in speeds], padding=3)
        panel.set(title=scope_name(env), xlabel="Steps a second")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.margins(x=0.2)
        panel.grid(False)
    _name_rows(axes[0], names)
    return figure


def _rows(results: Analysis, names: list[str]) -> Iterator[tuple[int, str, str]]:
    styles = variant_styles(results)
    return ((row, name, styles.get(name, {"color": "grey"})["color"]) for row, name in enumerate(names))


def _name_rows(panel: Axes, names: list[str]) -> None:
    panel.set_yticks(range(len(names)), [textwrap.fill(name, 50) for name in names])
    panel.set_ylim(len(names) - 0.4, -0.6)


def _point_and_bar(panel: Axes, estimates: Any, name: str, row: float, **style: Any) -> None:
    panel.plot([estimates[f"{name}_low"], estimates[f"{name}_high"]], [row, row], color=style["color"], linewidth=2)
    panel.plot(estimates[name], row, "o", markersize=5, **style)


def label(panel: Axes, title: str, x: str, y: str) -> None:
    panel.set(title=title, xlabel=AXIS_NAMES[x], ylabel=y)
    panel.set_xlim(left=0)
    panel.xaxis.set_major_locator(MaxNLocator(6))
    if x == "steps":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
