"""One update's gradient, top to bottom: a forward pass, the objective, and the backward pass."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sb3_a2c_variants.buffer import VariantBuffer, as_float32, constant_table
from sb3_a2c_variants.engines import Engine
from sb3_a2c_variants.envs.checks import not_finite
from sb3_a2c_variants.objective import fill_loss_derivatives, through_targets
from sb3_a2c_variants.training.collector import DIVERGED
from sb3_a2c_variants.training.mixes import refuse_foreign_rollout

if TYPE_CHECKING:
    from sb3_a2c_variants.a2c import A2CVariant

# With full_episodes, the weight of the newest batch in the running mean of batch sizes.
BATCH_SIZE_SMOOTHING = 0.1


@dataclass(slots=True)
class Gradient:
    """What is known of a gradient that now waits in the engine's optimizer."""

    policy_loss: float
    entropy: float
    value_loss: float
    explained_variance: float
    ent_coef: float
    samples: int
    masks: np.ndarray | None
    derivatives: np.ndarray


def compute_gradient(model: "A2CVariant", engine: Engine, ent_coef: float, vtrace: bool = False) -> Gradient:
    buffer = model.rollout_buffer
    if buffer.last_observations is None:
        refuse_foreign_rollout(model)
    buffer.prepare()
    batch = buffer.batch(with_tails=vtrace or not model.stop_gradient)
    log_probs, entropies, values, backward = engine.evaluate(batch)
    if vtrace:
        buffer.correct_for_lag(log_probs, values)

    size = len(log_probs)
    counted, samples, divisor = _counted(buffer, model._mean_batch_size or model.n_steps * buffer.n_envs)
    derivatives = np.empty((3, size), np.float32)
    terms = fill_loss_derivatives(
        log_probs,
        entropies,
        values,
        as_float32(buffer.advantages).ravel(),
        as_float32(buffer.returns).ravel(),
        as_float32(buffer.values).ravel(),
        constant_table((size,), np.float32) if buffer.ratios is None else buffer.ratios.ravel(),
        counted,
        divisor,
        ent_coef,
        float(model.vf_coef),
        bool(model.baseline),
        bool(model.normalize_advantage),
        derivatives,
    )

    d_values = derivatives[2]
    if not model.stop_gradient:
        d_all_values, d_rewards = through_targets(d_values, buffer.trace())
        d_values = np.concatenate([d_all_values.ravel(), *buffer.bootstrap_derivatives(d_rewards)])
    elif vtrace:
        d_values = np.concatenate([d_values, np.zeros(len(values) - size, np.float32)])
    backward(derivatives[0], derivatives[1], d_values)
    masks = batch.masks if batch.masks is None or samples == size else batch.masks[counted]
    return Gradient(*terms, ent_coef, samples, masks, derivatives)


def _counted(buffer: VariantBuffer, usual_size: float) -> tuple[np.ndarray, int, float]:
    """Which samples are in the loss, how many those are, and what their sum is divided by."""
    if buffer.episode_lengths is None:
        size = buffer.buffer_size * buffer.n_envs
        return constant_table((size,), bool), size, float(size)
    # Dividing by this batch's own size would favour short episodes, enough to flip the gradient's sign.
    counted = np.arange(buffer.buffer_size)[:, None] < buffer.episode_lengths
    return counted.ravel(), int(buffer.episode_lengths.sum()), float(usual_size)


def next_mean_batch_size(mean: float | None, gradient: Gradient) -> float:
    return gradient.samples if mean is None else mean + BATCH_SIZE_SMOOTHING * (gradient.samples - mean)


def gradient_fault(model: "A2CVariant", gradient: Gradient) -> FloatingPointError:
    """The error for a gradient that is not finite. It points at the last sample that is not, or else the largest."""
    buffer = model.rollout_buffer
    sizes = np.nan_to_num(np.abs(gradient.derivatives), nan=np.inf, posinf=np.inf).max(axis=0)
    step, env = divmod(len(sizes) - 1 - int(sizes[::-1].argmax()), buffer.n_envs)
    return not_finite("gradient", model._locate(env, (step + 1 - buffer.buffer_size) * buffer.n_envs), DIVERGED)
