"""Import what a setting names: ``module:Name``, ``module.Name`` or ``./file.py:Name``."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.rules import suggestion


def split(reference: str) -> tuple[str, str]:
    """The module or file, empty if there is none, and the name in it."""
    home, _, name = reference.rpartition(":" if ":" in reference else ".")
    return home, name


def import_home(home: str, root: Path) -> ModuleType:
    """Import a module, or a file whose path is relative to ``root``."""
    if not home.endswith(".py"):
        if home.startswith(".") or "/" in home or home.lower().endswith(".py"):
            raise SettingsError(f"cannot import {home}: a Python file's name must end in .py, in small letters.")
        return importlib.import_module(home)
    path = (root / home).resolve()
    search_first(path.parent)
    module = importlib.import_module(path.stem)
    if vars(module).get("__file__") != str(path):
        raise SettingsError(f"{home} has the name of another module, {module.__name__}. Rename the file.")
    return module


def search_first(folder: Path) -> None:
    if sys.path[0] != str(folder):
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
        importlib.invalidate_caches()


def resolve(reference: str, root: Path, default_home: str = "", key: str | None = None) -> Any:
    """The object that a reference names. A bare name is looked up in ``default_home``.

    :param key: The setting that holds the reference, for the line in an error.
    """
    home, name = split(reference)
    if not home and not default_home:
        raise SettingsError(f"{reference!r} needs its module or file, as in ./my_code.py:{reference}.", key)
    module = import_home(home or default_home, root)
    if not hasattr(module, name):
        public = [known for known in dir(module) if not known.startswith("_")]
        hint = suggestion(name, public) if public else "It defines nothing."
        raise SettingsError(f"{home or default_home} has no {name!r}. {hint}", key)
    return getattr(module, name)


def resolve_class(reference: Any, base: type, root: Path, default_home: str = "", key: str | None = None) -> Any:
    """A class, or the one that a reference names. Only a subclass of ``base`` is ever called with a file's values."""
    found = resolve(reference, root, default_home, key) if isinstance(reference, str) else reference
    if not (isinstance(found, type) and issubclass(found, base)):
        raise SettingsError(f"{reference} is not a subclass of {base.__name__}.", key)
    return found
