"""
Environments that are written for one copy in plain Python, and stepped in compiled batches.

``env.py`` is what a user subclasses. ``source.py`` finds the code that its methods reach, ``compiler.py`` compiles that
into the loop of ``stepping.py``, and ``batch.py`` lays the copies out for it. ``vec_env.py`` is the face for SB3.
"""

from sb3_a2c_variants.envs.compiled.env import CompiledEnv
from sb3_a2c_variants.envs.compiled.source import CompileError
from sb3_a2c_variants.envs.compiled.vec_env import CompiledVecEnv

__all__ = ["CompileError", "CompiledEnv", "CompiledVecEnv"]
