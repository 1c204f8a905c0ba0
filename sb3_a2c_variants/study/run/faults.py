"""Tell an environment that returns NaN, which fails a run, from an algorithm that diverges, which is a result."""

import re
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_a2c_variants.common.errors import Divergence, EnvironmentFault


def is_divergence(error: Exception) -> bool:
    # Stock meets a NaN as torch's complaint about the arguments of a distribution.
    is_stocks = re.search("found invalid values|`nan`", str(error)) and not isinstance(error, EnvironmentFault)
    return isinstance(error, Divergence) or bool(is_stocks)


def refuse_not_finite(what: str, value: Any) -> None:
    for part in value.values() if isinstance(value, dict) else [value]:
        if (array := np.asarray(part)).dtype.kind == "f" and not np.isfinite(array).all():
            raise EnvironmentFault(f"The environment returned NaN or infinity as its {what}.")


class FiniteCheck(BaseCallback):
    """For stock's algorithms, which would train on the environment's NaN and then seem to have diverged."""

    def _on_step(self) -> bool:
        refuse_not_finite("reward", self.locals["rewards"])
        refuse_not_finite("observation", self.locals["new_obs"])
        for info in self.locals["infos"]:
            if info.get("TimeLimit.truncated"):
                refuse_not_finite("last observation", info.get("terminal_observation"))
        return True
