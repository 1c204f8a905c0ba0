name: The n of n-step
description: How many real rewards should come before the critic? The rollout stays at 64 steps, so the batch does too.
envs:
  CartPole-v1: {score_range: [0, 500]}
  Acrobot-v1: {score_range: [-500, -80]}
  FrozenLake-v1: {score_range: [0, 0.74]}
steps: 80_000
seeds: 30
keep_models: false
eval: {episodes: 8, every: 20_000, deterministic: false}
base: {n_envs: 8, n_steps: 64, vectorize: compiled, learning_rate: 2e-3}
grid:
  bootstrap_steps: [1, 2, 4, 16, 64]
