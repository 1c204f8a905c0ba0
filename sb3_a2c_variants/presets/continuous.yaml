description: A first try for A2CVariant on any environment with continuous actions and vector observations.
base:
  n_envs: 8
  n_steps: 8
  normalize: true
  gamma: 0.98
  gae_lambda: 0.9
  learning_rate: lin_1.5e-3
  critic_learning_rate: lin_4e-3
  vf_coef: 1.0
  policy_kwargs:
    log_std_init: -0.5
    activation_fn: ReLU
    optimizer_class: Adam
    optimizer_kwargs: {betas: [0.2, 0.99]}
