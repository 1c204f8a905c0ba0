"""Check a setup, and make one run of it. These are the two calls that a worker process answers."""

import re
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from sb3_a2c_variants.checkpoint import AutoCheckpoint, latest_checkpoint
from sb3_a2c_variants.study import models
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.evaluation import Actor, evaluation_env, measure
from sb3_a2c_variants.study.progress import note_steps
from sb3_a2c_variants.study.provenance import Provenance, provenance
from sb3_a2c_variants.study.recorder import Recorder, stop_score
from sb3_a2c_variants.study.run_setup import Setup
from sb3_a2c_variants.study.settings import STOCK_ALGORITHMS

CHECKPOINT_MINUTES = 5.0

_warm: set[str] = set()


def check(setup: Setup) -> dict[str, Any]:
    """Build the model and take one step with it. Returns what only this process can know about the setup."""
    try:
        with models.closing(models.build_model(setup, 0)) as model, closing(evaluation_env(setup, 0)) as env:
            env.step(Actor(model, env, setup, max_calls=1).predict(env.reset())[0])
            measure(model, env, setup)
        defaults = models.argument_defaults(setup.settings["algorithm"])
        return {"provenance": provenance(setup), "defaults": defaults, "stop_at": stop_score(setup)}
    except StudyError:
        raise
    except Exception as error:
        # Our constructors' errors start by naming the argument, whose place in the file is known.
        settings = {key: key for key in setup.settings}
        at_fault = [settings[word] for word in re.findall(r"\w+", str(error))[:3] if word in settings]
        message = str(error) if type(error) is ValueError else _describe(error)
        theirs = {(setup.root / name).resolve(): name for name in setup.files}
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if Path(frame.filename) in theirs:
                raise StudyError(f"{theirs[Path(frame.filename)]}, line {frame.lineno}: {message}") from error
        raise StudyError(message, *at_fault[:1]) from error


def run(setup: Setup, seed: int, expected: Provenance, scratch: Path | None) -> dict[str, Any]:
    """The record of one run. A fault in the run is part of the record; one that makes it the wrong run is raised.

    :param scratch: a folder for checkpoints and progress, if the results folder can be reached from here
    """
    found = provenance(setup)
    if found != expected:
        differences = {item for kind in found for item in found[kind].items() ^ expected[kind].items()}
        listed = ", ".join(f"{name} {version}" for name, version in sorted(differences))
        raise StudyError(f"the study's runs would not all have the same code: found {listed}.")
    recorder = Recorder(setup, seed, lambda point: note_steps(scratch, int(point["steps"])))
    try:
        with trained(recorder, scratch, CHECKPOINT_MINUTES):
            return {"status": "done", "curve": recorder.curve}
    except Exception as error:
        # Stock meets a NaN as torch's complaint about the arguments of a distribution.
        diverged = isinstance(error, FloatingPointError) or re.search("found invalid values|`nan`", str(error))
        return {
            "status": "diverged" if diverged else "failed",
            "error": _describe(error),
            "traceback": "".join(traceback.format_exception(error)),
            "curve": recorder.curve,
        }


@contextmanager
def trained(recorder: Recorder, checkpoints: Path | None, every_minutes: float) -> Iterator[Any]:
    """The trained model. Ours go on from the latest of their checkpoints; stock has none."""
    setup, callbacks, latest = recorder.setup, [], None
    if setup.settings["algorithm"] not in STOCK_ALGORITHMS:
        _warm_up(setup)
        if checkpoints is not None:
            callbacks.append(AutoCheckpoint(checkpoints, every_minutes=every_minutes, keep=2))
            latest = latest_checkpoint(checkpoints)
    with models.closing(models.build_model(setup, recorder.seed, latest)) as model:
        recorder.train(model, *callbacks)
        yield model


def _warm_up(setup: Setup) -> None:
    """Compile or load the kernels on a model that is thrown away, so that no run's clock includes it."""
    if repr(setup.settings) not in _warm:
        _warm.add(repr(setup.settings))
        # Without logs, and without A3C's processes, which would not outlive this model.
        kept = {
            key: value for key, value in setup.settings.items() if key not in ("verbose", "tensorboard_log", "backend")
        }
        quiet = Setup(kept, setup.root, setup.files)
        with suppress(Exception), models.closing(models.build_model(quiet, 0)) as model:
            model.learn(1)  # a fault here is for the run itself to meet and record


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
