"""This fails when envpool changes what ``compat/envpool.py`` relies on."""

import numpy as np
import pytest

from sb3_a2c_variants.compat.envpool import reseeded


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_reseeded_pool_is_the_one_that_envpool_would_make():
    envpool = pytest.importorskip("envpool")
    settings = {"task_id": "CartPole-v1", "num_envs": 2, "render_mode": "rgb_array", "render_width": 32}
    ours, theirs = reseeded(envpool.make_gymnasium(**settings), 7), envpool.make_gymnasium(seed=7, **settings)
    np.testing.assert_equal(*([pool.reset()[0], pool.render()] for pool in (ours, theirs)))
