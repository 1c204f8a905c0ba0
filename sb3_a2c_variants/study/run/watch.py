"""Find out which files a run reads.

An audit hook sees each file that Python opens: data, and source however it is loaded. A process may keep what it read
for an earlier run, so those files count for its later runs too. Compiled code opens files unseen, so those that are
named to it, or in a setting, count as well.
"""

import os
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from sb3_a2c_variants.common.secrets import revealed
from sb3_a2c_variants.study.run.inputs import (
    INSTALLED,
    UNSETTLED,
    Inputs,
    changed_midway,
    current_digest,
    digest_of,
    is_file,
    label_of,
    path_of,
)
from sb3_a2c_variants.study.spec.run_setup import Setup
from sb3_a2c_variants.study.spec.settings import texts_in

_NOT_INPUTS = ("/proc", "/sys", "/dev", "/etc", sysconfig.get_path("stdlib"), Path(__file__).parents[2])


def _handed_over(*paths: Any) -> list[tuple[Any, int]]:
    """Files that are named to compiled code or another program, which may read them or write to them."""
    return [(path, os.O_RDWR) for path in paths if isinstance(path, str | os.PathLike) and os.path.isfile(path)]


# For each audit event, the paths in its arguments with the flags of their opening.
_EVENTS: dict[str, Callable[..., list[tuple[Any, Any]]]] = {
    "open": lambda path, mode, flags: [(path, flags)],
    "os.listdir": lambda path: [(path, None)],
    "os.scandir": lambda path: [(path, None)],
    "sqlite3.connect": _handed_over,
    "ctypes.dlopen": _handed_over,
    "subprocess.Popen": lambda program, words, *_: _handed_over(*words[1:] if isinstance(words, list) else ()),
}


