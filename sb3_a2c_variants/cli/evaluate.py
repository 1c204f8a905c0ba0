"""Score saved models, and rules of your own, on the same episodes."""

import argparse
import json
import math
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from sb3_a2c_variants.cli.options import (
    RUN_HELP,
    add_episode_options,
    add_run_options,
    episode_arguments,
    run_arguments,
)

if TYPE_CHECKING:
    from sb3_a2c_variants.runs import Score

EPILOG = f"""{RUN_HELP}

A rule is a function from one observation to an action, named as ./rules.py:NAME.

examples:
  a2c-variants evaluate my-run --episodes 200 --json
  a2c-variants evaluate my-run --best --env-kwargs.demand 12
  a2c-variants evaluate ./rules.py:base_stock my-run other-run
  a2c-variants evaluate model.zip --env CartPole-v1"""

_MOST_RETURNS_SHOWN = 50


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, nargs="+", help="runs and rules; the others are compared with the first")
    add_episode_options(parser, episodes=50)
    parser.add_argument("--json", action="store_true", help="print an object, or for several runs a list of them")


def run(options: argparse.Namespace) -> int:
    arguments = run_arguments(options) | episode_arguments(options)
    with redirect_stdout(sys.stderr):  # What an environment prints must not get into the JSON.
        from sb3_a2c_variants.runs import evaluate

        scores = evaluate(list(options.run_path), **arguments)
    if options.json:
        objects = [_as_json(score) for score in scores]
        print(json.dumps(objects if len(objects) > 1 else objects[0]))
    else:
        _print_scores(scores, "sampled" if options.sampled else "greedy")
    return 0


def _as_json(score: "Score") -> dict[str, Any]:
    def estimate(*values: float) -> dict[str, float | None]:
        return {name: None if math.isnan(x) else x for name, x in zip(("mean", "low", "high"), values, strict=True)}

    difference = {} if score.difference is None else {"difference": estimate(*score.difference)}
    overall = estimate(score.mean, score.low, score.high)
    return {"name": score.name, **overall, **difference, "seed": score.seed, "returns": score.returns}


def _print_scores(scores: list["Score"], actions: str) -> None:
    from sb3_a2c_variants.study.report.tables import digits_for, number, with_interval

    digits = digits_for(max(abs(value) for score in scores for value in (score.mean, *score.returns)) / 10)
    rows = [["", "Mean return", "Lowest", "Highest", "Gain over the first" if len(scores) > 1 else ""]]
    for score in scores:
        mean = with_interval((score.mean, score.low, score.high), digits)
        gain = "" if score.difference is None else with_interval(score.difference, digits)
        rows.append([score.name, mean, number(min(score.returns), digits), number(max(score.returns), digits), gain])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("   ".join(map(str.ljust, row, widths)).rstrip())

    first = scores[0]
    intervals = "Too few for an interval." if math.isnan(first.low) else "In brackets, 95% intervals."
    print(f"\nEpisodes: {len(first.returns)}, from seed {first.seed}, with {actions} actions. {intervals}")
    if len(scores) == 1 and len(first.returns) <= _MOST_RETURNS_SHOWN:
        print("Returns:", *(number(value, digits) for value in first.returns))
    else:
        print("--json lists each episode's return.")
