import json

import pytest

from sb3_a2c_variants.cli import main

pytest.importorskip("onnxruntime")
TOYS = "tests.runs.exporting.toys"


@pytest.fixture
def train(tmp_path, capfd):
    """Trains briefly, and returns the run's folder."""

    def train(observations="box", actions="box", env=f"{TOYS}:Toy", **settings):
        defaults = {"steps": 60, "eval": {"episodes": 1, "every": 1000}}
        if env.startswith(TOYS):
            defaults["env_kwargs"] = {"observations": observations, "actions": actions}
        options = [f"--{name}={json.dumps(value)}" for name, value in (defaults | settings).items()]
        assert main(["train", env, "--out", str(tmp_path / "run"), *options]) == 0, capfd.readouterr().err
        capfd.readouterr()
        return tmp_path / "run"

    return train


@pytest.fixture
def out(tmp_path):
    return tmp_path / "files" / "policy.onnx"
