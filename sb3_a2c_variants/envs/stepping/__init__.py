"""Stepping a user's ``VecEnv`` with checks, and without the deep copies that SB3 makes at every step."""

from sb3_a2c_variants.envs.stepping.stepper import Stepper

__all__ = ["Stepper"]
