name: The fast preset at the end of its budget
description: Does a run that is not stopped at the goal still hold it?
envs:
  CartPole-v1:
  MountainCarContinuous-v0:
  Acrobot-v1:
  Pendulum-v1:
  LunarLander-v3:
  HalfCheetah-v5: {seeds: [100, 101, 102, 103, 104]}
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109]
eval: {every: 1_000_000}
base: {preset: fast}
