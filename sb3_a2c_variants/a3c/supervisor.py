"""One ``learn()`` of A3C, in the thread that called it: hand out the jobs, follow the reports, handle faults."""

import time
import warnings
from contextlib import ExitStack
from copy import copy, deepcopy
from multiprocessing.shared_memory import SharedMemory
from queue import Empty
from typing import TYPE_CHECKING, Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants.a3c.backends import Handle
from sb3_a2c_variants.a3c.messages import Failed, Finished, Job, Report, Seen, Settings
from sb3_a2c_variants.a3c.replay import Replay
from sb3_a2c_variants.a3c.shared import Shared, new_block
from sb3_a2c_variants.a3c.sharing_out import take_apart
from sb3_a2c_variants.a3c.team import HASTY_SECONDS, POLL_SECONDS, Team, give_up
from sb3_a2c_variants.arguments import Checked
from sb3_a2c_variants.base import VariantBase
from sb3_a2c_variants.common.system import usable_cores
from sb3_a2c_variants.common.threads import limited_threads
from sb3_a2c_variants.engines.optimizer import interrupts_deferred

if TYPE_CHECKING:
    from sb3_a2c_variants.a3c.algorithm import A3C

# Under callbacks, a worker is at most this many steps of each environment ahead of them, or two rollouts.
LEAD_STEPS = 256
# No live worker holds the lock for this long.
LOCK_SECONDS = 0.3

# Setting the learning rate makes a new lr_schedule, so one that was set directly comes after it.
MODEL_SETTINGS = (*(name for name, value in vars(VariantBase).items() if isinstance(value, Checked)), "lr_schedule")
NORMALIZATION_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")
FIXED_ATTRIBUTES = ("observation_space", "action_space", "device", "use_sde", "sde_sample_freq", "rollout_buffer_class")


