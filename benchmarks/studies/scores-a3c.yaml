# Run it in the folder of scores.yaml, and stock's runs are shared.
name: A3C's scores on RL Zoo's A2C settings
description: The Zoo's environments are shared out among four threads.
envs: [CartPole-v1, Acrobot-v1, Pendulum-v1]
seeds: 10
base: {preset: zoo-a2c}
variants:
  stock: {algorithm: A2C}
  A3C: {algorithm: A3C, n_workers: 4}
