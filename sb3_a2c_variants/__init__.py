"""Every A2C variant as a switch, and a real A3C, for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_a2c_variants.a2c import A2CVariant
    from sb3_a2c_variants.a3c import A3C

__version__ = "0.1.0"
__all__ = ["A3C", "A2CVariant"]

# Imported on first use, so that `a2c-variants --help` does not wait for torch.
_HOMES = {"A2CVariant": "a2c", "A3C": "a3c"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
