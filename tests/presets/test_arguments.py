"""From presets and settings to the arguments of a constructor and of an environment."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.presets import load_preset
from sb3_a2c_variants.presets.environments import make_envs
from sb3_a2c_variants.presets.wrapper_statistics import read_statistics, write_statistics


def test_a_preset_builds_on_another_beside_it(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "inner.yaml").write_text("base: {preset: zoo-a2c, n_envs: 2, gamma: 0.5}")
    (tmp_path / "more" / "outer.yaml").write_text("base: {preset: inner.yaml, gamma: 0.9}")
    expected = {"steps": 500_000, "n_envs": 2, "normalize": True, "gamma": 0.9}
    assert load_preset("more/outer.yaml", "Acrobot-v1", tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base:\n  preset: mine.yaml", "in a circle"),
        ("base:\n  env: A-v0", "a preset cannot choose"),
        ("\nbase: 3", ""),
    ],
)
def test_a_preset_that_cannot_be_followed_is_refused(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(SettingsError, match=f"line 2: .*{message}"):
        load_preset(tmp_path / "mine.yaml")


class Centred(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen = {"total": np.zeros(4, np.float32), "count": 0}

    def observation(self, observation):
        self.seen["total"] += observation
        self.seen["count"] += 1
        return observation - self.seen["total"] / self.seen["count"]


def test_a_users_own_wrapper_hands_on_copies_of_its_statistics():
    trained, fresh = (make_envs(lambda: gym.make("CartPole-v1"), {"wrappers": [Centred]}, 0) for _ in range(2))
    for _ in range(3):
        trained.reset()
    write_statistics(fresh, read_statistics(trained, 1))
    np.testing.assert_array_equal(fresh.get_attr("seen")[0]["total"], trained.get_attr("seen")[0]["total"])
    fresh.reset()
    assert (trained.get_attr("seen")[0]["count"], fresh.get_attr("seen")[0]["count"]) == (3, 4)


def test_a_plain_wrapper_hands_on_its_statistics_too():
    class Plain(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.running_mean = 0.0

    trained, fresh = (make_envs(lambda: gym.make("CartPole-v1"), {"wrappers": [Plain]}, 0) for _ in range(2))
    trained.env_method("set_wrapper_attr", "running_mean", 3.0)
    write_statistics(fresh, read_statistics(trained, 1))
    assert fresh.get_attr("running_mean") == [3.0]


def test_a_presets_extension_may_be_in_capitals(tmp_path):
    (tmp_path / "MINE.YAML").write_text("base: {gamma: 0.5}")
    assert load_preset(tmp_path / "MINE.YAML") == {"gamma": 0.5}
