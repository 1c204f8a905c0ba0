"""Make the runs that a results folder lacks, sharing them with any other command on that folder."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from sb3_a2c_variants.common.system import usable_cores
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.folder import identity, read_json, run_path, write_index, write_json
from sb3_a2c_variants.study.progress import Progress
from sb3_a2c_variants.study.run_setup import Setup
from sb3_a2c_variants.study.settings import require, whole
from sb3_a2c_variants.study.spec import Cell, Study
from sb3_a2c_variants.study.workers import Processes, ThisProcess, WorkerLostError, Workers

Item = TypeVar("Item")
Answer = TypeVar("Answer")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Run:
    setup: Setup
    seed: int
    provenance: dict[str, Any]
    path: Path

    @property
    def scratch(self) -> Path:
        return self.path.with_suffix("")


def run_study(
    study: Study, out: Path, jobs: int | None, ray: str | None, retry_failed: bool, progress: bool
) -> dict[str, Any]:
    """Returns the study's index, as written to study.json."""
    if (out / "study.json").exists():
        read_json(out / "study.json")  # never write over a newer format, or a stranger's file
    with closing(_workers(out, jobs, ray)) as workers:
        out.mkdir(parents=True, exist_ok=True)
        checked = {
            id(cell): facts for cell, facts in _in_parallel(partial(_check, workers=workers), study.cells, workers)
        }
        index, runs = _plan(study, [checked[id(cell)] for cell in study.cells], out)
        write_index(out, index)
        if retry_failed:
            _set_aside_failed(runs)
        missing = [run for run in runs if not run.path.exists()]
        logger.info(_tally(out, runs, missing))
        with closing(Progress({run.scratch: run.setup.settings["steps"] for run in missing}, progress)) as bar:
            _make_all(missing, workers, bar)
    return index


def _workers(out: Path, jobs: int | None, ray: str | None) -> Workers:
    if jobs is not None:
        require("jobs", jobs, whole(0 if ray is None else 1, 4096))
    if ray is not None:
        from sb3_a2c_variants.study.cluster import Cluster

        return Cluster(ray, jobs)
    return ThisProcess() if jobs == 0 else Processes(jobs or usable_cores(), out / "output.log")


def _check(cell: Cell, workers: Workers) -> dict[str, Any]:
    try:
        return workers.call("check", cell.setup)
    except (StudyError, WorkerLostError) as error:
        raise StudyError(f"{error} (variant {cell.variant!r} on {cell.env})") from error


def _plan(study: Study, checked: list[dict[str, Any]], out: Path) -> tuple[dict[str, Any], list[_Run]]:
    cells, runs, defaults = [], {}, {}
    env_order = list(dict.fromkeys(cell.env for cell in study.cells))
    for cell, facts in zip(study.cells, checked, strict=True):
        settings = cell.setup.settings
        key, described = identity(settings, facts["provenance"])
        if not (out / "runs" / key / "setup.json").exists():
            write_json(out / "runs" / key / "setup.json", described)
        defaults[settings["algorithm"]] = facts["defaults"]
        names = {
            "variant": cell.variant,
            "env": cell.env,
            "family": cell.family,
            "point": cell.point,
            "seeds": cell.seeds,
        }
        cells.append(names | {"runs": key, "stop_at": facts["stop_at"], "score_range": settings.get("score_range")})
        for seed in cell.seeds:
            run = _Run(cell.setup, seed, facts["provenance"], run_path(out, key, seed))
            runs[run.path] = (env_order.index(cell.env), cell.setup.cores, seed), run
    index = {
        "name": str(study.name or "Study"),
        "description": str(study.description or ""),
        "baseline": study.baseline_name,
        "cells": cells,
        "defaults": defaults,
    }
    # Variants take turns, so that a slow spell of the machine, or a kill, hits them alike.
    return index, [run for _, run in sorted(runs.values(), key=lambda entry: entry[0])]


def _set_aside_failed(runs: list[_Run]) -> None:
    for run in runs:
        with suppress(FileNotFoundError):  # not made yet, or set aside by another command
            if read_json(run.path)["status"] == "failed":
                run.path.rename(run.path.with_name(f"failed-{time.time_ns()}-{run.path.name}"))


def _tally(out: Path, runs: list[_Run], missing: list[_Run]) -> str:
    others = len(set(out.glob("runs/*/seed-*.json")) - {run.path for run in runs})
    kept = f" {others} others there have other settings, seeds or versions: kept, but not used." if others else ""
    return f"{len(runs)} runs, {len(runs) - len(missing)} of them already in {out}.{kept}"


def _make_all(runs: list[_Run], workers: Workers, bar: Progress) -> None:
    """Runs that another command holds are tried again until they have a record, in case it dies."""
    while runs:
        held = []
        for run, made in _in_parallel(partial(_make, workers=workers, bar=bar), runs, workers):
            if made:
                bar.finish(run.scratch)
            else:
                held.append(run)
        runs = held
        time.sleep(0.5 if held else 0)


def _make(run: _Run, workers: Workers, bar: Progress) -> bool:
    bar.start(run.scratch)
    try:
        # The system frees the lock of a process that dies.
        with FileLock(run.path.with_name(f".{run.scratch.name}.lock"), blocking=False):
            if not run.path.exists():
                record = _record(run, workers)
                write_json(run.path, {"seed": run.seed, **record})
                if record["status"] != "failed":  # --retry-failed goes on from the checkpoints
                    shutil.rmtree(run.scratch, ignore_errors=True)
    except Timeout:
        return False
    return True


def _record(run: _Run, workers: Workers) -> dict[str, Any]:
    arguments = (run.setup, run.seed, run.provenance, run.scratch.resolve() if workers.shares_disk else None)
    for _ in range(2):  # one death may be the machine's fault
        try:
            return workers.call("run", *arguments, cores=run.setup.cores)
        except WorkerLostError as error:
            lost = str(error)
    return {"status": "failed", "error": lost, "curve": {}}


def _in_parallel(
    function: Callable[[Item], Answer], items: Sequence[Item], workers: Workers
) -> Iterator[tuple[Item, Answer]]:
    """Each item with its answer, as they come. A thread only waits for a worker."""
    if isinstance(workers, ThisProcess):
        yield from ((item, function(item)) for item in items)
        return
    threads = ThreadPoolExecutor(workers.cores)
    try:
        futures = {threads.submit(function, item): item for item in items}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
