"""The ``a2c-variants`` command.

Each subcommand is a module named in ``COMMANDS``. It has a one-line docstring, an ``EPILOG`` for its help,
``configure(parser)`` and ``run(options)``. It imports whatever is slow within ``run``, so that ``--help`` is quick.
"""

import argparse
import io
import logging
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from sb3_a2c_variants import __version__
from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.secrets import scrubbed

COMMANDS = ("train", "evaluate", "record", "export", "ablate", "report")

EXAMPLES = """examples:
  a2c-variants train CartPole-v1 --preset auto --out my-run
  a2c-variants evaluate my-run
  a2c-variants export my-run --out policy.onnx
  a2c-variants ablate demo --out results
  a2c-variants report results"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status: 1 if a run failed, 2 for bad input, and 130 after an interruption."""
    parser = _parser()
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    options, rest = parser.parse_known_args(arguments)
    options.settings = rest
    if rest and not options.settings_follow:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest and arguments[1].startswith("-"):  # Argparse could have taken a setting's value for it.
        parser.error(
            f"{options.settings_follow} comes first: a2c-variants {arguments[0]} {options.settings_follow} ..."
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A variant's name may be beyond the terminal's encoding.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sb3_a2c_variants.study").setLevel(logging.INFO)
    try:
        return options.run(options)
    except (SettingsError, OSError, FloatingPointError) as error:
        print(scrubbed(f"a2c-variants: error: {error}"), file=sys.stderr)
        return 1 if isinstance(error, FloatingPointError) else 2
    except Exception:
        print(scrubbed(traceback.format_exc()), end="", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        print(f"\nStopped. {interruption}".rstrip(), file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    style: Any = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    summary = "Train A2C variants, and find out which of them matter."
    parser = argparse.ArgumentParser("a2c-variants", description=summary, epilog=EXAMPLES, **style)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        command = import_module(f"{__name__}.{name}")
        subparser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, epilog=command.EPILOG, **style
        )
        subparser.set_defaults(run=command.run, settings_follow=None)
        command.configure(subparser)
    return parser
