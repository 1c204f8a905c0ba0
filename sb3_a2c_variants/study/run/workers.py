"""Where a study's calls are answered: in worker processes on this machine, or in this process.

A worker is a fresh interpreter that starts from this module. So the caller's script needs no ``__main__`` guard,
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

from sb3_a2c_variants.study.errors import StudyError, WorkerLostError

#: Read by the libraries as they load, so that a worker starts no threads that it will never use.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
#: Each process that touches a GPU keeps some of its memory until it ends.
RUNS_ON_A_GPU = 4
_GRACE_SECONDS = 20


class Workers(Protocol):
    """``call`` blocks, and is used from ``capacity`` threads at once."""

    capacity: int
    shares_disk: bool

    def call(self, function: str, *arguments: Any, cores: int = 1, device: str = "cpu") -> Any:
        """Call a function of ``training``, with that many cores to itself."""

    def close(self) -> None: ...


def answer(function: str, *arguments: Any) -> Any:
    # Imported here, because the process that hands out the runs does without torch.
    from sb3_a2c_variants.common.threads import limited_threads
    from sb3_a2c_variants.study.run import training

    with limited_threads(1):
        return getattr(training, function)(*arguments)


class ThisProcess:
    capacity = 1
    shares_disk = True

    def call(self, function: str, *arguments: Any, cores: int = 1, device: str = "cpu") -> Any:
        return answer(function, *arguments)

    def close(self) -> None:
        pass


class Processes:
    """Up to one worker for each core, started when first needed. Only the first few ever use a GPU.

    :param output: The file for whatever the runs print, which would tear the progress bar.
    """

    shares_disk = True

    def __init__(self, cores: int, output: Path) -> None:
        self.capacity = self._free_cores = cores
        self._output = output
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._idle = set(range(cores))
        self._freed = threading.Condition()
        self._turn = threading.Lock()
        self._closed = False

    def call(self, function: str, *arguments: Any, cores: int = 1, device: str = "cpu") -> Any:
        cores, allowed = min(cores, self.capacity), self.capacity if device == "cpu" else RUNS_ON_A_GPU
        with self._turn, self._freed:  # In turn, or runs on one core could keep a wide one waiting for ever.
            self._freed.wait_for(lambda: self._free_cores >= cores and min(self._idle) < allowed)
            if self._closed:
                raise KeyboardInterrupt
            slot = min(self._idle)
            if slot not in self._processes or self._processes[slot].poll() is not None:
                self._processes[slot] = self._start()
            self._idle.remove(slot)
            self._free_cores -= cores
        try:
            return self._ask(self._processes[slot], (function, *arguments))
        finally:
            with self._freed:
                self._idle.add(slot)
                self._free_cores += cores
                self._freed.notify()

    def close(self) -> None:
        with self._freed:
            self._closed = True
        for process in self._processes.values():
            assert process.stdin is not None
            with suppress(OSError):
                process.stdin.close()
        for process in self._processes.values():
            assert process.stdout is not None
            process.wait()
            process.stdout.close()

    def _start(self) -> subprocess.Popen[bytes]:
        environment = os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-X", "faulthandler", "-c", f"from {__name__} import serve; serve()"]
        with self._output.open("ab") as output:
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output, env=environment
            )

    def _ask(self, process: subprocess.Popen[bytes], request: tuple[Any, ...]) -> Any:
        assert process.stdin is not None and process.stdout is not None
        try:
            process.stdin.write(pickle.dumps(request))
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            code = process.wait()
            if self._closed or code in (-signal.SIGTERM, -signal.SIGINT):
                raise KeyboardInterrupt from error
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise WorkerLostError(
                f"the run's process died ({cause}); see {self._output.name} in the results folder"
            ) from error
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
