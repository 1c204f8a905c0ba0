import json
import os
import subprocess
import sys

import numba
import numpy as np
from numba.experimental import jitclass

from tests.long_runs import ROOT, learned, small_model
from tests.toy_envs import diaries


def test_a_users_own_jitclass_compiles():
    @jitclass([("level", numba.float64)])
    class Tank:
        def __init__(self, level):
            self.level = level

    assert Tank(2.0).level == 2.0


def trained():
    settings = [{"actions": "box"}, {"observations": "discrete"}, {"actions": "multi_binary"}]
    models = [small_model(diaries(**each)).learn(30) for each in settings]
    return np.concatenate([learned(model) for model in models]).tolist()


def test_training_gives_the_same_when_numba_is_told_not_to_compile():
    code = f"from {__name__} import trained; print(trained())"
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    np.testing.assert_allclose(json.loads(run.stdout), trained(), atol=1e-4)
