"""Gymnasium vector environments as SB3 ``VecEnv``s."""

from sb3_a2c_variants.envs.vector import VectorEnvAdapter, is_vector_env

__all__ = ["VectorEnvAdapter", "is_vector_env"]
