"""Running a worker in a thread or in a process, and carrying its messages both ways."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import cloudpickle

from sb3_a2c_variants.a3c.messages import Close, Failed, Reply

SPAWN = multiprocessing.get_context("spawn")
# These reach every process of a job, and are the caller's to act on.
CALLERS_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGUSR1") if hasattr(signal, name)]


class Transport(ABC):
    """
    The caller's end of one worker.

    :param make_worker: Called with ``lock`` and a function that sends a message back. The result has ``run()``, and
        ``receive(message)``, which another thread calls.
    :param inbox: Gets ``(transport, message)`` for all but the replies to calls.
    """

    def __init__(self, index: int, make_worker: Callable[..., Any], lock: Any, inbox: SimpleQueue) -> None:
        self.index, self._inbox = index, inbox
        self.replies: SimpleQueue[Reply] = SimpleQueue()
        self.failure: Failed | None = None
        """Known here at once, however many reports wait in the inbox."""
        self._start(make_worker, lock)

    @staticmethod
    @abstractmethod
    def new_lock() -> Any: ...

    @abstractmethod
    def _start(self, make_worker: Callable[..., Any], lock: Any) -> None: ...

    @abstractmethod
    def send(self, message: Any) -> None: ...

    @abstractmethod
    def is_alive(self) -> bool: ...

    @abstractmethod
    def end(self, timeout: float) -> None:
        """Wait for a worker that has been sent :class:`Close`, and then do what can be done to end it."""

    def _deliver(self, message: Any) -> None:
        if isinstance(message, Reply):
            self.replies.put(message)
            return
        if isinstance(message, Failed) and self.failure is None:
            self.failure = message
        self._inbox.put((self, message))


class ThreadTransport(Transport):
    new_lock = staticmethod(threading.Lock)

    def _start(self, make_worker: Callable[..., Any], lock: Any) -> None:
        self._worker = make_worker(lock, self._deliver)
        # A daemon, since a thread that is stuck in an environment cannot be ended.
        self._thread = threading.Thread(target=self._worker.run, name=f"A3C worker {self.index}", daemon=True)
        self._thread.start()

    def send(self, message: Any) -> None:
        self._worker.receive(message)

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def end(self, timeout: float) -> None:
        if self._thread is not threading.current_thread():  # The garbage collector may call from any thread.
            self._thread.join(timeout)


class ProcessTransport(Transport):
    @staticmethod
    def new_lock() -> Any:
        # The first lock starts multiprocessing's process that cleans up, which SIGUSR1 would kill unless blocked.
        with ExitStack() as undo:
            if hasattr(signal, "SIGUSR1"):
                earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
                undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, earlier)
            return SPAWN.Lock()

    def _start(self, make_worker: Callable[..., Any], lock: Any) -> None:
        # A pipe blocks while the far end is starting or stuck, and the caller must stay free to notice faults.
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self.send(make_worker)
        self._pipe, far_end = SPAWN.Pipe()
        # Not a daemon, which could start no simulator or SubprocVecEnv of its own.
        self._process = SPAWN.Process(target=_serve, args=(far_end, lock), name=f"A3C worker {self.index}")
        self._process.start()
        far_end.close()
        for carry in (self._carry_out, self._carry_in):
            threading.Thread(target=carry, daemon=True).start()

    def send(self, message: Any) -> None:
        try:
            self._outbox.put(cloudpickle.dumps(message))
        except Exception as error:
            error.add_note(
                "With backend='process', the policy, schedules and an environment call's arguments are pickled."
            )
            raise

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def end(self, timeout: float) -> None:
        self._process.join(timeout)
        self._process.kill()
        self._process.join()
        self._outbox.put(None)

    def _carry_out(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._pipe.send_bytes(message)

    def _carry_in(self) -> None:
        try:
            # The environment's own child processes may keep the pipe open after the worker's death.
            while (has_message := self._pipe.poll(0.2)) or self.is_alive():
                if has_message:
                    self._deliver(self._pipe.recv())
        except (EOFError, OSError):
            self._process.join(0.2)
        except Exception as error:
            self._deliver(Failed(error, in_environment=False))
        code = self._process.exitcode
        cause = f"was killed by signal {-code}" if code and code < 0 else f"ended with exit code {code}"
        hint = " If it could not start, put your script under `if __name__ == '__main__':`." if code == 1 else ""
        self._deliver(Failed(RuntimeError(f"The process of A3C worker {self.index} {cause}.{hint}"), True))


TRANSPORTS: dict[str, type[Transport]] = {"thread": ThreadTransport, "process": ProcessTransport}


def _serve(pipe: Connection, lock: Any) -> None:
    """A worker process's whole life."""
    for number in CALLERS_SIGNALS:
        signal.signal(number, lambda *_: None)
    try:
        worker = pipe.recv()(lock, lambda message: _send(pipe, message))
    except Exception as error:
        _send(pipe, Failed(error, in_environment=True))
        return

    def carry_in() -> None:
        try:
            while True:
                worker.receive(pipe.recv())
        except (EOFError, OSError):  # The caller is gone.
            worker.receive(Close())
            time.sleep(2)
            os._exit(1)  # The environment is stuck.
        except Exception as error:
            worker.receive(error)

    threading.Thread(target=carry_in, daemon=True).start()
    worker.run()


def _send(pipe: Connection, message: Any) -> None:
    if isinstance(message, Failed | Reply) and message.error is not None:
        message = replace(message, error=_portable(message.error))
    content = cloudpickle.dumps(message)
    with suppress(OSError):  # The caller is gone, which the other thread acts on.
        pipe.send_bytes(content)


def _portable(error: BaseException) -> BaseException:
    """``error`` with its traceback as a note, in a form that survives pickling."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the worker's process:\n{trace}")
    return error
