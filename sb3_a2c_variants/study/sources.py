"""Find and import the code that a study names: ``module:Name``, ``module.Name`` or ``./file.py:Name``."""

import ast
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from sb3_a2c_variants.study.errors import StudyError, suggestion

_imported: dict[Path, bytes] = {}


def split(reference: str) -> tuple[str, str]:
    """The module or file, empty if there is none, and the name in it."""
    home, _, name = reference.rpartition(":" if ":" in reference else ".")
    return home, name


def local_files(references: Iterable[str], root: Path) -> dict[str, bytes]:
    """The files beside the study that the references name, and those beside them that they import."""
    pending: list[tuple[Path, Path]] = []
    for reference in references:
        home, _ = split(reference)
        if not home.endswith(".py"):
            pending += _files_of(home, root)
        elif (root / home).is_file():
            pending.append((root / home, (root / home).parent))
        else:
            raise StudyError(f"{reference} names a file that is not there: {os.path.normpath(root / home)}.")
    files: dict[str, bytes] = {}
    while pending:
        path, folder = pending.pop()
        name = Path(os.path.relpath(path, root)).as_posix()
        if name not in files:
            files[name] = path.read_bytes()
            searched = itertools.product(imports(files[name]), {folder, root})  # both are on the import path
            pending += [found for module, place in searched for found in _files_of(module, place)]
    return dict(sorted(files.items()))


def _files_of(module: str, folder: Path) -> Iterator[tuple[Path, Path]]:
    top = module.partition(".")[0]
    if top.isidentifier() and top != __name__.partition(".")[0]:
        paths = [folder / f"{top}.py", *(folder / top).rglob("*.py")]
        yield from ((path, folder) for path in paths if path.is_file())


@lru_cache
def imports(source: bytes) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # importing it will say where
        return []
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return modules + [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]


def activate(files: Mapping[str, bytes], root: Path) -> None:
    """Make sure that imports give the very files that the results will be recorded under."""
    wanted = {(root / name).resolve(): content for name, content in files.items()}
    if wanted.items() <= _imported.items():
        return
    for path, content in wanted.items():
        if path.read_bytes() != content:
            raise StudyError(f"{path} changed while the study was running. Run the command again.")
    stale = {str(path) for path in _imported}
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") in stale:
            del sys.modules[name]
    for path in wanted:
        # Python trusts cached bytecode after an edit that keeps the size, within the same second.
        Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
    _imported.clear()
    _imported.update(wanted)
    _search_first(root)


def import_home(home: str, root: Path) -> ModuleType:
    if not home.endswith(".py"):
        return importlib.import_module(home)
    path = (root / home).resolve()
    _search_first(path.parent)
    module = importlib.import_module(path.stem)
    if vars(module).get("__file__") != str(path):
        raise StudyError(f"{home} has the name of another module, {module.__name__}. Rename the file.")
    return module


def _search_first(folder: Path) -> None:
    if sys.path[0] != str(folder):
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
        importlib.invalidate_caches()


def resolve(reference: str, root: Path, default_home: str = "") -> Any:
    """The object that a reference names. A bare name is looked up in ``default_home``."""
    home, name = split(reference)
    if not home and not default_home:
        raise StudyError(f"{reference!r} needs its module or file, as in ./my_code.py:{reference}.")
    module = import_home(home or default_home, root)
    if not hasattr(module, name):
        public = [known for known in dir(module) if not known.startswith("_")]
        raise StudyError(f"{home or default_home} has no {name!r}. {suggestion(name, public)}")
    return getattr(module, name)


def resolve_class(reference: str, base: type, root: Path, default_home: str = "") -> Any:
    """Only a class of the expected kind is ever called with a study's arguments."""
    found = resolve(reference, root, default_home)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise StudyError(f"{reference} is not a subclass of {base.__name__}.")
    return found
