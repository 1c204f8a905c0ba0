"""A worker's rollouts, as the callbacks in the caller's thread see them."""

from typing import Any

import numpy as np
from stable_baselines3.common import callbacks as stock

from sb3_a2c_variants.a2c import A2CVariant
from sb3_a2c_variants.buffer import TABLES
from sb3_a2c_variants.checkpoint import AutoCheckpoint
from sb3_a2c_variants.common.spaces import concatenate, map_parts
from sb3_a2c_variants.training.callbacks import Locals, listens

Piece = tuple[dict[str, Any], int, int]
"""A recorded rollout, and the start and stop of some of its rows."""

STEP_ARRAYS = ("obs_tensor", "actions", "clipped_actions", "values", "log_probs", "new_obs", "rewards", "dones")
STEP_NAMES = (*STEP_ARRAYS, "infos", "env_indices")
BUFFER_NAMES = ("observations", "actions", *TABLES)
BUFFER_SETTINGS = ("gamma", "gae_lambda", "bootstrap_steps")

CANNOT_EDIT = (
    "A3C's callbacks see a rollout after its update, so they cannot edit it. Override "
    "compute_returns_and_advantage() in a rollout_buffer_class instead, which runs in the workers."
)

# These read no rollout, which then need not be recorded.
BLIND = (
    AutoCheckpoint,
    stock.CallbackList,
    stock.CheckpointCallback,
    stock.EvalCallback,
    stock.EveryNTimesteps,
    stock.ProgressBarCallback,
    stock.StopTrainingOnNoModelImprovement,
    stock.StopTrainingOnRewardThreshold,
)


def reads_rollouts(callback: stock.BaseCallback) -> bool:
    if type(callback) not in BLIND:
        return listens(callback)
    children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    return any(map(reads_rollouts, filter(None, [*children, *getattr(callback, "callbacks", [])])))


class Recorder(stock.BaseCallback):
    """Runs in a worker."""

    model: A2CVariant

    def __init__(self, model: A2CVariant) -> None:
        super().__init__()
        self.init_callback(model)
        self.locals = Locals()  # type: ignore[assignment]
        self.locals.note_holders(self)  # type: ignore[attr-defined]
        self._seen = self.locals.data  # type: ignore[attr-defined]
        self._steps: list[tuple[Any, ...]] = []

    def _on_step(self) -> bool:
        seen = self._seen
        new_obs = map_parts(np.ndarray.copy, seen["new_obs"])
        self._steps.append(
            (seen["clipped_actions"], new_obs, seen["rewards"].copy(), seen["dones"].copy(), seen["infos"])
        )
        return True

    def rollout(self) -> dict[str, Any]:
        """What has been collected since the last call, with a row for each step of each environment."""
        model, buffer = self.model, self.model.rollout_buffer
        clipped_actions, new_obs, rewards, dones, infos = zip(*self._steps, strict=True)
        self._steps = []
        rows = {
            "clipped_actions": np.concatenate(clipped_actions),
            "new_obs": concatenate(list(new_obs)),
            "step_rewards": np.concatenate(rewards),
            "dones": np.concatenate(dones),
            "infos": [info for step in infos for info in step],
            "first_env": model._first_env_index,
            "n_envs": model.n_envs,
        }
        return rows | {name: getattr(buffer, name) for name in BUFFER_NAMES}


def _gathered(pieces: list[Piece], name: str) -> Any:
    """One quantity for the rows of ``pieces``, read-only."""
    if name == "infos":
        return [info for rollout, start, stop in pieces for info in rollout[name][start:stop]]
    batch = concatenate([_rows(rollout, name, start, stop) for rollout, start, stop in pieces])
    map_parts(lambda array: array.setflags(write=False), batch)
    return batch


def _rows(rollout: dict[str, Any], name: str, start: int, stop: int) -> Any:
    if name == "env_indices":
        return rollout["first_env"] + np.arange(start, stop) % rollout["n_envs"]
    if name in BUFFER_NAMES:
        return map_parts(lambda table: table.reshape(-1, *table.shape[2:])[start:stop], rollout[name])
    return map_parts(lambda rows: rows[start:stop], rollout[name])


class ReplayedLocals(Locals):
    """Stock's names for the ``n_envs`` rows in ``pieces``, each put together when it is first read."""

    def show(self, pieces: list[Piece]) -> None:
        self._pieces = pieces
        self.data.update(_UNREAD)

    def __getitem__(self, name: str) -> Any:
        if self.data[name] is _NOT_YET:
            self.data[name] = self._gather(name)
        return super().__getitem__(name)

    def _gather(self, name: str) -> Any:
        if name in ("obs_tensor", "actions"):  # The buffer has an axis for a Discrete space that a step has not.
            rows = _gathered(self._pieces, "observations" if name == "obs_tensor" else name)
            like = self["new_obs" if name == "obs_tensor" else "clipped_actions"]
            value = map_parts(lambda array, shaped: array.reshape(shaped.shape), rows, like)
        else:
            value = _gathered(self._pieces, "step_rewards" if name == "rewards" else name)
        # torch has no read-only tensors.
        return map_parts(np.copy, value) if name in ("obs_tensor", "values", "log_probs") else value


_NOT_YET = object()
_UNREAD = dict.fromkeys(STEP_NAMES, _NOT_YET)


class ReadOnlyRollout:
    """Stands in for ``model.rollout_buffer`` during ``learn()``: the rows shown since ``on_rollout_start``."""

    pieces: list[Piece]

    def __init__(self, model: A2CVariant) -> None:
        vars(self).update({name: getattr(model, name) for name in BUFFER_SETTINGS}, n_envs=model.n_envs, pieces=[])

    def __getattr__(self, name: str) -> Any:
        if name in ("pos", "buffer_size"):
            return sum(stop - start for _, start, stop in self.pieces) // self.n_envs
        if name in BUFFER_NAMES and self.pieces:
            return map_parts(lambda rows: rows.reshape(-1, self.n_envs, *rows.shape[1:]), _gathered(self.pieces, name))
        raise AttributeError(f"rollout_buffer.{name} is not available here. {CANNOT_EDIT}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in BUFFER_SETTINGS:
            raise RuntimeError(CANNOT_EDIT)
        vars(self)[name] = value
