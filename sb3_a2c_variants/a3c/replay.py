"""The workers' reports, played to the logger and the callbacks as if one A2C with as many environments had run."""

from collections import deque
from collections.abc import Callable
from typing import Any

from stable_baselines3.common import callbacks as stock

from sb3_a2c_variants.a3c.messages import Report, Update
from sb3_a2c_variants.a3c.patches import LostEdit
from sb3_a2c_variants.a3c.recording import CANNOT_EDIT, Piece, ReadOnlyRollout, ReplayedLocals, Unavailable, gathered
from sb3_a2c_variants.checkpoint import AutoCheckpoint
from sb3_a2c_variants.training.callbacks import listens
from sb3_a2c_variants.training.logs import record

# These neither read a rollout nor edit the model, so nothing need be recorded or watched.
PASSIVE = (
    AutoCheckpoint,
    stock.CallbackList,
    stock.CheckpointCallback,
    stock.EvalCallback,
    stock.EveryNTimesteps,
    stock.ProgressBarCallback,
    stock.StopTrainingOnNoModelImprovement,
    stock.StopTrainingOnRewardThreshold,
)
LAST_VALUES = Unavailable("After a rollout, locals['values']", "A rollout_buffer_class is given them.")


def is_passive(callback: stock.BaseCallback) -> bool:
    if type(callback) not in PASSIVE:
        return not listens(callback)
    children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    return all(map(is_passive, filter(None, [*children, *getattr(callback, "callbacks", [])])))


class Replay:
    """
    Each ``n_envs`` steps, in the order of their arrival, make one ``on_step``; each ``n_steps`` of those a rollout.

    :param between_rollouts: Brings the model's weights up to its ``num_timesteps``.
    :ivar steps_reported: The model's ``num_timesteps``, and the steps that are still too few for an ``on_step``.
    """

    def __init__(
        self, model: Any, callback: stock.BaseCallback, log_interval: int | None, between_rollouts: Callable[[], None]
    ) -> None:
        self.listens, self.is_passive = listens(callback), is_passive(callback)
        self.buffer, self.steps_reported = ReadOnlyRollout(model), model.num_timesteps
        self._model, self._callback, self._log_interval = model, callback, log_interval
        self._between_rollouts = between_rollouts
        self._names: ReplayedLocals = callback.locals  # type: ignore[assignment]
        self._names.data.update(env=model.env, rollout_buffer=self.buffer, n_rollout_steps=model.n_steps)
        self._waiting: deque[Piece] = deque()
        self._waiting_rows = self._steps_in_rollout = self._updates_in_rollout = self._iteration = 0
        self._steps_by_worker = [0] * model.n_workers
        self._updates = self._staleness_sum = self._staleness_max = 0

    def play(self, worker: int, report: Report) -> bool:
        """Return ``False`` if a callback asked to stop."""
        self._log(worker, report)
        for update in report.updates:
            self._updates_in_rollout += 1
            self.steps_reported += update.steps
            if not self.listens:
                self._model.num_timesteps += update.steps
                self._log_episodes(update)
                if self._updates_in_rollout == len(self._steps_by_worker):
                    self._end_rollout()
                continue
            self._waiting.append((update, 0, update.steps))
            self._waiting_rows += update.steps
            try:
                while self._waiting_rows >= self._model.n_envs:
                    if not self._show_step():
                        return False
            except ValueError as error:
                if "read-only" in str(error):
                    raise LostEdit(CANNOT_EDIT) from error
                raise
        return True

    def finish(self) -> None:
        """Log the episodes in the last few steps, which the callbacks were not shown."""
        for update, _, _ in self._waiting:
            self._log_episodes(update)

    def _show_step(self) -> bool:
        model, callback, names = self._model, self._callback, self._names
        if self._steps_in_rollout == 0:
            self.buffer.pieces.clear()
            callback.on_rollout_start()
        pieces = self._next_rows(model.n_envs)
        model.num_timesteps += model.n_envs
        if not self.is_passive:
            names.data["n_steps"] = self._steps_in_rollout
            names.show(pieces)
            if normalizer := model.get_vec_normalize_env():
                normalizer.old_obs, normalizer.old_reward = gathered(pieces, "old_obs"), gathered(pieces, "old_reward")
        names.show_to(callback)
        goes_on = callback.on_step()
        if not self.is_passive:
            names.refuse_edits()
            self.buffer.pieces.extend(pieces)
        for update, _, stop in pieces:
            if stop == update.steps:
                self._log_episodes(update)

        self._steps_in_rollout += 1
        if model.full_episodes:
            is_complete = self._updates_in_rollout >= len(self._steps_by_worker) and self._waiting_rows < model.n_envs
        else:
            is_complete = self._steps_in_rollout >= model.n_steps
        if goes_on and is_complete:
            names.data.update(n_steps=self._steps_in_rollout, values=LAST_VALUES)
            callback.on_rollout_end()
            self._end_rollout()
        return goes_on

    def _next_rows(self, count: int) -> list[Piece]:
        self._waiting_rows -= count
        pieces = []
        while count:
            update, start, stop = self._waiting.popleft()
            if stop - start > count:
                self._waiting.appendleft((update, start + count, stop))
                stop = start + count
            pieces.append((update, start, stop))
            count -= stop - start
        return pieces

    def _end_rollout(self) -> None:
        self._steps_in_rollout = self._updates_in_rollout = 0
        self._iteration += 1
        is_log_due = self._log_interval is not None and self._iteration % self._log_interval == 0
        if self.listens or is_log_due:
            self._between_rollouts()
        if is_log_due:
            self._model.dump_logs(self._iteration)
        if "a3c/staleness_max" not in self._model.logger.name_to_value:  # Dumped, here or by a callback.
            self._updates = self._staleness_sum = self._staleness_max = 0
            self._record()  # As in A2C, the last update's figures are there between dumps.

    def _log_episodes(self, update: Update) -> None:
        if update.last_infos:
            self._model.log_episodes(update.last_infos, [True] * len(update.last_infos))

    def _log(self, worker: int, report: Report) -> None:
        self._last_figures, self._last_staleness = report.figures, [update.staleness for update in report.updates]
        self._steps_by_worker[worker] += sum(update.steps for update in report.updates)
        self._updates += len(report.updates)
        self._staleness_sum += sum(self._last_staleness)
        self._staleness_max = max(self._staleness_max, *self._last_staleness)
        self._record()

    def _record(self) -> None:
        """Staleness is over the updates since the last dump, and the shares are over this ``learn()``."""
        last, total = self._last_staleness, sum(self._steps_by_worker)
        figures = {
            "a3c/staleness_mean": self._staleness_sum / self._updates if self._updates else sum(last) / len(last),
            "a3c/staleness_max": max(self._staleness_max, *last),
            **{f"a3c/share_worker_{worker}": steps / total for worker, steps in enumerate(self._steps_by_worker)},
        }
        record(self._model.logger, self._last_figures | figures)
