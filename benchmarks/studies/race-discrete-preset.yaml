description: A candidate general preset for discrete actions. It did not beat the defaults, so it is not bundled.
base:
  n_envs: 16
  n_steps: 8
  normalize: {norm_obs: false}  # VecNormalize refuses observations that are not a Box
  normalize_advantage: true
  gae_lambda: 0.9
  learning_rate: lin_2e-3
  critic_learning_rate: lin_6e-3
  ent_coef: 0.01
