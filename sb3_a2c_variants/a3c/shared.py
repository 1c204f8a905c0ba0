"""The state that A3C's workers share: weights, optimizer state, counters and normalisation statistics."""

import math
import struct
import time
from dataclasses import fields
from itertools import pairwise
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
import torch as th

from sb3_a2c_variants.a2c import A2CVariant
from sb3_a2c_variants.a3c import moments
from sb3_a2c_variants.training.entropy import EntropyTuner

# The first words of the block.
VERSION, CLOSED, STATE_SIZE = range(3)
CONTROL_SIZE = 64
# Steps, updates, the mean batch size and the entropy tuner. NaN stands for None.
NO_TUNER = [math.nan] * len(fields(EntropyTuner))
COUNTERS = struct.Struct(f"2q{1 + len(NO_TUNER)}d")


class Shared:
    """
    One model's view of a block of memory that holds the state twice.

    An update reads the present copy, writes the other and then counts up the version, which says which is present.
    So a worker that is killed at any point leaves a whole state. Use it as a context manager to hold the lock.

    :param block: From :func:`new_block`, or a ``SharedMemory``'s name.
    """

    def __init__(self, model: A2CVariant, block: Any, lock: Any) -> None:
        self._model, self._lock = model, lock
        self._block = SharedMemory(block) if isinstance(block, str) else block
        self._in_process = isinstance(self._block, bytearray)
        memory = _memory_of(self._block)
        self._control = memory[:CONTROL_SIZE].cast("q")
        self._module_buffers = list(model.policy.buffers())
        edges = np.cumsum([0, *_sizes(model), self._control[STATE_SIZE]]).tolist()
        self._copies = [
            [memory[start + begin : start + end] for begin, end in pairwise(edges)]
            for start in (CONTROL_SIZE, CONTROL_SIZE + edges[-1])
        ]
        self._statistics_taken: np.ndarray = np.empty(0)
        self.version_taken = -1
        """The version that the model holds."""

    def __enter__(self) -> None:
        if not self._lock.acquire(False):
            while not self.acquire(1.0):
                if self.closed:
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
            if self._in_process or waited > 1e-4:
                time.sleep(min(waited, 1e-3))
        return True

    def release(self) -> None:
        self._lock.release()

    @property
    def version(self) -> int:
        return self._control[VERSION]

    @property
    def closed(self) -> bool:
        return bool(self._control[CLOSED])

    def take(self, snapshot: bool = False) -> None:
        """
        Bring the model up to date. What its own ``VecNormalize`` has seen since the last time is kept.

        :param snapshot: Replace those statistics instead, and the policy's buffers, such as batch norm's averages.
        """
        version, model = self._control[VERSION], self._model
        if version == self.version_taken:
            return
        counters, statistics, module_buffers, state = self._copies[version % 2]
        model._engine.optimizer.read_state(state)
        model.num_timesteps, model._n_updates, batch_size, *tuner = COUNTERS.unpack(counters)
        model._mean_batch_size = None if math.isnan(batch_size) else batch_size
        if model._tuner is not None and not math.isnan(tuner[0]):
            model._tuner = EntropyTuner(*tuner)
        if (wrapper := model._vec_normalize_env) is not None:
            theirs = np.frombuffer(bytes(statistics)).reshape(3, -1)
            if snapshot or not wrapper.training:  # Pooling would let frozen statistics drift by rounding.
                pooled = theirs
            else:
                pooled = moments.merged(theirs, moments.read(wrapper), self._statistics_taken)
            moments.write(wrapper, pooled)
            self._statistics_taken = theirs
        if snapshot:
            _read_buffers(self._module_buffers, bytes(module_buffers))
        self.version_taken = version

    def publish(self) -> None:
        """Make the model's state the present one."""
        version, model = self._control[VERSION] + 1, self._model
        counters, statistics, module_buffers, state = self._copies[version % 2]
        model._engine.optimizer.write_state(state)
        tuner = vars(model._tuner).values() if model._tuner else NO_TUNER
        batch_size = model._mean_batch_size or math.nan
        COUNTERS.pack_into(counters, 0, model.num_timesteps, model._n_updates, batch_size, *tuner)
        if model._vec_normalize_env is not None:
            self._statistics_taken = moments.read(model._vec_normalize_env)
            statistics[:] = self._statistics_taken.tobytes()
        if self._module_buffers:
            module_buffers[:] = _buffer_bytes(self._module_buffers)
        self._control[VERSION] = self.version_taken = version

    def close(self) -> None:
        """From now on no worker applies a gradient."""
        self._control[CLOSED] = 1

    def detach(self) -> None:
        del self._lock  # A traceback may keep this object, and the system's semaphore with it.
        for view in [self._control, *self._copies[0], *self._copies[1]]:
            view.release()
        if not self._in_process:
            self._block.close()


class Closed(Exception):
    """The run has been ended."""


def new_block(model: A2CVariant, between_processes: bool) -> bytearray | SharedMemory:
    state_size = model._engine.optimizer.state_size()
    size = CONTROL_SIZE + 2 * (sum(_sizes(model)) + state_size)
    block = SharedMemory(create=True, size=size) if between_processes else bytearray(size)
    struct.pack_into("q", _memory_of(block), 8 * STATE_SIZE, state_size)
    return block


def _memory_of(block: Any) -> memoryview:
    return memoryview(block) if isinstance(block, bytearray) else block.buf


def _sizes(model: A2CVariant) -> list[int]:
    """The bytes of a copy's counters, statistics and module buffers. The optimizer's state follows them."""
    statistics = 0 if model._vec_normalize_env is None else moments.read(model._vec_normalize_env).nbytes
    return [COUNTERS.size, statistics, sum(buffer.nbytes for buffer in model.policy.buffers())]


def _buffer_bytes(buffers: list[th.Tensor]) -> bytes:
    return b"".join(buffer.numpy(force=True).tobytes() for buffer in buffers)


def _read_buffers(buffers: list[th.Tensor], content: bytes) -> None:
    offset = 0
    for buffer in buffers:
        if buffer.nbytes:
            values = th.frombuffer(bytearray(content[offset : offset + buffer.nbytes]), dtype=buffer.dtype)
            buffer.copy_(values.view(buffer.shape))
        offset += buffer.nbytes
