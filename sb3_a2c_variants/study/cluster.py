"""Make a study's runs on a Ray cluster. The user's files go out with each call and the record comes back."""

import atexit
import hashlib
import logging
import pickle
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.folder import write_file
from sb3_a2c_variants.study.run_setup import Setup
from sb3_a2c_variants.study.workers import ONE_THREAD, WorkerLostError, answer

try:
    import ray
except ImportError as error:
    raise StudyError('--ray needs the extra of that name: pip install "sb3-a2c-variants[ray]".') from error

MAX_AT_ONCE = 512  # each run in flight holds a thread and an open lock file here

_unpacked: dict[bytes, Path] = {}


class Cluster:
    """:param jobs: how many runs to have in flight; by default one for each of the cluster's cores"""

    shares_disk = False

    def __init__(self, address: str, jobs: int | None) -> None:
        self._ours = not ray.is_initialized()
        try:
            if self._ours:
                ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise StudyError(f"cannot reach a Ray cluster at {address}: {error}") from error
        self.cores = min(jobs or max(1, int(ray.cluster_resources().get("CPU", 1))), MAX_AT_ONCE)
        self._task = ray.remote(_answer_on_node)
        self._in_flight: set[Any] = set()

    def call(self, function: str, *arguments: Any, cores: int = 1) -> Any:
        if outside := [name for name in arguments[0].files if name.startswith("../")]:
            raise StudyError(f"{outside[0]} cannot be sent to the cluster. Move it into the study file's folder.")
        if cores > 1:  # a task wider than every node would wait for ever
            cores = max(1, min(cores, *[max(int(n["Resources"].get("CPU", 0)) for n in ray.nodes() if n["Alive"])]))
        # Ray repeats a task whose node is lost, and the same seed gives the same run.
        task = self._task.options(num_cpus=cores, max_retries=2, runtime_env={"env_vars": ONE_THREAD})
        self._in_flight.add(pending := task.remote(function, *arguments))
        try:
            reply = ray.get(pending)
        except ray.exceptions.TaskCancelledError as error:
            raise KeyboardInterrupt from error
        except ray.exceptions.RayError as error:
            raise WorkerLostError(f"the run was lost on the cluster: {error}") from error
        finally:
            self._in_flight.discard(pending)
        if isinstance(reply, StudyError):
            raise reply
        return reply

    def close(self) -> None:
        for pending in list(self._in_flight):
            ray.cancel(pending, force=True)
        if self._ours:
            ray.shutdown()


def _answer_on_node(function: str, setup: Setup, *arguments: Any) -> Any:
    digest = hashlib.sha256(pickle.dumps(setup.files)).digest()
    if digest not in _unpacked:
        _unpacked[digest] = root = Path(tempfile.mkdtemp(prefix="a2c-variants-")).resolve()
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        for name, content in setup.files.items():
            write_file(root / name, content)
    try:
        return answer(function, replace(setup, root=_unpacked[digest]), *arguments)
    except StudyError as error:
        return error
