name: GAE's lambda
description: From one-step TD (0) to the whole 64-step rollout (1).
envs: [CartPole-v1]
steps: 200_000
seeds: 10
eval: {episodes: 10, every: 20_000, deterministic: false}
base: {n_envs: 8, n_steps: 64, vectorize: gymnasium, learning_rate: 2e-3}
grid:
  gae_lambda: [1, 0.95, 0.9, 0.8, 0.5, 0]
