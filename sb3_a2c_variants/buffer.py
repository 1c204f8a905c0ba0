"""The rollout buffer: it holds the transitions and computes their targets."""

from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import is_image_space

from sb3_a2c_variants.advantages import Trace, fill_advantages
from sb3_a2c_variants.common.kernels import FLOAT32
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import Observations, concatenate, map_parts, parts
from sb3_a2c_variants.compat.sb3 import BUFFER_SAMPLING

# The arrays with one number for each step and environment, and those that SB3's get() lays out flat.
TABLES = ("rewards", "episode_starts", "values", "log_probs", "advantages", "returns")
FLATTENED = ("observations", "actions", "values", "log_probs", "advantages", "returns")

# The model's settings that the targets depend on.
TARGET_SETTINGS = ("gamma", "gae_lambda", "bootstrap_steps")
# A fast path stands in for these of SB3's methods, unless a user has changed them.
REPLACED = ("reset", "add", "compute_returns_and_advantage", *BUFFER_SAMPLING)

Memory = Any
"""A recurrent policy's state, an array with the environments on its second-last axis; otherwise ``None``."""


class Bootstraps(NamedTuple):
    """Observations whose values are in the targets. Each follows step ``steps[k]`` of environment ``envs[k]``."""

    observations: Observations
    steps: np.ndarray
    envs: np.ndarray


class Batch(NamedTuple):
    """A rollout with a row for each sample, step after step. ``episode_starts`` keeps its ``(steps, envs)`` shape."""

    observations: Observations
    actions: np.ndarray
    masks: np.ndarray | None
    episode_starts: np.ndarray
    first_memory: Memory
    bootstraps: Bootstraps | None


class TimeLimitCut(NamedTuple):
    """The episodes that a time limit cut at one step: ``gamma * values`` has been added to their rewards."""

    step: int
    envs: np.ndarray
    observations: Observations
    values: np.ndarray
    gamma: float


