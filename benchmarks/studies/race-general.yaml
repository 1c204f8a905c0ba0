name: The general presets on environments that they were not tuned on
description: With the same number of steps, do they score better than stock's default settings?
envs: [FrozenLake-v1, Taxi-v4, MountainCar-v0, InvertedPendulum-v5, Reacher-v5]
steps: 100_000
seeds: 5
eval: {episodes: 20, every: 100_000}
variants:
  defaults: {}
  preset:
    envs:
      FrozenLake-v1: {preset: discrete}
      Taxi-v4: {preset: discrete}
      MountainCar-v0: {preset: discrete}
      InvertedPendulum-v5: {preset: continuous}
      Reacher-v5: {preset: continuous}
