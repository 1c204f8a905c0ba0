"""The ``locals`` that callbacks see."""

from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, EventCallback

from sb3_a2c_variants.common.spaces import map_parts

TENSORS = frozenset({"obs_tensor", "values", "log_probs"})


class Locals(UserDict[str, Any]):
    """Stock's names. Those that are tensors in stock are kept as arrays until somebody reads them."""

    reaches_all = False
    """Whether every callback holds this very object, so that ``update_locals`` would do nothing."""

    def note_holders(self, callback: BaseCallback) -> None:
        all_hold_it = all(member.locals is self for member in members(callback))  # type: ignore[comparison-overlap]
        self.reaches_all = all_hold_it and not overridden(callback, "update_locals", "update_child_locals")

    def __getitem__(self, name: str) -> Any:
        value = self.data[name]
        if name in TENSORS:
            value = self.data[name] = map_parts(self._tensor, value)
            if name == "values" and value.ndim == 1:
                value = value[:, None]
        return value

    def update(self, *others: Any, **names: Any) -> None:
        # A callback that holds this object is asked to update it with itself, which would read every name.
        if names or len(others) != 1 or others[0] is not self:
            super().update(*others, **names)

    def _tensor(self, value: Any) -> Any:
        return th.as_tensor(value, device=self.data["self"].device) if isinstance(value, np.ndarray) else value


def listens(callback: BaseCallback) -> bool:
    """``False`` for the stand-in that SB3 makes of ``callback=None``."""
    return type(callback) is not ConvertCallback or callback.callback is not None


def members(callback: BaseCallback) -> Iterator[BaseCallback]:
    """A callback, and those to which SB3's lists and events pass on its calls."""
    yield callback
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from members(child)
    elif isinstance(callback, EventCallback) and callback.callback is not None:
        yield from members(callback.callback)


def overridden(callback: BaseCallback, *methods: str) -> bool:
    """Whether the callback or one of its members has a version of these methods that is not SB3's."""
    found = (getattr(member, name) for member in members(callback) for name in methods)
    return any(getattr(method, "__module__", None) != BaseCallback.__module__ for method in found)
