"""Read a preset, and put it under other settings."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sb3_a2c_variants.common.documents import read_file
from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.rules import key_in, refuse_unknown_keys, suggestion
from sb3_a2c_variants.presets.settings import RUN_RULES, SETTINGS, Settings, merge

Preset = str | os.PathLike[str] | Mapping[str, Any]

_FOLDER = Path(__file__).parent
_MAX_CHAIN = 16


def preset_names() -> list[str]:
    """The names of the bundled presets."""
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def load_preset(name: Preset, env: str | None = None, root: str | Path = ".") -> dict[str, Any]:
    """A preset's settings for one environment.

    A preset has ``base`` settings, settings for each of its ``envs``, or both. One without ``envs`` suits any
    environment. Its settings may name another ``preset``, which then lies under them.

    :param name: A bundled preset, the path of a YAML file, or a mapping: a file's content, or just the settings.
    :param env: The environment's id.
    :param root: The folder that a path is relative to.
    """
    return _load(name, env, Path(root), None, _MAX_CHAIN)


def with_preset(layers: Sequence[Settings], env: str | None, root: Path, chain: int = _MAX_CHAIN) -> Settings:
    """The layers of settings merged, over those of the ``preset`` that they name."""
    given = merge(*layers)
    key, preset = key_in(given, "preset"), {}
    if given.get(key) is not None:
        RUN_RULES["preset"].require(key, given[key])
        if not chain:
            raise SettingsError("presets name each other in a circle. Remove one `preset`.", key)
        preset = _load(given[key], env, root, key, chain - 1)
    return {name: value for name, value in merge(preset, *layers).items() if name != "preset"}


def _load(name: Preset, env: str | None, root: Path, key: str | None, chain: int) -> Settings:
    if isinstance(name, Mapping):
        preset, title = dict(name) if name.keys() & {"base", "envs"} else {"base": dict(name)}, "the preset"
    else:
        path = _find(os.fspath(name), root, key)
        preset, title, root = read_file(path), f"the preset {os.fspath(name)!r}", path.parent
    refuse_unknown_keys(preset, ("description", "base", "envs"), "key")
    base = preset.get("base", {})
    envs: dict[Any, Settings] = preset.get("envs", {env: {}})
    SETTINGS.require(key_in(preset, "envs"), envs)
    for place, settings in [(key_in(preset, "base"), base), *envs.items()]:
        SETTINGS.require(place, settings)
        if "env" in settings:
            raise SettingsError("a preset cannot choose the environment. Remove `env`.", key_in(settings, "env"))
    if env not in envs:
        asked = env or "an environment without an id"
        raise SettingsError(f"{title} has no settings for {asked}, only for {', '.join(envs)}.", key)
    return with_preset([base | envs[env]], env, root, chain)


def _find(name: str, root: Path, key: str | None) -> Path:
    if name in preset_names():
        return _FOLDER / f"{name}.yaml"
    if not name.lower().endswith((".yaml", ".yml")):
        raise SettingsError(f"unknown preset {name!r}. {suggestion(name, preset_names())}", key)
    if not (root / name).is_file():
        raise SettingsError(f"cannot read the preset {root / name}: there is no such file.", key)
    return root / name
