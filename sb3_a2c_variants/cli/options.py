"""Options that several commands share."""

import argparse
from collections.abc import Sequence
from typing import Any

from sb3_a2c_variants.common.documents import read_value
from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.rules import refuse_unknown_keys

RUN_HELP = """RUN is a folder from `train`, one run of a study (results/runs/NAME/seed-0), or a model's file with --env.
The environment is as in training. After RUN, these change it: --env-kwargs.NAME VALUE, --max-episode-steps N,
--wrappers LIST, --frame-stack N."""
_CHANGES = ("env_kwargs", "max_episode_steps", "wrappers", "frame_stack", "vectorize")


def add_run_options(parser: argparse.ArgumentParser, **positional: Any) -> None:
    """RUN, as ``options.run_path``, and what :func:`run_arguments` reads."""
    parser.set_defaults(settings_follow="RUN")
    positional.setdefault("help", "a run's folder, or a model's file")
    parser.add_argument("run_path", metavar="RUN", **positional)
    parser.add_argument("--best", action="store_true", help="the model of the best evaluation, not the last")
    parser.add_argument("--env", metavar="ENV", help="in place of the run's: a Gymnasium id or ./my_env.py:MyEnv")


def run_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords for ``open_run``."""
    settings = parse_settings(options.settings)
    refuse_unknown_keys((name.partition(".")[0] for name in settings), _CHANGES, "option")
    return {"best": options.best, "env": options.env, **settings}


def add_episode_options(parser: argparse.ArgumentParser, episodes: int) -> None:
    add = parser.add_argument
    add("--episodes", default=str(episodes), metavar="N", help="how many to play (%(default)s)")
    add("--seed", metavar="S", help="episode i starts with reset(seed=S + i) (10000)")
    add("--sampled", action="store_true", help="draw the actions from the policy, not its likeliest")


def episode_arguments(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: text for name in ("episodes", "seed") if (text := getattr(options, name)) is not None}
    return {name: read_value(text, f"--{name}") for name, text in given.items()} | {
        "deterministic": not options.sampled
    }


def parse_settings(words: Sequence[str]) -> dict[str, Any]:
    """``--n-steps 16 --gamma=0.9 --normalize --no-baseline`` as a mapping."""
    settings: dict[str, Any] = {}
    pending = list(words)
    while pending:
        option, equals, text = pending.pop(0).partition("=")
        if not option.startswith("--"):
            raise SettingsError(f"expected an option such as --n-steps, not {option!r}. Quote a value with spaces.")
        name = option.removeprefix("--").replace("-", "_")
        if equals or (pending and not pending[0].startswith("--")):
            value = read_value(text if equals else pending.pop(0), option)
        else:
            name, value = name.removeprefix("no_"), not name.startswith("no_")
        if name in settings:
            raise SettingsError(f"{option} is given twice.")
        settings[name] = value
    return settings
