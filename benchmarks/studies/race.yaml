name: The race to a fixed score
description: How long does each take to train to the goal? Run it with `python -m benchmarks.race`.
envs:
  CartPole-v1: {stop_at: threshold, eval: {every: 2_000}}
  MountainCarContinuous-v0: {stop_at: threshold, eval: {every: 1_000}}
  Acrobot-v1: {stop_at: threshold, eval: {every: 2_000}}
  Pendulum-v1: {stop_at: -200, eval: {every: 10_000}}
  LunarLander-v3: {stop_at: threshold, eval: {every: 20_000}}
  HalfCheetah-v5: {stop_at: 2_000, eval: {every: 20_000}, seeds: [100, 101, 102, 103, 104]}
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109]
variants:
  stock A2C: {preset: zoo-a2c, algorithm: A2C}
  PPO: {preset: zoo-ppo}
  A2CVariant: {preset: zoo-a2c}
  A2CVariant, fast: {preset: fast}
  A2CVariant, fast, envpool: {preset: fast, vectorize: envpool}
