"""One run: train it, and open, score or film it afterwards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_a2c_variants.runs.exporting import export
    from sb3_a2c_variants.runs.filming import record
    from sb3_a2c_variants.runs.saved import SavedRun, open_run
    from sb3_a2c_variants.runs.scoring import Score, evaluate
    from sb3_a2c_variants.runs.summary import report
    from sb3_a2c_variants.runs.training import train

__all__ = ["SavedRun", "Score", "evaluate", "export", "open_run", "record", "report", "train"]

# Imported on first use, so that each command waits only for the libraries that it needs.
_HOMES = {
    "SavedRun": "saved",
    "Score": "scoring",
    "evaluate": "scoring",
    "export": "exporting",
    "open_run": "saved",
    "record": "filming",
    "report": "summary",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
