"""What is asked of the operating system. Nothing here imports torch, so the command and its report can use it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """Those that the process is bound to, or fewer under a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or the quota is "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the path's place, and its permissions, once the block has ended well.

    Until then only its owner can read it, unless the path is new.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")
    replaced = path.stat() if path.exists() else None
    mode = replaced.st_mode & 0o600 if replaced else 0o666
    try:
        with open(partial, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replaced:
            _copy_permissions(replaced, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(source: os.stat_result, path: Path) -> None:
    mode = source.st_mode
    if path.stat().st_gid != source.st_gid:
        try:
            os.chown(path, -1, source.st_gid)
        except OSError:  # What one group was allowed must not pass to another.
            mode &= ~0o070
    path.chmod(mode)
