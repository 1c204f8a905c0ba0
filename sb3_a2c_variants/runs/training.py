"""Train one model into a folder of its own."""

import itertools
import os
from contextlib import closing
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sb3_a2c_variants.checkpoint import latest_checkpoint
from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.extras import require_extra
from sb3_a2c_variants.common.rules import POSITIVE
from sb3_a2c_variants.common.threads import limited_threads
from sb3_a2c_variants.presets.settings import count
from sb3_a2c_variants.runs.progress import Display, ScoreLog
from sb3_a2c_variants.runs.summary import Summary
from sb3_a2c_variants.study.folder import BEST, LAST, identity, read_json, write_json
from sb3_a2c_variants.study.run import training
from sb3_a2c_variants.study.run.inputs import changed
from sb3_a2c_variants.study.run.keeping import BEST_POINT, Keeper, save_model, statistics_of, write_setup
from sb3_a2c_variants.study.run.recorder import Point, Recorder
from sb3_a2c_variants.study.run.single import setup_of
from sb3_a2c_variants.study.run.user_code import start_afresh
from sb3_a2c_variants.study.run.watch import watch
from sb3_a2c_variants.study.spec.run_setup import Setup
from sb3_a2c_variants.study.spec.settings import plain
from sb3_a2c_variants.study.spec.sources import CODE

_INTERRUPTED = "interrupted"
# What a run may leave in its folder before it has a checkpoint or a last model.
_EARLY_FILES = (
    BEST,
    statistics_of(Path(BEST)).name,
    BEST_POINT,
    _INTERRUPTED,
    CODE,
    "run.json",
    "curve.png",
    "report.html",
)


def train(
    env: str,
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    resume: bool = False,
    threads: int = 1,
    checkpoint_minutes: float = 5,
    progress: bool = True,
    **settings: Any,
) -> Path:
    """Train, evaluate and save one model: the run that a study would make. Return its folder.

    For example, ``train("Pendulum-v1", preset="auto", steps=200_000, out="pendulum")``.

    :param env: A Gymnasium id, ``module:Id``, ``module:Class`` or ``./file.py:Class``.
    :param out: By default, a folder in ``results/`` that is named after the settings.
    :param seed: One of a study's seeds.
    :param resume: Go on from the last checkpoint, if there is one. With more ``steps``, it extends the run in ``out``.
    :param threads: For the network. More help only a large one.
    :param checkpoint_minutes: The time between checkpoints.
    :param progress: Show a progress bar, or off a terminal a line for each evaluation, and the result.
    :param settings: Any setting of a study, and any argument of the algorithm.
    """
    count(1, 4096).require("threads", threads)
    POSITIVE.require("checkpoint_minutes", checkpoint_minutes)
    setup = setup_of(plain(env, "env"), seed, plain(settings, "settings"))
    if resume and setup.is_stock:
        raise SettingsError(f"stock {setup.settings['algorithm']} has no checkpoints to resume. Use A2CVariant or A3C.")
    if setup.settings.get("tensorboard_log"):
        require_extra("tensorboard", "tensorboard_log", "tensorboard")
    start_afresh([setup])
    with limited_threads(threads):
        key, described = identity(setup.settings, training.check(setup)["provenance"])
        folder = Path(out or Path("results", f"{key}-seed-{seed}"))
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder / ".lock", blocking=False):
                _make(folder, setup, described | {"seed": seed}, resume, checkpoint_minutes, progress)
        except Timeout as error:
            raise SettingsError(f"another command is training in {folder}.") from error
        except training.StaleCheckpointError as error:
            message = f"{error} has changed since the run in {folder} read it. Choose another --out."
            raise SettingsError(message) from error
    summary = Summary(folder)
    summary.write()
    if progress:
        print(summary.text(), f"Model: {folder / LAST}", sep="\n")
    return folder


