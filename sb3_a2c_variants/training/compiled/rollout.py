"""Whole rollouts in compiled code: ``Collector._play``, where both the policy and the environment are kernels."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_a2c_variants.buffer import TimeLimitCut, VariantBuffer
from sb3_a2c_variants.common.errors import Divergence
from sb3_a2c_variants.common.kernels import FLOAT32, all_finite, lean_subkernel, long_kernel
from sb3_a2c_variants.common.spaces import checked_masks
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.engines.numba.composable import Networks, Passes, act, value_others, value_samples
from sb3_a2c_variants.engines.numba.engine import NumbaEngine
from sb3_a2c_variants.envs.checks import Locate
from sb3_a2c_variants.envs.compiled import CompiledVecEnv
from sb3_a2c_variants.envs.compiled.stepping import (
    ENDING,
    LENGTH,
    RETURN,
    REWARD,
    TRUNCATED,
    Copies,
    fill_masks,
    step_copies,
)
from sb3_a2c_variants.normalization import rescales_actions

# How long a call stays in compiled code, where no signal is answered.
CALL_SECONDS = 0.02
# Whole episodes are played in pieces of about this many samples.
PIECE = 512
# The entries of ``Tables.counts``.
STEPS, EPISODES = range(2)


class Tables(NamedTuple):
    """
    One rollout. The arrays are ``(steps, envs, ...)``, and the first two have one more row, for what comes next.

    :param masks: A row for each sample, or none.
    :param cut_values: Where a time limit has cut an episode, the value of its ``cut_observations``. Elsewhere NaN.
    :param episodes: The return, length and environment of the latest, in a ring.
    :param lengths: For whole episodes, where only each environment's first counts: 0 until it ends. Otherwise empty.
    :param counts: The steps that have been taken and the episodes that have ended.
    :param decoding: From the policy's action to the environment's: see :func:`_decoding`.
    """

    observations: np.ndarray
    episode_starts: np.ndarray
    masks: np.ndarray
    rewards: np.ndarray
    values: np.ndarray
    log_probs: np.ndarray
    cut_values: np.ndarray
    cut_observations: np.ndarray
    episodes: np.ndarray
    lengths: np.ndarray
    counts: np.ndarray
    decoding: np.ndarray


@long_kernel
def play(
    copies: Copies, networks: Networks, passes: Passes, tables: Tables, draws: np.ndarray, gamma: float, stop: int
) -> bool:
    """Step until ``stop`` are counted, or whole episodes have all ended. Return ``False`` if there is no action."""
    n_steps, n_envs = tables.rewards.shape
    while tables.counts[STEPS] < stop:
        step = tables.counts[STEPS]
        t = step % n_steps
        first = t * n_envs
        if t == 0:
            _copy(tables.observations[n_steps], tables.observations[0])
            _copy(tables.episode_starts[n_steps], tables.episode_starts[0])
        masks = tables.masks[first : first + n_envs]
        if len(masks):
            fill_masks(copies)
            _copy(copies.masks, masks)
            if not _allows_some(masks, networks.bounds):
                return False

        act(networks, passes, first, tables.observations[t], masks, draws[step], tables.log_probs[t])
        if not all_finite(tables.log_probs[t]):
            return False
        for i in range(n_envs):
            for j in range(copies.actions.shape[1]):
                action = passes.choices[first + i, j] if len(networks.bounds) else passes.amounts[first + i, j]
                reach, scale, offset, low, high = tables.decoding[j]
                copies.actions[i, j] = min(max(offset + scale * min(max(action, -reach), reach), low), high)
        step_copies(copies)
        tables.counts[STEPS] += 1

        _copy(copies.observations, tables.observations[t + 1])
        for i in range(n_envs):
            tables.rewards[t, i], tables.cut_values[t, i] = copies.outcomes[i, REWARD], math.nan
            tables.episode_starts[t + 1, i] = copies.outcomes[i, ENDING] != 0
            if copies.outcomes[i, ENDING] == 0 or (len(tables.lengths) and tables.lengths[i]):
                continue
            if len(tables.lengths):
                tables.lengths[i] = t + 1
            episode = tables.episodes[tables.counts[EPISODES] % len(tables.episodes)]
            episode[0], episode[1], episode[2] = copies.outcomes[i, RETURN], copies.outcomes[i, LENGTH], i
            tables.counts[EPISODES] += 1
            if copies.outcomes[i, ENDING] == TRUNCATED:
                _copy(copies.last_observations[i], tables.cut_observations[t, i])
                value_others(networks, passes, copies.last_observations[i : i + 1], tables.cut_values[t, i : i + 1])
                tables.rewards[t, i] += np.float32(gamma) * tables.cut_values[t, i]

        all_ended = len(tables.lengths) > 0
        for length in tables.lengths:
            all_ended &= length != 0
        if all_ended or t == n_steps - 1:
            value_samples(networks, passes, tables.values.reshape(n_steps * n_envs)[: first + n_envs])
        if all_ended:
            break
    return True


@lean_subkernel
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    assert source.size == target.size
    for j in range(source.size):
        target.flat[j] = source.flat[j]


@lean_subkernel
def _allows_some(masks: np.ndarray, bounds: np.ndarray) -> bool:
    for row in range(len(masks)):
        for d in range(len(bounds) - 1):
            allowed = 0
            for j in range(bounds[d], bounds[d + 1]):
                allowed += masks[row, j]
            if not allowed:
                return False
    return True


class CompiledRollout:
    """
    The arrays that :func:`play` works in, and the way from them to a buffer. It keeps nothing that a run needs.

    :param n_steps: ``None`` for whole episodes.
    :param window: How many of the latest episodes are logged.
    :ivar steps_per_call: As many as take about ``CALL_SECONDS``. The results do not depend on it.
    """

    def __init__(
        self, env: CompiledVecEnv, engine: NumbaEngine, n_steps: int | None, masking: bool, window: int
    ) -> None:
        self.env, self.engine, self.steps_per_call = env, engine, 1
        is_whole, n_steps = n_steps is None, n_steps or max(PIECE // env.num_envs, 16)
        networks, copies, shape = engine.networks(), env.batch.copies, (n_steps, env.num_envs)
        samples, size = math.prod(shape), copies.observations.shape[1]
        self.passes = Passes.of(networks, samples, env.num_envs, copies.actions.shape[1])
        self.tables = Tables(
            observations=np.zeros((n_steps + 1, env.num_envs, size)),
            episode_starts=np.zeros((n_steps + 1, env.num_envs), FLOAT32),
            masks=np.zeros((samples * masking, copies.masks.shape[1]), bool),
            **{name: np.zeros(shape, FLOAT32) for name in ("rewards", "values", "log_probs", "cut_values")},
            cut_observations=np.zeros((*shape, size)),
            episodes=np.zeros((window, 3)),
            lengths=np.zeros(env.num_envs * is_whole, np.int64),
            counts=np.zeros(2, np.int64),
            decoding=_decoding(env.action_space, rescales_actions(engine.policy)),
        )

    @property
    def steps_taken(self) -> int:
        """By the last :meth:`run`, in each environment."""
        return int(self.tables.counts[STEPS])

    def run(
        self,
        copies: Copies,
        position: tuple[np.ndarray, np.ndarray],
        noise: Noise,
        gamma: float,
        lengths: np.ndarray | None,
        rollouts: int = 1,
        kernel: Callable[..., bool] | None = None,
    ) -> bool:
        """
        Play some rollouts from these observations and episode starts. Return ``False`` if the kernel did.

        :param lengths: For whole episodes: 0 for each that goes on. It gets the steps that this run has added to one
            that ends, and the run stops once all have.
        :param kernel: To call in place of :func:`play`.
        """
        tables, networks = self.tables, self.engine.networks()
        tables.observations[-1], tables.episode_starts[-1] = position[0].reshape(self.env.num_envs, -1), position[1]
        steps, tables.counts[:] = rollouts * len(tables.rewards), 0
        draw = partial(noise.for_steps, count=copies.actions.size, normal=not len(networks.bounds))
        if lengths is not None:
            tables.lengths[:], mark = lengths, noise.mark()
        draws = draw(steps)
        while (done := self.steps_taken) < steps and (lengths is None or not tables.lengths.all()):
            stop, start_time = min(done + self.steps_per_call, steps), time.perf_counter()
            if not (kernel or play)(copies, networks, self.passes, tables, draws, gamma, stop):
                return False
            affordable = (self.steps_taken - done) * CALL_SECONDS / max(time.perf_counter() - start_time, 1e-6)
            self.steps_per_call = max(int(min(affordable, 4 * self.steps_per_call)), 1)
        if lengths is not None:
            lengths[:] = tables.lengths
            if done < steps:  # The stream must stand where it would after these steps alone.
                noise.rewind(mark)
                draw(done)
        return True

    def raise_if_no_action(self, locate: Locate, first_env: int) -> None:
        """The errors of the step-by-step path, for the step at which :func:`play` has returned ``False``."""
        if len(self.tables.masks):
            checked_masks(self.env.batch.copies.masks, self.engine.networks().bounds, self.env.num_envs, first_env)
        is_finite = np.isfinite(self.tables.log_probs[self.steps_taken % len(self.tables.rewards)])
        if not is_finite.all():
            raise Divergence.of("policy output", locate(int(is_finite.argmin())))

    def episodes(self) -> list[list[float]]:
        """The latest that ended in the last :meth:`run`, oldest first: each one's return, length and environment."""
        count, ring = int(self.tables.counts[EPISODES]), self.tables.episodes
        return (ring[:count] if count <= len(ring) else np.roll(ring, -count, axis=0)).tolist()

    def position(self) -> tuple[np.ndarray, np.ndarray]:
        """The observations and episode starts that follow the last :meth:`run`."""
        row = self._last_steps()
        return self.env.as_observations(self.tables.observations[row]), self.tables.episode_starts[row] != 0

    def store_in(self, buffer: VariantBuffer) -> None:
        """Add the last rollout, or as much of it as was played."""
        tables, steps, cuts = self.tables, self._last_steps(), []
        samples, is_cut = steps * self.env.num_envs, ~np.isnan(tables.cut_values[:steps])
        for step in dict.fromkeys(is_cut.nonzero()[0].tolist()):
            envs = is_cut[step].nonzero()[0]
            last = self.env.as_observations(tables.cut_observations[step, envs])
            cuts.append(TimeLimitCut(buffer.pos + step, envs, last, tables.cut_values[step, envs], buffer.gamma))
        buffer.add_steps(
            tables.observations[:steps],
            tables.episode_starts[:steps],
            tables.masks[:samples] if len(tables.masks) else None,
            (self.passes.amounts if isinstance(self.env.action_space, spaces.Box) else self.passes.choices)[:samples],
            tables.rewards[:steps],
            tables.values[:steps],
            tables.log_probs[:steps],
            cuts,
        )

    def _last_steps(self) -> int:
        return (self.steps_taken - 1) % len(self.tables.rewards) + 1


def _decoding(space: Any, rescales: bool) -> np.ndarray:
    """``engine.to_env`` as a row for each dimension: clip to a reach, then scale, add an offset, and clip to bounds."""
    columns: tuple[Any, ...]
    if not isinstance(space, spaces.Box):
        columns = math.inf, 1, space.start, -math.inf, math.inf
    elif rescales:
        columns = 1, space.high / 2 - space.low / 2, space.low / 2 + space.high / 2, space.low, space.high
    else:
        columns = math.inf, 1, 0, space.low, space.high
    return np.column_stack([np.broadcast_to(each, space.shape).ravel() for each in columns]).astype(float)
