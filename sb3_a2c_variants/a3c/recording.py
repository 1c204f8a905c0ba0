"""A worker's rollouts, as the callbacks in the caller's thread see them."""

from typing import Any, NoReturn

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants.a3c.messages import Update
from sb3_a2c_variants.a3c.patches import BUFFER_SETTINGS, LostEdit
from sb3_a2c_variants.buffer import TABLES
from sb3_a2c_variants.common.spaces import concatenate, map_parts
from sb3_a2c_variants.training.callbacks import TENSORS, Locals

Piece = tuple[Update, int, int]
"""An update, and the start and stop of some of its rollout's rows."""

STEP_ARRAYS = ("obs_tensor", "actions", "clipped_actions", "values", "log_probs", "new_obs", "rewards", "dones")
STEP_NAMES = (*STEP_ARRAYS, "action_masks", "infos", "env_indices")
BUFFER_NAMES = ("observations", "actions", *TABLES)
# What stock reads from an info after the callbacks have seen it.
INFO_KEYS = ("TimeLimit.truncated", "terminal_observation", "episode", "is_success")

CANNOT_EDIT = (
    "A3C's callbacks see a rollout after its update, so they cannot edit it. Use an environment wrapper, or override "
    "compute_returns_and_advantage() in a rollout_buffer_class: both run in the workers."
)


class Unavailable:
    """Stands in for a value that would be false, and raises an error at any use."""

    def __init__(self, name: str, remedy: str) -> None:
        self._message = f"{name} is not available during A3C's learn(): each worker has its own. {remedy}"

    def __repr__(self) -> str:
        return f"<{self._message}>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(self._message)

    __getattr__ = __getitem__ = __setitem__ = __iter__ = __len__ = __float__ = __eq__ = __hash__ = _refuse


class Recorder(BaseCallback):
    """Runs in a worker."""

    def __init__(self, normalizer: VecNormalize | None, first_env: int) -> None:
        super().__init__()
        self._normalizer, self._first_env, self.model = normalizer, first_env, None  # type: ignore[assignment]
        names = Locals()
        self.locals, self._seen = names, names.data  # type: ignore[assignment]
        names.note_holders(self)
        self._steps: list[tuple[Any, ...]] = []

    def on_step(self) -> bool:
        seen, normalizer = self._seen, self._normalizer
        step = [seen["clipped_actions"], seen["new_obs"], seen["rewards"], seen["dones"]]
        if normalizer:
            step += normalizer.old_obs, normalizer.old_reward
        self._steps.append((seen["infos"], *[map_parts(np.ndarray.copy, each) for each in step]))
        return True

    _on_step = on_step

    def rollout(self) -> dict[str, Any]:
        """What has been collected since the last call, with a row for each step of each environment."""
        buffer, (infos, *arrays), self._steps = self._seen["rollout_buffer"], zip(*self._steps, strict=True), []
        names = ("clipped_actions", "new_obs", "step_rewards", "dones", "old_obs", "old_reward")
        return {
            **{name: concatenate(list(steps)) for name, steps in zip(names, arrays, strict=False)},
            **{name: getattr(buffer, name) for name in BUFFER_NAMES},
            "infos": [info for step in infos for info in step],
            "action_masks": np.concatenate(buffer.masks) if buffer.masks else None,
            "first_env": self._first_env,
            "n_envs": buffer.n_envs,
        }


def gathered(pieces: list[Piece], name: str) -> Any:
    """One quantity for the rows of ``pieces``, read-only."""
    if name == "infos":
        return [info for update, start, stop in pieces for info in update.rollout[name][start:stop]]
    if name == "action_masks" and any(update.rollout[name] is None for update, _, _ in pieces):
        return None
    batch = concatenate([_rows(name, *piece) for piece in pieces])
    map_parts(lambda array: array.setflags(write=False), batch)
    return batch


