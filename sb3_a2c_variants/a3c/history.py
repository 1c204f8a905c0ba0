"""The memory in which the versions of the shared state lie."""

import mmap
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sb3_a2c_variants.common.kernels import copy_memory

State = dict[str, Any]

# The words at the start of a History's memory. The steps of each slot follow them.
NEWEST, OLDEST, CLOSED, STEPS = range(4)
CACHE_LINE = 64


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
                raise RuntimeError("The learner's state has outgrown the room that A3C keeps for it.")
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


class OnDevice(History):
    """For threads on a GPU: the versions are copies that stay there."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._states: dict[int, State] = {}

    def _write(self, state: State, slot: int) -> None:
        self._states[slot] = deepcopy(state)

    def _read(self, slot: int) -> State:
        return self._states[slot]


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
