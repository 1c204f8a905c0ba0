"""Score a model on separate episodes, leaving its training exactly as it would have been."""

import math
import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.errors import Divergence
from sb3_a2c_variants.common.references import resolve, split
from sb3_a2c_variants.common.rules import key_in
from sb3_a2c_variants.presets.wrapper_statistics import read_statistics, write_statistics
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.folder import BUILT_IN_COLUMNS
from sb3_a2c_variants.study.run.faults import refuse_not_finite
from sb3_a2c_variants.study.run.models import build_envs
from sb3_a2c_variants.study.spec.run_setup import Setup, evaluation_seed

MAX_EVALUATION_ENVS = 16
MAX_EPISODE_STEPS = 100_000


def evaluate(model: Any, setup: Setup, seed: int) -> dict[str, float]:
    """The mean raw return as ``score``, and the study's own measures."""
    settings = setup.settings["eval"]
    episodes = settings["episodes"]
    with training_untouched(model), closing(evaluation_env(setup, seed)) as env:
        if env.has_attr("set_wrapper_statistics"):
            # Kept in the model, so that its file holds all that it takes to use it.
            model.wrapper_statistics = read_statistics(model.env, env.num_envs)
            write_statistics(env, model.wrapper_statistics)
        longest = max(MAX_EPISODE_STEPS, setup.settings.get("max_episode_steps", 0))
        actor = Actor(model, env, setup, max_calls=longest * math.ceil(episodes / env.num_envs))
        score, _ = evaluate_policy(actor, env, episodes, settings["deterministic"], warn=False)
        refuse_not_finite("reward", score)
        return {**measure(model, env, setup), "score": float(score)}  # type: ignore[arg-type]


def evaluation_env(setup: Setup, seed: int) -> VecEnv:
    """New environments each time: every evaluation of a run starts from the same states."""
    vectorize = setup.settings.get("vectorize", "dummy")
    count = min(setup.settings["eval"]["episodes"], MAX_EVALUATION_ENVS)
    vectorize = "dummy" if vectorize == "subprocess" else vectorize
    return build_envs(setup, evaluation_seed(seed), n_envs=count, vectorize=vectorize)


def measure(model: Any, env: VecEnv, setup: Setup) -> dict[str, float]:
    """Call each ``function(model, env)`` that the study names. It returns a number, or a dict of numbers."""
    values: dict[str, float] = {}
    for reference in setup.settings.get("measures", ()):
        found = resolve(reference, setup.root, key=key_in(setup.settings, "measures"))(model, env)
        for name, value in (found if isinstance(found, dict) else {split(reference)[1]: found}).items():
            if name in (*BUILT_IN_COLUMNS, *values):
                raise StudyError(f"{reference} measures {name!r}, which the curves already have. Rename it.")
            try:
                values[str(name)] = float(value)
            except (TypeError, ValueError) as error:
                raise StudyError(
                    f"{reference} must return a number or a dict of numbers, not {value!r:.80}."
                ) from error
    return values


@contextmanager
def training_untouched(model: Any) -> Iterator[None]:
    """Put back the global generators, and gSDE's noise, which lives in the action distribution."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    distribution = dict(vars(model.policy.action_dist))
    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
        try:
            yield
        finally:
            vars(model.policy.action_dist).update(distribution)
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class Actor:
    """The model as ``evaluate_policy`` sees it: with the training run's normalisation, masks and noise."""

    def __init__(self, model: Any, env: VecEnv, setup: Setup, max_calls: int) -> None:
        self.model = model
        self.env = env
        self.use_masking = setup.settings.get("use_masking", False)
        self.normalizer = model.get_vec_normalize_env()
        self.noise_period = model.sde_sample_freq if model.sde_sample_freq > 0 else model.n_steps
        self.calls = 0
        self.max_calls = max_calls

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> Any:
        if self.calls >= self.max_calls:
            raise StudyError(f"an evaluation episode ran past {MAX_EPISODE_STEPS:,} steps. Set max_episode_steps.")
        if self.model.use_sde and not deterministic and self.calls % self.noise_period == 0:
            self.model.policy.reset_noise(self.env.num_envs)
        self.calls += 1
        refuse_not_finite("observation", observation)
        if self.normalizer is not None:
            observation = self.normalizer.normalize_obs(observation)
        masks = {"action_masks": get_action_masks(self.env)} if self.use_masking else {}
        actions, state = self.model.predict(observation, state, episode_start, deterministic, **masks)
        if actions.dtype.kind == "f" and np.isnan(actions).any():
            raise Divergence("The policy's action is NaN.")
        return actions, state
