"""SB3's contract with callbacks: the ``locals`` that they see, and finding those inside a list or an event."""

from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, EvalCallback, EventCallback

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import map_parts

TENSORS = frozenset({"obs_tensor", "values", "log_probs"})


class Locals(UserDict[str, Any]):
    """Stock's names. Those that are tensors in stock are kept as arrays until somebody reads them."""

    _held_by_all = False

    def start_training(self, callback: BaseCallback, global_names: dict[str, Any]) -> None:
        callback.on_training_start(self, global_names)  # type: ignore[arg-type]
        self.note_holders(callback)

    def note_holders(self, callback: BaseCallback) -> None:
        """If every callback holds this very object, as SB3's do, none needs to be told of a change."""
        self._held_by_all = all(
            member.locals is self  # type: ignore[comparison-overlap]
            and not overridden(member, type(member), "update_locals", "update_child_locals")
            for member in members(callback)
        )

    def show_to(self, callback: BaseCallback) -> None:
        if not self._held_by_all:
            callback.update_locals(self)  # type: ignore[arg-type]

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


def evaluations_in(callback: BaseCallback, use_masking: bool) -> list[EvalCallback]:
    """The ``EvalCallback`` members. SB3's own is refused for a model with action masks."""
    found = [member for member in members(callback) if isinstance(member, EvalCallback)]
    if use_masking and EvalCallback in map(type, found):
        raise ValueError(
            "EvalCallback would score this model without its action masks. "
            "Use MaskableEvalCallback, from sb3_contrib.common.maskable.callbacks."
        )
    return found
