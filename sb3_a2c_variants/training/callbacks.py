"""SB3's contract with callbacks: the ``locals`` that they see, and finding those inside a list or an event."""

import math
from abc import abstractmethod
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, EvalCallback, EventCallback

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import map_parts

TENSORS = frozenset({"obs_tensor", "values", "log_probs"})
HOOKS = ("on_step", "_on_step", "on_rollout_start", "_on_rollout_start", "on_rollout_end", "_on_rollout_end")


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


class OccasionalCallback(BaseCallback):
    """
    A callback that need not see each step, so that a compiled environment can train at full speed under it.

    It may then be shown many rollouts and updates as one: ``_on_rollout_start``, one ``_on_step`` before any step is
    taken, and ``_on_rollout_end``. ``locals`` has no step's data. On other environments it is called as usual.
    """

    @abstractmethod
    def steps_until_needed(self) -> float:
        """It is called again at the first rollout that starts this many steps from now, or sooner."""

    def on_unseen_updates(self, figures: dict[str, np.ndarray]) -> None:
        """The ``train/`` figures of the updates in between. Those of the last one are in the logger, as usual."""

    # SB3 brings num_timesteps up to date only in on_step(), which here comes before the steps.

    def on_rollout_start(self) -> None:
        self.num_timesteps = self.model.num_timesteps
        super().on_rollout_start()

    def on_rollout_end(self) -> None:
        self.num_timesteps = self.model.num_timesteps
        super().on_rollout_end()

    @property
    def needs_each_step(self) -> bool:
        """True for a subclass or a patch that has changed a hook, but not :meth:`steps_until_needed`."""
        author = next(each for each in type(self).__mro__ if "steps_until_needed" in vars(each))
        return any(getattr(getattr(self, name), "__func__", None) is not getattr(author, name) for name in HOOKS)


def needs_each_step(callback: BaseCallback) -> bool:
    if type(callback) is CallbackList:
        return bool(overridden(callback, CallbackList, *HOOKS)) or any(map(needs_each_step, callback.callbacks))
    return callback.needs_each_step if isinstance(callback, OccasionalCallback) else listens(callback)


def occasional_in(callback: BaseCallback) -> list[OccasionalCallback]:
    return [member for member in members(callback) if isinstance(member, OccasionalCallback)]


def steps_until_needed(callback: BaseCallback) -> float:
    return min((member.steps_until_needed() for member in occasional_in(callback)), default=math.inf)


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
