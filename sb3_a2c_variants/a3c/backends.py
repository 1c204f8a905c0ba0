"""Starting a worker as a thread or as a process. Either way it reads a queue and writes to one."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import cloudpickle

from sb3_a2c_variants.a3c.messages import Close, Failed, Reply
from sb3_a2c_variants.a3c.worker import Worker

SPAWN = multiprocessing.get_context("spawn")


class Handle(ABC):
    """
    The caller's end of one worker.

    :param inbox: Gets ``(handle, message)`` for all but the replies to calls.
    :param make_env: Returns the worker's environments, and whether they are the worker's to close.
    """

    def __init__(self, index: int, inbox: SimpleQueue, make_env: Callable[[], Any], lock: Any) -> None:
        self.index, self._inbox = index, inbox
        self.replies: SimpleQueue[Reply] = SimpleQueue()
        self.failure: Failed | None = None
        """Known here at once, however many reports wait in the inbox."""
        self._start(make_env, lock)

    @staticmethod
    @abstractmethod
    def new_lock() -> Any: ...

    @abstractmethod
    def _start(self, make_env: Callable[[], Any], lock: Any) -> None: ...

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


class ThreadHandle(Handle):
    new_lock = staticmethod(threading.Lock)

    def _start(self, make_env: Callable[[], Any], lock: Any) -> None:
        self._worker = Worker(make_env, lock, self._deliver, own_process=False)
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


class ProcessHandle(Handle):
    @staticmethod
    def new_lock() -> Any:
        # The first lock starts multiprocessing's process that cleans up, which ignores only SIGINT and SIGTERM.
        with _blocked("SIGUSR1"):
            return SPAWN.Lock()

    def _start(self, make_env: Callable[[], Any], lock: Any) -> None:
        first_message = cloudpickle.dumps(make_env)
        self._pipe, far_end = SPAWN.Pipe()
        # Not a daemon, which could start no simulator or SubprocVecEnv of its own.
        self._process = SPAWN.Process(target=_serve, args=(far_end, lock), name=f"A3C worker {self.index}")
        self._process.start()
        far_end.close()
        # A pipe blocks while the far end is starting or stuck, and the caller must stay free to notice faults.
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(first_message)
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
                    self._deliver(pickle.loads(self._pipe.recv_bytes()))
        except (EOFError, OSError):
            self._process.join(0.2)
        except Exception as error:
            self._deliver(Failed(error, in_environment=False))
        code = self._process.exitcode
        cause = f"was killed by signal {-code}" if code and code < 0 else f"ended with exit code {code}"
        hint = " If it could not start, put your script under `if __name__ == '__main__':`." if code == 1 else ""
        self._deliver(Failed(RuntimeError(f"The process of A3C worker {self.index} {cause}.{hint}"), True))


BACKENDS: dict[str, type[Handle]] = {"thread": ThreadHandle, "process": ProcessHandle}


@contextmanager
def _blocked(name: str) -> Iterator[None]:
    """A process that is started in this block never gets the signal, if the system has it."""
    if not hasattr(signal, name):
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name)])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _serve(pipe: Connection, lock: Any) -> None:
    """A worker process's whole life."""
    for name in ("SIGINT", "SIGUSR1"):  # These reach every process of a job, and are the caller's to act on.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    make_env = pipe.recv_bytes()
    worker = Worker(lambda: pickle.loads(make_env)(), lock, lambda message: _send(pipe, message), own_process=True)

    def carry_in() -> None:
        try:
            while True:
                worker.receive(pickle.loads(pipe.recv_bytes()))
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
