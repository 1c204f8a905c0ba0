"""Train, evaluate and save one model."""

import argparse
from pathlib import Path

from sb3_a2c_variants.cli.options import parse_settings
from sb3_a2c_variants.presets import preset_names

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
  a2c-variants train ./my_env.py:MyEnv --algorithm A3C --n-workers 4 --out my-run --resume

Then give the folder to evaluate, record, export or report."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "a2c-variants train ENV [options] [--SETTING VALUE ...]"
    parser.set_defaults(settings_follow="ENV")
    add = parser.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, module:Id or ./my_env.py:MyEnv")
    add("--seed", type=int, default=0, metavar="N", help="the run that a study makes with this seed (0)")
    add("--out", type=Path, metavar="DIR", help="where to save (a folder in results/, named after the settings)")
    add(
        "--resume",
        action="store_true",
        help="go on from the last checkpoint; with more --steps, extend the run in --out",
    )
    add("--threads", type=int, default=1, metavar="N", help="for the network; more help only a large one (1)")
    add("--checkpoint-minutes", type=float, default=5, metavar="M", help="time between checkpoints (5)")


def run(options: argparse.Namespace) -> int:
    own = {name: getattr(options, name) for name in ("out", "seed", "resume", "threads", "checkpoint_minutes")}
    settings = parse_settings(options.settings)

    from sb3_a2c_variants.runs import train

    train(options.env, **own | settings)
    return 0