class VariantBuffer(RolloutBuffer):
    """
    SB3's ``RolloutBuffer`` with n-step horizons, whole episodes and action masks.

    For an estimator of your own, override :meth:`compute_returns_and_advantage`.
    """

    honours: ClassVar[frozenset[str]] = frozenset()
    """Which of ``"bootstrap_steps"``, ``"stop_gradient"`` and ``"vtrace"`` an overriding estimator is right under."""

    bootstrap_steps: int | None = None
    observations: Observations
    last_observations: Observations
    first_memory: Memory
    bootstraps: list[TimeLimitCut]
    masks: list[np.ndarray]
    ratios: np.ndarray | None
    episode_lengths: np.ndarray | None
    """With ``full_episodes``, how many of each environment's steps count; 0 while its episode goes on."""
    _before_own_get: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._clear_extras()
        super().__init__(*args, **kwargs)
        self.find_own_methods()

    def find_own_methods(self) -> None:
        """Set ``own_methods``: those that a subclass or a patch has changed, which must then be called."""
        ours = DictVariantBuffer if isinstance(self, DictRolloutBuffer) else VariantBuffer
        stock = ours.__bases__[-1]
        methods = [getattr(owner, name, None) for owner in (self, stock) for name in REPLACED]
        if methods == vars(self).get("_methods"):
            return
        self.own_methods = {name for name in REPLACED if overridden(self, ours, name)}
        if name := overridden(stock, stock, "reset", "compute_returns_and_advantage"):
            raise ValueError(
                f"{stock.__name__}.{name} has been patched, but this buffer has one of its own, so the patch would "
                "be ignored. Put it in a subclass, and pass that as rollout_buffer_class."
            )
        self._methods = methods

    def reset(self) -> None:
        # New arrays, as in stock: a callback may have kept the old ones.
        shape = (self.buffer_size, self.n_envs)
        if "_layout" not in vars(self):
            self._layout = self._find_layout()
        if isinstance(self.obs_shape, dict):
            self.observations = {key: np.zeros(shape + row, dtype) for key, row, dtype in self._layout[:-1]}
        else:
            self.observations = np.zeros(shape + self.obs_shape, self._layout[0][2])
        self.actions = np.zeros((*shape, self.action_dim), self._layout[-1][2])
        tables = np.zeros((len(TABLES), *shape), FLOAT32)
        self.rewards, self.episode_starts, self.values = tables[0], tables[1], tables[2]
        self.log_probs, self.advantages, self.returns = tables[3], tables[4], tables[5]
        self.pos, self.full, self.generator_ready = 0, False, False
        self._clear_extras()

    def compute_returns_and_advantage(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        """
        Fill ``advantages`` and ``returns``, both ``(steps, envs)``. Time-limit bootstraps are already in ``rewards``.

        :param last_values: The value of each environment's observation after the last step.
        :param dones: Whether the last step ended each environment's episode.
        """
        self.last_values, self.last_dones = as_float32(last_values.numpy(force=True)).ravel(), np.array(dones, bool)
        self._estimate()

    # Filling

    def begin_rollout(self, steps: int, memory: Memory, full_episodes: bool) -> None:
        self.buffer_size = steps
        self.reset()
        if "reset" in self.own_methods:  # It may not have called ours.
            self._clear_extras()
        self.first_memory = memory
        self.episode_lengths = np.zeros(self.n_envs, int) if full_episodes else None

    def add_step(
        self,
        observations: Observations,
        episode_starts: np.ndarray,
        masks: np.ndarray | None,
        actions: np.ndarray,
        rewards: np.ndarray,
        values: np.ndarray,
        log_probs: np.ndarray,
    ) -> None:
        """SB3's ``add``, for arrays."""
        step = self.pos
        if masks is not None:
            self.masks.append(masks)
        if "add" in self.own_methods:
            tensors = self.to_torch(values[:, None]), self.to_torch(log_probs)
            self.add(observations, actions, rewards, episode_starts, *tensors)
            return
        if isinstance(observations, dict):
            for key, rows in self.observations.items():
                rows[step] = observations[key].reshape(rows.shape[1:])
        else:
            self.observations[step] = observations if observations.ndim > 1 else observations[:, None]
        self.episode_starts[step], self.actions[step] = episode_starts, actions.reshape(self.n_envs, self.action_dim)
        self.rewards[step], self.values[step], self.log_probs[step] = rewards, values, log_probs
        self.pos = step + 1

    def add_steps(
        self,
        observations: np.ndarray,
        episode_starts: np.ndarray,
        masks: np.ndarray | None,
        actions: np.ndarray,
        rewards: np.ndarray,
        values: np.ndarray,
        log_probs: np.ndarray,
        cuts: list[TimeLimitCut],
    ) -> None:
        """Copy in many steps. The values at the time limits are already part of ``rewards``."""
        rows = slice(self.pos, self.pos + len(rewards))
        if rows.stop > self.buffer_size:
            self.resize(rows.stop)
        self.observations[rows] = observations.reshape(-1, *self.observations.shape[1:])
        self.episode_starts[rows], self.actions[rows] = episode_starts, actions.reshape(-1, *self.actions.shape[1:])
        self.rewards[rows], self.values[rows], self.log_probs[rows] = rewards, values, log_probs
        if masks is not None:
            self.masks += list(masks.reshape(*rewards.shape, -1).copy())
        self.bootstraps += cuts
        self.pos = rows.stop

    def bootstrap(self, rewards: np.ndarray, envs: np.ndarray, observations: Observations, values: np.ndarray) -> None:
        """Add the value of the true last ``observations`` of ``envs`` to this step's ``rewards``, as stock does."""
        rewards[envs] += self.gamma * values
        self.bootstraps.append(TimeLimitCut(self.pos, envs, observations, values, self.gamma))

    def resize(self, steps: int) -> None:
        """Make room for more steps, or drop the unused ones."""

        def resized(rows: np.ndarray) -> np.ndarray:
            spare = np.zeros((max(steps - len(rows), 0), *rows.shape[1:]), rows.dtype)
            return np.concatenate([rows, spare]) if len(spare) else rows[:steps]

        for name in ("observations", "actions", *TABLES):
            setattr(self, name, map_parts(resized, getattr(self, name)))
        self.buffer_size = steps

    def end_rollout(self, last_observations: Observations, last_values: np.ndarray, last_dones: np.ndarray) -> None:
        self.full = True
        self.last_observations, self.last_values, self.last_dones = last_observations, last_values, last_dones
        self._compute_targets()

    def state_dict(self) -> dict[str, Any]:
        """A rollout that is not yet complete, for a checkpoint."""
        state = {
            name: value
            for name, value in vars(self).items()
            if name not in ("device", "_layout", "_methods", "own_methods")
        }
        return state | {"bootstraps": [tuple(each) for each in self.bootstraps]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        settings = {name: getattr(self, name) for name in TARGET_SETTINGS}
        vars(self).update(state | settings, bootstraps=[TimeLimitCut(*each) for each in state["bootstraps"]])

    # Training

    def batch(self, with_bootstraps: bool) -> Batch:
        """The rollout for an engine, and if asked the observations after it and at its time limits."""
        self._prepare()
        if not self.own_methods.isdisjoint(BUFFER_SAMPLING):
            self._take_own_samples()
        rows = self.buffer_size * self.n_envs
        return Batch(
            map_parts(lambda array: array.reshape(rows, *array.shape[2:]), self.observations),
            self.actions.reshape(rows, self.action_dim),
            np.concatenate(self.masks) if self.masks else None,
            self.episode_starts,
            self.first_memory,
            self._bootstraps() if with_bootstraps else None,
        )

    def trace(self) -> Trace:
        shape = self.episode_starts.shape
        return Trace(
            as_float32(self.episode_starts),
            self.last_dones,
            ones(shape, np.float32) if self.ratios is None else self.ratios,
            float(self.gamma),
            float(self.gae_lambda),
            int(self.bootstrap_steps or shape[0]),
        )

    def correct_for_lag(self, log_probs: np.ndarray, values: np.ndarray) -> None:
        """V-trace: new targets from a newer policy's ``log_probs``, and its ``values`` of all of :meth:`batch`."""
        shape, samples = self.rewards.shape, self.rewards.size
        self.ratios = np.exp(np.minimum(log_probs.reshape(shape) - as_float32(self.log_probs), 0))
        self.values, self.last_values = values[:samples].reshape(shape), values[samples : samples + self.n_envs]
        self._compute_targets(values[samples + self.n_envs :])

    def time_limit_derivatives(self, d_rewards: np.ndarray) -> list[np.ndarray]:
        """A loss's derivatives by the time-limit values, from those by the rewards that they are part of."""
        return [as_float32(each.gamma * d_rewards[each.step, each.envs]) for each in self.bootstraps]

    def _prepare(self) -> None:
        """Undo any ``get()``, and honour a discount or horizon that a callback has set since the targets."""
        if self._before_own_get:
            vars(self).update(self._before_own_get)
            self._before_own_get = {}
        if self.generator_ready:
            for name in FLATTENED:
                setattr(self, name, map_parts(self._unflattened, getattr(self, name)))
            for name in FLATTENED[2:]:
                setattr(self, name, getattr(self, name)[:, :, 0])
            self.generator_ready = False
        if self._settings_used and self._settings_used != (self.gamma, self.gae_lambda, self.bootstrap_steps):
            self._compute_targets()

    def _clear_extras(self) -> None:
        self.bootstraps, self.masks = [], []
        self.first_memory = None
        self.last_observations = None
        self.ratios = None
        self.episode_lengths = None
        self._before_own_get = {}
        self._settings_used: tuple[Any, ...] = ()

    def _find_layout(self) -> list[tuple[Any, Any, Any]]:
        """The key, row shape and type of each observation array, and then of the actions."""
        layout = []
        for key, part in parts(self.observation_space).items():
            # VecNormalize makes fractions of an integer Box and leaves its space as it was.
            is_integer_box = isinstance(part, spaces.Box) and part.dtype.kind != "f" and not is_image_space(part)
            row = self.obs_shape if key is None else self.obs_shape[key]  # type: ignore[call-overload]
            layout.append((key, row, np.float32 if is_integer_box else part.dtype))
        return [*layout, (None, None, np.float32 if isinstance(self.action_space, spaces.Box) else np.int64)]

    def _compute_targets(self, bootstrap_values: np.ndarray | None = None) -> None:
        used = 0
        for index, old in enumerate(self.bootstraps):
            if bootstrap_values is not None or old.gamma != self.gamma:
                values = old.values if bootstrap_values is None else bootstrap_values[used : used + len(old.envs)]
                self.rewards[old.step, old.envs] += self.gamma * values - old.gamma * old.values
                self.bootstraps[index] = old._replace(values=values, gamma=self.gamma)
                used += len(old.envs)
        if "compute_returns_and_advantage" in self.own_methods:
            self.compute_returns_and_advantage(self.to_torch(self.last_values[:, None]), self.last_dones)
        else:
            self._estimate()
        self._settings_used = (self.gamma, self.gae_lambda, self.bootstrap_steps)

    def _estimate(self) -> None:
        out = np.empty((3, self.buffer_size, self.n_envs), FLOAT32)
        fill_advantages(as_float32(self.rewards), as_float32(self.values), self.last_values, *self.trace(), out)
        self.advantages, self.returns = out[1], out[2]

    def _bootstraps(self) -> Bootstraps:
        if self.last_observations is None:
            raise ValueError(
                "stop_gradient=False and vtrace=True need the observations that were bootstrapped from, which this "
                "collect_rollouts() did not keep. Have it call super().collect_rollouts()."
            )
        last = TimeLimitCut(self.buffer_size - 1, np.arange(self.n_envs), self.last_observations, self.last_values, 0.0)
        if not self.bootstraps:
            return Bootstraps(last.observations, np.full(self.n_envs, last.step), last.envs)
        cuts = [last, *self.bootstraps]
        return Bootstraps(
            concatenate([cut.observations for cut in cuts]),
            np.repeat([cut.step for cut in cuts], [len(cut.envs) for cut in cuts]),
            np.concatenate([cut.envs for cut in cuts]),
        )

    def _unflattened(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(self.n_envs, self.buffer_size, *rows.shape[1:]).swapaxes(0, 1).copy()

    def _take_own_samples(self) -> None:
        """Replace the arrays with what a subclass's ``get()`` makes of them, in its order."""
        batches = list(self.get(batch_size=None))
        if len(batches) != 1 or len(batches[0].advantages) != self.buffer_size * self.n_envs:
            raise ValueError(f"{type(self).__name__}.get(batch_size=None) must yield the whole rollout as one batch.")
        self._before_own_get = {name: getattr(self, name) for name in (*FLATTENED, "generator_ready")}
        shape = (self.buffer_size, self.n_envs)
        for name, tensors in zip(FLATTENED, batches[0], strict=False):
            setattr(
                self, name, map_parts(lambda each: each.numpy(force=True).reshape(*shape, *each.shape[1:]), tensors)
            )
        self.generator_ready = False


class DictVariantBuffer(VariantBuffer, DictRolloutBuffer):  # type: ignore[misc]
    """:class:`VariantBuffer` for ``Dict`` observations."""


def as_float32(array: Any) -> np.ndarray:
    """As the kernels take it, whatever a callback has put in an array's place."""
    return np.ascontiguousarray(array, FLOAT32)


@lru_cache(maxsize=8)
def ones(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Ones, shared between callers."""
    return np.ones(shape, dtype)


@cache
def extended(buffer_class: type | None, is_dict: bool) -> type[VariantBuffer]:
    """The class to build for ``rollout_buffer_class``. A subclass of SB3's buffer gets ours slipped in under it."""
    ours = DictVariantBuffer if is_dict else VariantBuffer
    if buffer_class is None or buffer_class in DictVariantBuffer.__mro__:
        return ours
    if not issubclass(buffer_class, RolloutBuffer):
        raise ValueError(f"rollout_buffer_class={buffer_class.__name__} must be a subclass of SB3's RolloutBuffer.")
    return buffer_class if issubclass(buffer_class, ours) else type(buffer_class.__name__, (buffer_class, ours), {})
