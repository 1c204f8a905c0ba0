"""The versions, source files and variables that all runs of a setup depend on."""

import os
import platform
import sys
from functools import cache
from importlib import metadata, util
from pathlib import Path

from sb3_a2c_variants import __version__
from sb3_a2c_variants.common.references import split
from sb3_a2c_variants.common.secrets import VARIABLE, fingerprint, looks_secret
from sb3_a2c_variants.presets.environments import env_spec
from sb3_a2c_variants.study.run.inputs import digest_of, distributions
from sb3_a2c_variants.study.spec.run_setup import Setup, references
from sb3_a2c_variants.study.spec.settings import texts_in
from sb3_a2c_variants.study.spec.sources import imports

Provenance = dict[str, dict[str, str]]

_ALWAYS = ("stable_baselines3", "sb3_contrib", "torch", "gymnasium", "numpy", "numba")
_SIMULATORS = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "Box2D"}

_PACKAGE = Path(__file__).parents[2]
_NOT_THE_ALGORITHM = ("study", "presets", "runs", "cli", "zoo", "__pycache__")
# What builds and scores a run, also one of stock's.
_STUDY_CODE = ("study/run", "study/spec", "presets", "envs", "common", "schedules.py")

_version = cache(metadata.version)


def provenance(setup: Setup) -> Provenance:
    """As they are in this process, which may be on another machine than the study file."""
    versions = {"python": platform.python_version(), "sb3_a2c_variants": __version__}
    versions |= {name: _version(name) for name in _ALWAYS}
    # Digests, because a checkout changes without a new version.
    versions["study code"] = _package_digest(*(_PACKAGE / part for part in _STUDY_CODE if (_PACKAGE / part).exists()))
    sources = {name: digest_of(content) for name, content in setup.files.items()}
    if not setup.is_stock:
        ours = sorted(path for path in _PACKAGE.iterdir() if path.stem not in _NOT_THE_ALGORITHM)
        sources["sb3_a2c_variants"] = _package_digest(*(path for path in ours if path.is_dir() or path.suffix == ".py"))

    local = {(setup.root / name).resolve() for name in setup.files}
    named = {_package_of(module) for module in _modules(setup)}
    imported = {_package_of(module) for content in setup.files.values() for module in imports(content)}
    for top in sorted((named | imported) - {*versions, *sys.stdlib_module_names, "__main__"}):
        homes = _homes(top)
        if not homes or any(path.is_relative_to(home) for path in local for home in homes):
            continue
        versions |= {name: _version(name) for name in distributions().get(top, ())}
        # A package under development keeps its version. One that is only imported may be as large as SciPy.
        released = top in (*_SIMULATORS.values(), "envpool") or (top not in named and "site-packages" in homes[0].parts)
        if not released:
            sources[top] = _package_digest(*homes)
    return {"versions": versions | _variables(setup), "sources": sources}


def _variables(setup: Setup) -> dict[str, str]:
    """A variable such as ``${DATA}`` is a setting. One such as ``${API_KEY}`` may be renewed in mid-study."""
    names = {name for text in texts_in(setup.settings) for name in VARIABLE.findall(text) if not looks_secret(name)}
    return {f"${{{name}}}": f"<hidden {fingerprint(os.environ.get(name, ''))}>" for name in sorted(names)}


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
    elif entry_point := env_spec(env, setup.root).entry_point:
        homes.append(split(entry_point)[0] if isinstance(entry_point, str) else entry_point.__module__)
    return [home for home in homes if home and not home.endswith(".py")]


@cache  # a process imports a package once
def _package_digest(*homes: Path) -> str:
    paths = [path for home in homes for path in (sorted(home.rglob("*.py")) if home.is_dir() else [home])]
    return digest_of(b"".join(path.read_bytes() for path in paths))
