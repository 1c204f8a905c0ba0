"""The base of the built-in ports of Gymnasium's environments."""

from typing import Any, ClassVar

import gymnasium as gym

from sb3_a2c_variants.envs.compiled.env import CompiledEnv


class Port(CompiledEnv):
    """
    It takes its spaces and parameters from the original, under the same names, and has the original draw it.

    It draws the same random numbers in the same order, so one seed gives the same episodes.
    """

    parameters: ClassVar[tuple[str, ...]] = ()

    def __init__(self, original: gym.Env) -> None:
        self.original: Any = original
        for name in ("observation_space", "action_space", "metadata", "render_mode", *self.parameters):
            setattr(self, name, getattr(original, name))

    def render(self) -> Any:
        for name in self.parameters:
            setattr(self.original, name, getattr(self, name))
        vars(self.original).update(self._shown())
        return self.original.render()

    def close(self) -> None:
        self.original.close()

    def _shown(self) -> dict[str, Any]:
        """The attributes from which the original draws."""
        return {"state": self.state.copy()}
