"""What A3C's workers share: the weights, the optimizer's and the learner's state, and normalisation statistics."""

import mmap
import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants.common.kernels import copy_memory
from sb3_a2c_variants.envs.statistics import running_statistics
from sb3_a2c_variants.training.learner import Learner

State = dict[str, Any]

# The words at the start of a History's memory. The steps of each slot follow them.
NEWEST, OLDEST, CLOSED, STEPS = range(4)
CACHE_LINE = 64


class ParameterStore:
    """
    Moves one learner's state to and from the shared ``history``. Use it as a context manager to hold the lock.

    :ivar version: The one that the learner holds.
    :ivar steps: What that version has learnt from.
    """

    def __init__(self, history: "History", lock: Any, learner: Learner, normalizer: VecNormalize | None) -> None:
        self.history, self._lock, self._learner, self._normalizer = history, lock, learner, normalizer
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

    def push(self, steps: int, with_gradients: bool = False) -> None:
        """Make the learner's state, which has now learnt from ``steps``, the newest version."""
        self._synced, self.steps = state_of(self._learner, self._normalizer, self._buffer_names, with_gradients), steps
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


def state_of(
    learner: Learner, normalizer: VecNormalize | None, buffer_names: list[str], with_gradients: bool = False
) -> State:
    """What changes only in an update is shown live. What may change at any step is copied."""
    policy = learner.engines.policy
    return {
        "learner": learner.state_dict(),
        "optimizer": learner.engines.current().optimizer.state_dict(with_gradients),
        "learning_rate": policy.optimizer.param_groups[0]["lr"],
        "buffers": {name: policy.get_buffer(name).numpy(force=True).copy() for name in buffer_names},
        "statistics": _moments(normalizer).tobytes() if normalizer else None,
    }


class Closed(Exception):
    """The run has been ended."""


class History:
    """
    The latest versions of the state, in a ring of slots in a file that every process maps.

    A version is written to a free slot before it is called the newest, so a worker that is killed at any point
    leaves a whole one. The caller holds on to the versions that its callbacks have yet to reach.
    """

    def __init__(self, path: str, slots: int, slot_size: int, spin_seconds: float) -> None:
        self._arguments, self.slots, self.spin_seconds = (path, slots, slot_size, spin_seconds), slots, spin_seconds
        start, slot_size = _aligned(8 * (STEPS + slots)), _aligned(slot_size)
        with open(path, "r+b") as file:
            file.truncate(start + slots * slot_size)  # Only the pages that are written take memory.
            memory = memoryview(mmap.mmap(file.fileno(), 0))
        self._words = memory[:start].cast("q")
        self._slots = [memory[start + slot * slot_size :][:slot_size] for slot in range(slots)]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    @property
    def newest(self) -> int:
        return self._words[NEWEST]

    @property
    def closed(self) -> bool:
        return bool(self._words[CLOSED])

    def close(self) -> None:
        """From now on no worker applies a gradient."""
        self._words[CLOSED] = 1

    def append(self, state: State, steps: int) -> int:
        version = self._words[NEWEST] + 1
        self._write(state, version % self.slots)
        self._words[STEPS + version % self.slots] = steps
        self._words[NEWEST] = version
        return version

    def read(self, version: int) -> tuple[State, int]:
        """The state, whose arrays must be copied to be kept, and its steps."""
        return self._read(version % self.slots), self._words[STEPS + version % self.slots]

    def hold_from(self, steps: float) -> int:
        """Keep the versions from the first that has learnt from ``steps``, or else the newest. Return that one."""
        version, newest = max(self._words[OLDEST], 1), self.newest
        while version < newest and self._words[STEPS + version % self.slots] < steps:
            version += 1
        self._words[OLDEST] = version
        return version

    def has_room_for(self, versions: int) -> bool:
        return not self._words[OLDEST] or self._words[NEWEST] + versions < self._words[OLDEST] + self.slots

    def _write(self, state: State, slot: int) -> None:
        memory, start = self._slots[slot], 0
        for part in serialized(state):
            if (stop := start + CACHE_LINE + len(part)) > len(memory):
                raise RuntimeError("The optimizer's state has outgrown the room that A3C keeps for it.")
            memory[start : start + 8] = len(part).to_bytes(8)
            copy_memory(part, memory[start + CACHE_LINE : stop])
            start = _aligned(stop)

    def _read(self, slot: int) -> State:
        def parts(memory: memoryview, start: int = 0) -> Iterator[memoryview]:
            while True:
                stop = start + CACHE_LINE + int.from_bytes(memory[start : start + 8])
                yield memory[start + CACHE_LINE : stop]
                start = _aligned(stop)

        arrays = parts(self._slots[slot])
        return pickle.loads(next(arrays), buffers=arrays)


class NewestOnly(History):
    """For threads, when no older version is wanted: the next worker copies straight from the last one's arrays."""

    def _write(self, state: State, slot: int) -> None:
        self._state = state

    def _read(self, slot: int) -> State:
        return self._state


def serialized(state: Any) -> list[memoryview]:
    """A pickle, and then the bytes of each of its arrays, which are not copied."""
    arrays: list[pickle.PickleBuffer] = []
    head = pickle.dumps(state, protocol=5, buffer_callback=arrays.append)
    return [memoryview(head), *(array.raw() for array in arrays)]


@contextmanager
def shared_file() -> Iterator[str]:
    """The path of a file to share memory through. Not in /dev/shm, where a container may allow only 64 MB."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("a3c"), "rb") as file:
            yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
    else:
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (path := Path(folder, "a3c")).touch()
            yield str(path)


def _aligned(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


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
