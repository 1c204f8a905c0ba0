"""Make sure that imports give the very files that a run's results will be recorded under."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from sb3_a2c_variants.common.references import search_first
from sb3_a2c_variants.study.run.inputs import changed_midway
from sb3_a2c_variants.study.run.watch import watch
from sb3_a2c_variants.study.spec.run_setup import Setup

_active: dict[Path, bytes] = {}
_roots: set[Path] = set()


def activate(setup: Setup) -> None:
    """Put the setup's files on the import path, in place of those of the setup before it."""
    wanted = _files(setup)
    if wanted == _active:
        return
    for path, content in wanted.items():
        if path.read_bytes() != content:
            raise changed_midway(path)
    _roots.add(setup.root)
    _unload({*_active, *watch.forget(_roots)})
    for path in wanted:
        # Python trusts cached bytecode after an edit that keeps the size, within the same second.
        Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
    _active.clear()
    _active.update(wanted)
    search_first(setup.root)


def start_afresh(setups: list[Setup]) -> None:
    """For runs in the caller's process, which may hold earlier versions of the user's modules and data."""
    _roots.update(setup.root for setup in setups)
    _unload({*_active, *watch.forget(_roots), *(path for setup in setups for path in _files(setup))})
    watch.forget()
    _active.clear()


def _files(setup: Setup) -> dict[Path, bytes]:
    return {(setup.root / name).resolve(): content for name, content in setup.files.items()}


def _unload(paths: set[Path]) -> None:
    files = set(map(str, paths))
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and name != "__main__" and vars(module).get("__file__") in files:
            del sys.modules[name]
