"""A worker: a private ``A2CVariant`` that takes the shared weights, collects, and applies its gradient to them."""

import os
import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, unwrap_vec_normalize, unwrap_vec_wrapper

from sb3_a2c_variants.a2c import A2CVariant
from sb3_a2c_variants.a3c.messages import Call, Close, Failed, Finished, Job, Ready, Reply, Report, Seen, Settings
from sb3_a2c_variants.a3c.recording import Recorder
from sb3_a2c_variants.a3c.shared import Closed, Shared
from sb3_a2c_variants.a3c.sharing_out import Maker, put_together, take_apart
from sb3_a2c_variants.common.threads import limited_threads
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.training.collector import Collector

REPORT_SECONDS = 0.05
# What a worker's model keeps from one learn() to the next.
POSITION = ("env", "_noise", "_last_obs", "_last_episode_starts", "_memory")


class Worker:
    """
    :param send: Takes a message to the caller.
    :param own_process: Whether the process's global random generators are the worker's to seed.
    """

    def __init__(self, make_env: Maker, lock: Any, send: Callable[[Any], None], own_process: bool) -> None:
        self._make_env, self._lock, self._send, self._own_process = make_env, lock, send, own_process
        self._mailbox: SimpleQueue[Any] = SimpleQueue()
        self._model: Any = None
        self._report, self._unseen = Report(), 0
        self._is_in_environment = True

    def receive(self, message: Any) -> None:
        """Called from another thread."""
        self._mailbox.put(message)
        if isinstance(message, Close) and self._model is not None:
            self._model._collector.cancelled = True

    def run(self) -> None:
        made, owns = None, False
        try:
            made, owns = self._make_env()
            self._made, (self._base, wrappers) = made, take_apart(made)
            base = self._base
            identities = {
                (os.getpid(), id(env.unwrapped)) for env in (base.envs if isinstance(base, DummyVecEnv) else [base])
            }
            self._send(Ready(made.num_envs, base.observation_space, base.action_space, wrappers, identities))
            while True:
                self._obey(self._mailbox.get())
        except Closed:
            pass
        except BaseException as error:
            self._send(Failed(error, self._is_in_environment))
        finally:
            if made is not None and owns:
                with suppress(Exception):  # An environment that has failed may fail to close too.
                    made.close()

    def _obey(self, message: Any) -> None:
        match message:
            case Job():
                with limited_threads(message.threads):
                    self._work(message)
            case Seen():
                self._unseen -= message.rollouts
            case Settings():
                self._apply(message)
            case Call():
                self._answer(message)
            case Close():
                raise Closed
            case _:
                raise message

    def _work(self, job: Job) -> None:
        self._is_in_environment = False
        model = self._model = self._model_for(job)
        self._apply(job.settings)
        shared = Shared(model, job.shared, self._lock)
        try:
            with shared:
                shared.take(snapshot=True)
            self._train(job, model, shared)
        finally:
            shared.detach()
            self._send_report()
        self._send(Finished())

    def _train(self, job: Job, model: A2CVariant, shared: Shared) -> None:
        assert model.env is not None
        callback: BaseCallback = Recorder(model) if job.record else ConvertCallback(None)
        self._unseen, report_time = 0, 0.0
        while model.num_timesteps < job.total_timesteps:
            steps_before = model.num_timesteps
            self._is_in_environment = True
            if not model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps):
                raise Closed
            self._is_in_environment = False
            steps = model.num_timesteps - steps_before

            if job.vtrace:
                with shared:
                    self._catch_up(model, shared, steps)
            model._update_current_progress_remaining(model.num_timesteps, job.total_timesteps)
            gradient, computed_on = model._compute_gradient(job.vtrace), shared.version_taken

            with shared:
                self._catch_up(model, shared, steps)
                model._update_current_progress_remaining(model.num_timesteps, job.total_timesteps)
                learning_rate, norm = model._apply_gradient(gradient)
                shared.publish()

            report = self._report
            report.sizes.append(steps)
            report.staleness.append(shared.version_taken - 1 - computed_on)
            report.last_update = gradient, learning_rate, norm
            if isinstance(callback, Recorder):
                report.rollouts.append(callback.rollout())
            if len(report.sizes) >= job.report_every or time.monotonic() > report_time:
                self._send_report()
                report_time = time.monotonic() + REPORT_SECONDS
            self._unseen += 1
            if not self._mailbox.empty() or (job.lead and self._unseen >= job.lead):
                self._read_mail(job.lead)
                with shared:
                    shared.take()

    @staticmethod
    def _catch_up(model: A2CVariant, shared: Shared, own_steps: int) -> None:
        """Take what the other workers have done. The step counter then includes this worker's rollout too."""
        if shared.closed:
            raise Closed
        if shared.version != shared.version_taken:
            shared.take()
            model.num_timesteps += own_steps

    def _read_mail(self, lead: int | None) -> None:
        """Also wait, while the callbacks are too far behind."""
        while not self._mailbox.empty() or (lead and self._unseen >= lead):
            self._obey(self._mailbox.get())

    def _send_report(self) -> None:
        report, model = self._report, self._model
        if report.last_update is None:
            return
        gradient, learning_rate, norm = report.last_update
        report.last_update = replace(gradient, masks=None, derivatives=np.empty(0)), learning_rate, norm
        report.episodes, model.ep_info_buffer = list(model.ep_info_buffer), deque()
        report.successes, model.ep_success_buffer = list(model.ep_success_buffer), deque()
        self._report = Report()
        self._send(report)

    def _model_for(self, job: Job) -> A2CVariant:
        model, earlier = A2CVariant.__new__(A2CVariant), self._model
        vars(model).update(job.attributes, ep_info_buffer=deque(), ep_success_buffer=deque())
        model._may_change_before_rollout = model._may_change_before_update = False
        if earlier is not None and earlier._noise.seed == job.seed:
            vars(model).update({name: getattr(earlier, name, None) for name in POSITION})
        else:
            model._noise, model._last_obs = Noise(job.seed, job.stream), None
        if job.reset or model._last_obs is None:
            model.env, model._last_obs = self._seeded_env(job), None
        assert model.env is not None
        model.n_envs, model._vec_normalize_env = model.env.num_envs, unwrap_vec_normalize(model.env)
        model.rollout_buffer, model._collector = model._new_buffer(), Collector(model, model.env)
        model._choose_engine()
        model._is_set_up = True
        return model

    def _seeded_env(self, job: Job) -> VecEnv:
        env, is_new = put_together(self._base, job.wrappers), self._model is None
        if monitor := unwrap_vec_wrapper(self._made, VecMonitor):
            unwrap_vec_wrapper(env, VecMonitor).results_writer = monitor.results_writer  # type: ignore[union-attr]
        spare_seed = Noise(job.seed, (*job.stream, 0)).new_seed()
        if job.env_seed is not None:
            env.seed(job.env_seed)
        elif is_new and env.unwrapped._seeds[0] is None:
            env.seed(spare_seed)  # Copies of one environment would otherwise play the same episodes.
        if any(job.env_options):
            env.set_options(job.env_options)
        if is_new and self._own_process:
            for seed in (random.seed, np.random.seed, th.manual_seed):
                seed(spare_seed)
        return env

    def _apply(self, settings: Settings) -> None:
        for name, value in settings.model.items():
            setattr(self._model, name, value)
        if settings.normalization:
            vars(self._model._vec_normalize_env).update(settings.normalization)

    def _answer(self, call: Call) -> None:
        if call.method in ("step", "reset") and self._model is not None:
            self._model._last_obs = None
        try:
            self._send(Reply(getattr(self._base, call.method)(*call.args, **call.kwargs)))
        except Exception as error:
            self._send(Reply(error=error))
