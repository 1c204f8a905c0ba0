name: The n of n-step
description: How many real rewards should come before the critic? The rollout stays at 64 steps, so the batch does too.
envs: [CartPole-v1]
steps: 200_000
seeds: 10
eval: {episodes: 10, every: 20_000, deterministic: false}
base: {n_envs: 8, n_steps: 64, vectorize: gymnasium, learning_rate: 2e-3}
grid:
  bootstrap_steps: [1, 2, 4, 8, 16, 32]
