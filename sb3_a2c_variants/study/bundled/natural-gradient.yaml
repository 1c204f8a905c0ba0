name: What each switch of `auto` adds
description: The preset `auto`, and the same with one switch turned off at a time.
envs:
  Battery: {env: ./a2c_real_units.py:Battery, steps: 50_000}
  Pendulum-v1: {steps: 50_000}
  Taxi-v4: {steps: 120_000}
seeds: 5
eval: {episodes: 20, every: 25_000}
base: {preset: auto}
variants:
  auto: {}
  RMSprop steps: {natural_gradient: false}
  no adaptive_kl: {adaptive_kl: false}
  no normalize_observations: {normalize_observations: false}
  no normalize_values: {normalize_values: false}
  no rescale_actions: {rescale_actions: false}
  no fan_in_init: {fan_in_init: false}
  no probability_floor: {probability_floor: 0}
  advantages by the batch: {normalize_advantage: true}
