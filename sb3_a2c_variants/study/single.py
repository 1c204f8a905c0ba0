"""One model from a study's settings: for Python code, and for ``a2c-variants train``."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sb3_a2c_variants.study import models, training
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.folder import identity, read_json, write_json
from sb3_a2c_variants.study.recorder import Point, Recorder
from sb3_a2c_variants.study.run_setup import MAX_SEED, Setup
from sb3_a2c_variants.study.settings import STOCK_ALGORITHMS, Settings, complete, merge, plain, require, whole

DEFAULT_STEPS = 100_000


def make_model(env: str, seed: int = 0, **settings: Any) -> Any:
    """The untrained model, with its environments, that a study would build from these settings and this seed.

    For example, ``make_model("Pendulum-v1", preset="zoo-a2c", bootstrap_steps=4)``.
    """
    return models.build_model(_setup(env, seed, plain(settings, "settings")), seed)


def train(
    env: str,
    seed: int,
    settings: Settings,
    out: Path | None,
    resume: bool,
    checkpoint_minutes: float,
    on_point: Callable[[Point], None],
) -> tuple[Path, Settings]:
    """Train, evaluate and save one model. Returns its folder and the settings in full."""
    setup = _setup(env, seed, settings)
    require("checkpoint_minutes", checkpoint_minutes, (lambda minutes: minutes > 0, "above zero"))
    if resume and setup.settings["algorithm"] in STOCK_ALGORITHMS:
        raise StudyError(f"stock {setup.settings['algorithm']} has no checkpoints to resume. Use A2CVariant or A3C.")
    key, described = identity(setup.settings, training.check(setup)["provenance"])
    described["seed"] = seed
    out = out or Path("results", f"{key}-seed-{seed}")
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", blocking=False):
            _claim(out, described, resume)
            if (out / "run.json").exists():
                curve = read_json(out / "run.json")["curve"]
                on_point({name: values[-1] for name, values in curve.items()})
                return out, setup.settings
            recorder = Recorder(setup, seed, on_point)
            with training.trained(recorder, out / "checkpoints", checkpoint_minutes) as model:
                model.save(out / "model.zip")
                if setup.settings["algorithm"] in STOCK_ALGORITHMS and (normalizer := model.get_vec_normalize_env()):
                    normalizer.save(out / "vecnormalize.pkl")
            write_json(out / "run.json", {"seed": seed, "status": "done", "curve": recorder.curve})
    except Timeout as error:
        raise StudyError(f"another command is training in {out}.") from error
    return out, setup.settings


def _setup(env: str, seed: int, settings: Settings) -> Setup:
    require("seed", seed, whole(0, MAX_SEED))
    root = Path.cwd()
    return Setup.create(complete(merge(settings, {"env": env}), root, DEFAULT_STEPS), root)


def _claim(out: Path, described: dict[str, Any], resume: bool) -> None:
    """Nothing that is already in the folder is overwritten, or continued under other settings."""
    begun = any(out.glob("checkpoints/*.zip")) or any((out / name).exists() for name in ("model.zip", "run.json"))
    if not begun:
        return write_json(out / "setup.json", described)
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
