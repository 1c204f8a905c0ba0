name: General presets on environments that they were not tuned on
description: With the same number of steps, do they score better than stock's default settings?
envs: [FrozenLake-v1, Taxi-v4, MountainCar-v0, LunarLander-v3, InvertedPendulum-v5, Reacher-v5]
steps: 100_000
seeds: 5
eval: {episodes: 20, every: 100_000}
variants:
  defaults: {}
  preset:
    envs:
      FrozenLake-v1: {preset: ./race-discrete-preset.yaml}
      Taxi-v4: {preset: ./race-discrete-preset.yaml}
      MountainCar-v0: {preset: ./race-discrete-preset.yaml}
      LunarLander-v3: {preset: ./race-discrete-preset.yaml}
      InvertedPendulum-v5: {preset: continuous}
      Reacher-v5: {preset: continuous}