class Supervisor:
    def __init__(self, model: "A3C", team: Team, callback: BaseCallback, log_interval: int | None) -> None:
        self._model, self._team, self._log_interval = model, team, log_interval
        self._replay = Replay(model, callback, log_interval, self._between_rollouts)
        self._settings = self._present_settings()
        self._restarts = [0] * model.n_workers
        # For each worker still at work, for how long it has been silent.
        self._silence = dict.fromkeys(range(model.n_workers), 0.0)

    def run(self) -> None:
        model, team = self._model, self._team
        with ExitStack() as undo:
            self._threads = max(1, min(th.get_num_threads(), usable_cores() // model.n_workers))
            undo.enter_context(limited_threads(self._threads))
            self._block = new_block(model, between_processes=team.backend == "process")
            if isinstance(self._block, SharedMemory):
                undo.callback(self._block.unlink)
            self._shared = Shared(model, self._block, team.lock)
            undo.callback(self._shared.detach)
            self._shared.publish()
            undo.callback(setattr, model, "rollout_buffer", model.rollout_buffer)
            model.rollout_buffer = self._replay.buffer  # type: ignore[assignment]
            undo.callback(setattr, team, "on_failure", team.on_failure)
            team.on_failure = self._restart
            try:
                for handle in team.handles:
                    self._hand_job(handle)
                self._clear_seeds()
                was_stopped = not self._follow()
            except BaseException:
                self._end(take_newest=True, keep_workers=False)
                raise
            # After a callback's stop, the model stays the one that the callback judged.
            self._end(take_newest=not was_stopped, keep_workers=not (was_stopped or self._silence))

    def _follow(self) -> bool:
        """Return ``False`` if a callback asked to stop."""
        team, inbox, clock = self._team, self._team.inbox, time.monotonic()
        while self._silence and not self._only_the_silent_are_left():
            try:
                handle, message = inbox.get(timeout=POLL_SECONDS)
            except Empty:
                pass
            else:
                if not self._read(handle, message):
                    return False
            if team.inbox is not inbox:
                raise RuntimeError("A3C's workers were closed during learn(). To stop, have a callback return False.")
            team.handle_failures()
            # Time spent in a long callback is not the workers' silence: they wait for it.
            clock, before = time.monotonic(), clock
            self._note_silence(min(clock - before, 2 * POLL_SECONDS))
        return True

    def _only_the_silent_are_left(self) -> bool:
        """A worker finishes when the steps are done, and the run must not then wait for ever for a stuck one."""
        model = self._model
        return len(self._silence) < model.n_workers and min(self._silence.values()) >= model.silence_warning

    def _read(self, handle: Handle, message: Any) -> bool:
        if handle in self._team.handles:  # The reports of one that has been replaced still count.
            self._silence[handle.index] = 0.0
            if isinstance(message, Finished):
                del self._silence[handle.index]
        if isinstance(message, Report):
            if not self._replay.play(handle.index, message):
                return False
            if self._replay.listens:
                handle.send(Seen(len(message.sizes)))
        return True

    def _restart(self, handle: Handle, failure: Failed) -> None:
        if not failure.in_environment or self._restarts[handle.index] >= self._model.max_worker_restarts:
            give_up(handle, failure)
        self._silence[handle.index] = 0.0
        self._restarts[handle.index] += 1
        warnings.warn(
            f"A3C worker {handle.index} gets a new environment (restart {self._restarts[handle.index]} of "
            f"{self._model.max_worker_restarts}) after {failure.error!r}",
            RuntimeWarning,
            stacklevel=1,
        )
        successor = self._team.replace(handle)
        if self._team.backend == "process":  # It may have died holding the lock.
            self._shared.acquire(10 * LOCK_SECONDS)
            self._shared.release()
        self._hand_job(successor)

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

    def _between_rollouts(self) -> None:
        """Give the callbacks a new snapshot, and the workers what the callbacks have set."""
        model = self._model
        self._team.handle_failures()  # Slow callbacks may take long to get through the reports.
        if self._shared.version != self._shared.version_taken and self._shared.acquire(LOCK_SECONDS):
            steps_shown = model.num_timesteps
            try:
                self._shared.take(snapshot=True)
            finally:
                self._shared.release()
                model.num_timesteps = steps_shown
        if (settings := self._present_settings()) != self._settings:
            changed = {name: value for name, value in settings.model.items() if value != self._settings.model[name]}
            changed["lr_schedule"] = model.lr_schedule
            self._settings = settings
            for handle in self._team.handles:
                handle.send(Settings(changed, settings.normalization))

    def _end(self, take_newest: bool, keep_workers: bool) -> None:
        with interrupts_deferred():
            self._shared.close()
            has_lock = self._shared.acquire(LOCK_SECONDS)
            if take_newest:
                self._model._current_engine()
                self._shared.version_taken = -1
                self._shared.take(snapshot=True)
            if has_lock:
                self._shared.release()
            if not keep_workers:
                self._team.shut_down(HASTY_SECONDS)

    def _present_settings(self) -> Settings:
        model, normalization = self._model, self._model._vec_normalize_env
        names = NORMALIZATION_SETTINGS if normalization else ()
        return Settings({n: getattr(model, n) for n in MODEL_SETTINGS}, {n: getattr(normalization, n) for n in names})

    def _hand_job(self, handle: Handle) -> None:
        model, envs = self._model, self._team.env_ranges[handle.index]
        assert model.env is not None
        attributes = {name: getattr(model, name) for name in FIXED_ATTRIBUTES} | self._settings.model
        attributes |= {"policy": _copied(model.policy), "rollout_buffer_kwargs": model.rollout_buffer_kwargs}
        attributes |= {"_tuner": copy(model._tuner), "_first_env_index": envs.start, "verbose": 0}
        steps_in_rollout = LEAD_STEPS if model.full_episodes else model.n_steps
        lead = max(2, LEAD_STEPS // steps_in_rollout) if self._replay.listens else None
        restarts, base = self._restarts[handle.index], model.env.unwrapped
        handle.send(
            Job(
                attributes=attributes,
                shared=self._block.name if isinstance(self._block, SharedMemory) else self._block,
                wrappers=take_apart(model.env)[1],
                settings=Settings({}, self._settings.normalization),
                total_timesteps=model._total_timesteps,
                reset=model.num_timesteps == 0,
                env_seed=base._seeds[envs.start],
                env_options=base._options[envs.start : envs.stop],
                seed=model._noise.seed,
                # Worker 0 of a new model gets the stream that A2CVariant would use.
                stream=(model._n_updates, handle.index + restarts * model.n_workers),
                vtrace=model.vtrace,
                threads=self._threads,
                lead=lead,
                report_every=lead // 2 if lead else self._log_interval or 1000,
                record=self._replay.reads_rollouts,
            )
        )

    def _clear_seeds(self) -> None:
        """As a ``VecEnv`` does at a reset: seeds and options serve once."""
        base = self._model.env.unwrapped  # type: ignore[union-attr]
        base._reset_seeds()
        base._reset_options()


def _copied(policy: ActorCriticPolicy) -> ActorCriticPolicy:
    """A deep copy with its optimizer. SB3's distributions keep tensors from their last use that cannot be copied."""
    distribution = copy(policy.action_dist)
    for name, value in vars(distribution).items():
        if isinstance(value, th.Tensor) and not value.is_leaf:
            setattr(distribution, name, value.detach())
        elif name in ("distribution", "weights_dist"):
            setattr(distribution, name, None)
    memo: dict[int, Any] = {}
    memo[id(policy.action_dist)] = deepcopy(distribution, memo)
    return deepcopy(policy, memo)
