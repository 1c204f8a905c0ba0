"""Write the report of a results folder again."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_a2c_variants.study.results import Results

EPILOG = """example:
  a2c-variants report results"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a results folder, finished or not")


def run(options: argparse.Namespace) -> int:
    from sb3_a2c_variants.study.results import Results

    show(Results(options.folder))
    return 0


def show(results: "Results") -> None:
    from sb3_a2c_variants.study.report.terminal import print_summary

    print_summary(results)
    print(f"Report: {results.report().resolve()}")
