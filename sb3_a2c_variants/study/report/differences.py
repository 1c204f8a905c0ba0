"""What differs between the variants: the settings that were written, and what follows from them."""

from typing import Any

import numpy as np
import pandas as pd

from sb3_a2c_variants.presets.settings import RUN_RULES, Settings
from sb3_a2c_variants.study.report.curves import Record
from sb3_a2c_variants.study.spec.settings import show

NOT_APPLICABLE = "n/a"
_UNSET = {"normalize": False, "vectorize": "dummy"}


def differences(
    all_cells: dict[tuple[str, str], Any], records: dict[tuple[str, str], list[Record]], defaults: dict[str, Settings]
) -> pd.DataFrame:
    """The cells and their records are by environment and variant, and the defaults by algorithm."""
    rows = []
    columns: dict[str, None] = {}
    for env in dict.fromkeys(env for env, _ in all_cells):
        cells = [cell for cell in all_cells.values() if cell["env"] == env]
        written = {key: None for cell in cells for key in flatten(cell["settings"])}
        in_force = [_in_force(cell["settings"], defaults, written) for cell in cells]
        for key in dict.fromkeys(["algorithm", *written, *(key for settings in in_force for key in settings)]):
            values = [settings.get(key, NOT_APPLICABLE) for settings in in_force]
            # An argument that one algorithm lacks is a difference only if somebody set it.
            telling = values if key in written else [value for value in values if value != NOT_APPLICABLE]
            if any(value != telling[0] for value in telling):
                columns[key] = None
        for cell, settings in zip(cells, in_force, strict=True):
            done = [run["curve"] for run in records[env, cell["variant"]] if run["status"] == "done"]
            rows.append((env, cell["variant"], settings, *_batch_and_updates(settings, done)))
    return pd.DataFrame(
        [
            (env, variant, *(show(settings.get(key, NOT_APPLICABLE)) for key in columns), batch, updates)
            for env, variant, settings, batch, updates in rows
        ],
        columns=["env", "variant", *columns, "batch size", "updates"],
    )


def flatten(settings: Settings, prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
    return {key: value for key, value in flat.items() if key != "env"} if not prefix else flat


def _in_force(settings: Settings, defaults: dict[str, Settings], written: dict[str, None]) -> Settings:
    own = defaults[settings["algorithm"]]
    unset = {key: "default" if "." in key else None for key in written if "." in key or key in RUN_RULES}
    return (
        unset | _UNSET | {key: value for key, value in own.items() if not key.endswith("_kwargs")} | flatten(settings)
    )


def _batch_and_updates(settings: Settings, curves: list[dict[str, Any]]) -> tuple[float, float]:
    """As measured: with whole episodes, or workers of unequal share, the settings do not tell."""
    updates = [curve["updates"][-1] for curve in curves]
    if not any(updates):
        return np.nan, np.nan
    batch = round(sum(curve["steps"][-1] for curve in curves) / sum(updates))
    if settings["algorithm"] == "PPO":
        batch = min(settings["batch_size"], settings["n_envs"] * settings["n_steps"])
    return batch, round(np.median(updates))
