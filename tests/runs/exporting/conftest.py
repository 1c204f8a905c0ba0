import pytest

from sb3_a2c_variants import runs

pytest.importorskip("onnxruntime")
TOYS = "tests.runs.exporting.toys"


def train(observations="box", actions="box", env=f"{TOYS}:Toy", **settings):
    defaults = {"steps": 60, "eval": {"episodes": 1, "every": 1000}, "progress": False}
    if env.startswith(TOYS):
        defaults["env_kwargs"] = {"observations": observations, "actions": actions}
    return runs.train(env, out="run", **defaults | settings)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "files" / "policy.onnx"
