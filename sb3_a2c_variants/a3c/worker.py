"""A worker: a collector and a learner of its own, whose state it takes from the store and gives back at each update."""

import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, unwrap_vec_normalize, unwrap_vec_wrapper

from sb3_a2c_variants.a3c import edits
from sb3_a2c_variants.a3c.environments import put_together, take_apart
from sb3_a2c_variants.a3c.messages import (
    Call,
    Close,
    Configure,
    Edit,
    Failed,
    Finished,
    Job,
    Ready,
    Reply,
    Report,
    Stop,
    Update,
)
from sb3_a2c_variants.a3c.patches import BUFFER_SETTINGS, refuse_missing_patches
from sb3_a2c_variants.a3c.recording import Recorder
from sb3_a2c_variants.a3c.store import Closed, ParameterStore
from sb3_a2c_variants.common.errors import Divergence
from sb3_a2c_variants.common.threads import limited_threads
from sb3_a2c_variants.compat.vec_env import awaits_a_seed
from sb3_a2c_variants.engines import EngineSelector
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.envs import CompiledVecEnv
from sb3_a2c_variants.envs.layers import layers
from sb3_a2c_variants.training.building import make_buffer
from sb3_a2c_variants.training.collector import Collector, Phase
from sb3_a2c_variants.training.learner import Learner
from sb3_a2c_variants.training.settings import Progress

REPORT_SECONDS = 0.05


