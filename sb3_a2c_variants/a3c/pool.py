"""The workers of one model, from their start to their end. They outlast a ``learn()``."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from multiprocessing.util import Finalize
from queue import Empty, SimpleQueue
from typing import Any

from sb3_a2c_variants.a3c.edits import Attributes, Original
from sb3_a2c_variants.a3c.environments import FUNCTION_FORM, share_out
from sb3_a2c_variants.a3c.messages import Call, Close, Edit, Failed, Ready, Reply
from sb3_a2c_variants.a3c.transports import TRANSPORTS, Transport
from sb3_a2c_variants.a3c.worker import Worker

# How long the workers get to stop and close their environments after a fault, and otherwise.
HASTY_SECONDS = 0.6
PATIENT_SECONDS = 10.0
POLL_SECONDS = 0.1


class WorkerPool:
    """:param env: In any form that :func:`~sb3_a2c_variants.a3c.environments.share_out` takes."""

    first: Ready
    env_ranges: list[range]

    def __init__(self, env: Any, size: int, backend: str) -> None:
        self.env, self.size, self.backend, self.in_processes = env, size, backend, backend == "process"
        self.assigned: dict[tuple[str, int], Any] = {}
        """Values by attribute and environment, to be set again on each environment that is made anew."""
        self.edited: dict[int, Attributes] = {}
        """By environment, what callbacks and ``env_method`` have set on a copy. A new copy gets it too."""
        self.on_failure: Callable[[Transport, Failed], None] = give_up
        """Raises, or has the worker replaced."""
        self.workers: list[Transport] = []
        self.inbox: SimpleQueue[tuple[Transport, Any]] = SimpleQueue()
        self.lock: Any = None
        self.shares = share_out(env, size, self.in_processes)
        self._originals = {id(each): Original(each) for each in self.shares.originals}
        self._stuck: list[Transport] = []
        # Unlike weakref.finalize, this runs before multiprocessing waits for its children at exit.
        Finalize(self, _end, args=(self.workers, HASTY_SECONDS), exitpriority=10)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts workers of its own when they are needed."""
        kept = ("first", "env_ranges", "assigned", "edited")
        known = {name: value for name, value in vars(self).items() if name in kept}
        return WorkerPool, (self.env, self.size, self.backend), known

    def follow_changes(self) -> None:
        """End the workers if the user has changed the environments that they were given."""
        earlier, self.shares = self.shares, share_out(self.env, self.size, self.in_processes)
        has_changed = self.shares.fingerprint != earlier.fingerprint
        for index, changes in self._edits_of_originals().items():
            if stale := self.edited.get(index, {}).keys() & changes:  # The original's value is the later one.
                self.edited[index] = {path: value for path, value in self.edited[index].items() if path not in stale}
                has_changed = True
        for index, (old, new) in enumerate(zip(earlier.originals, self.shares.originals, strict=False)):
            if old is not new:
                self.edited.pop(index, None)
        self._originals = {id(each): Original(each) for each in self.shares.originals}
        if has_changed:
            self.shut_down()

    @contextmanager
    def watching_originals(self) -> Iterator[None]:
        """For as long as :meth:`pass_on_edits` is in use."""
        with ExitStack() as undo:
            for original in self._originals.values():
                undo.enter_context(original.ignoring_steps())
            yield

    def pass_on_edits(self, of_policy: Attributes) -> None:
        """Send the workers these, and what has been set on the originals of their environments."""
        of_envs = self._edits_of_originals()
        for index, changes in of_envs.items():
            self._note_edits(index, changes)
        for worker in self.workers if of_policy or of_envs else ():
            worker.send(Edit(of_policy, self._share_of(worker.index, of_envs)))

    def start(self) -> None:
        """Have every worker running, with its environments made."""
        if self.workers and all(worker.is_alive() and not worker.failure for worker in self.workers):
            return
        self.shut_down(HASTY_SECONDS)
        if self.shares.are_borrowed and self._stuck:
            raise RuntimeError(
                f"A3C worker {self._stuck[0].index} is still stuck in one of the environments. "
                f"Give the model new ones with set_env(). {FUNCTION_FORM}"
            )
        self.lock = TRANSPORTS[self.backend].new_lock()
        try:
            for index in range(self.size):
                self.workers.append(self._new_worker(index))
            self._await_ready()
        except BaseException:
            self.shut_down(HASTY_SECONDS)
            raise

    def handle_failures(self) -> None:
        for worker in self.workers:
            if worker.failure:
                self.on_failure(worker, worker.failure)

    def replace(self, worker: Transport) -> Transport:
        """Start a new worker in the place of one that has failed."""
        worker.end(HASTY_SECONDS)  # Its environment may hold a port that the new one needs.
        self.workers[worker.index] = self._new_worker(worker.index)
        return self.workers[worker.index]

    def shut_down(self, seconds: float = PATIENT_SECONDS) -> None:
        self._stuck = [worker for worker in self._stuck + _end(self.workers, seconds) if worker.is_alive()]
        self.inbox, self.lock = SimpleQueue(), None

    def call(self, calls: dict[int, Call]) -> list[Any]:
        """The answers of some workers, given by index. A worker answers between its rollouts."""
        if not self.workers:
            self.start()
        try:
            replies = self._await_replies(calls)
        except BaseException:
            self.shut_down(HASTY_SECONDS)  # Late replies would be taken for those to the next call.
            raise
        for worker, reply in zip(calls, replies, strict=True):
            if reply.error is not None:
                raise reply.error
            for index, changes in zip(self.env_ranges[worker], reply.edits, strict=False):
                self._note_edits(index, changes)
        return [reply.value for reply in replies]

    def _new_worker(self, index: int) -> Transport:
        envs = self.env_ranges[index] if self.assigned else range(0)
        assigned = [(name, value, env - envs.start) for (name, env), value in self.assigned.items() if env in envs]
        make_worker = partial(Worker, self.shares.makers[index], not self.shares.are_borrowed, assigned)
        worker = TRANSPORTS[self.backend](index, make_worker, self.lock, self.inbox)
        if self.edited:
            worker.send(Edit({}, self._share_of(index, self.edited)))
        return worker

    def _edits_of_originals(self) -> dict[int, Attributes]:
        taken = {identity: original.take_edits() for identity, original in self._originals.items()}
        return {index: found for index, env in enumerate(self.shares.originals) if (found := taken.get(id(env)))}

    def _note_edits(self, index: int, changes: Attributes) -> None:
        """They are repeated in their order, since a later one may replace the dictionary that holds an earlier."""
        if changes:
            earlier = self.edited.get(index, {})
            self.edited[index] = {path: value for path, value in earlier.items() if path not in changes} | changes

    def _share_of(self, worker: int, by_env: dict[int, Attributes]) -> dict[int, Attributes]:
        return {own: by_env[index] for own, index in enumerate(self.env_ranges[worker]) if index in by_env}

    def _await_ready(self) -> None:
        ready: dict[int, Ready] = {}
        while len(ready) < self.size:
            worker, message = self.inbox.get()
            if isinstance(message, Failed):
                give_up(worker, message)
            ready[worker.index] = message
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
        edges = accumulate((ready[index].n_envs for index in range(self.size)), initial=0)
        self.env_ranges = [range(start, stop) for start, stop in pairwise(edges)]

    def _await_replies(self, calls: dict[int, Call]) -> list[Reply]:
        asked: dict[int, Transport] = {}
        replies: dict[int, Reply] = {}
        while waiting := [index for index in calls if index not in replies]:
            for index in waiting:
                if asked.get(index) is not self.workers[index]:  # Not yet, or it has been replaced since.
                    asked[index] = self.workers[index]
                    asked[index].send(calls[index])
            try:
                replies[waiting[0]] = asked[waiting[0]].replies.get(timeout=POLL_SECONDS)
            except Empty:
                self.handle_failures()
        return list(replies.values())


def give_up(worker: Transport, failure: Failed) -> None:
    failure.error.add_note(f"Raised in A3C worker {worker.index}.")
    raise failure.error


def _described(ready: Ready) -> tuple[Any, ...]:
    return ready.observation_space, ready.action_space, [wrapper.func.__name__ for wrapper in ready.wrappers]


def _end(workers: list[Transport], seconds: float) -> list[Transport]:
    """Empty the list, and return what it held."""
    deadline, ending = time.monotonic() + seconds, workers.copy()
    workers.clear()
    for worker in ending:
        worker.send(Close())
    for worker in ending:
        worker.end(max(deadline - time.monotonic(), 0))
    return ending
