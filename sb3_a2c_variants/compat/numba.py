"""Numba's undocumented options, and a disk cache that cannot end a run."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numba


def undocumented_options(allocates: bool, called_from_python: bool) -> dict[str, bool]:
    """Options that make a kernel quicker to compile or to run, as far as this Numba knows them."""
    known = getattr(sys.modules.get("numba.core.cpu"), "CPUTargetOptions", None)
    wanted = {"_nrt": allocates, "no_cfunc_wrapper": True, "no_cpython_wrapper": not called_from_python}
    return {name: value for name, value in wanted.items() if hasattr(known, name)}


def cache_on_disk(dispatcher: Any, on_miss: Callable[[], None]) -> None:
    """Keep what ``dispatcher`` compiles. A file that cannot be read or written only means compiling again."""
    try:
        dispatcher.enable_caching()
    except (RuntimeError, OSError):  # Neither the install folder nor the user's cache folder can be written.
        return
    cache: Any = getattr(dispatcher, "_cache", None)
    if hasattr(cache, "_cache_file") and hasattr(cache, "_guard_against_spurious_io_errors"):
        cache._cache_file = _CacheFiles(Path(dispatcher.stats.cache_path), dispatcher.py_func, on_miss)
        cache._guard_against_spurious_io_errors = partial(suppress, Exception)


class _CacheFiles:
    """
    One file for each signature and processor, which begins with its own checksum.

    Numba numbers its files in a shared index. Two processes that write at once can take the same number, and then
    one signature loads the machine code of another.
    """

    def __init__(self, folder: Path, function: Any, on_miss: Callable[[], None]) -> None:
        self._folder, self._on_miss = folder, on_miss
        self._stem = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__.rpartition('.')[2]}"

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            content = self._path(key).read_bytes()
            checksum, payload = content[:32], content[32:]
            if hashlib.sha256(payload).digest() == checksum:
                return pickle.loads(payload)
        self._on_miss()
        return None

    def save(self, key: Any, compiled: Any) -> None:
        payload = cloudpickle.dumps(compiled)
        self._path(key).write_bytes(hashlib.sha256(payload).digest() + payload)

    def flush(self) -> None:
        for path in self._folder.glob(f"{self._stem}-*.nbc"):
            path.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        identity = repr((key, numba.__version__, sys.implementation.cache_tag))
        return self._folder / f"{self._stem}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.nbc"
