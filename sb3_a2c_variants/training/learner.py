"""One update, top to bottom: a forward pass, the objective, the backward pass and the optimizer's step."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import update_learning_rate

from sb3_a2c_variants.buffer import Batch, VariantBuffer, as_float32, ones
from sb3_a2c_variants.common.errors import Divergence
from sb3_a2c_variants.engines import EngineSelector
from sb3_a2c_variants.engines.optimizer import interrupts_deferred
from sb3_a2c_variants.normalization import rescales_actions, update_standardizers
from sb3_a2c_variants.objective import fill_loss_derivatives, through_targets
from sb3_a2c_variants.training.conflicts import refuse_own_rollout, unhonoured_by_own_update
from sb3_a2c_variants.training.entropy import EntropyTuner, auto_target, initial_coefficient
from sb3_a2c_variants.training.natural_gradient import NaturalGradient, auto_kl
from sb3_a2c_variants.training.scale_hint import SAMPLES, ScaleHint
from sb3_a2c_variants.training.settings import Progress, Settings

# With full_episodes, the weight of the newest batch in the running mean of batch sizes.
BATCH_SIZE_SMOOTHING = 0.1
# With normalize_advantage="running", the variance forgets over about this many samples.
ADVANTAGE_MEMORY = 12_800


@dataclass(slots=True)
class Gradient:
    """
    What is known of a gradient that waits in the engine's optimizer.

    :param counted: Which of the batch's samples are in the loss. There are ``samples`` of them.
    :param derivatives: The loss's, by each sample's log-probability, entropy and value: ``(3, steps, envs)``.
    :param towers: For the natural gradient, as are the ``value_errors``: how far the loss would have each value move.
    """

    policy_loss: float
    entropy: float
    value_loss: float
    explained_variance: float
    advantage_variance: float
    ent_coef: float
    batch: Batch
    counted: np.ndarray
    samples: int
    derivatives: np.ndarray
    towers: Any = None
    value_errors: Any = None


class Learner:
    """
    Turns a rollout into an update, and owns all that one update leaves for the next, besides the policy.

    That state is listed once, in :meth:`state_dict`. Saved files, checkpoints and A3C's workers all go through it.

    :param first_env: The number that error messages give the rollout's first environment.
    """

    def __init__(self, engines: EngineSelector, settings: Settings, first_env: int = 0) -> None:
        self.engines, self.settings, self.first_env = engines, settings, first_env
        self.n_updates = 0
        self.mean_batch_size: float | None = None
        self.advantage_variance = 0.0
        self.tuner = _new_tuner(settings)
        self._natural_gradient = NaturalGradient()
        self._was_called = False
        self._scale_hint = ScaleHint()

    def configure(self, settings: Settings) -> None:
        if settings.ent_coef != self.settings.ent_coef:
            self.tuner = _new_tuner(settings)
        self.settings = settings

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers and arrays."""
        return {
            "n_updates": self.n_updates,
            "mean_batch_size": self.mean_batch_size,
            "advantage_variance": self.advantage_variance,
            "tuner": self.tuner and vars(self.tuner).copy(),
            "natural_gradient": self._natural_gradient.state_dict() if self.settings.natural_gradient else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state of a variant that is off, here or where the state comes from, is left as it is."""
        self.n_updates, self.mean_batch_size = state["n_updates"], state["mean_batch_size"]
        self.advantage_variance = state["advantage_variance"]
        if self.tuner and state["tuner"]:
            self.tuner = EntropyTuner(**state["tuner"])
        if state["natural_gradient"]:
            self._natural_gradient.load_state_dict(state["natural_gradient"])

    @property
    def needs_newest_weights(self) -> bool:
        """Whether an update must be made in one piece, and not as a gradient that is applied to later weights."""
        settings = self.settings
        return bool(settings.natural_gradient or settings.normalize_observations or settings.normalize_values)

    @property
    def is_made_of_kernels(self) -> bool:
        """Whether ``compiled/updates.py`` makes the update that :meth:`update` would. A new variant may end that."""
        settings = self.settings
        in_python = self.needs_newest_weights or self.tuner or settings.probability_floor or settings.full_episodes
        return settings.stop_gradient and not in_python

    @property
    def checks_scale(self) -> bool:
        """Not for a model that was loaded far into its run, and only in the first of A3C's workers."""
        return self.n_updates < SAMPLES and self._scale_hint.samples_left > 0 and self.first_env == 0

    def check_scale(self, buffer: VariantBuffer) -> None:
        if self.checks_scale:
            self._scale_hint.observe(buffer, self.settings)

    def schedule_learning_rate(self, progress: Progress) -> None:
        rate = progress.value("learning_rate", self.settings.learning_rate)
        update_learning_rate(self.engines.policy.optimizer, rate)

    def update(self, buffer: VariantBuffer, progress: Progress, vtrace: bool = False) -> dict[str, float]:
        """Learn from the rollout in ``buffer``. Return the figures to log."""
        self._was_called = True
        if self.needs_newest_weights:
            with interrupts_deferred():  # Ctrl-C must not leave it half made.
                return self.apply(self.gradient(buffer, progress, vtrace), progress)
        return self.apply(self.gradient(buffer, progress, vtrace), progress)

    def gradient(self, buffer: VariantBuffer, progress: Progress, vtrace: bool = False) -> Gradient:
        """Leave the loss's gradient with the optimizer. Only the normalisers change."""
        settings, engine = self.settings, self.engines.current()
        if buffer.last_observations is None:
            refuse_own_rollout(settings, engine.policy)
        batch = buffer.batch(with_bootstraps=vtrace or not settings.stop_gradient)
        counted, samples, divisor = self._counted(buffer)
        self.check_scale(buffer)

        # The statistics move first, so that even the first update is made in standard units.
        if settings.normalize_observations:
            update_standardizers(engine.policy, batch.observations)
        unit = 1.0
        if settings.normalize_values:
            unit = engine.policy.value_net.update(buffer.returns.ravel()[counted])  # type: ignore[operator]

        log_probs, entropies, values, backward, towers = engine.evaluate(batch)
        if vtrace:
            buffer.correct_for_lag(log_probs, values)

        size = len(log_probs)
        ent_coef = self.tuner.coefficient if self.tuner else progress.value("ent_coef", settings.ent_coef)
        derivatives = np.empty((3, size), np.float32)
        losses = fill_loss_derivatives(
            log_probs,
            entropies,
            values,
            as_float32(buffer.advantages).ravel(),
            as_float32(buffer.returns).ravel(),
            as_float32(buffer.values).ravel(),
            ones((size,), np.float32) if buffer.ratios is None else buffer.ratios.ravel(),
            counted,
            divisor,
            ent_coef,
            float(settings.vf_coef),
            bool(settings.baseline),
            bool(settings.normalize_advantage),
            self.advantage_variance,
            share_of_earlier_advantages(self.n_updates, samples) if settings.normalize_advantage == "running" else 0.0,
            unit,
            derivatives,
        )

        # The values go on with those of the bootstrap observations, if the batch has them.
        d_values = derivatives[2]
        if not settings.stop_gradient:
            d_all_values, d_rewards = through_targets(d_values, buffer.trace())
            d_values = np.concatenate([d_all_values.ravel(), *buffer.time_limit_derivatives(d_rewards)])
        elif vtrace:
            d_values = np.concatenate([d_values, np.zeros(len(values) - size, np.float32)])
        if floor := progress.value("probability_floor", settings.probability_floor):
            backward(derivatives[0], derivatives[1], d_values, floor, counted * np.float32(1 / divisor))
        else:
            backward(derivatives[0], derivatives[1], d_values)
        gradient = Gradient(*losses, ent_coef, batch, counted, samples, derivatives.reshape(3, -1, buffer.n_envs))
        if settings.natural_gradient:
            gradient.towers = towers()
            gradient.value_errors = d_values * (-unit * divisor / (2 * settings.vf_coef) if settings.vf_coef else 0.0)
        return gradient

    def apply(self, gradient: Gradient, progress: Progress) -> dict[str, float]:
        """Take the step. A gradient that is not finite leaves the weights as they were."""
        settings, engine = self.settings, self.engines.engine
        shortfall = self._entropy_shortfall(gradient, progress) if self.tuner else 0.0
        figures = (self._natural_step if settings.natural_gradient else self._optimizer_step)(gradient, progress)
        if not math.isfinite(figures["train/grad_norm"]):
            raise self.divergence(gradient.derivatives, progress.steps)

        self.n_updates += 1
        self.advantage_variance = gradient.advantage_variance
        if self.tuner:
            self.tuner.observe(shortfall, gradient.derivatives[0].ravel(), gradient.samples)
        if settings.full_episodes:
            mean = self.mean_batch_size or gradient.samples
            self.mean_batch_size = mean + BATCH_SIZE_SMOOTHING * (gradient.samples - mean)

        losses = gradient.policy_loss, gradient.entropy, gradient.value_loss, gradient.explained_variance
        figures |= loss_figures(self.n_updates, *losses, gradient.ent_coef)
        if (log_std := engine.log_std()) is not None:
            figures["train/std"] = float(np.add.reduce(np.exp(log_std), None)) / log_std.size
        return figures

    def _optimizer_step(self, gradient: Gradient, progress: Progress) -> dict[str, float]:
        """At the optimizer's own learning rate, as in stock."""
        optimizer, critic_rate = self.engines.engine.optimizer, self.settings.critic_learning_rate
        critic_rate = None if critic_rate is None else progress.value("critic_learning_rate", critic_rate)
        norm = optimizer.step(critic_rate, float(self.settings.max_grad_norm))
        return {"train/grad_norm": norm, "train/learning_rate": optimizer.stock.param_groups[0]["lr"]}

    def _natural_step(self, gradient: Gradient, progress: Progress) -> dict[str, float]:
        engine: Any = self.engines.engine
        wanted, norm = self.settings.target_kl, engine.optimizer.gradient_norm()
        is_auto = wanted == "auto"
        target_kl = auto_kl(gradient.samples, progress.remaining) if is_auto else progress.value("target_kl", wanted)
        if not math.isfinite(norm):
            return {"train/grad_norm": norm}
        actor, critic = gradient.towers
        if not self._natural_gradient.fits(actor, critic):
            self._natural_gradient = NaturalGradient()
        batch, counted, errors = gradient.batch, gradient.counted, gradient.value_errors
        # Without the stop-gradient, the loss also moves the values of the bootstrap observations.
        in_critics_loss = errors != 0
        in_critics_loss[: len(counted)] |= counted
        actor.keep_rows(counted)
        critic.keep_rows(in_critics_loss)
        masks = None if batch.masks is None else batch.masks[counted]
        kl = self._natural_gradient.step_actor(
            engine, actor, batch.actions[counted], masks, target_kl, self.settings.adaptive_kl
        )
        self._natural_gradient.step_critic(critic, errors[in_critics_loss])
        return {"train/grad_norm": norm, "train/target_kl": target_kl, "train/kl": kl}

    def run_own_train(self, train: Callable[[], None], honours: Iterable[str]) -> None:
        """Call a subclass's ``train()``, and refuse it if it changes the weights without the variants that are on."""
        complaint = unhonoured_by_own_update(self.settings, honours)
        if complaint is None:
            return train()
        before, self._was_called = self.engines.policy.parameters_to_vector(), False
        try:
            train()
        except TypeError as error:  # Stock's train() meets one when it multiplies by a schedule.
            if not self._was_called:
                error.add_note(complaint)
            raise
        if not (self._was_called or np.array_equal(before, self.engines.policy.parameters_to_vector())):
            raise ValueError(complaint)

    def _counted(self, buffer: VariantBuffer) -> tuple[np.ndarray, int, float]:
        """Which samples are in the loss, how many those are, and what their sum is divided by."""
        if buffer.episode_lengths is None:
            size = buffer.buffer_size * buffer.n_envs
            return ones((size,), bool), size, float(size)
        # Dividing by this batch's own size would favour short episodes, enough to flip the gradient's sign.
        usual_size = self.mean_batch_size or self.settings.n_steps * buffer.n_envs
        counted = np.arange(buffer.buffer_size)[:, None] < buffer.episode_lengths
        return counted.ravel(), int(buffer.episode_lengths.sum()), float(usual_size)

    def _entropy_shortfall(self, gradient: Gradient, progress: Progress) -> float:
        """In nats for each action dimension."""
        space, target = self.engines.policy.action_space, self.settings.target_entropy
        if rescales_actions(self.engines.policy):
            space = _unit_box(space.shape)
        masks = None if gradient.batch.masks is None else gradient.batch.masks[gradient.counted]
        nats = auto_target(space, masks) if target == "auto" else progress.value("target_entropy", target)
        return (nats - gradient.entropy) / math.prod(space.shape or ())

    def divergence(self, derivatives: np.ndarray, steps: int) -> Divergence:
        """The error points at the last sample that is not finite, or else at the largest."""
        sizes = np.nan_to_num(np.abs(derivatives), nan=np.inf, posinf=np.inf).max(axis=0)
        steps_back, env = divmod(int(sizes.ravel()[::-1].argmax()), n_envs := sizes.shape[1])
        env, step = self.first_env + n_envs - 1 - env, steps - steps_back * n_envs
        return Divergence.of("gradient", f"environment {env} at step {step}")


def share_of_earlier_advantages(n_updates: int, samples: int) -> float:
    """In the variance for ``normalize_advantage="running"``."""
    return min(n_updates / (n_updates + 1), math.exp(-samples / ADVANTAGE_MEMORY))


def loss_figures(
    n_updates: Any, policy_loss: Any, entropy: Any, value_loss: Any, explained_variance: Any, ent_coef: Any
) -> dict[str, Any]:
    """Under the logger's keys. Each is a number, or an array with one for each of several updates."""
    return {
        "train/n_updates": n_updates,
        "train/explained_variance": explained_variance,
        "train/entropy_loss": -entropy,
        "train/policy_loss": policy_loss,
        "train/value_loss": value_loss,
        "train/entropy": entropy,
        "train/ent_coef": ent_coef,
    }


@cache
def _unit_box(shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(-1, 1, shape)


def _new_tuner(settings: Settings) -> EntropyTuner | None:
    start = initial_coefficient(settings.ent_coef)
    return None if start is None else EntropyTuner(start)