def _make(out: Path, setup: Setup, described: dict[str, Any], resume: bool, minutes: float, shown: bool) -> None:
    """Nothing that is already in the folder is overwritten, or continued under other settings."""
    record = read_json(out / "run.json") if (out / "run.json").exists() else {}
    is_done, steps = record.get("status") == "done", setup.settings["steps"]
    if is_done or (out / LAST).exists() or any(out.glob("checkpoints/*.zip")):
        steps_before = _refuse_another_run(out, described, resume)
        if stale := changed(setup, record.get("inputs", {}).items()):
            raise training.StaleCheckpointError(min(stale)[0])
        if steps > steps_before:
            if latest_checkpoint(out / "checkpoints") is None:
                raise SettingsError(f"the run in {out} cannot be extended: its checkpoints are gone.")
            if record:  # First, or after a kill the longer run would seem to be done.
                write_json(out / "run.json", record | {"status": "running"})
            write_setup(out, setup, described)
            if shown:
                print(f"Extending {steps_before:,} steps to {steps:,}. Schedules now span the whole of that.")
        elif is_done and (out / LAST).exists():
            return
    else:
        _make_room(out)
        write_setup(out, setup, described)
    try:
        _train(out, setup, described, minutes, shown)
    except KeyboardInterrupt:
        if setup.is_stock:
            raise KeyboardInterrupt("Stock cannot resume. If it had begun, its weights are in interrupted/.") from None
        raise KeyboardInterrupt("Add --resume to go on from the last checkpoint.") from None


def _train(out: Path, setup: Setup, described: dict[str, Any], minutes: float, shown: bool) -> None:
    def write_record(status: str, **more: Any) -> None:
        write_json(out / "run.json", {"seed": recorder.seed, "status": status, "curve": recorder.curve, **more})

    def on_point(point: Point) -> None:
        keeper.after_evaluation(recorder.model, point)
        write_record("running")
        scores.add(point)
        display.add(point, recorder.model)

    def on_start() -> None:
        display.follow(recorder.model, recorder.progress["points"][-1]["score"])

    recorder, keeper = Recorder(setup, described["seed"], on_point, on_start), Keeper(setup, out, (LAST, BEST))
    checkpoints, device = out / "checkpoints", described["versions"]["device"]
    with (
        closing(ScoreLog(out, setup.settings.get("tensorboard_log"))) as scores,
        closing(Display(setup.settings["steps"], shown)) as display,
        training.watched(setup, checkpoints.resolve()),
    ):
        try:
            with training.trained(recorder, device, checkpoints, minutes) as model:
                inputs = watch.inputs()
                keeper.after_training(model)
        except KeyboardInterrupt:
            if setup.is_stock and recorder.has_begun:  # It has no checkpoints, but its weights need not be lost.
                write_setup(out / _INTERRUPTED, setup, described)
                save_model(recorder.model, setup, out / _INTERRUPTED / LAST)
            raise
    write_record("done", inputs=inputs)


def _make_room(out: Path) -> None:
    """For a run from step 0. Stock has no checkpoints, so the models here may be all that is left of a long attempt."""
    if (out / "setup.json").exists():
        read_json(out / "setup.json")  # Never write over a newer format, or a stranger's file.
    elif theirs := [name for name in (*_EARLY_FILES, statistics_of(out / LAST).name) if (out / name).exists()]:
        raise SettingsError(f"a run would write over {out / theirs[0]}. Choose another --out.")
    if (out / _INTERRUPTED).exists() or ((out / BEST_POINT).exists() and read_json(out / BEST_POINT)["steps"]):
        earlier = next(path for number in itertools.count(1) if not (path := out / f"attempt-{number}").exists())
        earlier.mkdir()
        for name in (*_EARLY_FILES, "tensorboard", "setup.json"):
            if (out / name).exists():
                (out / name).rename(earlier / name)


def _refuse_another_run(out: Path, described: dict[str, Any], resume: bool) -> int:
    """Return the steps of the run that is there. It may have fewer than this one."""
    if not resume or not (out / "setup.json").exists():
        raise SettingsError(f"{out} already holds a run. Go on with it by --resume, or choose another --out.")
    before, now = (_flat(each) for each in (read_json(out / "setup.json"), described))
    steps = before["steps"]
    if now["steps"] > steps:  # By default, the evaluations' interval follows the length.
        before |= {"steps": now["steps"], "eval": before["eval"] | {"every": now["eval"]["every"]}}
    if changes := [f"{key} was {before.get(key)}" for key in before | now if before.get(key) != now.get(key)]:
        raise SettingsError(
            f"the run in {out} is another: {', '.join(changes)}. Repeat its command, or choose another --out."
        )
    return steps


def _flat(described: dict[str, Any]) -> dict[str, Any]:
    return {"seed": described.get("seed"), **described["settings"], **described["versions"], **described["sources"]}
