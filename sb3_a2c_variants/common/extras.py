"""The package's optional parts, and how to install one that is missing."""

from importlib.util import find_spec

from sb3_a2c_variants.common.errors import SettingsError


def missing_extra(extra: str, purpose: str) -> SettingsError:
    """:param purpose: What the user asked for, such as ``"--ray"``."""
    return SettingsError(f'{purpose} needs an extra. In your clone of sb3-a2c-variants, run: pip install ".[{extra}]"')


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise :func:`missing_extra` unless these top-level modules are installed. None is imported."""
    if not all(map(find_spec, modules)):
        raise missing_extra(extra, purpose)
