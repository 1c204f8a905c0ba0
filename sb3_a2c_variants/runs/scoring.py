"""Score saved models and rules on the same episodes."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, overload

import numpy as np

from sb3_a2c_variants.common import random_streams
from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.runs.rules import Rule, names_rule
from sb3_a2c_variants.runs.saved import SavedRun, open_run
from sb3_a2c_variants.runs.stage import FIRST_SEED, Stage, check_episodes, stage_for
from sb3_a2c_variants.study.report.differences import flatten
from sb3_a2c_variants.study.report.statistics import Estimate, mean_interval
from sb3_a2c_variants.study.run.episodes import play
from sb3_a2c_variants.study.run.evaluation import envs_for, in_one_process
from sb3_a2c_variants.study.run.inputs import digest_of
from sb3_a2c_variants.study.spec.settings import show, stored
from sb3_a2c_variants.study.spec.sources import local_files

RunOrRule = str | os.PathLike[str] | Callable[..., Any]


@dataclass(frozen=True)
class Score:
    """What :func:`evaluate` found for one run or rule.

    :param name: The run's path, or the rule's name.
    :param mean: The mean raw return.
    :param low: With ``high``, Student's 95% interval for that mean. They are NaN for fewer than five episodes.
    :param seed: That of the first episode.
    :param returns: Each episode's, in the order of their seeds.
    :param difference: The mean gain over the first run in the same episodes, as ``(value, low, high)``.
    """

    name: str
    mean: float
    low: float
    high: float
    seed: int
    returns: list[float] = field(repr=False)
    difference: Estimate | None = None


@overload
def evaluate(runs: list[Any] | tuple[Any, ...], **options: Any) -> list[Score]: ...
@overload
def evaluate(runs: RunOrRule, **options: Any) -> Score: ...
def evaluate(
    runs: Any,
    *,
    episodes: int = 50,
    seed: int = FIRST_SEED,
    deterministic: bool = True,
    best: bool = False,
    env: str | None = None,
    **settings: Any,
) -> Score | list[Score]:
    """Score a run, or each of a list on the same episodes. The other arguments are those of :func:`open_run`.

    :param runs: Each is a run's path, or a rule: a function from one observation to an action, or its name, such as
        ``"./rules.py:base_stock"``. A rule plays the runs' environment without their wrappers and frame stack.
    :param episodes: How many to play.
    :param seed: Episode ``i`` starts with ``reset(seed=seed + i)``.
    :param deterministic: Take the likeliest actions. ``False`` samples them.
    """
    check_episodes(episodes, seed)
    given = list(runs) if isinstance(runs, list | tuple) else [runs]
    # Rules first: importing one unloads the user's code that was in use before it.
    rules = {place: Rule(run) for place, run in enumerate(given) if names_rule(run)}
    saved = {
        place: open_run(run, best=best, env=env, **settings) for place, run in enumerate(given) if place not in rules
    }
    if not saved and env is None:
        raise SettingsError("name a run. A rule alone needs an environment, with --env.")
    stages = [run.stage for run in saved.values()]
    _refuse_other_episodes({str(given[place]): run.stage for place, run in saved.items()})
    bare = stages[0].without("wrappers", "frame_stack") if stages else stage_for(None, env, settings)

    # Batched environments draw other episodes than single ones.
    kinds = {in_one_process(stage.settings) for stage in (bare, *stages)}
    vectorize = kinds.pop() if len(kinds) == 1 else "dummy"

    def returns_of(player: SavedRun | Rule) -> list[float]:
        if isinstance(player, Rule):
            with random_streams.kept(), bare.environments(1, seed, vectorize=vectorize) as envs:
                return play(player, envs, bare.settings, episodes, seed)
        playing = partial(player.play, episodes, seed, deterministic, vectorize=vectorize)
        # Side by side, episodes that share a generator would each get other draws for each player.
        if len(given) > 1:
            return playing(n_envs=1)
        returns, copies = playing(), envs_for(episodes)
        # Copies of an environment that ignores its seed may all have played one episode.
        is_suspect = vectorize in (None, "dummy") and copies > 1 and len(set(returns[:copies])) == 1
        return playing(n_envs=1) if is_suspect else returns

    scores: list[Score] = []
    for place, run in enumerate(given):
        returns = returns_of(rules.get(place) or saved[place])
        gain = mean_interval(np.subtract(returns, scores[0].returns)) if scores else None
        name = rules[place].name if place in rules else os.fspath(run)
        scores.append(Score(name, *mean_interval(returns), seed, returns, gain))
    return scores if isinstance(runs, list | tuple) else scores[0]


def _refuse_other_episodes(stages: dict[str, Stage]) -> None:
    tasks = {name: _task(stage) for name, stage in stages.items()}
    names: Sequence[str] = list(tasks)
    for name in names[1:]:
        first, other = tasks[names[0]], tasks[name]
        if key := next((key for key in first | other if first.get(key) != other.get(key)), None):
            head, dot, rest = key.partition(".")
            raise SettingsError(
                f"{names[0]} and {name} would not play the same episodes: {key} is {show(first.get(key, 'unset'))} "
                f"and {show(other.get(key, 'unset'))}. Choose one for both with --{head.replace('_', '-')}{dot}{rest}."
            )


def _task(stage: Stage) -> dict[str, Any]:
    settings = stored(stage.settings)
    task = {key: value for key, value in settings.items() if key in ("env_kwargs", "max_episode_steps") and value}
    # One file may be named by several paths, and two projects may each have a my_env.py.
    home, colon, name = settings["env"].rpartition(":")
    code = sorted(local_files([stage.settings["env"]], stage.setup.root).values())
    version = f" (code {digest_of(b''.join(code))[:8]})" if code else ""
    return {"env": os.path.basename(home).removesuffix(".py") + colon + name + version} | flatten(task)
