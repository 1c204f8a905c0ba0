"""Environments: stepping them with checks, saving their state, compiling them, and adapting vector environments."""

from sb3_a2c_variants.envs.compiled import CompiledEnv, CompiledVecEnv, CompileError
from sb3_a2c_variants.envs.vector.adapter import VectorEnvAdapter, is_vector_env

__all__ = ["CompileError", "CompiledEnv", "CompiledVecEnv", "VectorEnvAdapter", "is_vector_env"]
