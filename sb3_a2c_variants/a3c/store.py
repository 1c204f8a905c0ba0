"""What A3C's workers share: the weights, the optimizer's and the learner's state, and normalisation statistics."""

import time
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants.a3c.history import History, State
from sb3_a2c_variants.envs.statistics import running_statistics
from sb3_a2c_variants.training.learner import Learner


class ParameterStore:
    """
    Moves one learner's state to and from the shared ``history``. Use it as a context manager to hold the lock.

    :ivar history: Set it before any other use than :meth:`state`, from which its size follows.
    :ivar version: The one that the learner holds.
    :ivar steps: What that version has learnt from.
    """

    history: History

    def __init__(self, lock: Any, learner: Learner, normalizer: VecNormalize | None) -> None:
        self._lock, self._learner, self._normalizer = lock, learner, normalizer
        self.version, self.steps = -1, 0
        self._buffer_names = [name for name, _ in learner.engines.policy.named_buffers()]
        self._synced: State = {}

    def __enter__(self) -> None:
        while not self.acquire(1.0):
            if self.history.closed:
                raise Closed
        if self.history.closed:
            self.release()
            raise Closed

    def __exit__(self, *exception: Any) -> None:
        self._lock.release()

    def acquire(self, timeout: float) -> bool:
        # A thread that blocked would get the lock while it lacks the GIL, and the others would queue behind it.
        # Between processes, the lock is held for less time than it takes to wake one.
        start = time.monotonic()
        while not self._lock.acquire(False):
            waited = time.monotonic() - start
            if waited > timeout:
                return False
            if waited > self.history.spin_seconds:
                time.sleep(min(waited, 1e-3))
        return True

    def release(self) -> None:
        self._lock.release()

    def detach(self) -> None:
        del self._lock  # A traceback may keep this object, and the system's semaphore with it.

    def state(self, with_gradients: bool = False) -> State:
        """What changes only in an update is shown live. What may change at any step is copied."""
        engines = self._learner.engines
        return {
            "learner": self._learner.state_dict(),
            "optimizer": engines.current().optimizer.state_dict(with_gradients),
            "learning_rate": engines.policy.optimizer.param_groups[0]["lr"],
            "buffers": {name: engines.policy.get_buffer(name).numpy(force=True).copy() for name in self._buffer_names},
            "statistics": self._normalizer and _moments(self._normalizer).tobytes(),
        }

    def push(self, steps: int, with_gradients: bool = False) -> None:
        """Make the learner's state, which has now learnt from ``steps``, the newest version."""
        self._synced, self.steps = self.state(with_gradients), steps
        self.version = self.history.append(self._synced, steps)

    def pull(self, anew: bool = False) -> None:
        """Take the newest version, and add what this worker's ``VecNormalize`` has seen since the last time."""
        if self.version == (newest := self.history.newest) and not anew:
            return
        normalizer, common = self._normalizer, self._synced.get("statistics")
        # Pooling would let frozen statistics drift by rounding.
        own = _moments(normalizer) if normalizer and normalizer.training and common is not None else None
        self.load(newest)
        if own is not None:
            _set_moments(normalizer, _pooled(_from_bytes(self._synced["statistics"]), own, _from_bytes(common)))  # type: ignore[arg-type]

    def load(self, version: int, with_gradients: bool = False) -> None:
        """Replace the learner's state with a version that the history still has."""
        state, self.steps = self.history.read(version)
        policy = self._learner.engines.policy
        self._learner.load_state_dict(state["learner"])
        self._learner.engines.current().optimizer.load_state_dict(state["optimizer"], with_gradients)
        update_learning_rate(policy.optimizer, state["learning_rate"])
        self._synced = {"buffers": {name: array.copy() for name, array in state["buffers"].items()}}
        for name, array in self._synced["buffers"].items():
            policy.get_buffer(name).copy_(th.from_numpy(array))
        if self._normalizer:
            self._synced["statistics"] = state["statistics"]
            _set_moments(self._normalizer, _from_bytes(state["statistics"]).copy())
        self.version = version

    def changed_buffer(self) -> str | None:
        """One of the policy's buffers, such as batch norm's mean, that has changed since the last pull or push."""
        for name, array in self._synced["buffers"].items():
            if self._learner.engines.policy.get_buffer(name).numpy(force=True).tobytes() != array.tobytes():
                return name
        return None


class Closed(Exception):
    """The run has been ended."""


def _moments(normalizer: VecNormalize) -> np.ndarray:
    """Three rows: the count, mean and variance of each number that it may normalise."""
    statistics = running_statistics(normalizer, unused_too=True).values()
    moments, start = np.empty((3, sum(each.mean.size for each in statistics))), 0
    for each in statistics:
        own = slice(start, start := start + each.mean.size)
        moments[0, own], moments[1, own], moments[2, own] = each.count, each.mean.ravel(), each.var.ravel()
    return moments


def _from_bytes(moments: bytes) -> np.ndarray:
    return np.frombuffer(moments).reshape(3, -1)


def _set_moments(normalizer: VecNormalize, moments: np.ndarray) -> None:
    start = 0
    for each in running_statistics(normalizer, unused_too=True).values():
        own, shape = slice(start, start := start + each.mean.size), each.mean.shape
        each.count = float(moments[0, own.start])
        each.mean, each.var = moments[1, own].reshape(shape), moments[2, own].reshape(shape)


def _pooled(theirs: np.ndarray, ours: np.ndarray, common: np.ndarray) -> np.ndarray:
    """The moments of all that two sets of statistics have seen, where both have seen ``common``."""
    their_shift, our_shift = theirs[1] - common[1], ours[1] - common[1]
    count = theirs[0] + ours[0] - common[0]
    shift = (theirs[0] * their_shift + ours[0] * our_shift) / count
    squares = theirs[0] * (theirs[2] + their_shift**2) + ours[0] * (ours[2] + our_shift**2) - common[0] * common[2]
    return np.array([count, common[1] + shift, np.maximum(squares / count - shift**2, 0)])