def _rows(name: str, update: Update, start: int, stop: int) -> Any:
    rollout = update.rollout
    if name == "env_indices":
        return rollout["first_env"] + np.arange(start, stop) % rollout["n_envs"]
    if name in BUFFER_NAMES:
        return map_parts(lambda table: table.reshape(-1, *table.shape[2:])[start:stop], rollout[name])
    return map_parts(lambda rows: rows[start:stop], rollout[name])


class ReplayedLocals(Locals):
    """Stock's names for the ``n_envs`` rows in ``pieces``, each put together when it is first read."""

    def show(self, pieces: list[Piece]) -> None:
        self._pieces = pieces
        self._originals: dict[str, Any] = {}
        self.data.update(_UNREAD)

    def refuse_edits(self) -> None:
        """Arrays are handed out read-only, but tensors and dictionaries cannot be."""
        for name, original in self._originals.items():
            if name == "infos":
                edited = [f"[{key!r}]" for info, key, value in original if info.get(key) is not value]
            else:
                now = map_parts(lambda tensor: tensor.numpy(force=True).tobytes(), self[name])
                edited = [""] if now != map_parts(np.ndarray.tobytes, original) else []
            if edited:
                raise LostEdit(f"A callback has changed locals[{name!r}]{edited[0]}. {CANNOT_EDIT}")

    def __getitem__(self, name: str) -> Any:
        if self.data[name] is _NOT_YET:
            value = self.data[name] = self._gather(name)
            if name == "infos":
                self._originals[name] = [(info, key, info.get(key)) for info in value for key in INFO_KEYS]
            elif name in TENSORS:
                self._originals[name], self.data[name] = value, map_parts(np.copy, value)
        return self.data[name] if isinstance(self.data[name], Unavailable) else super().__getitem__(name)

    def _gather(self, name: str) -> Any:
        if name in ("obs_tensor", "actions"):  # The buffer has an axis for a Discrete space that a step has not.
            rows = gathered(self._pieces, "observations" if name == "obs_tensor" else name)
            like = self["new_obs" if name == "obs_tensor" else "clipped_actions"]
            return map_parts(lambda array, shaped: array.reshape(shaped.shape), rows, like)
        return gathered(self._pieces, "step_rewards" if name == "rewards" else name)


_NOT_YET = object()
_UNREAD = dict.fromkeys(STEP_NAMES, _NOT_YET)


class ReadOnlyRollout:
    """Stands in for ``model.rollout_buffer`` during ``learn()``: the rows shown since ``on_rollout_start``."""

    pieces: list[Piece]

    def __init__(self, model: Any) -> None:
        model.rollout_buffer.reset()
        vars(self).update(model=model, n_envs=model.n_envs, pieces=[], _blank=model.rollout_buffer)

    def __getattr__(self, name: str) -> Any:
        if name in BUFFER_SETTINGS:
            return getattr(self.model, name)
        if name == "buffer_size" and not self.model.full_episodes:
            return max(self.model.n_steps, self.pos)
        if name in ("pos", "buffer_size"):
            return sum(stop - start for _, start, stop in self.pieces) // self.n_envs
        if name in BUFFER_NAMES:
            return map_parts(self._table, getattr(self._blank, name), *[_rows(name, *each) for each in self.pieces])
        raise AttributeError(f"rollout_buffer.{name} is not available here. {CANNOT_EDIT}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in BUFFER_SETTINGS:
            raise LostEdit(CANNOT_EDIT)
        if value != getattr(self.model.settings, name):
            raise LostEdit(f"A3C's workers have buffers of their own. Set model.{name}, which reaches them.")

    def _table(self, like: np.ndarray, *rows: np.ndarray) -> np.ndarray:
        """As in stock, the steps yet to come are zeros."""
        table = np.zeros((self.buffer_size, *like.shape[1:]), like.dtype)
        if rows:
            table[: self.pos] = np.concatenate(rows).reshape(-1, *like.shape[1:])
        table.setflags(write=False)
        return table
