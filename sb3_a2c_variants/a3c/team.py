"""The workers of one model, from their start to their end. They outlast a ``learn()`` that ends well."""

import time
from contextlib import suppress
from itertools import accumulate
from multiprocessing.util import Finalize
from queue import Empty, SimpleQueue
from typing import Any

from sb3_a2c_variants.a3c.backends import BACKENDS, Handle
from sb3_a2c_variants.a3c.messages import Call, Close, Failed, Ready, Reply
from sb3_a2c_variants.a3c.sharing_out import FUNCTION_FORM, Maker, pickled

# How long the workers get to stop and close their environments after a fault, and otherwise.
HASTY_SECONDS = 1.0
PATIENT_SECONDS = 10.0


class Team:
    """:param lends_envs: Whether the workers step the user's own environments, which a stuck one would keep."""

    def __init__(self, makers: list[Maker], backend: str, lends_envs: bool = False) -> None:
        self.makers, self.backend, self._lends_envs = makers, backend, lends_envs
        self.fingerprint = pickled(makers) if backend == "process" else None
        self.handles: list[Handle] = []
        self.inbox: SimpleQueue[tuple[Handle, Any]] = SimpleQueue()
        self.lock: Any = None
        self._stuck: list[Handle] = []
        # Unlike weakref.finalize, this runs before multiprocessing waits for its children at exit.
        Finalize(self, _end, args=(self.handles, HASTY_SECONDS), exitpriority=10)

    def start(self) -> None:
        """Have every worker running, with its environments made."""
        if self.handles and all(handle.is_alive() for handle in self.handles):
            return
        self.shut_down(HASTY_SECONDS)
        if self._lends_envs and (stuck := [handle.index for handle in self._stuck if handle.is_alive()]):
            raise RuntimeError(
                f"A3C worker {stuck[0]} is still stuck in one of the environments. "
                f"Give the model new ones with set_env(). {FUNCTION_FORM}"
            )
        self.lock = BACKENDS[self.backend].new_lock()
        try:
            for index in range(len(self.makers)):
                self.handles.append(self._new_handle(index))
            self._await_ready()
        except BaseException:
            self.shut_down(HASTY_SECONDS)
            raise

    def replace(self, handle: Handle) -> Handle:
        """Start a new worker in the place of one that has failed."""
        handle.end(HASTY_SECONDS)  # Its environment may hold a port that the new one needs.
        self.handles[handle.index] = self._new_handle(handle.index)
        return self.handles[handle.index]

    def shut_down(self, seconds: float = PATIENT_SECONDS) -> None:
        self._stuck = [handle for handle in self._stuck if handle.is_alive()] + _end(self.handles, seconds)
        self.inbox, self.lock = SimpleQueue(), None

    def call(self, method: str, arguments: dict[int, tuple[tuple[Any, ...], dict[str, Any]]]) -> list[Any]:
        """Call a method of some workers' ``VecEnv``s, given by index. A worker answers between its rollouts."""
        if not self.handles:
            self.start()
        try:
            for index, (args, kwargs) in arguments.items():
                self.handles[index].send(Call(method, args, kwargs))
            replies = [self._await_reply(self.handles[index]) for index in arguments]
        except BaseException:
            self.shut_down(HASTY_SECONDS)  # Late replies would be taken for those to the next call.
            raise
        for reply in replies:
            if reply.error is not None:
                raise reply.error
        return [reply.value for reply in replies]

    def _new_handle(self, index: int) -> Handle:
        return BACKENDS[self.backend](index, self.inbox, self.makers[index], self.lock)

    def _await_ready(self) -> None:
        ready: dict[int, Ready] = {}
        while len(ready) < len(self.handles):
            handle, message = self.inbox.get()
            if isinstance(message, Failed):
                raise blamed(message.error, handle)
            ready[handle.index] = message
        self.first = ready[0]
        for index, other in ready.items():
            if _described(other) != _described(self.first):
                raise ValueError(
                    f"The environments of workers 0 and {index} differ: {_described(self.first)} and "
                    f"{_described(other)}. Give all the same spaces and VecEnv wrappers."
                )
        edges = [0, *accumulate(ready[index].n_envs for index in range(len(ready)))]
        self.env_ranges = [range(edges[index], edges[index + 1]) for index in range(len(ready))]

    def _await_reply(self, handle: Handle) -> Reply:
        while handle.is_alive():
            with suppress(Empty):
                return handle.replies.get(timeout=0.1)
        while True:  # Its last message says why it has ended.
            sender, message = self.inbox.get(timeout=HASTY_SECONDS)
            if isinstance(message, Failed):
                raise blamed(message.error, sender)


def blamed(error: BaseException, handle: Handle) -> BaseException:
    error.add_note(f"Raised in A3C worker {handle.index}.")
    return error


def _described(ready: Ready) -> tuple[Any, ...]:
    return ready.observation_space, ready.action_space, [wrapper.func.__name__ for wrapper in ready.wrappers]


def _end(handles: list[Handle], seconds: float) -> list[Handle]:
    """Empty the list, and return the workers that could not be ended."""
    deadline, ending = time.monotonic() + seconds, handles.copy()
    handles.clear()
    for handle in ending:
        handle.send(Close())
    for handle in ending:
        handle.end(max(deadline - time.monotonic(), 0))
    return [handle for handle in ending if handle.is_alive()]
