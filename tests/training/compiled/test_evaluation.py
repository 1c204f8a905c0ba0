"""Episodes in compiled code are those that ``predict`` plays."""

import numpy as np
import pytest
import torch as th

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.common.errors import Divergence
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.run import episodes
from tests.envs.compiled.simulators import Dials, Shop, compiled, plain

AUTO = {"normalize_observations": True, "normalize_values": True, "rescale_actions": True}


def returns(model, env, deterministic=True):
    th.manual_seed(0)
    return episodes.play(episodes.Actor(model, None, deterministic), env, {}, episodes=7, seed=5)


@pytest.mark.parametrize(
    ("env", "settings"), [(Shop, {"use_masking": True}), (Dials, {}), ("CartPole-v1", {}), ("Pendulum-v1", AUTO)]
)
def test_the_returns_are_those_of_the_step_by_step_loop(env, settings, monkeypatch):
    model = A2CVariant("MlpPolicy", compiled(env), seed=0, **settings).learn(300)
    expected = [returns(model, plain(env), deterministic) for deterministic in (True, False)]
    monkeypatch.setattr(episodes, "_one_each", None)
    found = [returns(model, compiled(env), deterministic) for deterministic in (True, False)]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_faults_are_reported_as_by_that_loop(monkeypatch):
    model, endless = A2CVariant("MlpPolicy", compiled(Dials), seed=0), compiled(Dials)
    with pytest.raises(RuntimeError, match="nobody works for that"):
        returns(model, compiled(Dials, pay=-1.0))
    monkeypatch.setattr(episodes, "MAX_EPISODE_STEPS", 120)
    endless.set_attr("max_episode_steps", None)
    with pytest.raises(StudyError, match="ran past 120 steps"):
        returns(model, endless)
    model.policy.action_net.bias.data[0] = np.nan
    with pytest.raises(Divergence):
        returns(model, compiled(Dials))
