"""A results folder as pandas DataFrames."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_a2c_variants.study import summary
from sb3_a2c_variants.study.curves import Curve, area, scored_curves
from sb3_a2c_variants.study.differences import differences
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.folder import read_json, run_path

CURVE_COLUMNS = ["steps", "seconds", "updates", "score"]


class Results:
    """The runs of the study that was last run in a folder.

    :param index: the contents of study.json, from a caller that has just written it
    """

    def __init__(self, folder: str | Path, index: dict[str, Any] | None = None) -> None:
        self.folder = Path(folder)
        if index is None and not (self.folder / "study.json").is_file():
            raise StudyError(f"{folder} holds no study.json. Give the folder that was the --out of `ablate`.")
        self.index = index or read_json(self.folder / "study.json")
        self.baseline: str = self.index["baseline"]
        self.cells = {
            (cell["env"], cell["variant"]): cell | read_json(self.folder / "runs" / cell["runs"] / "setup.json")
            for cell in self.index["cells"]
        }
        self.envs = list(dict.fromkeys(env for env, _ in self.cells))
        self.variants = list(dict.fromkeys(variant for _, variant in self.cells))
        self.records = {key: [self._record(cell, seed) for seed in cell["seeds"]] for key, cell in self.cells.items()}

    @cached_property
    def scored(self) -> dict[tuple[str, str], dict[int, Curve]]:
        """By environment and variant, then seed: the curves that the statistics count."""
        worst = self.curves.groupby("env")["score"].min()
        return {
            key: scored_curves(records, self.cells[key]["settings"]["steps"], worst.get(key[0], np.nan))
            for key, records in self.records.items()
        }

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run, with its ``status``: done, diverged, failed or missing.

        ``final`` is the last evaluation's score and ``area`` the mean height of the learning curve. A run that
        diverged has, from then on, the lowest score seen in its environment.
        """
        rows = []
        for (env, variant), records in self.records.items():
            budget = self.cells[env, variant]["settings"]["steps"]
            for record in records:
                row = {"env": env, "variant": variant, "seed": record["seed"], "status": record["status"]}
                if (curve := self.scored[env, variant].get(record["seed"])) is not None:
                    row |= {"final": curve["score"][-1], "area": area(curve, budget)}
                row |= {name: values[-1] for name, values in record["curve"].items() if name in CURVE_COLUMNS[:3]}
                rows.append(row | {"error": record.get("error")})
        numbers = ["final", "area", *CURVE_COLUMNS[:3]]
        runs = pd.DataFrame(rows, columns=["env", "variant", "seed", "status", *numbers, "error"])
        runs.insert(len(runs.columns) - 1, "steps_per_second", runs["steps"] / runs["seconds"])
        return runs

    @cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each evaluation of each run, as it was recorded. ``seconds`` leaves evaluation out."""
        rows = [
            {"env": env, "variant": variant, "seed": record["seed"], **dict(zip(record["curve"], values, strict=True))}
            for (env, variant), records in self.records.items()
            for record in records
            for values in zip(*record["curve"].values(), strict=True)
        ]
        columns = dict.fromkeys(["env", "variant", "seed", *CURVE_COLUMNS, *(name for row in rows for name in row)])
        return pd.DataFrame(rows, columns=list(columns))

    @cached_property
    def scales(self) -> pd.DataFrame:
        """For each environment, the scores that count as 0 and 1 when environments are pooled."""
        return summary.scales(self)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each environment and variant, and pooled rows whose ``env`` is "(all)" if there are several.

        For ``final`` and ``area``: the interquartile mean and its interval (``_low``, ``_high``), the probability
        of improving on the baseline (``_improves``, with its interval), and the ``_verdict``.
        """
        return summary.summarise(self)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """The settings in which the variants differ, with their batch size and number of updates."""
        return differences(self)

    def time_to_score(self, scores: Mapping[str, float] | None = None) -> pd.DataFrame:
        """The median training time and steps until an evaluation first reaches a score; infinite if never.

        :param scores: by environment; by default each run's ``stop_at``
        """
        rows = []
        for (env, variant), curves in self.scored.items():
            target = self.cells[env, variant]["stop_at"] if scores is None else scores.get(env)
            if target is None or not curves:
                continue
            seconds, steps = (
                [np.min(curve[axis][curve["score"] >= target], initial=np.inf) for curve in curves.values()]
                for axis in ("seconds", "steps")
            )
            reached = int(np.isfinite(steps).sum())
            rows.append((env, variant, target, len(curves), reached, np.median(seconds), np.median(steps)))
        return pd.DataFrame(rows, columns=["env", "variant", "score", "runs", "reached", "seconds", "steps"])

    def report(self) -> Path:
        """Write report.html, with its figures as PDF and its tables as CSV and LaTeX. Returns the page's path."""
        from sb3_a2c_variants.study.report import write_report

        return write_report(self)

    def _record(self, cell: dict[str, Any], seed: int) -> dict[str, Any]:
        path = run_path(self.folder, cell["runs"], seed)
        return read_json(path) if path.exists() else {"seed": seed, "status": "missing", "curve": {}}
