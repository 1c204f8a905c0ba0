"""The results folder: plain JSON, each file written whole or not at all.

study.json                     the latest study run here: its variants, seeds and where their runs are
earlier/study-<hash>.json      each study.json that another has replaced
runs/<env>-<hash>/setup.json   settings, package versions and source digests; the hash is of these
runs/<env>-<hash>/seed-0.json  one run: status, error, learning curve, and the digests of the files that it read
runs/<env>-<hash>/seed-0/      its checkpoints, and once it is done its model (see run/keeping.py)
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from sb3_a2c_variants.common.system import replacing
from sb3_a2c_variants.presets.settings import Settings
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.spec.settings import stored

FORMAT = 1

LAST, BEST = "model.zip", "best_model.zip"

CURVE_COLUMNS = ("steps", "seconds", "updates", "score")
# The curve's name for a logged quantity, and the sign that it is logged with.
LOGGED = {
    "entropy": ("train/entropy_loss", -1),
    "value_loss": ("train/value_loss", 1),
    "ent_coef": ("train/ent_coef", 1),
    "grad_norm": ("train/grad_norm", 1),
    "staleness": ("a3c/staleness_mean", 1),
}
BUILT_IN_COLUMNS = ("env", "variant", "seed", *CURVE_COLUMNS, *LOGGED)


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """One top-level key to a line."""
    items = {"format": FORMAT, **content}.items()
    lines = [f"  {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in items]
    write_file(path, "{\n" + ",\n".join(lines) + "\n}\n")


def write_index(out: Path, index: dict[str, Any]) -> None:
    """The one that it replaces is kept: after an upgrade, nothing else could tell which runs made up that study."""
    path = out / "study.json"
    if path.exists() and (earlier := read_json(path)) != {"format": FORMAT, **index}:
        write_json(out / "earlier" / f"study-{_digest(earlier)}.json", earlier)
    write_json(path, index)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        newer = content["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise StudyError(f"{path} is damaged, or not a study's file. Move it away and run the study again.") from error
    if newer:
        raise StudyError(f"{path} has format {content['format']}; this release reads up to {FORMAT}. Upgrade it.")
    return content


def slug(text: str) -> str:
    """A short, harmless file name."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[-48:].lstrip("-") or "unnamed"


def identity(settings: Settings, provenance: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of a setup's folder, and all that its results depend on. A variant's name is no part of it."""
    kept = {key: value for key, value in stored(settings).items() if key != "score_range"}
    described = {"settings": kept, **provenance}
    return f"{slug(settings['env'])}-{_digest(described)}", described


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def run_path(out: Path, key: str, seed: int) -> Path:
    return out / "runs" / key / f"seed-{seed}.json"


def run_folder(out: Path, key: str, seed: int) -> Path:
    return run_path(out, key, seed).with_suffix("")
