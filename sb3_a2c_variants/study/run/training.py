"""Check a setup, and make one run of it. These are the calls that a worker process answers."""

import io
import platform
import re
import shutil
import tempfile
import traceback
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_a2c_variants.checkpoint import AutoCheckpoint, latest_checkpoint
from sb3_a2c_variants.common.secrets import scrubbed
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.run import models
from sb3_a2c_variants.study.run.episodes import Actor
from sb3_a2c_variants.study.run.evaluation import evaluation_env, measure
from sb3_a2c_variants.study.run.faults import FiniteCheck, is_divergence, refuse_not_finite
from sb3_a2c_variants.study.run.inputs import changed
from sb3_a2c_variants.study.run.keeping import Keeper
from sb3_a2c_variants.study.run.progress import note_steps
from sb3_a2c_variants.study.run.provenance import Provenance, provenance
from sb3_a2c_variants.study.run.recorder import Point, Recorder, stop_score
from sb3_a2c_variants.study.run.user_code import activate
from sb3_a2c_variants.study.run.watch import watch
from sb3_a2c_variants.study.spec.run_setup import Setup
from sb3_a2c_variants.study.spec.settings import stored

CHECKPOINT_MINUTES = 5.0

_warm: dict[str, int] = {}


class StaleCheckpointError(Exception):
    """A file has changed since the checkpoint's run read it. The message is its path."""


class _WrongDeviceError(Exception):
    """This machine has a GPU and the one that made the check had none, or the reverse."""


def check(setup: Setup, results: Path | None = None) -> dict[str, Any]:
    """Build the model and take one step with it. Return what only this process can know about the setup."""
    try:
        with watched(setup, results):
            with models.closing(models.build_model(setup, 0)) as model, closing(evaluation_env(setup, 0)) as env:
                refuse_not_finite("observation", observations := env.reset())
                actor = Actor(model, model.get_vec_normalize_env(), deterministic=False)
                env.step(actor.act(env, observations, np.ones(env.num_envs, bool)).actions)
                measure(model, env, setup)
            found = provenance(setup)
        found["versions"]["device"] = model.device.type
        defaults = models.argument_defaults(setup.settings["algorithm"])
        return {"provenance": found, "defaults": defaults, "stop_at": stop_score(setup)}
    except Exception as error:
        # The cause stays out of the traceback if it holds a secret.
        has_secret = scrubbed(text := "".join(traceback.format_exception(error))) != text
        raise StudyError(scrubbed(str(with_its_line(error, setup)))) from (None if has_secret else error)


def model_bytes(setup: Setup, results: Path | None = None) -> int:
    """About the size of a trained model's file, in which the optimizer's state may be the larger part."""
    with watched(setup, results):
        if not setup.is_stock:
            return _warm_up(setup)
        with models.closing(models.build_model(setup, 0)) as model:  # A rollout of PPO's would take long.
            moments = 1 if "alpha" in model.policy.optimizer.defaults else 2
            return _saved_size(model) + moments * sum(weights.nbytes for weights in model.policy.parameters())


def run(
    setup: Setup, seed: int, expected: Provenance, scratch: Path | None, keep: Collection[str] = ()
) -> dict[str, Any]:
    """The record of one run. A fault in the run is part of the record. One that makes it the wrong run is raised.

    :param expected: What :func:`check` found.
    :param scratch: The run's folder, if it can be reached from here. If not, the record has its files as ``files``.
    :param keep: The names of the models to keep.
    """
    if scratch is not None:
        return _run(setup, seed, expected, scratch, Keeper(setup, scratch, keep))
    with tempfile.TemporaryDirectory() as name:
        record = _run(setup, seed, expected, None, Keeper(setup, Path(name), keep))
        return record | {"files": {path.name: path.read_bytes() for path in Path(name).iterdir()}}


def _run(setup: Setup, seed: int, expected: Provenance, scratch: Path | None, keeper: Keeper) -> dict[str, Any]:
    with watched(setup, scratch and scratch.parents[1]):
        _refuse_other_code(provenance(setup), expected)
        try:
            record = _record(setup, seed, expected["versions"]["device"], scratch, keeper)
        except StaleCheckpointError:
            assert scratch is not None
            shutil.rmtree(scratch)
            record = _record(setup, seed, expected["versions"]["device"], scratch, keeper)
        try:
            watch.refuse_mixed_versions()
        except StudyError:
            if scratch is not None:
                shutil.rmtree(scratch, ignore_errors=True)
            raise
        return record | {"inputs": watch.inputs()}


