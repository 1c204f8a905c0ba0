description: A first try for A2CVariant on any environment with discrete actions.
base:
  n_envs: 16
  n_steps: 8
  normalize: {norm_obs: false}  # VecNormalize refuses observations that are not a Box
  normalize_advantage: true
  gae_lambda: 0.9
  learning_rate: lin_2e-3
  critic_learning_rate: lin_6e-3
  ent_coef: 0.01
