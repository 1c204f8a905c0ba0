name: The stop-gradient on A-split
description: >-
  Sutton and Barto's example 11.2. The true values of A, B and C are 1/2, 1 and 0.
  Actions do nothing here, so the scores are equal. Look at the critic's values: with the stop-gradient they are true.
  Without it, B and C are pulled towards A, because that makes A's error smaller.
envs:
  A-split: {env: ./a2c_tasks.py:ASplit}
steps: 20_000
seeds: 30
keep_models: false
eval: {every: 2_000}
base:
  n_envs: 8
  gamma: 1
  bootstrap_steps: 1
  learning_rate: linear(7e-4, 0)
  measures: [./a2c_measures.py:state_values]
variants:
  stop-gradient: {}
  no stop-gradient: {stop_gradient: false}
