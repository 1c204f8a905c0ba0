"""Film a saved model as a GIF or MP4."""

import argparse
from pathlib import Path

from sb3_a2c_variants.cli.options import (
    RUN_HELP,
    add_episode_options,
    add_run_options,
    episode_arguments,
    run_arguments,
)

EPILOG = f"""{RUN_HELP}

examples:
  a2c-variants record my-run --out clip.gif
  a2c-variants record my-run --best --episodes 3 --seconds 60 --out clip.mp4"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .gif or .mp4 file")
    add_episode_options(parser, episodes=1)
    parser.add_argument("--seconds", type=float, default=20, metavar="S", help="the clip's greatest length (20)")


def run(options: argparse.Namespace) -> int:
    arguments = run_arguments(options) | episode_arguments(options)

    from sb3_a2c_variants.runs import record

    print(f"Clip: {record(options.run_path, options.out, seconds=options.seconds, **arguments)}")
    return 0
