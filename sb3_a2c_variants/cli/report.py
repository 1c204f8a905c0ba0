"""Write the report of a study or of one run."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_a2c_variants.study.results import Results

EPILOG = """examples:
  a2c-variants report results
  a2c-variants report my-run"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the --out of `ablate` or `train`, finished or not")


def run(options: argparse.Namespace) -> int:
    from sb3_a2c_variants.runs.summary import Summary, is_run
    from sb3_a2c_variants.study.results import Results

    if is_run(options.folder):
        summary = Summary(options.folder)
        print(summary.text(), f"Report: {summary.write().resolve()}", sep="\n")
    else:
        show(Results(options.folder))
    return 0


def show(results: "Results") -> None:
    from sb3_a2c_variants.study.report.terminal import print_summary

    print_summary(results)
    if len(results.models):
        print(f"Models: {results.models['folder'][0]} and so on, listed in tables/models.csv")
    print(f"Report: {results.report().resolve()}")
