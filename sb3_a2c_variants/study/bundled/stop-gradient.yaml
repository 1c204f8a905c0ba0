name: The stop-gradient on a control task
description: Should the critic's loss also be differentiated through the value inside its target?
envs: [CartPole-v1]
steps: 200_000
seeds: 10
eval: {episodes: 10, every: 20_000, deterministic: false}
base: {n_envs: 8, n_steps: 16, vectorize: gymnasium}
variants:
  16-step: {}
  16-step, no stop-gradient: {stop_gradient: false}
  one-step: {bootstrap_steps: 1}
  one-step, no stop-gradient: {bootstrap_steps: 1, stop_gradient: false}
