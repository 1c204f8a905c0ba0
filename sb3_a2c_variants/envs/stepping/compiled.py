"""``CompiledVecEnv``'s step and reset. It makes its own checks, and new arrays at each step."""

from functools import partial

from sb3_a2c_variants.common.spaces import Observations
from sb3_a2c_variants.envs.checks import Locate
from sb3_a2c_variants.envs.compiled import CompiledVecEnv


class CompiledShortcut:
    def __init__(self, env: CompiledVecEnv, locate: Locate) -> None:
        self.env, self.step = env, partial(env.step_located, locate=locate)

    def reset(self) -> Observations:
        return self.env.reset()