class Watch:
    """What this process has read and written while it worked on a study."""

    def __init__(self) -> None:
        self._read: Inputs = {}
        self._written: set[str] = set()
        self._named: Inputs = {}
        self._read_in_two_versions: set[str] = set()
        self._ignored: list[Path] = []
        self._temporary: set[Path] = set()
        self._began: int | None = None
        self._is_hooked = self._is_busy = False
        #: Goes up whenever :meth:`inputs` may have something new.
        self.version = 0

    def forget(self, folders: Iterable[Path] | None = None) -> set[Path]:
        """Forget the files read in these folders, or anywhere. Return them, so that their modules can be unloaded."""
        forgotten = {path for path in self._read if folders is None or any(_is_under(path, each) for each in folders)}
        self._read = {path: digest for path, digest in self._read.items() if path not in forgotten}
        self._written.clear()
        return {Path(os.path.abspath(path)) for path in forgotten if is_file(path)}

    @contextmanager
    def during(self, setup: Setup, results: Path | None = None) -> Iterator[None]:
        """:param results: The folder of checkpoints and records, which are no inputs."""
        if not self._is_hooked:  # A hook cannot be removed.
            sys.addaudithook(self._on_event)
            self._is_hooked = True
        self._setup, self._ignored = setup, [Path(path) for path in (*_NOT_INPUTS, results) if path]
        self._named = {path: current_digest(path) for path in _named_paths(setup, results)}
        self._read_in_two_versions.clear()
        self._began = time.time_ns()
        try:
            yield
        finally:
            self._began = None

    def inputs(self) -> Inputs:
        """The inputs so far, with their digests when they were first read. The study's own source is left out."""
        with self._busy():
            found = {path: digest or current_digest(path) for path, digest in self._read.items()}
            found |= {path: old if current_digest(path) == old else UNSETTLED for path, old in self._named.items()}
            own = {str((self._setup.root / name).resolve()) for name in self._setup.files}
            kept = {path: digest for path, digest in found.items() if path not in own and not self._is_output(path)}
        return dict(sorted((label_of(path, self._setup.root), digest) for path, digest in kept.items()))

    def adopt(self, inputs: Inputs) -> None:
        """Count those of the run that a checkpoint comes from."""
        self._read = {path_of(label, self._setup.root): digest for label, digest in inputs.items()} | self._read

    def refuse_mixed_versions(self) -> None:
        """A run's own processes read files unseen, so for such a run every change counts."""
        setup = self._setup
        with self._busy():
            mixed = set(self._read_in_two_versions)
            if setup.has_processes:
                mixed |= {path for path, old in self._read.items() if is_file(path) and current_digest(path) != old}
                mixed |= {
                    name
                    for name, old in setup.files.items()
                    if current_digest(str(setup.root / name)) != digest_of(old)
                }
            mixed = {path for path in mixed if not self._is_output(path)}
        if mixed:
            raise changed_midway(min(mixed))

    def _is_output(self, path: str) -> bool:
        if path.endswith(("/", "/**")):
            return any(_is_under(file, Path(os.path.abspath(path.rstrip("*")))) for file in self._written)
        if os.path.abspath(path) not in self._written:
            return False
        return (
            path not in self._read or current_digest(path) != self._read[path]
        )  # np.memmap opens its data for writing.

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "tempfile.mkdtemp" and self._began is not None:  # An earlier folder may hold the user's data.
            self._temporary.add(Path(os.path.abspath(os.fsdecode(arguments[0]))))
        if self._began is None or event not in _EVENTS or self._is_busy:
            return
        before = len(self._read) + len(self._written)
        with self._busy():
            for path, flags in _EVENTS[event](*arguments):
                if isinstance(path, str | bytes | os.PathLike):
                    with suppress(OSError, ValueError):
                        self._note(os.path.normpath(os.fsdecode(path)), flags)
        self.version += len(self._read) + len(self._written) - before

    def _note(self, path: str, flags: int | None) -> None:
        """:param flags: Those of ``os.open``, or ``None`` for the listing of a folder."""
        assert self._began is not None
        if path.endswith(".pyc"):
            path = source_from_cache(path)
        absolute = Path(os.path.abspath(path))
        if not self._temporary.isdisjoint((absolute, *absolute.parents)):
            return
        parts = absolute.parts
        if "__pycache__" in parts or any(part.endswith((".dist-info", ".egg-info", ".nbi", ".nbc")) for part in parts):
            return
        for place, part in enumerate(parts):
            if part in ("site-packages", "dist-packages"):
                self._read.update((INSTALLED + name.partition(".")[0], "") for name in parts[place + 1 : place + 2])
                return
        is_on_import_path = os.path.abspath(path) in map(os.path.abspath, sys.path)
        if is_on_import_path or any(_is_under(path, folder) for folder in self._ignored):
            return
        if flags is None:
            if not os.path.exists(f"{path}/__init__.py"):  # Imports list the folders of packages.
                self._read.setdefault(f"{path}/", current_digest(f"{path}/"))
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._written.add(os.path.abspath(path))
            if flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL):
                return
        if path in self._read:
            if current_digest(path) != self._read[path]:
                self._read_in_two_versions.add(path)
        elif os.path.isfile(path) and os.stat(path).st_mtime_ns in range(self._began, time.time_ns() + 1):
            self._written.add(os.path.abspath(path))  # By a program that the run started, such as a simulator.
        elif os.path.abspath(path) not in self._written or flags & os.O_RDWR:
            self._read[path] = current_digest(path)


watch = Watch()


def _named_paths(setup: Setup, results: Path | None) -> Iterator[str]:
    for text in texts_in([setup.settings.get(key) for key in ("env_kwargs", "wrappers", "policy_kwargs")]):
        path = os.path.normpath(revealed(text))
        if text and os.path.isdir(path) and not (results and _is_under(str(results), Path(os.path.abspath(path)))):
            yield f"{path}/**"
        elif os.path.isfile(path) and os.path.getsize(path):
            yield path


def _is_under(path: str, folder: Path) -> bool:
    return not path.startswith(INSTALLED) and Path(os.path.abspath(path)).is_relative_to(folder)
