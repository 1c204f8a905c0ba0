description: Settings for A2CVariant, tuned to reach the goal of each environment soon and to hold it.
envs:
  CartPole-v1:
    steps: 60_000
    n_envs: 16
    n_steps: 8
    normalize: true
    normalize_advantage: true
    gae_lambda: 0.95
    learning_rate: lin_2e-3
    critic_learning_rate: lin_8e-3
    vf_coef: 1.5
    max_grad_norm: 0.1
    policy_kwargs: {net_arch: [32, 32]}
  Acrobot-v1:
    steps: 40_000
    n_envs: 24
    normalize: {norm_obs: false}
    normalize_advantage: true
    gamma: 0.985
    gae_lambda: 0.8
    learning_rate: lin_1.3e-3
    critic_learning_rate: lin_4e-3
    ent_coef: 0.01
    vf_coef: 0.15
    max_grad_norm: 0.2
  Pendulum-v1:
    steps: 100_000
    n_envs: 8
    n_steps: 2
    normalize: true
    gamma: 0.96
    gae_lambda: 0.8
    learning_rate: lin_1.8e-3
    critic_learning_rate: lin_2.2e-3
    ent_coef: 0.001
    vf_coef: 1.2
    use_sde: true
    policy_kwargs:
      log_std_init: -0.8
      activation_fn: ReLU
      optimizer_class: Adam
      optimizer_kwargs: {betas: [0.1, 0.99]}
  MountainCarContinuous-v0:
    steps: 20_000
    n_envs: 9
    n_steps: 3
    normalize: {norm_reward: false}
    normalize_advantage: true
    gamma: 0.994
    gae_lambda: 0.9
    learning_rate: lin_1.4e-3
    critic_learning_rate: lin_9e-3
    ent_coef: 0.005
    vf_coef: 1.0
    max_grad_norm: 0.3
    use_sde: true
    policy_kwargs:
      log_std_init: 0.2
      ortho_init: false
      optimizer_class: Adam
      optimizer_kwargs: {betas: [0.2, 0.99]}
  LunarLander-v3:
    steps: 400_000
    n_envs: 8
    n_steps: 64
    normalize: true
    normalize_advantage: true
    gamma: 0.999
    gae_lambda: 0.98
    learning_rate: lin_4e-3
    ent_coef: 0.01
    policy_kwargs:
      activation_fn: ReLU
      optimizer_class: Adam
      optimizer_kwargs: {betas: [0.5, 0.99]}
  HalfCheetah-v5:
    steps: 100_000
    n_envs: 12
    n_steps: 8
    normalize: true
    normalize_advantage: true
    gamma: 0.98
    gae_lambda: 0.9
    learning_rate: lin_4e-4
    critic_learning_rate: lin_2.7e-3
    max_grad_norm: 1.0
    policy_kwargs:
      log_std_init: -2
      optimizer_class: Adam
      optimizer_kwargs: {betas: [0.6, 0.99]}
