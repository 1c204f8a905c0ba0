import multiprocessing

import pytest

from sb3_a2c_variants.a3c import transports

FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["sb3_a2c_variants.a3c", "scipy.linalg", "torch._dynamo"])


@pytest.fixture(autouse=True)
def quick_processes(monkeypatch):
    """A fork server pickles all that spawn does, but imports torch only once. The tests' scripts do use spawn."""
    monkeypatch.setattr(transports, "SPAWN", FORKSERVER)
