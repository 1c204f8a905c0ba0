description: RL Zoo 2.9's settings and budgets for A2C. They name no algorithm, so A2CVariant, A3C and stock A2C can all use them.
envs:
  CartPole-v1: {steps: 500_000, n_envs: 8}
  Acrobot-v1: {steps: 500_000, n_envs: 16, normalize: true}
  MountainCar-v0: {steps: 1_000_000, n_envs: 16, normalize: true}
  Pendulum-v1:
    steps: 1_000_000
    n_envs: 8
    normalize: true
    n_steps: 8
    gamma: 0.9
    gae_lambda: 0.9
    vf_coef: 0.4
    learning_rate: lin_7e-4
    use_sde: true
    policy_kwargs: {log_std_init: -2, ortho_init: false}
  MountainCarContinuous-v0:
    steps: 100_000
    n_envs: 4
    normalize: true
    n_steps: 100
    use_sde: true
    sde_sample_freq: 16
    policy_kwargs: {log_std_init: 0.0, ortho_init: false}
  LunarLander-v3: {steps: 200_000, n_envs: 8, gamma: 0.995, learning_rate: lin_8.3e-4, ent_coef: 1e-5}
  HalfCheetah-v4: &cheetah {steps: 1_000_000, n_envs: 1, normalize: true}
  HalfCheetah-v5: *cheetah
