"""One model from a study's settings: for Python code, and for ``a2c-variants train``."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sb3_a2c_variants.common.rules import POSITIVE
from sb3_a2c_variants.common.system import replacing
from sb3_a2c_variants.presets.settings import Settings, count
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.folder import identity, read_json, write_json
from sb3_a2c_variants.study.run import models, training
from sb3_a2c_variants.study.run.inputs import changed
from sb3_a2c_variants.study.run.keeping import write_setup
from sb3_a2c_variants.study.run.recorder import Point, Recorder
from sb3_a2c_variants.study.run.user_code import start_afresh
from sb3_a2c_variants.study.run.watch import watch
from sb3_a2c_variants.study.spec.run_setup import MAX_SEED, Setup
from sb3_a2c_variants.study.spec.settings import complete, plain

DEFAULT_STEPS = 100_000


def make_model(env: str, seed: int = 0, **settings: Any) -> Any:
    """The untrained model, with its environments, that a study would build.

    For example, ``make_model("Pendulum-v1", preset="zoo-a2c", bootstrap_steps=4)``.

    :param env: A Gymnasium id, ``module:Id``, ``module:Class`` or ``./file.py:Class``.
    :param seed: One of a study's seeds.
    :param settings: Any setting of a study, and any argument of the algorithm.
    """
    return models.build_model(setup_of(env, seed, plain(settings, "settings")), seed)


def setup_of(env: str, seed: int, settings: Settings) -> Setup:
    count(0, MAX_SEED).require("seed", seed)
    if "env" in settings:
        raise StudyError(f"the environment is given twice: as {env} and as {settings['env']}.")
    root = Path.cwd()
    return Setup.create(complete([settings, {"env": env}], root, DEFAULT_STEPS), root)


def train(
    setup: Setup, seed: int, out: Path | None, resume: bool, minutes: float, on_point: Callable[[Point], None]
) -> Path:
    """Train, evaluate and save one model. Return its file.

    :param minutes: The time between checkpoints.
    """
    POSITIVE.require("checkpoint_minutes", minutes)
    if resume and setup.is_stock:
        raise StudyError(f"stock {setup.settings['algorithm']} has no checkpoints to resume. Use A2CVariant or A3C.")
    start_afresh([setup])
    key, described = identity(setup.settings, training.check(setup)["provenance"])
    out = out or Path("results", f"{key}-seed-{seed}")
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", blocking=False):
            _claim(out, setup, described | {"seed": seed}, resume)
            if (out / "run.json").exists() and (out / "model.zip").exists():
                record = read_json(out / "run.json")
                if stale := changed(setup, record.get("inputs", {}).items()):
                    raise training.StaleCheckpointError(min(stale)[0])
                on_point({name: values[-1] for name, values in record["curve"].items()})
            else:
                _train(Recorder(setup, seed, on_point), described["versions"]["device"], out, minutes)
    except Timeout as error:
        raise StudyError(f"another command is training in {out}.") from error
    except training.StaleCheckpointError as error:
        raise StudyError(f"{error} has changed since the run in {out} read it. Choose another --out.") from error
    return out / "model.zip"


def _train(recorder: Recorder, device: str, out: Path, minutes: float) -> None:
    setup, checkpoints = recorder.setup, out / "checkpoints"
    with training.watched(setup, checkpoints.resolve()):
        try:
            with training.trained(recorder, device, checkpoints, minutes) as model:
                inputs = watch.inputs()
                _save(model, setup, out)
        except KeyboardInterrupt:
            if setup.is_stock and recorder.has_begun:  # It has no checkpoints, but its weights need not be lost.
                _save(recorder.model, setup, out / "interrupted")
            raise
    record = {"seed": recorder.seed, "status": "done", "curve": recorder.curve, "inputs": inputs}
    write_json(out / "run.json", record)


def _save(model: Any, setup: Setup, folder: Path) -> None:
    """The model comes last, so that it is never there without its statistics."""
    folder.mkdir(exist_ok=True)
    if setup.is_stock and (normalizer := model.get_vec_normalize_env()):
        normalizer.save(folder / "vecnormalize.pkl")
    with replacing(folder / "model.zip") as file:
        model.save(file)


def _claim(out: Path, setup: Setup, described: dict[str, Any], resume: bool) -> None:
    """Nothing that is already in the folder is overwritten, or continued under other settings."""
    begun = any(out.glob("checkpoints/*.zip")) or any((out / name).exists() for name in ("model.zip", "run.json"))
    if not begun:
        return write_setup(out, setup, described)
    if not resume or not (out / "setup.json").exists():
        raise StudyError(f"{out} already holds a run. Go on with it by --resume, or choose another --out.")
    before, now = (_flat(each) for each in (read_json(out / "setup.json"), described))
    changes = [f"{key} was {before.get(key)}" for key in before | now if before.get(key) != now.get(key)]
    if changes:
        raise StudyError(
            f"the run in {out} is another: {', '.join(changes)}. Repeat its command, or choose another --out."
        )


def _flat(described: dict[str, Any]) -> dict[str, Any]:
    return {"seed": described.get("seed"), **described["settings"], **described["versions"], **described["sources"]}
