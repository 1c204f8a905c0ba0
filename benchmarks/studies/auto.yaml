name: auto against PPO, both untuned
description: The first six environments had a say in auto's settings, on other seeds. The rest were run only afterwards.
envs:
  LunarLander-v3: {}
  Pendulum-v1: {}
  MountainCarContinuous-v0: {}
  Taxi-v4: {}
  Hopper-v5: {}
  HalfCheetah-v5: {}
  Scheduling: {env: "sb3_a2c_variants.study.bundled.a2c_real_units:Scheduling", eval: {episodes: 20}}
  Battery: {env: "sb3_a2c_variants.study.bundled.a2c_real_units:Battery", eval: {episodes: 20}}
  Reactor: {env: "sb3_a2c_variants.study.bundled.a2c_real_units:Reactor", eval: {episodes: 20}}
  DoorKey: {env: "sb3_a2c_variants.study.bundled.a2c_real_units:DoorKey"}
  Acrobot-v1: {}
  FrozenLake-v1: {eval: {episodes: 50}}
  BipedalWalker-v3: {}
  Walker2d-v5: {}
  Swimmer-v5: {}
steps: 200_000
seeds: [100, 101, 102, 103, 104]
eval: {every: 20_000, episodes: 10}
variants:
  PPO:
    algorithm: PPO
    n_envs: 8
    n_steps: 256
    normalize: true
    # SB3's own Adam, in torch's faster kernel.
    policy_kwargs: {optimizer_kwargs: {eps: 1e-5, fused: true}}
    # The other Boxes are -1 to 1 already.
    envs:
      Pendulum-v1: {wrappers: [{RescaleAction: {min_action: -1.0, max_action: 1.0}}]}
      Battery: {wrappers: [{RescaleAction: {min_action: -1.0, max_action: 1.0}}]}
      Reactor: {wrappers: [{RescaleAction: {min_action: -1.0, max_action: 1.0}}]}
  auto: {preset: auto}
