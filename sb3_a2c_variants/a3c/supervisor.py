"""One ``learn()`` of A3C, in the thread that called it: hand out the jobs, follow the reports, handle faults."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from queue import Empty
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_a2c_variants.a3c.copies import portable_policy
from sb3_a2c_variants.a3c.edits import attributes, edits
from sb3_a2c_variants.a3c.environments import take_apart
from sb3_a2c_variants.a3c.history import History, NewestOnly, OnDevice, serialized, shared_file
from sb3_a2c_variants.a3c.messages import Configure, Failed, Finished, Job, Report, Stop
from sb3_a2c_variants.a3c.patches import BUFFER_SETTINGS, EditWatch, LostEdit, class_patches
from sb3_a2c_variants.a3c.pool import HASTY_SECONDS, POLL_SECONDS, WorkerPool, give_up
from sb3_a2c_variants.a3c.pool_env import in_training
from sb3_a2c_variants.a3c.replay import Replay
from sb3_a2c_variants.a3c.store import ParameterStore
from sb3_a2c_variants.a3c.transports import Transport
from sb3_a2c_variants.common.system import usable_cores
from sb3_a2c_variants.common.threads import limited_threads
from sb3_a2c_variants.compat.vec_env import take_reset_arguments
from sb3_a2c_variants.engines.optimizer import interrupts_deferred

# The workers may be this many steps of each environment ahead of the callbacks, if the versions fit in these bytes.
MAX_STEPS_AHEAD = 256
MAX_HISTORY_BYTES = 2**26
# A process that has made no update for this long, and still holds the lock, has died.
LOCK_SECONDS = 0.3
# The share of the time that may go on looking for attributes that a callback has set.
EDITS_SHARE = 0.02

NORMALIZATION_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")


class Supervisor:
    """
    While the workers run, the model follows them through the history: at each rollout's start it holds the version
    that has learnt from its ``num_timesteps``.

    :param note_progress: Tells the model that its ``num_timesteps`` has grown.
    """

    def __init__(
        self,
        model: Any,
        pool: WorkerPool,
        callback: BaseCallback,
        total_timesteps: int,
        log_interval: int | None,
        note_progress: Callable[[], None],
    ) -> None:
        self._model, self._pool, self._total_timesteps, self._log_interval = model, pool, total_timesteps, log_interval
        self._note_progress = note_progress
        self._replay = Replay(model, callback, log_interval, self._between_rollouts)
        self.store = ParameterStore(pool.lock, model.learner, model.get_vec_normalize_env())
        self._watch = None if self._replay.is_passive else EditWatch(model, self.store.state)
        self._configure = self._present_configuration()
        self._policy_attributes, self._edits_due = attributes(model.policy), 0.0
        self._base, self._wrappers = take_apart(model.env)
        self._threads = max(1, min(th.get_num_threads(), usable_cores() // pool.size))
        self._restarts = [0] * pool.size
        # For each worker still at work, for how long it has been silent.
        self._silence = dict.fromkeys(range(pool.size), 0.0)

    def run(self) -> None:
        model, pool = self._model, self._pool
        with ExitStack() as undo:
            undo.enter_context(limited_threads(self._threads))
            self._open_store(undo.enter_context(shared_file()))
            undo.callback(self.store.detach)
            undo.enter_context(in_training(pool, model.env))
            undo.callback(self._put_back, model.rollout_buffer)
            undo.callback(setattr, pool, "on_failure", pool.on_failure)
            model.rollout_buffer, pool.on_failure = self._replay.buffer, self._restart
            is_stopped = False
            try:
                self._pass_on_edits()  # Those of on_training_start.
                self._hand_out_jobs()
                is_stopped = not self._follow()
                if self._watch and not is_stopped:
                    self._watch.check_values()
            except LostEdit:
                is_stopped = True
                raise
            finally:
                with interrupts_deferred():
                    self._end(is_stopped)

    def _put_back(self, buffer: Any) -> None:
        self._model.rollout_buffer = buffer
        vars(buffer).update({name: getattr(self._model, name) for name in BUFFER_SETTINGS})

    def _open_store(self, path: str) -> None:
        model, pool, store, listens = self._model, self._pool, self.store, self._replay.listens
        size, slots = sum(map(len, serialized(store.state()))), 2
        if listens:
            rollouts_ahead = 1 if model.full_episodes else MAX_STEPS_AHEAD // model.n_steps
            slots = max(2 * pool.size + 2, min(rollouts_ahead * pool.size, MAX_HISTORY_BYTES // size))
        # An update that is made in one piece changes the learner's arrays before it is known to succeed.
        kind = History if listens or pool.in_processes or model.learner.needs_newest_weights else NewestOnly
        if kind is History and not (pool.in_processes or model.policy.device.type == "cpu"):
            kind = OnDevice
        # An optimizer makes its state at its first step, so the slots have room to spare.
        store.history = kind(path, slots, 8 * size + 2**22, spin_seconds=1e-4 if pool.in_processes else 0.0)
        store.push(model.num_timesteps, with_gradients=self._watch is not None)
        if listens:
            store.history.hold_from(model.num_timesteps)

    def _hand_out_jobs(self) -> None:
        pending = [] if self._pool.shares.is_whole else take_reset_arguments(self._base)
        for worker, envs in zip(self._pool.workers, self._pool.env_ranges, strict=True):
            self._hand_job(worker, pending[envs.start : envs.stop])

    def _hand_job(self, worker: Transport, reset_arguments: list[dict[str, Any]]) -> None:
        model, pool, history = self._model, self._pool, self.store.history
        half_a_share = max(1, (history.slots - pool.size) // (2 * pool.size))
        job = Job(
            configure=self._configure,
            make_policy=portable_policy(model.policy),
            history=history,
            wrappers=self._wrappers,
            total_timesteps=self._total_timesteps,
            n_workers=pool.size,
            first_env=pool.env_ranges[worker.index].start,
            reset=model.num_timesteps == 0,
            reset_arguments=reset_arguments,
            seed=model.collector.noise.seed,
            # Worker 0 of a new model gets the stream that A2CVariant would use.
            stream=(model.learner.n_updates, worker.index + self._restarts[worker.index] * pool.size),
            patches=class_patches(model.policy, model.env, pool.shares.originals) if pool.in_processes else {},
            threads=self._threads,
            report_every=half_a_share if self._replay.listens else self._log_interval or 1000,
            record=not self._replay.is_passive,
        )
        worker.send(job)

    def _follow(self) -> bool:
        """Return ``False`` if a callback asked to stop."""
        pool, inbox, history, clock = self._pool, self._pool.inbox, self.store.history, time.monotonic()
        while self._silence and not self._only_the_silent_are_left():
            worker, message = self._next_message(POLL_SECONDS)
            if isinstance(message, Report):  # Also those of a worker that has been replaced.
                if not self._replay.play(worker.index, message):
                    return False
                if self._replay.listens:
                    history.hold_from(self._replay.steps_reported)
                if self._watch:
                    self._watch.check_structure()
            elif message is None and not history.has_room_for(pool.size):
                history.hold_from(math.inf)  # The reports that would free a slot were lost with their worker.
            if pool.inbox is not inbox:
                raise RuntimeError("A3C's workers were closed during learn(). To stop, have a callback return False.")
            pool.handle_failures()
            # Time spent in a long callback is not the workers' silence: they wait for it.
            clock, before = time.monotonic(), clock
            self._note_silence(min(clock - before, 2 * POLL_SECONDS))
        return True

    def _next_message(self, timeout: float) -> tuple[Any, Any]:
        try:
            worker, message = self._pool.inbox.get(timeout=timeout)
        except Empty:
            return None, None
        if worker in self._pool.workers:
            self._silence[worker.index] = 0.0
            if isinstance(message, Finished):
                del self._silence[worker.index]
        return worker, message

    def _only_the_silent_are_left(self) -> bool:
        """A worker finishes when the steps are done, and the run must not then wait for ever for a stuck one."""
        return len(self._silence) < self._pool.size and min(self._silence.values()) >= self._model.silence_warning

    def _note_silence(self, seconds: float) -> None:
        limit = self._model.silence_warning
        for index, earlier in self._silence.items():
            self._silence[index] += seconds
            if earlier < limit <= earlier + seconds:
                warnings.warn(
                    f"A3C worker {index} has finished no rollout for {limit:g} s. Its environment may be stuck, "
                    "so learn() will not wait for this rollout once the others have done the steps.",
                    RuntimeWarning,
                    stacklevel=6,
                )

    def _restart(self, worker: Transport, failure: Failed) -> None:
        index, allowed, store = worker.index, self._model.max_worker_restarts, self.store
        if not failure.in_environment or self._restarts[index] >= allowed:
            give_up(worker, failure)
        self._silence[index] = 0.0
        self._restarts[index] += 1
        warnings.warn(
            f"A3C worker {index} gets a new environment (restart {self._restarts[index]} of {allowed}) "
            f"after {failure.error!r}",
            RuntimeWarning,
            stacklevel=1,
        )
        successor, newest = self._pool.replace(worker), store.history.newest
        # It may have died holding the lock.
        if self._pool.in_processes and (store.acquire(10 * LOCK_SECONDS) or store.history.newest == newest):
            store.release()
        self._hand_job(successor, [])

    def _between_rollouts(self) -> None:
        """Give the callbacks the weights of their step, and the workers what the callbacks have set."""
        model, store, watch = self._model, self.store, self._watch
        self._pool.handle_failures()  # Slow callbacks may take long to get through the reports.
        self._note_progress()
        if watch:
            watch.check_values()
            if time.monotonic() >= self._edits_due:
                self._pass_on_edits()
        if self._replay.listens:
            self._load(store.history.hold_from(model.num_timesteps))
        else:
            self._load_newest(LOCK_SECONDS)
        configure = self._present_configuration()
        if not _same(configure, self._configure):
            self._configure = configure
            for worker in self._pool.workers:
                worker.send(configure)

    def _pass_on_edits(self) -> None:
        start = time.thread_time()
        before, self._policy_attributes = self._policy_attributes, attributes(self._model.policy)
        self._pool.pass_on_edits(edits(before, self._policy_attributes))
        self._edits_due = time.monotonic() + (time.thread_time() - start) / EDITS_SHARE

    def _load(self, version: int) -> None:
        self.store.load(version, with_gradients=self._watch is not None)
        if self._watch:
            self._watch.note_values()

    def _load_newest(self, timeout: float) -> bool:
        """Return ``False`` if the lock was not to be had."""
        if not self.store.acquire(timeout):
            return False
        try:
            self._load(self.store.history.newest)
        finally:
            self.store.release()
        return True

    def _end(self, is_stopped: bool) -> None:
        """After a callback's stop, the model stays the one that the callback judged."""
        model, pool, store = self._model, self._pool, self.store
        store.history.close()
        for worker in pool.workers:
            worker.send(Stop())
        deadline = time.monotonic() + HASTY_SECONDS
        while self._silence and time.monotonic() < deadline and not any(each.failure for each in pool.workers):
            self._next_message(POLL_SECONDS)
        if self._silence:
            pool.shut_down(HASTY_SECONDS)
        if is_stopped:
            model.num_timesteps = max(model.num_timesteps, store.steps)
            return
        # The processes are idle or gone by now, but a thread may still be in an update.
        if not self._load_newest(0.0 if pool.in_processes else 100 * LOCK_SECONDS):
            self._load(store.history.newest)
        model.num_timesteps = store.steps
        self._replay.finish()
        self._note_progress()

    def _present_configuration(self) -> Configure:
        normalizer = self._model.get_vec_normalize_env()
        names = NORMALIZATION_SETTINGS if normalizer else ()
        return Configure(self._model.settings, {name: getattr(normalizer, name) for name in names})


def _same(first: Configure, second: Configure) -> bool:
    """By identity, since ``clip_obs`` may be an array."""
    pairs = zip(first.normalization.values(), second.normalization.values(), strict=True)
    return first.settings is second.settings and all(one is other for one, other in pairs)
