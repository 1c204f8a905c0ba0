name: The race on stock's settings, with more seeds
description: Does A2CVariant need as many steps as stock A2C to reach the goal?
envs:
  CartPole-v1: {stop_at: threshold, eval: {every: 2_000}}
  MountainCarContinuous-v0: {stop_at: threshold, eval: {every: 1_000}}
  Acrobot-v1: {stop_at: threshold, eval: {every: 2_000}}
seeds: 50
base: {preset: zoo-a2c}
variants:
  stock A2C: {algorithm: A2C}
  A2CVariant: {}
