"""The ``locals`` that callbacks see."""

from collections import UserDict
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback

from sb3_a2c_variants.inheritance import own_method
from sb3_a2c_variants.spaces import map_parts

TENSORS = frozenset({"obs_tensor", "values", "log_probs"})


class Locals(UserDict[str, Any]):
    """Stock's names. Those that are tensors in stock are kept as arrays until somebody reads them."""

    def __getitem__(self, name: str) -> Any:
        value = self.data[name]
        if name in TENSORS:
            value = self.data[name] = map_parts(self._tensor, value)
            if name == "values" and value.ndim == 1:
                value = value[:, None]
        return value

    def update(self, *others: Any, **names: Any) -> None:
        # Every callback of a learn() holds this one object, and is asked at each step to update it with itself.
        if names or len(others) != 1 or others[0] is not self:
            super().update(*others, **names)

    def _tensor(self, value: Any) -> Any:
        return th.as_tensor(value, device=self.data["self"].device) if isinstance(value, np.ndarray) else value


def listens(callback: BaseCallback) -> bool:
    """``False`` for the stand-in that SB3 makes of ``callback=None``."""
    return type(callback) is not ConvertCallback or callback.callback is not None


def acts_at_rollout_start(callback: BaseCallback) -> bool:
    if type(callback) is CallbackList:
        return any(map(acts_at_rollout_start, callback.callbacks))
    return own_method(callback, BaseCallback, "on_rollout_start", "_on_rollout_start") is not None
