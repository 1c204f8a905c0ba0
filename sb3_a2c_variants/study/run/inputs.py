"""The files that a run has read, as its record holds them. The run is reused only while they are unchanged."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from importlib import metadata
from itertools import islice
from pathlib import Path

from sb3_a2c_variants.common.secrets import revealed, scrubbed
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.spec.run_setup import Setup
from sb3_a2c_variants.study.spec.settings import stored

#: A digest for each input. An input is a file's path, ``folder/`` for the names in a folder, ``folder/**`` for all
#: that is under it, or ``installed:package``.
Inputs = dict[str, str]

#: The digest of a file that changed during the run. It matches nothing.
UNSETTLED = ""
_STUDY_FOLDER = "<study>/"
INSTALLED = "installed:"
_MAX_LISTED = 10_000

distributions = cache(metadata.packages_distributions)


def changed(setup: Setup, recorded: Iterable[tuple[str, str]]) -> set[tuple[str, str]]:
    """Those of the recorded inputs and digests that no longer hold on this machine."""
    stored(setup.settings)  # So that the secrets in a path are known.
    return {(label, digest) for label, digest in recorded if current_digest(path_of(label, setup.root)) != digest}


def disagreements(inputs: Inputs, others: Mapping[str, str]) -> list[str]:
    """The files that two runs read in different versions."""
    settled = {label: digest for label, digest in inputs.items() if digest != UNSETTLED and is_file(label)}
    return [label for label, digest in settled.items() if others.get(label, digest) not in (digest, UNSETTLED)]


def changed_midway(path: str | Path) -> StudyError:
    return StudyError(f"{scrubbed(str(path))} changed while the study was running. Run the command again.")


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def current_digest(path: str) -> str:
    try:
        if path.startswith(INSTALLED):
            return " ".join(sorted({*map(metadata.version, distributions().get(path[len(INSTALLED) :], ()))})) or "?"
        if path.endswith("/**"):  # Too much to read, perhaps, so sizes and times stand for the content.
            files = {str(file.relative_to(path[:-2])): file for file in islice(Path(path[:-2]).rglob("*"), _MAX_LISTED)}
            stats = {name: file.stat() for name, file in files.items() if file.is_file() and "__pycache__" not in name}
            return digest_of(repr(sorted((name, at.st_size, at.st_mtime_ns) for name, at in stats.items())).encode())
        if path.endswith("/"):
            return digest_of(repr(sorted(set(os.listdir(path)) - {"__pycache__"})).encode())
        at = os.stat(path)
        return _file_digest(path, at.st_ino, at.st_size, at.st_ctime_ns) if os.path.isfile(path) else "not a file"
    except OSError:
        return "absent"


@lru_cache(_MAX_LISTED)
def _file_digest(path: str, *version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def label_of(path: str, root: Path) -> str:
    """The study's folder may be moved. A relative path stays so: from another directory it is another file."""
    inside = f"{root}{os.sep}"
    return scrubbed(_STUDY_FOLDER + path.removeprefix(inside) if path.startswith(inside) else path)


def path_of(label: str, root: Path) -> str:
    return revealed(label).replace(_STUDY_FOLDER, f"{root}{os.sep}", 1)


def is_file(path: str) -> bool:
    return not path.startswith(INSTALLED) and not path.endswith(("/", "/**"))
