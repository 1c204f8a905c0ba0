"""What ``VecMonitor`` does to a step of the environments under it."""

from types import SimpleNamespace
from typing import Any

from stable_baselines3.common.vec_env import VecMonitor

from sb3_a2c_variants.common.spaces import Observations
from sb3_a2c_variants.envs.checks import Step


class MonitorShortcut:
    """SB3's own code, run on a stand-in that is handed the step. The layers below can then take their shortcuts."""

    def __init__(self, env: VecMonitor) -> None:
        self._env = env

    def step(self, step: Step) -> Step:
        stand_in: Any = SimpleNamespace(**vars(self._env))
        stand_in.venv = SimpleNamespace(step_wait=lambda: step)
        logged = VecMonitor.step_wait(stand_in)
        self._env.episode_count = stand_in.episode_count  # The arrays are changed in place.
        return logged

    def reset(self, observations: Observations) -> Observations:
        self._env.episode_returns[:] = self._env.episode_lengths[:] = 0
        return observations
