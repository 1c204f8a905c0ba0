"""The report's tables as text, and in each format in which a user's names must stay text."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd

from sb3_a2c_variants.study.report.analysis import Analysis
from sb3_a2c_variants.study.report.statistics import iqm
from sb3_a2c_variants.study.report.summary import METRICS, STATUSES
from sb3_a2c_variants.study.spec.cells import POOLED

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def number(value: float, digits: int | None = None) -> str:
    if not math.isfinite(value):
        return "never" if value == math.inf else ""
    return f"{value:z,.{digits_for(value) if digits is None else digits}f}"


def digits_for(value: float) -> int:
    """Decimals for three significant figures, and every figure before the point."""
    return min(6, max(0, 2 - math.floor(math.log10(abs(value))))) if value and math.isfinite(value) else 0


def interval(row: Any, name: str, digits: int) -> str:
    return with_interval([row[name + part] for part in ("", "_low", "_high")], digits)


def with_interval(estimate: Sequence[float], digits: int) -> str:
    value, low, high = (number(each, digits) for each in estimate)
    return f"{value} [{low}, {high}]" if low else value


def scope_name(scope: str) -> str:
    return "All environments, normalised" if scope == POOLED else scope


def scores(results: Analysis) -> pd.DataFrame:
    rows = []
    for scope, summary in results.summary.groupby("env", sort=False):
        digits = 2 if scope == POOLED else digits_for(summary[list(METRICS)].abs().max(axis=None))
        for row in summary.to_dict("records"):
            trouble = ", ".join(f"{row[status]} {status}" for status in STATUSES[1:] if row[status])
            runs = sum(row[status] for status in STATUSES)
            cells = [scope_name(str(scope)), row["variant"], f"{runs} ({trouble})" if trouble else str(runs)]
            for metric in METRICS:
                verdict = "baseline" if row["variant"] == results.baseline else row[f"{metric}_verdict"]
                chance = interval(row, f"{metric}_improves", 2)
                cells += [interval(row, metric, digits), chance, verdict if isinstance(verdict, str) else ""]
            rows.append(cells)
    comparisons = [name for title in ("Final score", "Area") for name in (title, "P(improves)", "Verdict")]
    return pd.DataFrame(rows, columns=["Environment", "Variant", "Runs", *comparisons])


def measures(results: Analysis) -> pd.DataFrame:
    """The study's own measures at the end of the finished runs, as interquartile means."""
    if not results.measures:
        return pd.DataFrame()
    curves = results.curves.merge(results.runs.query("status == 'done'")[["env", "variant", "seed"]])
    last = curves.groupby(["env", "variant", "seed"], sort=False)[results.measures].last().astype(float)
    table = last.groupby(["env", "variant"], sort=False).agg(_iqm_of_known).dropna(how="all")
    for name in table:
        digits = digits_for(table[name].abs().max() or 0.1)
        table[name] = [number(value, digits) for value in table[name]]
    table = table.rename(columns=lambda name: name.replace("_", " ")).rename_axis(["Environment", "Variant"])
    return table.reset_index(allow_duplicates=True)


def _iqm_of_known(values: pd.Series) -> float:
    return iqm(values.dropna().to_numpy()) if values.notna().any() else math.nan


def differences(results: Analysis) -> pd.DataFrame:
    table = results.differences.rename(columns={"env": "Environment", "variant": "Variant"})
    for column in ("batch size", "updates"):
        table[column] = [number(value, 0) for value in table[column]]
    shared = table.drop(columns="Environment").drop_duplicates()
    return shared if len(shared) == len(results.variants) else table


def time_to_score(results: Analysis) -> pd.DataFrame:
    rows = [
        (
            row.env,
            row.variant,
            number(row.score),
            f"{row.reached} of {row.runs}",
            number(row.seconds),
            number(row.steps, 0),
        )
        for row in results.time_to_score().itertuples()
    ]
    return pd.DataFrame(rows, columns=["Environment", "Variant", "Score", "Reached", "Median seconds", "Median steps"])


def troubles(results: Analysis) -> pd.DataFrame:
    """The runs that failed or diverged, those with the same error in one row."""
    runs = results.runs[results.runs["status"].isin(["failed", "diverged"])]
    rows = [
        (env, variant, status, ", ".join(map(str, same["seed"])), textwrap.shorten(str(error), 240))
        for (env, variant, status, error), same in runs.groupby(["env", "variant", "status", "error"], sort=False)
    ]
    return pd.DataFrame(rows, columns=["Environment", "Variant", "Status", "Seeds", "Error"])


def as_csv(table: pd.DataFrame) -> str:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    text = {name: table[name].map(inert) for name in table.select_dtypes(exclude="number")}
    return table.assign(**text).rename(columns=inert).to_csv(index=False, lineterminator="\n")


def as_latex(table: pd.DataFrame) -> str:
    """A ``tabular`` for the booktabs package."""

    def line(cells: Any) -> str:
        # The braces keep a leading [ or * from being read as part of the \\ before it.
        return " & ".join(f"{{{str(cell).translate(_LATEX)}}}" for cell in cells) + r" \\"

    body = map(line, table.itertuples(index=False))
    opening = rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}"
    return "\n".join(
        [opening, r"\toprule", line(table.columns), r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
    )
