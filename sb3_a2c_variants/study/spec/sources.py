"""Find the user's Python files that a study names, and those beside them that they import."""

import ast
import itertools
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from sb3_a2c_variants.common.references import split
from sb3_a2c_variants.study.errors import StudyError

#: In a run's folder, the copy of these files.
CODE = "code"


def local_files(references: Iterable[str], root: Path) -> dict[str, bytes]:
    """The content of each file, by its path from ``root``."""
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
        yield from ((path, folder) for path in paths if path.is_file() and not _is_runs_copy(path, folder))


def _is_runs_copy(path: Path, folder: Path) -> bool:
    """A run's folder may have the name of one of the user's modules, as with ``train shop:Shop --out shop``."""
    above = path.relative_to(folder).parents
    return any(each.name == CODE and (folder / each.parent / "setup.json").is_file() for each in above)


@lru_cache
def imports(source: bytes) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # importing it will say where
        return []
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return modules + [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
