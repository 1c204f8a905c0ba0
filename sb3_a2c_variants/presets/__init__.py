"""Named settings, kept as YAML beside this file, for ``train``, studies and Python code."""

from pathlib import Path
from typing import Any

from sb3_a2c_variants.study.document import read_file
from sb3_a2c_variants.study.errors import StudyError, refuse_unknown, suggestion

_FOLDER = Path(__file__).parent


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def load_preset(name: str, env: str, root: str | Path = ".") -> dict[str, Any]:
    """A preset's settings for one environment.

    A preset has ``base`` settings, settings for each of its ``envs``, or both. One without ``envs`` suits any.

    :param name: a bundled preset, or the path of a YAML file
    :param root: the folder that such a path is relative to
    """
    if name in preset_names():
        path = _FOLDER / f"{name}.yaml"
    elif name.endswith((".yaml", ".yml")):
        path = Path(root, name)
    else:
        raise StudyError(f"unknown preset {name!r}. {suggestion(name, preset_names())}")
    preset = read_file(path)
    refuse_unknown(preset, ("description", "base", "envs"), "key")
    base, envs = preset.get("base", {}), preset.get("envs", {env: {}})
    if not (isinstance(envs, dict) and all(isinstance(settings, dict) for settings in (base, *envs.values()))):
        raise StudyError(f"in {path}, base and each environment under envs must be a mapping of settings.")
    if env not in envs:
        raise StudyError(f"the preset {name!r} has no settings for {env}, only for {', '.join(envs)}.")
    return base | envs[env]
