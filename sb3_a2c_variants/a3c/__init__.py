"""Asynchronous advantage actor-critic, around the collector, objective and engines of ``A2CVariant``."""

from sb3_a2c_variants.a3c.algorithm import A3C

__all__ = ["A3C"]
