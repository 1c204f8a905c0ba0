"""Train, evaluate and save one model."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sb3_a2c_variants.common.documents import read_value
from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.presets import preset_names
from sb3_a2c_variants.presets.settings import count

EPILOG = f"""settings:
  Any setting of a study, and any argument of the algorithm, is an option after ENV. Values are YAML.
  --NAME alone means true and --no-NAME false. A dot reaches into a mapping. The commonest:

  --steps N            how long to train (100_000, or the preset's)
  --preset NAME        {", ".join(preset_names())}, or a YAML file
  --algorithm NAME     A2CVariant, A3C, or stock A2C or PPO
  --n-envs N           environments side by side (1)
  --normalize          normalise observations and rewards
  --stop-at SCORE      stop once an evaluation reaches this score, or `threshold`
  --eval.episodes N    also --eval.every STEPS, and --no-eval.deterministic for sampled actions

examples:
  a2c-variants train CartPole-v1 --n-envs 8 --steps 2e5 --ent-coef "cosine(0.01, 0)"
  a2c-variants train Pendulum-v1 --preset zoo-a2c --policy-kwargs.net-arch "[128, 128]"
  a2c-variants train ./my_env.py:MyEnv --algorithm A3C --n-workers 4 --out my-run --resume"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "a2c-variants train ENV [options] [--SETTING VALUE ...]"
    parser.set_defaults(takes_settings=True)
    add = parser.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, module:Id or ./my_env.py:MyEnv")
    add("--seed", type=int, default=0, metavar="N", help="the run that a study makes with this seed (0)")
    add("--out", type=Path, metavar="DIR", help="where to save (a folder in results/, named after the settings)")
    add("--resume", action="store_true", help="go on from the last checkpoint, if there is one")
    add("--threads", type=int, default=1, metavar="N", help="for the network; more help only a large one (1)")
    add("--checkpoint-minutes", type=float, default=5, metavar="M", help="time between checkpoints (5)")


def run(options: argparse.Namespace) -> int:
    settings = parse_settings(options.settings)
    count(1, 4096).require("threads", options.threads)

    from sb3_a2c_variants.common.threads import limited_threads
    from sb3_a2c_variants.study.run.single import setup_of, train

    setup = setup_of(options.env, options.seed, settings)
    try:
        with limited_threads(options.threads):
            path = train(setup, options.seed, options.out, options.resume, options.checkpoint_minutes, _print_point)
    except KeyboardInterrupt:
        if setup.is_stock:
            raise KeyboardInterrupt("Stock cannot resume. If it had begun, its weights are in interrupted/.") from None
        raise KeyboardInterrupt("Add --resume to go on from the last checkpoint.") from None
    evaluation = setup.settings["eval"]
    actions = "greedy" if evaluation["deterministic"] else "sampled"
    print(f"A score is the mean raw return of {evaluation['episodes']} separate episodes with {actions} actions.")
    print(f"Model: {path}")
    return 0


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


def _print_point(point: dict[str, float]) -> None:
    print(f"step {point['steps']:>11,} {point['seconds']:>9.1f} s   score {point['score']:>10.5g}", flush=True)
