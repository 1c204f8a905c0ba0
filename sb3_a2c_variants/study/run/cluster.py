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

from sb3_a2c_variants.common.extras import missing_extra
from sb3_a2c_variants.common.secrets import scrubbed
from sb3_a2c_variants.study.errors import StudyError, WorkerLostError
from sb3_a2c_variants.study.folder import write_file
from sb3_a2c_variants.study.run.workers import ONE_THREAD, RUNS_ON_A_GPU, answer
from sb3_a2c_variants.study.spec.run_setup import Setup

try:
    import ray
except ImportError as error:
    raise missing_extra("ray", "--ray") from error

MAX_AT_ONCE = 512  # Each run in flight holds a thread and an open lock file here.
_LOST = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
)

_unpacked: dict[bytes, Path] = {}


class Cluster:
    """:param jobs: How many runs to hand to Ray at once. It queues them, and an autoscaler adds nodes for them."""

    shares_disk = False

    def __init__(self, address: str, jobs: int | None) -> None:
        self._ours = not ray.is_initialized()
        try:
            if self._ours:
                ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise StudyError(f"cannot reach a Ray cluster at {address}: {error}") from error
        self.capacity = min(jobs or MAX_AT_ONCE, MAX_AT_ONCE)
        self._task = ray.remote(_answer_on_node)
        self._in_flight: set[Any] = set()

    def call(self, function: str, *arguments: Any, cores: int = 1, device: str = "cpu") -> Any:
        if outside := [name for name in arguments[0].files if name.startswith("../")]:
            raise StudyError(f"{outside[0]} cannot be sent to the cluster. Move it into the study file's folder.")
        # Ray repeats a task whose node is lost, and the same seed gives the same run.
        task = self._task.options(**_resources(cores, device), max_retries=2, runtime_env={"env_vars": ONE_THREAD})
        self._in_flight.add(pending := task.remote(function, *arguments))
        try:
            reply = ray.get(pending)
        except ray.exceptions.TaskCancelledError as error:
            raise KeyboardInterrupt from error
        except _LOST as error:
            raise WorkerLostError(scrubbed(f"the run was lost on the cluster: {error}")) from error
        except ray.exceptions.RayError as error:  # A run's own errors come back in its record.
            raise StudyError(scrubbed(f"a node of the cluster could not start a run: {error}")) from None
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


def _resources(cores: int, device: str) -> dict[str, float]:
    """Ray hides the GPUs from a task that asks for none, and one that asks for more than any node has waits."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]] if (cores, device) != (1, "cpu") else []
    on_gpu = str(device).startswith("cuda") or (device == "auto" and any(node.get("GPU") for node in nodes))
    widest = max((int(node.get("CPU", 0)) for node in nodes), default=0)
    return {"num_cpus": min(cores, widest or cores), "num_gpus": 1 / RUNS_ON_A_GPU if on_gpu else 0}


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
