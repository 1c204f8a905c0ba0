"""Which process or machine gets a call. The calls themselves are stand-ins."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from sb3_a2c_variants.study import StudyError
from sb3_a2c_variants.study.errors import WorkerLostError
from sb3_a2c_variants.study.run.workers import RUNS_ON_A_GPU, Processes
from tests.study.conftest import tiny_study


@pytest.mark.parametrize(
    ("settings", "device"),
    [
        ({}, "cpu"),
        ({"device": "cuda"}, "cuda"),
        ({"policy": "CnnPolicy"}, "auto"),
        ({"policy_kwargs": {"net_arch": {"pi": [1024], "vf": [8]}}}, "auto"),
    ],
)
def test_a_small_network_is_not_offered_a_gpu(home, settings, device):
    assert tiny_study(home, base=settings).cells[0].setup.device == device


@pytest.mark.parametrize(("device", "used"), [("cpu", 12), ("cuda", RUNS_ON_A_GPU)])
def test_only_a_few_processes_ever_touch_a_gpu(home, monkeypatch, device, used):
    together = threading.Barrier(used, timeout=60)
    monkeypatch.setattr(Processes, "_start", lambda self: SimpleNamespace(poll=lambda: None))
    monkeypatch.setattr(Processes, "_ask", lambda self, process, request: (together.wait(), id(process))[1])
    workers = Processes(12, home / "log")
    with ThreadPoolExecutor(12) as threads:
        assert len(set(threads.map(lambda _: workers.call("run", device=device), range(24)))) == used


@pytest.fixture
def cluster(monkeypatch):
    """One that has a node of two cores and a GPU, and answers each task with the resources that it asked for."""
    ray = pytest.importorskip("ray")
    from sb3_a2c_variants.study.run.cluster import Cluster

    task = SimpleNamespace(
        options=lambda **asked: SimpleNamespace(remote=lambda *_: (asked["num_cpus"], asked["num_gpus"]))
    )
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 2, "GPU": 1}}])
    monkeypatch.setattr(ray, "remote", lambda function: task)
    monkeypatch.setattr(ray, "get", lambda pending: pending)
    return Cluster("unused", None)


def test_ray_is_shown_the_waiting_runs_and_what_each_needs(home, cluster):
    setup = tiny_study(home).cells[0].setup
    assert cluster.capacity > 100
    asked = [cluster.call("run", setup, cores=cores, device=device) for cores, device in ((1, "cpu"), (8, "auto"))]
    assert asked == [(1, 0), (2, 1 / RUNS_ON_A_GPU)]


@pytest.mark.parametrize(
    ("kind", "raised"), [("RuntimeEnvSetupError", StudyError), ("WorkerCrashedError", WorkerLostError)]
)
def test_a_node_that_cannot_start_a_run_does_not_fail_it(home, cluster, monkeypatch, kind, raised):
    import ray

    def get(pending):
        raise getattr(ray.exceptions, kind)()

    monkeypatch.setattr(ray, "get", get)
    with pytest.raises(raised):
        cluster.call("run", tiny_study(home).cells[0].setup)
