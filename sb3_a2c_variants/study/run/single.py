"""One model from a study's settings."""

from pathlib import Path
from typing import Any

from sb3_a2c_variants.presets.settings import Settings, count
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.run import models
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
