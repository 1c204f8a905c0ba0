name: General presets on environments that they were not tuned on
description: With the same number of steps, do they score better than stock's default settings?
envs:
  FrozenLake-v1: {eval: {episodes: 200}}
  FrozenLake8x8-v1: {eval: {episodes: 200}}
  Blackjack-v1: {wrappers: [FlattenObservation], eval: {episodes: 5_000}}
  CliffWalking-v1: {max_episode_steps: 200}
  MountainCar-v0:
  InvertedPendulum-v5: &mujoco {steps: 100_000, seeds: 5}
  InvertedDoublePendulum-v5: *mujoco
  Reacher-v5: *mujoco
  Hopper-v5: *mujoco
steps: 300_000
seeds: 10
eval: {episodes: 20, every: 1_000_000}
variants:
  defaults: {}
  preset:
    preset: discrete
    envs:
      InvertedPendulum-v5: &continuous {preset: continuous}
      InvertedDoublePendulum-v5: *continuous
      Reacher-v5: *continuous
      Hopper-v5: *continuous
