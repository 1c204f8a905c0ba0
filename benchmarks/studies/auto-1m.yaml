name: auto at a million steps
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Swimmer-v5, InvertedDoublePendulum-v5, Reacher-v5, Ant-v5]
steps: 1_000_000
seeds: [100]
eval: {every: 250_000, episodes: 10}
variants:
  auto: {preset: auto}
