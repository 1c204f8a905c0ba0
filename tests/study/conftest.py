import shutil
import time
from pathlib import Path

import pytest

from sb3_a2c_variants.study import Study

USER_CODE = Path(__file__).with_name("user_code.py")
TINY = {"algorithm": "A2C", "policy_kwargs": {"net_arch": [4]}}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A study's folder, with a user's environments in my_env.py."""
    shutil.copy(USER_CODE, tmp_path / "my_env.py")
    monkeypatch.syspath_prepend(tmp_path / "nothing")  # so that sys.path is put back
    return tmp_path


def tiny_study(home, env="Noisy", base=None, **fields):
    fields = {"steps": 40, "seeds": 2, "eval": {"episodes": 2, "every": 20}, "envs": f"./my_env.py:{env}"} | fields
    return Study(base=TINY | (base or {}), root=home, **fields)


def run_here(study, home, **options):
    return study.run(home / "out", jobs=0, progress=False, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found
