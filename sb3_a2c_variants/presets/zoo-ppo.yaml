description: RL Zoo 2.9's settings and budgets for stock PPO.
base: {algorithm: PPO}
envs:
  CartPole-v1:
    steps: 100_000
    n_envs: 8
    n_steps: 32
    batch_size: 256
    n_epochs: 20
    gamma: 0.98
    gae_lambda: 0.8
    learning_rate: lin_1e-3
    clip_range: lin_0.2
  Acrobot-v1: {steps: 1_000_000, n_envs: 16, normalize: true, n_steps: 256, n_epochs: 4, gae_lambda: 0.94}
  MountainCar-v0: {steps: 1_000_000, n_envs: 16, normalize: true, n_steps: 16, n_epochs: 4, gae_lambda: 0.98}
  Pendulum-v1: {steps: 100_000, n_envs: 4, n_steps: 1024, gamma: 0.9, learning_rate: 1e-3, use_sde: true, sde_sample_freq: 4}
  MountainCarContinuous-v0:
    steps: 20_000
    n_envs: 1
    normalize: true
    n_steps: 8
    batch_size: 256
    gamma: 0.9999
    gae_lambda: 0.9
    learning_rate: 7.77e-5
    clip_range: 0.1
    ent_coef: 0.00429
    vf_coef: 0.19
    max_grad_norm: 5
    use_sde: true
    policy_kwargs: {log_std_init: -3.29, ortho_init: false}
  LunarLander-v3: {steps: 1_000_000, n_envs: 16, n_steps: 1024, n_epochs: 4, gamma: 0.999, gae_lambda: 0.98, ent_coef: 0.01}
  HalfCheetah-v4: &cheetah
    steps: 1_000_000
    n_envs: 1
    normalize: true
    n_steps: 512
    n_epochs: 20
    gamma: 0.98
    gae_lambda: 0.92
    learning_rate: 2.0633e-5
    clip_range: 0.1
    ent_coef: 0.000401762
    vf_coef: 0.58096
    max_grad_norm: 0.8
    policy_kwargs: {log_std_init: -2, ortho_init: false, activation_fn: ReLU, net_arch: {pi: [256, 256], vf: [256, 256]}}
  HalfCheetah-v5: *cheetah
