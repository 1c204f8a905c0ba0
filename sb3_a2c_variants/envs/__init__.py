"""Environments: stepping them with checks, saving their state, and adapting Gymnasium's vector environments."""

from sb3_a2c_variants.envs.vector.adapter import VectorEnvAdapter, is_vector_env

__all__ = ["VectorEnvAdapter", "is_vector_env"]
