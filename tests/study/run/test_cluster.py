import json
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sb3_a2c_variants.runs import evaluate
from sb3_a2c_variants.study import Results, Study
from sb3_a2c_variants.study.spec.run_setup import evaluation_seed
from tests.study.conftest import TINY, wait_for

pytest.importorskip("ray")

LOOPBACK_ONLY = {
    # Off, Ray takes 127.0.0.1 as its address; on, it finds one by opening a socket towards a public server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@pytest.fixture
def cluster(monkeypatch):
    # Not under tmp_path: the path of a Unix socket must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, value in (LOOPBACK_ONLY | {"RAY_TMPDIR": folder}).items():
            monkeypatch.setenv(name, value)
        command = [sys.executable, "-P", Path(__file__).with_name("two_nodes.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=folder, **pipes) as process:
            yield process, process.stdout.readline().strip()


def test_a_cluster_that_loses_a_node_gives_the_same_scores(home, cluster):
    nodes, address = cluster
    assert address.startswith("127.0.0.1:")
    flag = home / "hold"
    study = {
        "envs": {"./my_env.py:Faulty": {"env_kwargs": {"fault": "wait", "flag": str(flag)}}},
        "steps": 60,
        "seeds": 2,
        "eval": {"episodes": 2, "every": 30},
        "base": TINY | {"measures": ["./my_env.py:weight_sum"]},
        "variants": {"stock": {}, "ours": {"algorithm": "A2CVariant", "engine": "torch", "bootstrap_steps": 2}},
    }
    (home / "study.yaml").write_text(json.dumps(study))
    local = Study.load(home / "study.yaml").run(home / "local", jobs=0, progress=False)

    flag.touch()
    script = "import sys, sb3_a2c_variants.study as s; s.Study.load('study.yaml').run('remote', ray=sys.argv[1])"
    with subprocess.Popen([sys.executable, "-P", "-c", script, address], cwd=home) as driver:
        try:
            wait_for(lambda: len(list(home.glob("hold-*"))) == 2)  # each node is in the middle of a run
            (home / "my_env.py").unlink()  # the nodes have only what was sent to them
            print(file=nodes.stdin, flush=True)
            assert nodes.stdout.readline() == "lost\n"
            flag.unlink()
            assert driver.wait(120) == 0
        finally:
            driver.kill()

    remote = Results(home / "remote")
    assert list(remote.runs["status"]) == ["done"] * 4
    assert remote.curves.drop(columns="seconds").equals(local.curves.drop(columns="seconds"))
    assert remote.cells == local.cells
    kept = [evaluate(folder, episodes=2, seed=evaluation_seed(seed)).mean for *_, seed, folder in remote.models.values]
    assert kept == list(remote.runs["final"])