@contextmanager
def watched(setup: Setup, results: Path | None) -> Iterator[None]:
    """Use the setup's code within the block, and note the files that are read."""
    stored(setup.settings)  # So that this process knows the secrets, and keeps them out of its messages.
    activate(setup)
    with watch.during(setup, results):
        yield


@contextmanager
def trained(recorder: Recorder, device: str, checkpoints: Path | None, every_minutes: float) -> Iterator[Any]:
    """The trained model. Ours go on from their latest checkpoint; stock has none."""
    setup, latest = recorder.setup, None
    callbacks: list[BaseCallback] = []
    if setup.is_stock:
        callbacks.append(FiniteCheck())
    else:
        _warm_up(setup)
        if checkpoints is not None:
            callbacks.append(AutoCheckpoint(checkpoints, every_minutes=every_minutes, keep=2))
            latest = latest_checkpoint(checkpoints)
    with models.closing(models.build_model(setup, recorder.seed, latest)) as model:
        if model.device.type != device:
            raise _WrongDeviceError(f"it would train on {model.device.type}, and the other runs on {device}")
        inputs = getattr(model, "run_progress", {}).get("inputs", {})
        if stale := changed(setup, inputs.items()):
            raise StaleCheckpointError(min(stale)[0])
        watch.adopt(inputs)
        recorder.train(model, *callbacks)
        yield model


def _record(setup: Setup, seed: int, device: str, scratch: Path | None, keeper: Keeper) -> dict[str, Any]:
    def on_point(point: Point) -> None:
        note_steps(scratch, int(point["steps"]))
        keeper.after_evaluation(recorder.model, point)

    recorder = Recorder(setup, seed, on_point)
    try:
        with trained(recorder, device, scratch, CHECKPOINT_MINUTES) as model:
            keeper.after_training(model)
            return {"status": "done", "curve": recorder.curve}
    except StaleCheckpointError:
        raise
    except Exception as error:
        # The check has built this model, so what is missing now is this machine's fault and not the variant's.
        if isinstance(error, _WrongDeviceError | ImportError | FileNotFoundError) and not recorder.has_begun:
            raise StudyError(scrubbed(f"a run could not be set up on {platform.node()}: {error}.")) from None
        return {
            "status": "diverged" if is_divergence(error) else "failed",
            "error": scrubbed(_describe(error)),
            "traceback": scrubbed("".join(traceback.format_exception(error))),
            "curve": recorder.curve,
        }


def _refuse_other_code(found: Provenance, expected: Provenance) -> None:
    differences = {item for kind in found for item in found[kind].items() ^ expected[kind].items()}
    if listed := ", ".join(f"{name} {version}" for name, version in sorted(differences) if name != "device"):
        raise StudyError(f"the study's runs would not all have the same code: found {listed}.")


def _warm_up(setup: Setup) -> int:
    """Compile or load the kernels on a model that is thrown away, so that no run's clock includes it.

    :return: The size of that model's file.
    """
    if (name := repr(setup.settings)) not in _warm:
        _warm[name] = 0
        # Without logs, and without A3C's processes, which would not outlive this model.
        left_out = ("verbose", "tensorboard_log", "backend")
        quiet = replace(setup, settings={key: value for key, value in setup.settings.items() if key not in left_out})
        with suppress(Exception), models.closing(models.build_model(quiet, 0)) as model:
            _warm[name] = _saved_size(model.learn(1))  # A fault here is for the run itself to meet and record.
    return _warm[name]


def _saved_size(model: Any) -> int:
    model.save(file := io.BytesIO())
    return len(file.getvalue())


def with_its_line(error: Exception, setup: Setup) -> StudyError:
    """The error with the line of the user's code that raised it, or else that of the setting that it names."""
    if isinstance(error, StudyError):
        return error
    message = str(error) if type(error) is ValueError else _describe(error)
    theirs = {(setup.root / name).resolve(): name for name in setup.files}
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename) in theirs:
            return StudyError(f"{theirs[Path(frame.filename)]}, line {frame.lineno}: {message}")
    # Our constructors' errors start with the argument's name.
    keys = {key: key for key in setup.settings}
    return StudyError(message, next((keys[word] for word in re.findall(r"\w+", str(error))[:3] if word in keys), None))


def _describe(error: BaseException) -> str:
    description = f"{type(error).__name__}: {error}"
    if isinstance(error, EOFError) and not str(error):
        description += "an environment's process ended. Its own error is in what the run printed (output.log)."
    return description
