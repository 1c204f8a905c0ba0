"""An engine evaluates a policy and differentiates it: with compiled kernels where it can, and else with torch."""

from sb3_a2c_variants.engines.base import Engine
from sb3_a2c_variants.engines.selector import EngineSelector

__all__ = ["Engine", "EngineSelector"]
