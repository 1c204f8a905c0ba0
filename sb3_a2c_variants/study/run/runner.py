"""Make the runs that a results folder lacks, sharing them with any other command on that folder."""

import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from sb3_a2c_variants.common.secrets import blank_out_secrets
from sb3_a2c_variants.common.system import usable_cores
from sb3_a2c_variants.presets.settings import count
from sb3_a2c_variants.study.errors import StudyError, WorkerLostError
from sb3_a2c_variants.study.folder import identity, read_json, run_path, write_file, write_index, write_json
from sb3_a2c_variants.study.run.disk import announce_space, models_to_keep
from sb3_a2c_variants.study.run.inputs import Inputs, changed, changed_midway, disagreements
from sb3_a2c_variants.study.run.keeping import write_setup
from sb3_a2c_variants.study.run.progress import Progress
from sb3_a2c_variants.study.run.user_code import start_afresh
from sb3_a2c_variants.study.run.workers import Processes, ThisProcess, Workers
from sb3_a2c_variants.study.spec.cells import Cell
from sb3_a2c_variants.study.spec.run_setup import Setup
from sb3_a2c_variants.study.spec.settings import texts_in

Item = TypeVar("Item")
Answer = TypeVar("Answer")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Run:
    setup: Setup
    seed: int
    provenance: dict[str, Any]
    path: Path
    keep: tuple[str, ...]

    @property
    def scratch(self) -> Path:
        return self.path.with_suffix("")


def run_study(
    heading: dict[str, str],
    cells: list[Cell],
    out: Path,
    jobs: int | None,
    ray: str | None,
    retry_failed: bool,
    progress: bool,
    keep_models: bool | str | None,
) -> dict[str, Any]:
    """Return the study's index, as written to study.json. ``heading`` is its name, description and baseline."""
    if (out / "study.json").exists():
        read_json(out / "study.json")  # Never write over a newer format, or a stranger's file.
    with ExitStack() as stack:
        stack.callback(blank_out_secrets, out / "output.log", texts_in([cell.setup.settings for cell in cells]))
        workers = stack.enter_context(closing(_workers(cells, out, jobs, ray)))
        out.mkdir(parents=True, exist_ok=True)
        check = partial(_check, workers=workers, out=out)
        checked = {id(cell): facts for cell, facts in _in_parallel(check, cells, workers)}
        index, runs = _plan(cells, [checked[id(cell)] for cell in cells], out, keep_models)
        write_index(out, heading | index)
        inputs = _set_aside(runs, workers, retry_failed)
        missing = [run for run in runs if not run.path.exists()]
        logger.info(_tally(out, runs, missing))
        announce_space(_space_for(missing, workers, out), out)
        with closing(Progress({run.scratch: run.setup.settings["steps"] for run in missing}, progress)) as bar:
            _make_all(missing, inputs, workers, bar)
    return heading | index


def _workers(cells: list[Cell], out: Path, jobs: int | None, ray: str | None) -> Workers:
    if jobs is not None:
        count(0 if ray is None else 1, 4096).require("jobs", jobs)
    if ray is not None:
        from sb3_a2c_variants.study.run.cluster import Cluster

        return Cluster(ray, jobs)
    if jobs == 0:
        start_afresh([cell.setup for cell in cells])
        return ThisProcess()
    return Processes(jobs or usable_cores(), out / "output.log")


def _check(cell: Cell, workers: Workers, out: Path) -> dict[str, Any]:
    try:
        return workers.call("check", cell.setup, (out / "runs").resolve(), device=cell.setup.device)
    except (StudyError, WorkerLostError) as error:
        raise StudyError(f"{error} (variant {cell.variant!r} on {cell.env})") from error


def _plan(
    cells: list[Cell], checked: list[dict[str, Any]], out: Path, keep_models: bool | str | None
) -> tuple[dict[str, Any], list[_Run]]:
    entries, runs, defaults = [], {}, {}
    env_order = list(dict.fromkeys(cell.env for cell in cells))
    for cell, facts in zip(cells, checked, strict=True):
        settings = cell.setup.settings
        key, described = identity(settings, facts["provenance"])
        if not (out / "runs" / key / "setup.json").exists():
            write_json(out / "runs" / key / "setup.json", described)
        defaults[settings["algorithm"]] = facts["defaults"]
        names = {name: getattr(cell, name) for name in ("variant", "env", "family", "point", "seeds")}
        entries.append(names | {"runs": key, "stop_at": facts["stop_at"], "score_range": settings.get("score_range")})
        keep = models_to_keep(cell, keep_models)
        for seed in cell.seeds:
            run = _Run(cell.setup, seed, facts["provenance"], run_path(out, key, seed), keep)
            runs[run.path] = (env_order.index(cell.env), cell.setup.cores, seed), run
    # Variants take turns, so that a slow spell of the machine, or a kill, hits them alike.
    ordered = [run for _, run in sorted(runs.values(), key=lambda entry: entry[0])]
    return {"cells": entries, "defaults": defaults}, ordered