class Worker:
    """
    :param owns_env: Whether what ``make_env`` returns is the worker's to close.
    :param assigned: The arguments of ``set_attr`` calls that its forerunner was given.
    :param send: Takes a message to the caller.
    """

    def __init__(
        self,
        make_env: Callable[[], VecEnv],
        owns_env: bool,
        assigned: list[Any],
        lock: Any,
        send: Callable[[Any], None],
    ) -> None:
        self._make_env, self._owns_env, self._assigned, self._lock, self._send = (
            make_env,
            owns_env,
            assigned,
            lock,
            send,
        )
        self._mailbox: SimpleQueue[Any] = SimpleQueue()
        self._collector: Any = None
        self._is_in_environment, self._is_closed, self._changes_buffers = True, False, False
        self._updates: list[Update] = []
        self._last_infos: list[dict[str, Any]] = []

    def receive(self, message: Any) -> None:
        """Called from another thread."""
        if isinstance(message, Stop) and self._collector is not None:
            self._collector.cancelled = True
        self._mailbox.put(message)

    def run(self) -> None:
        made = None
        try:
            made = self._made = self._make_env()
            self._base, wrappers = take_apart(made)
            for arguments in self._assigned:
                made.set_attr(*arguments)
            base = self._base
            envs = [env.unwrapped for env in base.envs] if isinstance(base, DummyVecEnv) else [base]
            identities = {(os.getpid(), id(env)) for env in envs}
            self._send(Ready(made.num_envs, base.observation_space, base.action_space, wrappers, identities))
            while not self._is_closed:
                self._obey(self._mailbox.get())
        except BaseException as error:
            self._send(Failed(error, self._is_in_environment and not isinstance(error, Divergence)))
        finally:
            if made is not None and self._owns_env:
                with suppress(Exception):  # An environment that has failed may fail to close too.
                    made.close()

    def log_episodes(self, infos: list[dict[str, Any]], dones: Any) -> None:
        self._last_infos += [{key: info.get(key) for key in ("episode", "is_success")} for info in infos]

    def _obey(self, message: Any) -> None:
        match message:
            case Job():
                with limited_threads(message.threads), suppress(Closed):
                    self._work(message)
                self._send(Finished())
            case Configure():
                self._configure(message)
            case Edit():
                for index, changes in message.envs.items():
                    edits.apply(self._base.envs[index], changes)  # type: ignore[attr-defined]
                if message.envs and isinstance(self._base, CompiledVecEnv):
                    self._base.refresh()
                if message.policy:
                    edits.apply(self._learner.engines.policy, message.policy)
            case Call():
                self._answer(message)
            case Stop():
                self._is_closed |= isinstance(message, Close)
            case _:
                raise message

    def _work(self, job: Job) -> None:
        self._is_in_environment = False
        self._set_up(job)
        store = ParameterStore(self._lock, self._learner, self._normalizer)
        store.history = job.history
        recorder = Recorder(self._normalizer, job.first_env) if job.record else None
        callback, report_time = recorder or ConvertCallback(None), 0.0
        try:
            with store:
                store.pull()
            while store.steps < job.total_timesteps:
                self.num_timesteps, self._last_infos, self._is_in_environment = store.steps, [], True
                if not self._collector.collect(callback, self._buffer, self.settings.n_steps):
                    return
                self._is_in_environment, steps = False, self.num_timesteps - store.steps
                staleness = self._update(job, store, steps)
                self._updates.append(Update(steps, staleness, self._last_infos, recorder and recorder.rollout()))
                if len(self._updates) >= job.report_every or time.monotonic() > report_time:
                    self._report()
                    report_time = time.monotonic() + REPORT_SECONDS
                if not (self._mailbox.empty() and job.history.has_room_for(job.n_workers)):
                    self._read_mail_and_wait(job, store)
        finally:
            self._report()
            self._collector.detach()

    def _update(self, job: Job, store: ParameterStore, steps: int) -> int:
        """Apply the rollout's gradient to the newest weights. Return its staleness."""
        learner, buffer, vtrace, has_peers = self._learner, self._buffer, self.settings.vtrace, job.n_workers > 1
        if has_peers and (name := store.changed_buffer()):
            raise RuntimeError(
                f"policy.{name} changes while the policy acts, so A3C's workers cannot pool it. "
                "Change it only `if self.training`, as batch norm does, or use A2CVariant."
            )
        in_turn = learner.needs_newest_weights or self._changes_buffers
        if not in_turn:
            if vtrace:
                with store:
                    store.pull()
            gradient = learner.gradient(buffer, Progress.at(store.steps + steps, job.total_timesteps), vtrace)
            computed_on = store.version
            # Running statistics, such as batch norm's, must take in each batch after the last. So start again.
            in_turn = self._changes_buffers = has_peers and store.changed_buffer() is not None
        with store:
            store.pull(anew=self._changes_buffers)
            learner.configure(self.settings)  # After the pull, which would undo a restart of the entropy tuner.
            progress = Progress.at(store.steps + steps, job.total_timesteps)
            if in_turn:
                gradient, computed_on = learner.gradient(buffer, progress, vtrace), store.version
            learner.schedule_learning_rate(progress)
            self._figures = learner.apply(gradient, progress)
            store.push(progress.steps, with_gradients=job.record)
        return store.version - 1 - computed_on

    def _read_mail_and_wait(self, job: Job, store: ParameterStore) -> None:
        """Wait while the callbacks are so far behind that each worker's next update might not find a free slot."""
        start = time.monotonic()
        while (is_ahead := not job.history.has_room_for(job.n_workers)) or not self._mailbox.empty():
            if is_ahead:
                self._report()
            with suppress(Empty):
                self._obey(self._mailbox.get(timeout=min(5e-4 + (time.monotonic() - start) / 4, 0.05)))
            if self._is_closed or job.history.closed:
                raise Closed
        with store:
            store.pull()

    def _report(self) -> None:
        if self._updates:
            updates, self._updates = self._updates, []
            self._send(Report(updates, self._figures))

    def _set_up(self, job: Job) -> None:
        refuse_missing_patches(job.patches)
        settings, policy, is_new = job.configure.settings, job.make_policy(), self._collector is None
        engines = EngineSelector(policy, settings.engine, settings.use_masking)
        engines.watching = False
        if is_new or self._collector.noise.seed != job.seed:
            self._collector = Collector(engines, Noise(job.seed, job.stream), job.first_env)
        collector = self._collector
        if job.reset or collector.observations is None:
            self._env, collector.observations = self._seeded_env(job, is_new), None
        env = self._env
        collector.engines, collector.phase, collector.cancelled = engines, Phase.IDLE, False
        collector.attach(env, self)
        self._learner, self._normalizer = Learner(engines, settings, job.first_env), unwrap_vec_normalize(env)
        self._buffer = make_buffer(settings, env.observation_space, env.action_space, env.num_envs, policy.device)
        self._changes_buffers = False
        self._configure(job.configure)

    def _seeded_env(self, job: Job, is_new: bool) -> VecEnv:
        env = put_together(self._base, job.wrappers)
        if monitor := unwrap_vec_wrapper(self._made, VecMonitor):
            unwrap_vec_wrapper(env, VecMonitor).results_writer = monitor.results_writer  # type: ignore[union-attr]
        spare_seed = Noise(job.seed, (*job.stream, 0)).new_seed()
        if job.reset_arguments and (seed := job.reset_arguments[0]["seed"]) is not None:
            env.seed(seed)
        elif is_new and awaits_a_seed(layers(env)[-1]):
            env.seed(spare_seed)  # Copies of one environment would otherwise play the same episodes.
        if any(options := [each.get("options", {}) for each in job.reset_arguments]):
            env.set_options(options)
        if is_new and threading.current_thread() is threading.main_thread():  # The process is the worker's own.
            for set_seed in (random.seed, np.random.seed, th.manual_seed):
                set_seed(spare_seed)
        return env

    def _configure(self, message: Configure) -> None:
        self.settings = settings = message.settings
        self._learner.engines.configure(settings.engine, settings.use_masking)
        for name in BUFFER_SETTINGS:
            setattr(self._buffer, name, getattr(settings, name))
        if self._normalizer:
            vars(self._normalizer).update(message.normalization)

    def _answer(self, call: Call) -> None:
        if call.method in ("step", "reset") and self._collector is not None:
            self._collector.observations = None
        envs = self._base.envs if call.note_edits else []  # type: ignore[attr-defined]
        before = [*map(edits.attributes, envs)]
        try:
            value = getattr(self._base, call.method)(*call.args, **call.kwargs)
            self._send(Reply(value, edits=[*map(edits.edits, before, map(edits.attributes, envs))]))
        except Exception as error:
            self._send(Reply(error=error))
