"""SB3's zip files: written whole or not at all, and checked before anything in them is unpickled."""

import base64
import io
import json
import os
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

PathOrFile = str | os.PathLike | io.BufferedIOBase

OUR_KEY = "sb3_a2c_variants"
FORMAT_VERSION = 1
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@contextmanager
def atomic_file(destination: PathOrFile) -> Iterator[BinaryIO]:
    """A file that takes the destination's place once the block has ended well. ``.zip`` is added as in SB3."""
    if not isinstance(destination, str | os.PathLike):
        content = io.BytesIO()
        yield content
        destination.write(content.getbuffer())
        return
    path = Path(destination)
    path = (path if path.suffix else Path(f"{path}.zip")).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Archive:
    """
    A saved model, ours or stock's, read into memory.

    :ivar data: SB3's table of attributes, with its pickles still packed.
    :ivar ours: What lies under our key; empty in a file of stock's.
    """

    def __init__(self, source: PathOrFile) -> None:
        self.name = str(getattr(source, "name", "The file") if hasattr(source, "read") else source)
        if isinstance(source, str | os.PathLike):
            path, with_suffix = Path(source), Path(f"{source}.zip")
            self.content = io.BytesIO(
                (with_suffix if with_suffix.is_file() and not path.is_file() else path).read_bytes()
            )
        else:
            source.seek(0)
            self.content = io.BytesIO(source.read())
        try:
            with zipfile.ZipFile(self.content) as archive:
                self.members = {name: archive.read(name) for name in archive.namelist()}
            self.data: dict[str, Any] = json.loads(self.members["data"])
            for needed in ("policy.pth", "policy.optimizer.pth"):
                self.members[needed]
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, OSError, RuntimeError) as error:
            raise ValueError(
                f"{self.name} is damaged, or is not a saved model ({type(error).__name__}: {error}). "
                "Use an earlier checkpoint or another copy of the file."
            ) from error
        self.ours: dict[str, Any] = self.data.get(OUR_KEY, {})
        if self.ours.get("format_version", 0) > FORMAT_VERSION:
            raise ValueError(
                f"{self.name} has format version {self.ours['format_version']}, from sb3-a2c-variants "
                f"{self.ours.get('package_version')}, and this release reads up to {FORMAT_VERSION}. Upgrade it."
            )

    def cannot_run(self, pickled: bytes) -> bool:
        """Whether a pickle holds another Python version's bytecode, which could crash this one."""
        return self.ours.get("python", PYTHON) != PYTHON and b"_make_function" in pickled and b"CodeType" in pickled

    def unreadable_keys(self, table: dict[str, Any]) -> set[str]:
        packed = {
            key: value[":serialized:"]
            for key, value in table.items()
            if isinstance(value, dict) and ":serialized:" in value
        }
        return {key for key, text in packed.items() if self.cannot_run(base64.b64decode(text))}
