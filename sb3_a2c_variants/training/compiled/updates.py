"""Many rollouts and their updates in one compiled call: ``Learner.update``, where its rule is made of kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_a2c_variants.advantages import fill_advantages
from sb3_a2c_variants.buffer import VariantBuffer, ones
from sb3_a2c_variants.common.kernels import FLOAT32, long_kernel
from sb3_a2c_variants.engines.fused_optimizer import clip_and_step
from sb3_a2c_variants.engines.numba.composable import Networks, Passes, differentiate, evaluate, value_others
from sb3_a2c_variants.envs.compiled.stepping import Copies
from sb3_a2c_variants.objective import fill_loss_derivatives
from sb3_a2c_variants.schedules import Constant, Schedule
from sb3_a2c_variants.training import callbacks
from sb3_a2c_variants.training.compiled.rollout import STEPS, CompiledRollout, Tables, play
from sb3_a2c_variants.training.learner import Learner, loss_figures, share_of_earlier_advantages
from sb3_a2c_variants.training.settings import Progress

if TYPE_CHECKING:
    from sb3_a2c_variants.training.collector import Collector

# The columns of ``Updates.plan`` and of ``Updates.results``.
RATE, CRITIC_RATE, ENT_COEF, EARLIER_SHARE = range(4)
POLICY_LOSS, ENTROPY, VALUE_LOSS, EXPLAINED, VARIANCE, GRAD_NORM, STD = range(7)


class Updates(NamedTuple):
    """
    The settings of some updates, and room for their work.

    :param plan: A row for each update, with the values of the schedules.
    :param results: A row for each update. Its ``GRAD_NORM`` is NaN unless the update has been made.
    :param earlier_variance: That of the advantages, before the first of these updates.
    :param estimates: TD errors, advantages and targets.
    """

    optimizer: tuple[Any, ...]
    plan: np.ndarray
    results: np.ndarray
    gae_lambda: float
    horizon: int
    vf_coef: float
    baseline: bool
    normalize: bool
    max_grad_norm: float
    earlier_variance: float
    ratios: np.ndarray
    counted: np.ndarray
    last_values: np.ndarray
    estimates: np.ndarray
    derivatives: np.ndarray


@long_kernel
def play_and_learn(
    updates: Updates,
    copies: Copies,
    networks: Networks,
    passes: Passes,
    tables: Tables,
    draws: np.ndarray,
    gamma: float,
    stop: int,
) -> bool:
    """:func:`play`, with an update after each rollout. It also returns ``False`` at a gradient that is not finite."""
    n_steps, samples = len(tables.rewards), tables.rewards.size
    while tables.counts[STEPS] < stop:
        index = tables.counts[STEPS] // n_steps
        if not play(copies, networks, passes, tables, draws, gamma, min(stop, (index + 1) * n_steps)):
            return False
        if tables.counts[STEPS] % n_steps:
            break
        plan, result, values = updates.plan[index], updates.results[index], tables.values.reshape(samples)

        value_others(networks, passes, tables.observations[n_steps], updates.last_values)
        fill_advantages(
            tables.rewards,
            tables.values,
            updates.last_values,
            tables.episode_starts[:n_steps],
            tables.episode_starts[n_steps],
            updates.ratios,
            gamma,
            updates.gae_lambda,
            updates.horizon,
            updates.estimates,
        )
        evaluate(networks, passes, tables.masks)
        losses = fill_loss_derivatives(
            passes.terms[0],
            passes.terms[1],
            values,
            updates.estimates[1].reshape(samples),
            updates.estimates[2].reshape(samples),
            values,
            updates.ratios.reshape(samples),
            updates.counted,
            float(samples),
            plan[ENT_COEF],
            updates.vf_coef,
            updates.baseline,
            updates.normalize,
            updates.results[index - 1, VARIANCE] if index else updates.earlier_variance,
            plan[EARLIER_SHARE],
            1.0,
            updates.derivatives,
        )
        differentiate(networks, passes, updates.derivatives)
        norm = clip_and_step(*updates.optimizer, plan[RATE], plan[CRITIC_RATE], updates.max_grad_norm)  # type: ignore[call-arg]
        if not math.isfinite(norm):
            return False

        result[POLICY_LOSS], result[ENTROPY], result[VALUE_LOSS], result[EXPLAINED], result[VARIANCE] = losses
        result[GRAD_NORM], result[STD] = norm, 0.0
        for log_std in networks.log_std:
            result[STD] += math.exp(log_std) / len(networks.log_std)
    return True


class CompiledUpdates:
    """
    Makes a model's rollouts and updates in stretches, each as long as no callback, log line or signal needs Python.

    :param rate: The model's ``lr_schedule``, as a function that reads it.
    """

    def __init__(self, collector: "Collector", learner: Learner, rate: Callable[[], Any]) -> None:
        self._collector, self._learner, self._rate = collector, learner, rate

    def rollout_for(self, callback: BaseCallback, buffer: VariantBuffer) -> CompiledRollout | None:
        """``None`` if the next update must be made in Python."""
        if self._collector.observations is None:
            return None
        rollout = self._collector.compiled_rollout(callback, buffer, self._learner.settings.n_steps)
        if rollout is None or buffer.own_methods or not self._learner.is_made_of_kernels:
            return None
        # A function may look at the run, so it cannot be asked in advance.
        functions = [each for each in self._schedules().values() if callable(each)]
        return rollout if all(isinstance(each, Schedule) and each.has_text_form for each in functions) else None

    def run(
        self, callback: BaseCallback, buffer: VariantBuffer, steps: int, total_steps: int, most: float
    ) -> dict[str, np.ndarray]:
        """
        Return each figure to log, with a value for each update. There is none if a callback has just ruled this out.

        :param steps: The model's ``num_timesteps``.
        :param most: No more updates than these.
        """
        learner, settings = self._learner, self._learner.settings
        self._collector.refresh(buffer)
        if (rollout := self.rollout_for(callback, buffer)) is None:
            return {}
        samples = settings.n_steps * buffer.n_envs
        ahead = min(total_steps - steps, callbacks.steps_until_needed(callback)) / samples
        count = min(most, ahead, rollout.steps_per_call // settings.n_steps, 1 if learner.checks_scale else math.inf)
        due = range(steps + samples, steps + samples * (max(math.ceil(count), 1) + 1), samples)
        updates = self._updates(rollout, buffer, self._plan(due, total_steps))
        buffer.begin_rollout(settings.n_steps, None, full_episodes=False)
        try:
            is_sound = self._collector.play_compiled(rollout, buffer, len(due), partial(play_and_learn, updates))
        finally:
            results = updates.results[~np.isnan(updates.results[:, GRAD_NORM])]
            learner.n_updates += len(results)
            learner.advantage_variance = float(results[-1, VARIANCE]) if len(results) else learner.advantage_variance
            rollout.engine.optimizer.show_gradients()
        if not is_sound:
            raise learner.divergence(updates.derivatives.reshape(3, -1, buffer.n_envs), due[len(results)])
        buffer.end_rollout(self._collector.observations, updates.last_values, self._collector.episode_starts)
        learner.check_scale(buffer)

        numbers = np.arange(learner.n_updates - len(due), learner.n_updates) + 1
        figures = {"train/grad_norm": results[:, GRAD_NORM], "train/learning_rate": updates.plan[:, RATE]}
        figures |= loss_figures(numbers, *results[:, : EXPLAINED + 1].T, updates.plan[:, ENT_COEF])  # type: ignore[call-arg]
        return figures if rollout.engine.log_std() is None else figures | {"train/std": results[:, STD]}

    def _schedules(self) -> dict[str, Any]:
        """In the order of the plan's columns."""
        settings, rate = self._learner.settings, self._rate()
        critic_rate = rate if settings.critic_learning_rate is None else settings.critic_learning_rate
        return {"learning_rate": rate, "critic_learning_rate": critic_rate, "ent_coef": settings.ent_coef}

    def _plan(self, due: range, total_steps: int) -> np.ndarray:
        """:param due: The model's ``num_timesteps`` at each update."""
        plan, values = np.zeros((len(due), 4)), dict[Any, Any]()
        for column, (name, schedule) in enumerate(self._schedules().items()):
            if schedule not in values:
                times = due[:1] if isinstance(schedule, int | float | Constant) else due
                values[schedule] = [Progress.at(steps, total_steps).value(name, schedule) for steps in times]
            plan[:, column] = values[schedule]
        if self._learner.settings.normalize_advantage == "running":
            earlier = range(self._learner.n_updates, self._learner.n_updates + len(due))
            plan[:, EARLIER_SHARE] = [share_of_earlier_advantages(each, due.step) for each in earlier]
        return plan

    def _updates(self, rollout: CompiledRollout, buffer: VariantBuffer, plan: np.ndarray) -> Updates:
        settings, shape = self._learner.settings, rollout.tables.rewards.shape
        return Updates(
            optimizer=rollout.engine.optimizer.arrays,
            plan=plan,
            results=np.full((len(plan), STD + 1), math.nan),
            gae_lambda=float(buffer.gae_lambda),
            horizon=int(buffer.bootstrap_steps or shape[0]),
            vf_coef=float(settings.vf_coef),
            baseline=bool(settings.baseline),
            normalize=bool(settings.normalize_advantage),
            max_grad_norm=float(settings.max_grad_norm),
            earlier_variance=float(self._learner.advantage_variance),
            ratios=ones(shape, np.float32),
            counted=ones((math.prod(shape),), bool),
            last_values=np.empty(shape[1], FLOAT32),
            estimates=np.empty((3, *shape), FLOAT32),
            derivatives=np.empty((3, math.prod(shape)), FLOAT32),
        )
