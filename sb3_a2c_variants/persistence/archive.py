"""SB3's zip files: written whole or not at all, and checked before anything in them is unpickled."""

import base64
import io
import json
import os
import pickle
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch as th

from sb3_a2c_variants.common.system import replacing

PathOrFile = str | os.PathLike | io.BufferedIOBase

OUR_KEY = "sb3_a2c_variants"
FORMAT_VERSION = 2
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def zip_path(destination: PathOrFile) -> Path | None:
    """The file that a path stands for, with ``.zip`` added as in SB3. ``None`` for an open file."""
    if not isinstance(destination, str | os.PathLike):
        return None
    path = Path(destination)
    return (path if path.suffix else Path(f"{path}.zip")).resolve()


@contextmanager
def atomic_file(destination: PathOrFile) -> Iterator[BinaryIO]:
    """A file that takes the destination's place once the block has ended well."""
    if path := zip_path(destination):
        with replacing(path) as file:
            yield file
    else:
        content = io.BytesIO()
        yield content
        destination.write(content.getbuffer())  # type: ignore[union-attr]


class Damaged(ValueError):
    """A file that is not a whole saved model."""


class Unreadable(Exception):
    """A pickle that cannot be opened here. The message says why."""


class Archive:
    """
    A saved model, ours or stock's, read into memory.

    :ivar data: SB3's table of attributes, with its pickles still packed.
    :ivar ours: What lies under our key; empty in a file of stock's.
    """

    def __init__(self, source: PathOrFile) -> None:
        if isinstance(source, str | os.PathLike):
            path, with_suffix = Path(source), Path(f"{source}.zip")
            path = with_suffix if with_suffix.is_file() and not path.is_file() else path
            self.name, self.content = str(path), io.BytesIO(path.read_bytes())
        else:
            source.seek(0)
            self.name, self.content = str(getattr(source, "name", "The file")), io.BytesIO(source.read())
        try:
            with zipfile.ZipFile(self.content) as archive:  # It compares each member with its checksum.
                self.members = {name: archive.read(name) for name in archive.namelist()}
                if any(len(self.members[each.filename]) != each.file_size for each in archive.infolist()):
                    raise zipfile.BadZipFile("a member is not of its stated size")
            self.data: dict[str, Any] = json.loads(self.members["data"])
            self.ours: dict[str, Any] = self.data.pop(OUR_KEY, {})
            is_newer = self.ours.get("format_version", 0) > FORMAT_VERSION
        except Exception as error:
            raise self._damaged(f"{type(error).__name__}: {error}") from error
        if is_newer:
            raise ValueError(
                f"{self.name} has format version {self.ours['format_version']}, from sb3-a2c-variants "
                f"{self.ours.get('package_version')}, and this release reads up to {FORMAT_VERSION}. Upgrade it."
            )
        if missing := {"policy.pth", "policy.optimizer.pth"} - self.members.keys():
            raise self._damaged(f"it has no {min(missing)}")
        if self.ours.get("format_version") == 1:
            _migrate_from_1(self.ours)
        saved_by = re.search(rb"Python: (\d+\.\d+)", self.members.get("system_info.txt", b""))
        self._python = saved_by[1].decode() if saved_by else PYTHON

    def unpickle(self, pickled: bytes) -> Any:
        # Another version's bytecode may load without complaint, and crash the process when it is called.
        if self._python != PYTHON and b"CodeType" in pickled:
            raise Unreadable(f"it holds code of Python {self._python}, which Python {PYTHON} cannot run")
        try:
            return pickle.loads(pickled)
        except Exception as error:
            raise Unreadable(f"it cannot be unpickled ({type(error).__name__}: {error})") from error

    def unpack(self, entry: Any) -> Any:
        """The value of an entry in one of SB3's tables."""
        is_packed = isinstance(entry, dict) and ":serialized:" in entry
        return self.unpickle(base64.b64decode(entry[":serialized:"])) if is_packed else entry

    def optimizer_options(self) -> dict[str, Any]:
        return th.load(io.BytesIO(self.members["policy.optimizer.pth"]), "cpu", weights_only=True)["param_groups"][0]

    def _damaged(self, cause: str) -> Damaged:
        return Damaged(
            f"{self.name} is damaged, or is not a saved A2C model ({cause}). "
            "Use an earlier checkpoint or another copy of the file."
        )


def _migrate_from_1(ours: dict[str, Any]) -> None:
    """Version 2 keeps the learner's state under one key."""
    ours["learner"] = {name: ours.pop(name) for name in ("tuner", "mean_batch_size")}
