name: A2C against A3C
description: >-
  Eight environments throughout, stepped together or shared out among threads.
  More workers mean smaller batches, more updates and staler gradients.
envs: [CartPole-v1]
steps: 80_000
seeds: 10
eval: {episodes: 10, every: 10_000, deterministic: false}
base: {n_envs: 8}
variants:
  A2C: {}
  A2C, one environment: {n_envs: 1}
  A3C: {algorithm: A3C, grid: {n_workers: [1, 2, 4, 8]}}
