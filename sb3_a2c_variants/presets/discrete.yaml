description: A first try for A2CVariant on any environment with discrete actions, and vector or discrete observations.
base:
  n_envs: 10
  n_steps: 16
  normalize: true
  gamma: 0.995
  gae_lambda: 0.85
  learning_rate: lin_3e-3
  critic_learning_rate: lin_6e-3
  ent_coef: lin_0.06
  policy_kwargs:
    optimizer_class: Adam
    optimizer_kwargs: {betas: [0.5, 0.99]}
