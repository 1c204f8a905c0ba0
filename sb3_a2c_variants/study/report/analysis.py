"""A results folder as pandas DataFrames."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_a2c_variants.common.secrets import scrubbed
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.folder import BUILT_IN_COLUMNS, CURVE_COLUMNS, LAST, read_json, run_folder, run_path
from sb3_a2c_variants.study.report import statistics
from sb3_a2c_variants.study.report.curves import Curve, aligned, area, scored_curves
from sb3_a2c_variants.study.report.differences import differences
from sb3_a2c_variants.study.report.summary import Strata, scopes, strata, summarise
from sb3_a2c_variants.study.spec.settings import stored


class Analysis:
    """The tables that a report is made from. Users get them as :class:`~sb3_a2c_variants.study.Results`."""

    def __init__(self, folder: str | Path, index: dict[str, Any] | None = None) -> None:
        self.folder = Path(folder)
        if index is None and not (self.folder / "study.json").is_file():
            raise StudyError(
                f"{folder} holds no study.json. Give the folder that was the --out of `ablate` or `train`."
            )
        self.index = index or read_json(self.folder / "study.json")
        self.baseline: str = self.index["baseline"]
        self.cells = {(entry["env"], entry["variant"]): self._cell(entry) for entry in self.index["cells"]}
        self.envs = list(dict.fromkeys(env for env, _ in self.cells))
        self.variants = list(dict.fromkeys(variant for _, variant in self.cells))
        self.scopes = scopes(self.envs)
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

        ``final`` is the last evaluation's score. ``area`` is the mean height of the learning curve, from the first
        evaluation after training began. A run that diverged has, from then on, the lowest score in its environment.
        """
        rows, shares = [], {env: self._share_before_area(env) for env in self.envs}
        for (env, variant), records in self.records.items():
            budget = self.cells[env, variant]["settings"]["steps"]
            for record in records:
                row = {"env": env, "variant": variant, "seed": record["seed"], "status": record["status"]}
                if (curve := self.scored[env, variant].get(record["seed"])) is not None:
                    row |= {"final": curve["score"][-1], "area": area(curve, shares[env] * budget, budget)}
                row |= {name: values[-1] for name, values in record["curve"].items() if name in CURVE_COLUMNS[:3]}
                rows.append(row | {"error": record.get("error") and scrubbed(record["error"])})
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
    def models(self) -> pd.DataFrame:
        """A row for each run whose model was kept, with the ``folder`` to evaluate, record or export."""
        rows = [
            (env, variant, seed, str(run_folder(self.folder, cell["runs"], seed)))
            for (env, variant), cell in self.cells.items()
            for seed in cell["seeds"]
            if (run_folder(self.folder, cell["runs"], seed) / LAST).is_file()
        ]
        return pd.DataFrame(rows, columns=["env", "variant", "seed", "folder"])

    @cached_property
    def measures(self) -> list[str]:
        """The columns of :attr:`curves` that come from the study's own ``measures``."""
        return [name for name in self.curves if name not in BUILT_IN_COLUMNS]

    @cached_property
    def scales(self) -> pd.DataFrame:
        """For each environment, the scores that count as 0 and 1 when environments are pooled.

        They are its ``score_range``, or else the extremes of the variants' curves, which one wild run cannot move.
        """
        rows = []
        for env in self.envs:
            stated = self.cells[env, self.baseline]["score_range"]
            by_variant = [self.scored[env, variant].values() for variant in self.variants]
            heights = [height for runs in by_variant if runs for height in statistics.iqm(aligned(runs, "steps")[1])]
            low, high = stated or (min(heights, default=0.0), max(heights, default=0.0))
            rows.append((env, low, high if high > low else low + 1, stated is not None))
        return pd.DataFrame(rows, columns=["env", "low", "high", "stated"]).set_index("env")

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each environment and variant, and pooled rows whose ``env`` is "(all)" if there are several.

        For ``final`` and ``area``: the interquartile mean and its interval (``_low``, ``_high``), the probability
        of improving on the baseline (``_improves``, with its interval), and the ``_verdict``.
        """
        return summarise(self.runs, self.scales, self.baseline)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """The settings in which the variants differ, with their batch size and number of updates."""
        return differences(self.cells, self.records, self.index["defaults"])

    def time_to_score(self, scores: Mapping[str, float] | None = None) -> pd.DataFrame:
        """The median training time and steps until an evaluation first reaches a score.

        A run that never reaches it, or that failed, counts as infinite.

        :param scores: The score for each environment. By default, each run's ``stop_at``.
        """
        rows = []
        for (env, variant), curves in self.scored.items():
            target = self.cells[env, variant]["stop_at"] if scores is None else scores.get(env)
            if target is None or not curves:
                continue
            failed = [np.inf for record in self.records[env, variant] if record["status"] == "failed"]
            seconds, steps = (
                [np.min(curve[axis][curve["score"] >= target], initial=np.inf) for curve in curves.values()] + failed
                for axis in ("seconds", "steps")
            )
            reached = int(np.isfinite(steps).sum())
            rows.append((env, variant, target, len(steps), reached, np.median(seconds), np.median(steps)))
        return pd.DataFrame(rows, columns=["env", "variant", "score", "runs", "reached", "seconds", "steps"])

    def strata(self, scope: str, metric: str) -> Strata:
        """By variant, the scores of its runs in each environment of the scope."""
        found = strata(self.runs, self.scales, scope, metric)
        return {variant: statistics.known(scores) for variant, scores in found.items()}

    def _cell(self, entry: dict[str, Any]) -> dict[str, Any]:
        cell = entry | read_json(self.folder / "runs" / entry["runs"] / "setup.json")
        # A folder from release 0.1 may hold secrets.
        return cell | {"settings": stored(cell["settings"]), "point": stored(cell["point"])}

    def _share_before_area(self, env: str) -> float:
        """The share of a run before the first evaluation that is due after step 0. All variants get the same."""
        settings = [self.cells[env, variant]["settings"] for variant in self.variants]
        return max(each["eval"]["every"] / each["steps"] for each in settings)

    def _record(self, cell: dict[str, Any], seed: int) -> dict[str, Any]:
        path = run_path(self.folder, cell["runs"], seed)
        return read_json(path) if path.exists() else {"seed": seed, "status": "missing", "curve": {}}
