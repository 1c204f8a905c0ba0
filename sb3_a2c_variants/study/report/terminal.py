"""A study's tables and findings in the terminal."""

import math

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sb3_a2c_variants.study.report import findings, tables
from sb3_a2c_variants.study.report.analysis import Analysis

MAX_ROWS = 40
_MARKS = {"better": " +", "worse": " -", "cannot tell": " ?"}


def print_summary(results: Analysis) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 120
    if description := results.index["description"]:
        console.print(Text(description + "\n"))
    done = results.runs[results.runs["status"] == "done"]
    shown, seconds = 0, done.groupby(["env", "variant"])["seconds"].median().to_dict()
    for scope, scores in tables.scores(results).groupby("Environment", sort=False):
        if shown and shown + len(scores) > MAX_ROWS:
            break
        shown += len(scores)
        rows = [
            (variant, runs, final, _chance(final_chance, final_verdict), area, _chance(area_chance, area_verdict))
            for _, variant, runs, final, final_chance, final_verdict, area, area_chance, area_verdict in scores.values
        ]
        columns = ["Variant", "Runs", "Final score", "P(impr.)", "Area", "P(impr.)"]
        table = pd.DataFrame(rows, columns=columns)
        table["Seconds"] = [tables.number(seconds.get((scope, variant), math.nan)) for variant in table["Variant"]]
        _print(console, table, str(scope))
    legend = "Interquartile means [95% intervals]. Against the baseline: + better, - worse, ? cannot tell."
    legend += "\nSeconds are the median of a run's training time."
    console.print(Text(f"{legend}\n{findings.evaluation(results)}\n", "dim"))
    _print(console, tables.measures(results), "The study's own measures, at the end of training")
    _print(console, tables.time_to_score(results), "Time to a score")
    _print(console, tables.troubles(results), "Runs that failed or diverged")
    for sentence in (*findings.findings(results), *findings.cautions(results)):
        console.print(Text(sentence), soft_wrap=True)


def _chance(estimate: str, verdict: str) -> str:
    return estimate.partition(" ")[0] + _MARKS.get(verdict, verdict)


def _print(console: Console, table: pd.DataFrame, title: str) -> None:
    if table.empty:
        return
    more = f"and {len(table) - MAX_ROWS} more in the report" if len(table) > MAX_ROWS else None
    shown = Table(box=box.SIMPLE_HEAD, caption=more, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in table.columns:
        shown.add_column(Text(name), overflow="fold")
    for row in table.values[:MAX_ROWS]:
        shown.add_row(*map(Text, row))  # as Text, a name such as [red] is not markup
    console.print(Text(title, "bold"), shown, "", sep="\n")
