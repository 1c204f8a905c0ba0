description: One setting for any environment, in any units. It looks at the spaces alone.
base:
  n_envs: 8
  rollout_size: 256
  gae_lambda: 0.95
  normalize_advantage: running
  normalize_values: true
  rescale_actions: true
  # A later case wins, and so does any setting that is given beside the preset.
  when:
    always:
      natural_gradient: true
      adaptive_kl: true
      normalize_observations: true
      fan_in_init: true
    continuous_actions:
      policy_kwargs: {log_std_init: auto}
    discrete_actions:
      probability_floor: linear(0.3, 0)
    images:
      policy: CnnPolicy
      natural_gradient: false
      fan_in_init: false
      use_rms_prop: false
      learning_rate: linear(5e-4, 0)
    dict_observations:
      policy: MultiInputPolicy
    normalized_observations:
      normalize_observations: false
