"""The workers' reports, played to the logger and the callbacks as if one A2C with as many environments had run."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecMonitor, unwrap_vec_wrapper

from sb3_a2c_variants.a3c.messages import Report
from sb3_a2c_variants.a3c.recording import CANNOT_EDIT, Piece, ReadOnlyRollout, ReplayedLocals, reads_rollouts
from sb3_a2c_variants.training.callbacks import listens
from sb3_a2c_variants.training.logs import record_update

if TYPE_CHECKING:
    from sb3_a2c_variants.a3c.algorithm import A3C


class Replay:
    """
    Each ``n_envs`` steps, in the order of their arrival, make one ``on_step``; each ``n_steps`` of those a rollout.

    :param between_rollouts: Called after each rollout, to take a new snapshot.
    """

    def __init__(
        self, model: "A3C", callback: BaseCallback, log_interval: int | None, between_rollouts: Callable[[], None]
    ) -> None:
        self.listens, self.reads_rollouts = listens(callback), reads_rollouts(callback)
        self._model, self._callback, self._log_interval = model, callback, log_interval
        self._between_rollouts = between_rollouts
        self._names: ReplayedLocals = callback.locals  # type: ignore[assignment]
        self.buffer = ReadOnlyRollout(model)
        self._names.data.update(env=model.env, rollout_buffer=self.buffer, n_rollout_steps=model.n_steps)
        self._waiting: deque[tuple[Any, int, int]] = deque()
        self._waiting_rows = self._steps_in_rollout = self._gradients_in_rollout = self._iteration = 0
        self._steps_by_worker = [0] * model.n_workers
        self._gradients = self._staleness_sum = self._staleness_max = 0
        monitor = unwrap_vec_wrapper(model.env, VecMonitor)  # type: ignore[arg-type]
        self._episode_file = monitor and monitor.results_writer

    def play(self, worker: int, report: Report) -> bool:
        """Return ``False`` if a callback asked to stop."""
        self._log(worker, report)
        for index, size in enumerate(report.sizes):
            self._gradients_in_rollout += 1
            if not self.listens:
                self._model.num_timesteps += size
                if self._gradients_in_rollout == self._model.n_workers:
                    self._count_rollout()
                continue
            self._waiting.append((report.rollouts[index] if report.rollouts else None, 0, size))
            self._waiting_rows += size
            try:
                if not self._show_steps():
                    return False
            except ValueError as error:
                if "read-only" in str(error):
                    raise RuntimeError(CANNOT_EDIT) from error
                raise
        return True

    def _show_steps(self) -> bool:
        model, callback, n_envs = self._model, self._callback, self._model.n_envs
        while self._waiting_rows >= n_envs:
            if self._steps_in_rollout == 0:
                self.buffer.pieces.clear()
                callback.on_rollout_start()
            pieces = self._next_rows(n_envs)
            model.num_timesteps += n_envs
            self._names.data["n_steps"] = self._steps_in_rollout
            if self.reads_rollouts:
                self._names.show(pieces)
                self.buffer.pieces.extend(pieces)
            callback.update_locals(self._names)  # type: ignore[arg-type]
            if not callback.on_step():
                return False
            self._steps_in_rollout += 1
            if model.full_episodes:
                is_complete = self._gradients_in_rollout >= model.n_workers and self._waiting_rows < n_envs
            else:
                is_complete = self._steps_in_rollout >= model.n_steps
            if is_complete:
                callback.on_rollout_end()
                self._count_rollout()
                self._between_rollouts()
        return True

    def _next_rows(self, count: int) -> list[Piece]:
        self._waiting_rows -= count
        pieces = []
        while count:
            rollout, start, stop = self._waiting.popleft()
            if stop - start > count:
                self._waiting.appendleft((rollout, start + count, stop))
                stop = start + count
            pieces.append((rollout, start, stop))
            count -= stop - start
        return pieces

    def _count_rollout(self) -> None:
        model = self._model
        self._steps_in_rollout = self._gradients_in_rollout = 0
        self._iteration += 1
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        if self._log_interval is not None and self._iteration % self._log_interval == 0:
            if not self.listens:
                self._between_rollouts()
            self._record()
            model.dump_logs(self._iteration)
        if "a3c/staleness_max" not in model.logger.name_to_value:  # Dumped, here or by a callback.
            self._gradients = self._staleness_sum = self._staleness_max = 0
            self._record()  # As in A2C, the last update's figures are there between dumps.

    def _log(self, worker: int, report: Report) -> None:
        model = self._model
        model.ep_info_buffer.extend(report.episodes)  # type: ignore[union-attr]
        model.ep_success_buffer.extend(report.successes)  # type: ignore[union-attr]
        if self._episode_file:
            for episode in report.episodes:
                self._episode_file.write_row(episode)
        self._steps_by_worker[worker] += sum(report.sizes)
        self._gradients += len(report.staleness)
        self._staleness_sum += sum(report.staleness)
        self._staleness_max = max(self._staleness_max, *report.staleness)
        self._last_report = report
        self._record()

    def _record(self) -> None:
        """Staleness is over the gradients since the last dump, and the shares are over this ``learn()``."""
        logger, staleness = self._model.logger, self._last_report.staleness
        record_update(self._model, *self._last_report.last_update)  # type: ignore[misc]
        mean = self._staleness_sum / self._gradients if self._gradients else sum(staleness) / len(staleness)
        logger.record("a3c/staleness_mean", mean)
        logger.record("a3c/staleness_max", max(self._staleness_max, *staleness))
        total = sum(self._steps_by_worker)
        for worker, steps in enumerate(self._steps_by_worker):
            logger.record(f"a3c/share_worker_{worker}", steps / total)
