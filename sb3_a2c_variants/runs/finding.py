"""From the path that a user gives to a model's file, its run's settings and the user's code."""

import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sb3_a2c_variants.checkpoint import latest_checkpoint
from sb3_a2c_variants.common.errors import Key, SettingsError
from sb3_a2c_variants.presets.settings import Settings
from sb3_a2c_variants.study.folder import BEST, LAST, read_json, run_folder
from sb3_a2c_variants.study.run.inputs import digest_of
from sb3_a2c_variants.study.spec.sources import CODE

_MAX_LISTED = 12
_TO_KEEP = "Run the study again into a new folder, with `keep_models: true`."

logger = logging.getLogger(__name__)


def model_file(path: Path, best: bool) -> Path:
    """:param path: A run's folder, a study's ``seed-N.json`` or a model's file, with or without ``.zip``."""
    if path.suffix == ".json" and path.is_file():
        path = path.with_suffix("") if path.name.startswith("seed-") else path.parent
    if not path.is_dir() and (file := next(filter(Path.is_file, (path, Path(f"{path}.zip"))), None)):
        if best and file.name != BEST:
            raise SettingsError(f"{file} is one model. For a run's best model, give its folder.")
        return file
    if not best and _is_unfinished(path) and (latest := latest_checkpoint(path / "checkpoints")):
        logger.warning(f"The run in {path} has not finished, so this is its {latest.name}.")
        return latest
    if not (file := path / (BEST if best else LAST)).is_file():
        raise SettingsError(_why_none(path))
    return file


def _is_unfinished(folder: Path) -> bool:
    """While a run is being extended, its last model is still that of the shorter run."""
    record = folder / "run.json"
    return not (folder / LAST).is_file() or (record.is_file() and read_json(record)["status"] != "done")


def folder_of(file: Path) -> Path | None:
    """The folder of the run that wrote a model's file, if it is still in it."""
    is_checkpoint = file.absolute().parent.name == "checkpoints"
    folder = file.absolute().parents[is_checkpoint]
    return folder if (is_checkpoint or file.name in (LAST, BEST)) and (folder / "setup.json").is_file() else None


def settings_in(described: dict[str, Any]) -> Settings:
    """The settings of a setup.json, with what JSON cannot hold put back."""
    settings = _with_infinity(described["settings"])
    for *way, key in described.get("number_keys", ()):
        mapping = settings
        for part in way:
            mapping = mapping[part]
        items = [(Key(name, number=int(name)) if name == key else name, item) for name, item in mapping.items()]
        mapping.clear()
        mapping.update(items)
    return settings


def places_of(folder: Path, described: dict[str, Any]) -> tuple[Path, Path]:
    """The folder that the run's ``./my_env.py`` is relative to, and the working directory for its environment.

    The user's own files come before the run's copy: their data lies beside them, and they may have learnt to render.
    """
    folder, here = folder.resolve(), Path.cwd()
    digests = {name: digest for name, digest in described["sources"].items() if name.endswith(".py")}
    # The project may have moved with the run in it, or the run may have left the project.
    keys = ("root_from_here", "root") if digests else ("root", "root_from_here")
    recorded = [(folder / described[key]).resolve() for key in keys if key in described]

    def changed(root: Path) -> list[str]:
        return [name for name, digest in digests.items() if digest_of((root / name).read_bytes()) != digest]

    def whole(*roots: Path) -> list[Path]:
        return [root for root in roots if root.is_dir() and all((root / name).is_file() for name in digests)]

    unchanged = [root for root in whole(*recorded, here, *folder.parents) if not changed(root)]
    root = next(iter(unchanged + whole(*recorded, folder / CODE, here)), None)
    if root is None:
        raise SettingsError(
            f"the run in {folder} needs {', '.join(digests)}. Go to the folder that has them, or name the "
            "environment's new place with --env."
        )
    if names := changed(root):
        copy = folder / CODE / names[0]
        original = f" The original is {os.path.relpath(copy)}." if copy.is_file() else ""
        logger.warning(f"{os.path.relpath(root / names[0])} has changed since the run was trained.{original}")
    directory = root / described.get("working_directory", ".")
    return root, directory if directory.is_dir() and root != folder / CODE else here


def _with_infinity(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_infinity(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_infinity, value))
    return {".inf": math.inf, "-.inf": -math.inf}.get(value, value)


def _why_none(path: Path) -> str:
    if (path / "study.json").is_file():
        return _about_study(path)
    if (path / LAST).is_file():
        return f"{path} holds no best model. `train` keeps one, and so does a study with `keep_models: best`."
    if (path / BEST).is_file():
        return f"the run in {path} did not reach its end. For its best model until then, add --best."
    if (record := Path(f"{path}.json")).is_file() and path.name.startswith("seed-"):
        if (status := read_json(record)["status"]) != "done":
            return f"the run {path} {status}, so it has no model."
        return f"the run {path} holds no model: its study kept none. {_TO_KEEP}"
    if runs := sorted(path.glob(f"*/{LAST}")):
        return f"{path} is not one run. Name one, such as {runs[0].parent}."
    if path.is_dir():
        return f"{path} holds no model. Give the --out of `train`, one run of a study, or a model's file."
    return f"there is no run at {path}. Give the --out of `train`, one run of a study, or a model's file."


def _about_study(folder: Path) -> str:
    listed = list(_first_runs(folder))
    if not listed:
        return f"the study in {folder} holds no models. {_TO_KEEP}"
    more = [f"and more: see {folder / 'tables' / 'models.csv'}"] if len(listed) > _MAX_LISTED else []
    return "\n  ".join([f"{folder} is a study. Name one of its runs, such as:", *listed[:_MAX_LISTED], *more])


def _first_runs(folder: Path) -> Iterator[str]:
    for cell in read_json(folder / "study.json")["cells"]:
        runs = (run_folder(folder, cell["runs"], seed) for seed in cell["seeds"])
        if run := next((run for run in runs if (run / LAST).is_file()), None):
            yield f"{run}  ({cell['variant']} on {cell['env']})"
