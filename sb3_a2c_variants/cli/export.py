"""Write a saved model as one ONNX file."""

import argparse
from pathlib import Path

from sb3_a2c_variants.cli.options import RUN_HELP, add_run_options, run_arguments
from sb3_a2c_variants.common.documents import read_value

EPILOG = f"""The file takes raw observations and gives the environment's own actions. It needs only onnxruntime.

{RUN_HELP}

examples:
  a2c-variants export my-run --out policy.onnx
  a2c-variants export pong --best --keep-wrapper AtariWrapper --out pong.onnx"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE", help="a .onnx file")
    add("--keep-wrapper", metavar="NAME", help="this wrapper, and those under it, stay around your environment")
    add("--check-steps", default="1000", metavar="N", help="steps on which to compare it with the model (%(default)s)")


def run(options: argparse.Namespace) -> int:
    arguments, steps = run_arguments(options), read_value(options.check_steps, "--check-steps")

    from sb3_a2c_variants.runs import export

    print(export(options.run_path, options.out, keep_wrapper=options.keep_wrapper, check_steps=steps, **arguments))
    print(f"It agrees with predict() on {steps:,} steps of real episodes.\nFile: {options.out}")
    return 0
