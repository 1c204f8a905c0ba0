name: A2C variants on CartPole
description: Stock A2C beside the same algorithm on our engine, three of our switches, and A3C.
envs: [CartPole-v1]
steps: 100_000
seeds: 10
eval: {episodes: 5, every: 10_000, deterministic: false}
base: {n_envs: 8, vectorize: compiled}
variants:
  stock A2C: {algorithm: A2C}
  A2CVariant: {}
  one-step: {bootstrap_steps: 1}
  no stop-gradient: {stop_gradient: false}
  no baseline: {baseline: false}
  A3C: {algorithm: A3C, n_workers: 2}
