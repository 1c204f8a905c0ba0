"""The versions and source files that a result depends on."""

import hashlib
import platform
import sys
from functools import cache
from importlib import metadata, util
from pathlib import Path

from sb3_a2c_variants import __version__
from sb3_a2c_variants.study.environments import env_spec
from sb3_a2c_variants.study.run_setup import Setup, references
from sb3_a2c_variants.study.settings import STOCK_ALGORITHMS
from sb3_a2c_variants.study.sources import activate, imports, split

Provenance = dict[str, dict[str, str]]

_ALWAYS = ("stable_baselines3", "sb3_contrib", "torch", "gymnasium", "numpy", "numba")
_SIMULATORS = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "Box2D"}

_PACKAGE = Path(__file__).parent.parent
_NOT_THE_ALGORITHM = ("study", "presets", "cli", "zoo", "__pycache__")

_version = cache(metadata.version)
_distributions = cache(metadata.packages_distributions)


def provenance(setup: Setup) -> Provenance:
    """As they are in this process, which may be on another machine than the study file."""
    activate(setup.files, setup.root)
    versions = {"python": platform.python_version(), "sb3_a2c_variants": __version__}
    versions |= {name: _version(name) for name in _ALWAYS}
    sources = {name: _digest(content) for name, content in setup.files.items()}
    if setup.settings["algorithm"] not in STOCK_ALGORITHMS:  # a checkout changes without a new version
        ours = sorted(path for path in _PACKAGE.iterdir() if path.stem not in _NOT_THE_ALGORITHM)
        sources["sb3_a2c_variants"] = _package_digest(*(path for path in ours if path.is_dir() or path.suffix == ".py"))
    local = {(setup.root / name).resolve() for name in setup.files}
    named = {_package_of(module) for module in _modules(setup)}
    imported = {_package_of(module) for content in setup.files.values() for module in imports(content)}
    for top in sorted((named | imported) - {*versions, *sys.stdlib_module_names, "__main__"}):
        homes = _homes(top)
        if not homes or any(path.is_relative_to(home) for path in local for home in homes):
            continue
        versions |= {name: _version(name) for name in _distributions().get(top, ())}
        # A package under development keeps its version. One that is only imported may be as large as SciPy.
        released = top in (*_SIMULATORS.values(), "envpool") or (top not in named and "site-packages" in homes[0].parts)
        if not released:
            sources[top] = _package_digest(*homes)
    return {"versions": versions, "sources": sources}


def _package_of(module: str) -> str:
    return next((name for home, name in _SIMULATORS.items() if module.startswith(home)), module.partition(".")[0])


def _homes(package: str) -> list[Path]:
    """Its folders or its file, found without importing it. Empty for an optional import that is not installed."""
    try:
        spec = util.find_spec(package)
    except ValueError:  # a module that was made in memory
        return []
    if spec is None:
        return []
    files = [str(spec.origin)] if spec.has_location else []
    return [Path(place).resolve() for place in spec.submodule_search_locations or files]


def _modules(setup: Setup) -> list[str]:
    """The modules of the environment and of the other code that the settings name."""
    env, *others = references(setup.settings)
    homes = [env.rpartition(":")[0], *(split(reference.removeprefix("nn."))[0] for reference in others)]
    if setup.settings.get("vectorize") == "envpool":
        homes.append("envpool")
    elif entry_point := env_spec(setup).entry_point:
        homes.append(split(entry_point)[0] if isinstance(entry_point, str) else entry_point.__module__)
    return [home for home in homes if home and not home.endswith(".py")]


@cache  # a process imports a package once
def _package_digest(*homes: Path) -> str:
    paths = [path for home in homes for path in (sorted(home.rglob("*.py")) if home.is_dir() else [home])]
    return _digest(b"".join(path.read_bytes() for path in paths))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
