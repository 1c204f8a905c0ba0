name: The stop-gradient on control tasks
description: Should the critic's loss also be differentiated through the value inside its target?
envs:
  CartPole-v1: {score_range: [0, 500]}
  Acrobot-v1: {score_range: [-500, -80]}
  FrozenLake-v1: {score_range: [0, 0.74]}
steps: 64_000
seeds: 30
keep_models: false
eval: {episodes: 8, every: 16_000, deterministic: false}
base: {n_envs: 8, n_steps: 16, vectorize: compiled}
variants:
  16-step: {}
  16-step, no stop-gradient: {stop_gradient: false}
  one-step: {bootstrap_steps: 1}
  one-step, no stop-gradient: {bootstrap_steps: 1, stop_gradient: false}