def _set_aside(runs: list[_Run], workers: Workers, retry_failed: bool) -> Inputs:
    """Rename the records of the runs that must be made again. Return the inputs of the others."""
    records = {}
    for run in runs:
        with suppress(FileNotFoundError):  # Not made yet, or set aside by another command.
            record = read_json(run.path)
            records[run.path] = record["status"], set(record.get("inputs", {}).items())
    recorded = set().union(*(inputs for _, inputs in records.values()))
    ask = changed if workers.shares_disk else partial(workers.call, "changed")
    stale = ask(runs[0].setup, recorded) if recorded else set()
    if stale:
        logger.info(f"Runs are made again, because {', '.join(sorted({label for label, _ in stale})[:3])} changed.")
    for path, (status, inputs) in records.items():
        reason = "stale" if inputs & stale else "failed" if retry_failed and status == "failed" else None
        if reason:
            with suppress(FileNotFoundError):
                aside = path.with_name(f"{reason}-{time.time_ns()}-{path.name}")
                if reason == "stale" and (path.with_suffix("") / "setup.json").exists():  # Its models.
                    os.renames(path.with_suffix(""), path.with_name("earlier") / aside.stem)
                path.rename(aside)
    return dict(recorded - stale)


def _tally(out: Path, runs: list[_Run], missing: list[_Run]) -> str:
    others = len(set(out.glob("runs/*/seed-*.json")) - {run.path for run in runs})
    kept = f" {others} others there have other settings, seeds or versions: kept, but not used." if others else ""
    return f"{len(runs)} runs, {len(runs) - len(missing)} of them already in {out}.{kept}"


def _space_for(runs: list[_Run], workers: Workers, out: Path) -> int:
    """The bytes that the runs' models and copies of code will take."""

    def of_one(run: _Run) -> int:
        with suppress(WorkerLostError):  # That is for the run itself to meet and record.
            size = workers.call("model_bytes", run.setup, (out / "runs").resolve(), device=run.setup.device)
            return len(run.keep) * size + sum(map(len, run.setup.files.values()))
        return 0

    counts = Counter(run.path.parent for run in runs if run.keep)
    samples = list({run.path.parent: run for run in runs if run.keep}.values())
    return sum(size * counts[run.path.parent] for run, size in _in_parallel(of_one, samples, workers))


def _make_all(runs: list[_Run], inputs: Inputs, workers: Workers, bar: Progress) -> None:
    """Runs that another command holds are tried again until they have a record, in case that command dies."""
    while runs:
        held = []
        for run, record in _in_parallel(partial(_make, workers=workers, bar=bar), runs, workers):
            if record is None:
                held.append(run)
                continue
            if labels := disagreements(record.get("inputs", {}), inputs):
                raise changed_midway(labels[0])
            inputs = record.get("inputs", {}) | inputs
            bar.finish(run.scratch)
        runs = held
        time.sleep(0.5 if held else 0)


def _make(run: _Run, workers: Workers, bar: Progress) -> dict[str, Any] | None:
    """The run's record, or ``None`` if another command is making it."""
    bar.start(run.scratch)
    try:
        # The system frees the lock of a process that dies.
        with FileLock(run.path.with_name(f".{run.scratch.name}.lock"), blocking=False):
            if run.path.exists():
                return read_json(run.path)
            record = _record(run, workers)
            for name, content in record.pop("files", {}).items():
                write_file(run.scratch / name, content)
            if has_models := any((run.scratch / name).exists() for name in run.keep):
                described = identity(run.setup.settings, run.provenance)[1]
                write_setup(run.scratch, run.setup, described | {"seed": run.seed})
            write_json(run.path, {"seed": run.seed, **record})
            if record["status"] != "failed":  # --retry-failed goes on from the checkpoints.
                _clear_scratch(run.scratch, has_models)
            return record
    except Timeout:
        return None


def _clear_scratch(folder: Path, has_models: bool) -> None:
    if not has_models:
        return shutil.rmtree(folder, ignore_errors=True)
    for path in (folder / "steps", *folder.glob("checkpoint_*"), *folder.glob(".*.partial")):
        path.unlink(missing_ok=True)


def _record(run: _Run, workers: Workers) -> dict[str, Any]:
    arguments = (run.setup, run.seed, run.provenance, run.scratch.resolve() if workers.shares_disk else None, run.keep)
    for _ in range(2):  # One death may be the machine's fault.
        try:
            return workers.call("run", *arguments, cores=run.setup.cores, device=run.provenance["versions"]["device"])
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
    threads = ThreadPoolExecutor(workers.capacity)
    try:
        futures = {threads.submit(function, item): item for item in items}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
