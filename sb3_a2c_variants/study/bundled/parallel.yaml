name: Parallel environments at a fixed batch size
description: >-
  Every update has 128 steps and 4-step targets. Does taking them from more environments decorrelate the data,
  and does that help? A variance of 1 is that of independent samples.
envs: [CartPole-v1]
steps: 80_000
seeds: 10
eval: {episodes: 10, every: 16_000, deterministic: false}
base:
  bootstrap_steps: 4
  learning_rate: 2e-3
  measures: [./a2c_measures.py:batch_correlation]
variants:
  1 x 128 steps: {n_envs: 1, n_steps: 128}
  4 x 32 steps: {n_envs: 4, n_steps: 32}
  16 x 8 steps: {n_envs: 16, n_steps: 8}
