name: From REINFORCE to A2C
description: >-
  What do a baseline, and then bootstrapping, do to the variance of the policy gradient and to learning?
  Every variant updates on one whole episode, so that only the estimator differs.
envs: [CartPole-v1]
steps: 100_000
seeds: 10
eval: {episodes: 16, every: 20_000, deterministic: false}
base:
  full_episodes: true
  critic_learning_rate: 5e-3
  measures: [./a2c_measures.py:gradient_variance]
variants:
  REINFORCE: {baseline: false}
  REINFORCE with baseline: {}
  20-step A2C: {bootstrap_steps: 20}
  one-step actor-critic: {bootstrap_steps: 1}
