"""Ablation studies: from one file to a report."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_a2c_variants.study.errors import StudyError

if TYPE_CHECKING:
    from sb3_a2c_variants.study.results import Results
    from sb3_a2c_variants.study.run.single import make_model
    from sb3_a2c_variants.study.study import Study

__all__ = ["Results", "Study", "StudyError", "make_model"]

# Imported on first use: a worker needs no pandas, and a report no torch.
_HOMES = {"Results": "results", "Study": "study", "make_model": "run.single"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
