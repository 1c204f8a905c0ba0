"""Processes on this machine that check setups and make runs.

Each is a fresh interpreter that starts from this module. So the caller's script needs no ``__main__`` guard,
A3C can start processes of its own, and a crash in a simulator costs one run.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Protocol

from sb3_a2c_variants.study.errors import StudyError

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_GRACE_SECONDS = 20


class WorkerLostError(RuntimeError):
    """The process or machine died under a call."""


class Workers(Protocol):
    """Where the functions of ``training`` are called. ``call`` blocks, and is used from many threads."""

    cores: int
    shares_disk: bool

    def call(self, function: str, *arguments: Any, cores: int = 1) -> Any: ...

    def close(self) -> None: ...


def answer(function: str, *arguments: Any) -> Any:
    from sb3_a2c_variants.common.threads import limited_threads
    from sb3_a2c_variants.study import training

    with limited_threads(1):
        return getattr(training, function)(*arguments)


class ThisProcess:
    cores = 1
    shares_disk = True

    def call(self, function: str, *arguments: Any, cores: int = 1) -> Any:
        return answer(function, *arguments)

    def close(self) -> None:
        pass


class Processes:
    """:param output: the file that takes whatever the runs print, which would tear the progress bar"""

    shares_disk = True

    def __init__(self, cores: int, output: Path) -> None:
        self.cores = cores
        self._output = output
        self._started: list[subprocess.Popen[bytes]] = []
        self._idle: list[subprocess.Popen[bytes]] = []
        self._free_cores = threading.Semaphore(cores)
        self._turn = threading.Lock()
        self._closed = False

    def call(self, function: str, *arguments: Any, cores: int = 1) -> Any:
        cores = min(cores, self.cores)
        with self._turn:  # or two wide runs could each hold half the cores for ever
            for _ in range(cores):
                self._free_cores.acquire()
            process = self._idle.pop() if self._idle and not self._closed else None
        try:
            return self._ask(process or self._start(), (function, *arguments))
        finally:
            self._free_cores.release(cores)

    def close(self) -> None:
        self._closed = True
        for process in self._started:
            assert process.stdin is not None
            with suppress(OSError):
                process.stdin.close()
        for process in self._started:
            assert process.stdout is not None
            process.wait()
            process.stdout.close()

    def _start(self) -> subprocess.Popen[bytes]:
        if self._closed:
            raise KeyboardInterrupt
        environment = os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-X", "faulthandler", "-c", f"from {__name__} import serve; serve()"]
        with self._output.open("ab") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output, env=environment
            )
        self._started.append(process)
        return process

    def _ask(self, process: subprocess.Popen[bytes], request: tuple[Any, ...]) -> Any:
        assert process.stdin is not None and process.stdout is not None
        try:
            process.stdin.write(pickle.dumps(request))
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            code = process.wait()
            if self._closed or code == -signal.SIGTERM:
                raise KeyboardInterrupt from error
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise WorkerLostError(
                f"the run's process died ({cause}); see {self._output.name} in the results folder"
            ) from error
        self._idle.append(process)
        if isinstance(reply, BaseException):
            raise reply
        return reply


def serve() -> None:
    """Answer requests on standard input until it closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    source, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # From here on, what an environment prints or reads cannot garble the conversation.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(source, requests), daemon=True).start()
    while True:
        try:
            reply = answer(*requests.get())
        except StudyError as error:
            reply = error
        sys.stdout.flush()
        replies.write(pickle.dumps(reply))
        replies.flush()


def _listen(source: IO[bytes], requests: queue.SimpleQueue[tuple[Any, ...]]) -> None:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(source))
    # The parent is done or dead. SIGTERM lets a run write a checkpoint before it goes.
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait(_GRACE_SECONDS)
    os._exit(1)
