"""The work behind ``model.predict``."""

from typing import Any

import numpy as np
import torch as th

from sb3_a2c_variants.common.spaces import as_batch, checked_masks, choice_bounds, count_rows
from sb3_a2c_variants.training.learner import Learner


class Predictor:
    """It remembers what its last call returned, which is no part of a run."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._last_state: Any = None
        self._noise_drawn_at = 0

    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, masks: Any, n_envs: int
    ) -> tuple[np.ndarray, Any]:
        settings, engine = self._learner.settings, self._learner.engines.current()
        policy = engine.policy
        observations, was_batch = as_batch(observation, policy.observation_space)
        if masks is not None:
            masks = checked_masks(masks, choice_bounds(policy.action_space), count_rows(observations))
            # sb3-contrib's evaluation with masks never hands back the state, but does say that episodes go on.
            if state is None and episode_start is not None and not np.all(episode_start):
                state = self._last_state
        elif settings.use_masking and episode_start is not None:  # This is how SB3's evaluate_policy() calls.
            raise ValueError(
                "The model was trained with action masks, and is being evaluated without them. Pass action_masks to "
                "predict(), as the evaluate_policy and MaskableEvalCallback in sb3_contrib.common.maskable do. "
                "To go without masks on purpose, set model.use_masking = False."
            )
        if settings.use_sde and not deterministic and self._noise_drawn_at != self._learner.n_updates:
            with th.no_grad():  # Stock leaves the policy with fresh noise after each rollout.
                policy.reset_noise(n_envs)
            self._noise_drawn_at = self._learner.n_updates
        actions, self._last_state = engine.predict(observations, state, episode_start, deterministic, masks)
        return (actions if was_batch else actions[0, ...]), self._last_state
