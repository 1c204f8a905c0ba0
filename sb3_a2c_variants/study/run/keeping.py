"""A run's own folder, which holds all that it takes to use its model again. ``train`` and studies write the same.

setup.json                      the settings and versions, and where the user's files were
model.zip                       the last model
best_model.zip, best.json       the model of the best evaluation, and that evaluation
vecnormalize.pkl, best_...pkl   for stock, whose model files lack the statistics
code/                           a copy of the user's Python files
"""

import logging
import math
import os
import pickle
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from sb3_a2c_variants.common.secrets import holds_secret, looks_secret
from sb3_a2c_variants.common.system import replacing
from sb3_a2c_variants.study.folder import BEST, LAST, read_json, write_file, write_json
from sb3_a2c_variants.study.spec.run_setup import Setup
from sb3_a2c_variants.study.spec.sources import CODE

BEST_POINT = "best.json"

logger = logging.getLogger(__name__)


def statistics_of(model_file: Path) -> Path:
    """Where stock's ``VecNormalize`` is saved."""
    return model_file.with_name("best_vecnormalize.pkl" if model_file.name == BEST else "vecnormalize.pkl")


def save_model(model: Any, setup: Setup, path: Path) -> None:
    """The model comes last, so that it is never there without its statistics."""
    if setup.is_stock and (normalizer := model.get_vec_normalize_env()):
        write_file(statistics_of(path), pickle.dumps(normalizer))
    with replacing(path) as file:
        model.save(file, exclude=["run_progress"])


class Keeper:
    """Saves a run's models as it goes.

    :param keep: ``LAST``, ``BEST``, both or neither.
    """

    def __init__(self, setup: Setup, folder: Path, keep: Collection[str]) -> None:
        self._setup, self._folder, self._keep = setup, folder, keep
        self._best = read_json(folder / BEST_POINT)["score"] if (folder / BEST_POINT).exists() else -math.inf

    def after_evaluation(self, model: Any, point: dict[str, float]) -> None:
        # Of equal models, the later has learnt more. At step 0, what is there is another attempt's.
        if BEST in self._keep and (point["score"] >= self._best or point["steps"] == 0):
            self._best = point["score"]
            save_model(model, self._setup, self._folder / BEST)
            write_json(self._folder / BEST_POINT, {"steps": point["steps"], "score": point["score"]})

    def after_training(self, model: Any) -> None:
        if LAST in self._keep:
            save_model(model, self._setup, self._folder / LAST)


def write_setup(folder: Path, setup: Setup, described: dict[str, Any]) -> None:
    """:param described: The run's identity and seed."""
    places = {
        "root": str(setup.root),
        "root_from_here": os.path.relpath(setup.root, folder.resolve()),
        "working_directory": os.path.relpath(Path.cwd(), setup.root),
    }
    for name, content in setup.files.items():
        if _may_be_copied(name, content):
            write_file(folder / CODE / name, content)
    write_json(folder / "setup.json", described | places | {"number_keys": list(_number_keys(setup.settings))})


@cache  # So that a study says it once.
def _may_be_copied(name: str, content: bytes) -> bool:
    """People pass results folders around, so a file that seems to hold a password stays out."""
    if name.startswith("../"):
        return False
    if is_secret := looks_secret(Path(name).stem) or holds_secret(content.decode(errors="replace")):
        logger.warning(f"{name} seems to hold a password or a key, so it is not copied. Keep it, to open the run.")
    return not is_secret


def _number_keys(value: Any, *path: str | int) -> Iterator[list[str | int]]:
    """The way to each key that the environment gets as a number. JSON's keys are all text."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _number_keys(item, *path, key)
        if getattr(key, "number", None) is not None:
            yield [*path, key]
