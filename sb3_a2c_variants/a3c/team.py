"""The workers of one model, from their start to their end. They outlast a ``learn()`` that ends well."""

import time
from collections.abc import Callable
from itertools import accumulate
from multiprocessing.util import Finalize
from queue import Empty, SimpleQueue
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.a3c.backends import BACKENDS, Handle
from sb3_a2c_variants.a3c.messages import Call, Close, Failed, Ready, Reply
from sb3_a2c_variants.a3c.sharing_out import FUNCTION_FORM, Maker, pickled

# How long the workers get to stop and close their environments after a fault, and otherwise.
HASTY_SECONDS = 1.0
PATIENT_SECONDS = 10.0
POLL_SECONDS = 0.1


class Team:
    """:param lender: The user's ``VecEnv``, if the workers step its very environments, which a stuck one would keep."""

    first: Ready
    env_ranges: list[range]

    def __init__(self, makers: list[Maker], backend: str, lender: VecEnv | None = None) -> None:
        self.makers, self.backend, self.lender = makers, backend, lender
        self.fingerprint = pickled(makers) if backend == "process" else (lender or makers, len(makers))
        """Equal for teams that would step the same environments."""
        self.on_failure: Callable[[Handle, Failed], None] = give_up
        """Raises, or has the worker replaced."""
        self.handles: list[Handle] = []
        self.inbox: SimpleQueue[tuple[Handle, Any]] = SimpleQueue()
        self.lock: Any = None
        self._stuck: list[Handle] = []
        # Unlike weakref.finalize, this runs before multiprocessing waits for its children at exit.
        Finalize(self, _end, args=(self.handles, HASTY_SECONDS), exitpriority=10)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts workers of its own when they are needed."""
        known = {name: value for name, value in vars(self).items() if name in ("first", "env_ranges")}
        return Team, (self.makers, self.backend, self.lender), known

    def start(self) -> None:
        """Have every worker running, with its environments made."""
        if self.handles and all(handle.is_alive() and not handle.failure for handle in self.handles):
            return
        self.shut_down(HASTY_SECONDS)
        if self.lender is not None and (stuck := [handle.index for handle in self._stuck if handle.is_alive()]):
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

    def handle_failures(self) -> None:
        for handle in self.handles:
            if handle.failure:
                self.on_failure(handle, handle.failure)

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
            replies = self._await_replies({index: Call(method, *each) for index, each in arguments.items()})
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
                give_up(handle, message)
            ready[handle.index] = message
        self.first = ready[0]
        for index, other in ready.items():
            if _described(other) != _described(self.first):
                raise ValueError(
                    f"The environments of workers 0 and {index} differ: {_described(self.first)} and "
                    f"{_described(other)}. Give all the same spaces and VecEnv wrappers."
                )
        identities = [identity for each in ready.values() for identity in each.identities]
        if len(set(identities)) < len(identities):
            raise ValueError(
                f"Several workers got the same environment object, but each needs its own. {FUNCTION_FORM}"
            )
        edges = [0, *accumulate(ready[index].n_envs for index in range(len(ready)))]
        self.env_ranges = [range(edges[index], edges[index + 1]) for index in range(len(ready))]

    def _await_replies(self, calls: dict[int, Call]) -> list[Reply]:
        asked: dict[int, Handle] = {}
        replies: dict[int, Reply] = {}
        while waiting := [index for index in calls if index not in replies]:
            for index in waiting:
                if asked.get(index) is not self.handles[index]:  # Not yet, or it has been replaced since.
                    asked[index] = self.handles[index]
                    asked[index].send(calls[index])
            try:
                replies[waiting[0]] = asked[waiting[0]].replies.get(timeout=POLL_SECONDS)
            except Empty:
                self.handle_failures()
        return list(replies.values())


def give_up(handle: Handle, failure: Failed) -> None:
    failure.error.add_note(f"Raised in A3C worker {handle.index}.")
    raise failure.error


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
