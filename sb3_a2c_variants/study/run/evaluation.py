"""Score a model on separate episodes, leaving its training exactly as it would have been."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common import random_streams
from sb3_a2c_variants.common.references import resolve, split
from sb3_a2c_variants.common.rules import key_in
from sb3_a2c_variants.presets.settings import Settings
from sb3_a2c_variants.presets.wrapper_statistics import for_saving, read_statistics, write_statistics
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.folder import BUILT_IN_COLUMNS
from sb3_a2c_variants.study.run.episodes import Actor, play
from sb3_a2c_variants.study.run.models import build_envs
from sb3_a2c_variants.study.spec.run_setup import Setup, evaluation_seed

MAX_EVALUATION_ENVS = 16


def evaluate(model: Any, setup: Setup, seed: int) -> dict[str, float]:
    """The mean raw return as ``score``, and the study's own measures."""
    settings = setup.settings["eval"]
    with training_untouched(model), closing(evaluation_env(setup, seed)) as env:
        if env.has_attr("set_wrapper_statistics"):
            # Kept in the model, so that its file holds all that it takes to use it.
            model.wrapper_statistics = for_saving(read_statistics(model.env, MAX_EVALUATION_ENVS), env)
            write_statistics(env, model.wrapper_statistics.trained)
        actor = Actor(model, model.get_vec_normalize_env(), settings["deterministic"])
        returns = play(actor, env, setup.settings, settings["episodes"], evaluation_seed(seed))
        return {**measure(model, env, setup), "score": float(np.mean(returns))}


def evaluation_env(setup: Setup, seed: int) -> VecEnv:
    """New environments each time: every evaluation of a run starts from the same states."""
    count = envs_for(setup.settings["eval"]["episodes"])
    return build_envs(setup, evaluation_seed(seed), n_envs=count, vectorize=in_one_process(setup.settings))


def envs_for(episodes: int) -> int:
    """How many environments to play side by side, so that the last batch of episodes is about full."""
    return math.ceil(episodes / math.ceil(episodes / MAX_EVALUATION_ENVS))


def in_one_process(settings: Settings) -> str | None:
    """The ``vectorize`` of an evaluation."""
    vectorize = settings.get("vectorize")
    return "dummy" if vectorize == "subprocess" else vectorize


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
    distribution = dict(vars(model.policy.action_dist))
    with random_streams.kept(model.device):
        try:
            yield
        finally:
            vars(model.policy.action_dist).update(distribution)
