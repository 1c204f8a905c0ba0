description: One setting for any environment, in any units. It looks at the spaces alone.
base:
  n_envs: 8
  rollout_size: 256
  gae_lambda: 0.95
  normalize_advantage: true
  normalize_values: true
  rescale_actions: true
  when:
    always:
      natural_gradient: true
      normalize_observations: true
    many_envs:
      n_steps: 4
    images:
      policy: CnnPolicy
      natural_gradient: false
    dict_observations:
      policy: MultiInputPolicy
    normalized_observations:
      normalize_observations: false
