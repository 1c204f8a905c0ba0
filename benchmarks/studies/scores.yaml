# scores.csv holds the rows of tables/scores.csv that are finished, without the probabilities.
name: Scores on RL Zoo's A2C settings
description: With the same settings and budgets, does A2CVariant score as well as stock A2C?
envs:
  CartPole-v1:
  Acrobot-v1:
  MountainCarContinuous-v0:
  LunarLander-v3:
  Pendulum-v1:
  MountainCar-v0:
  HalfCheetah-v5: {seeds: [100, 101, 102, 103, 104], eval: {every: 20_000}}  # as in race.yaml
seeds: 10
base: {preset: zoo-a2c}
variants:
  stock: {algorithm: A2C}
  A2CVariant: {}
