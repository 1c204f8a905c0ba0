"""The ``a2c-variants`` command. Everything slow to import is imported by the subcommand that needs it."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_a2c_variants import __version__
from sb3_a2c_variants.presets import preset_names
from sb3_a2c_variants.study.document import read_value
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.settings import require, whole
from sb3_a2c_variants.study.spec import Study, bundled_studies

if TYPE_CHECKING:
    from sb3_a2c_variants.study.results import Results

EXAMPLES = """examples:
  a2c-variants train CartPole-v1 --n-envs 8 --bootstrap-steps 3
  a2c-variants ablate demo --out results
  a2c-variants report results"""

TRAIN = f"""settings:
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

ABLATE = f"""a study file:
  envs: [CartPole-v1, Acrobot-v1]
  steps: 200_000
  seeds: 10
  base: {{n_envs: 8, n_steps: 16}}
  variants:
    stock: {{algorithm: A2C}}
    one-step: {{bootstrap_steps: 1}}
    async: {{algorithm: A3C, n_workers: 4}}

bundled studies:
  {", ".join(bundled_studies())}

examples:
  a2c-variants ablate study.yaml --out results
  a2c-variants ablate entropy --seeds 20 --jobs 8
  a2c-variants ablate study.yaml --ray 10.0.0.1:6379

Run it again after a kill, or with more seeds or variants: only the missing runs are made."""


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a run failed, 2 for bad input, and 130 after an interruption."""
    parser = _parser()
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    options, rest = parser.parse_known_args(arguments)
    options.settings = rest
    if options.command is not _train and options.settings:
        parser.error(f"unrecognized arguments: {' '.join(options.settings)}")
    if options.command is _train and options.settings and arguments[1] != options.env:
        parser.error("the environment comes first: a2c-variants train ENV --steps 1e5")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a variant's name may be beyond the terminal's encoding
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sb3_a2c_variants.study").setLevel(logging.INFO)
    try:
        return options.command(options)
    except (StudyError, OSError, FloatingPointError) as error:
        print(f"a2c-variants: error: {error}", file=sys.stderr)
        return 1 if isinstance(error, FloatingPointError) else 2
    except KeyboardInterrupt:
        advice = {_train: " Add --resume to go on from the last checkpoint.", _ablate: " Run it again to go on."}
        print(f"\nStopped.{advice.get(options.command, '')}", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    style: Any = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    summary = "Train A2C variants, and find out which of them matter."
    parser = argparse.ArgumentParser("a2c-variants", description=summary, epilog=EXAMPLES, **style)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, name: str, summary: str, epilog: str, **more: Any) -> Any:
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=epilog, **style, **more)
        subparser.set_defaults(command=function)
        return subparser.add_argument

    usage = "a2c-variants train ENV [options] [--SETTING VALUE ...]"
    add = command(_train, "train", "train, evaluate and save one model", TRAIN, usage=usage)
    add("env", metavar="ENV", help="a Gymnasium id, module:Id or ./my_env.py:MyEnv")
    add("--seed", type=int, default=0, metavar="N", help="the run that a study makes with this seed (0)")
    add("--out", type=Path, metavar="DIR", help="where to save (a folder in results/, named after the settings)")
    add("--resume", action="store_true", help="go on from the last checkpoint, if there is one")
    add("--threads", type=int, default=1, metavar="N", help="for the network; more help only a large one (1)")
    add("--checkpoint-minutes", type=float, default=5, metavar="M", help="time between checkpoints (5)")

    add = command(_ablate, "ablate", "run a study and write its report", ABLATE)
    add("study", metavar="STUDY", help="a study file, or the name of a bundled study")
    add("--out", type=Path, metavar="DIR", help="the results folder (results/STUDY)")
    add("--jobs", type=int, metavar="N", help="cores to use (all that are allowed); 0 runs in this process")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    add("--seeds", metavar="N", help="in place of all the study's: a count, or a list such as [100, 101]")
    add("--steps", metavar="N", help="in place of the study's, for every environment and variant")
    add("--retry-failed", action="store_true", help="also repeat the runs that failed")

    add = command(
        _report, "report", "write the report of a results folder again", "example:\n  a2c-variants report results"
    )
    add("folder", metavar="DIR", type=Path, help="a results folder, finished or not")
    return parser


def parse_settings(words: Sequence[str]) -> dict[str, Any]:
    """``--n-steps 16 --gamma=0.9 --normalize --no-baseline`` as a mapping."""
    settings: dict[str, Any] = {}
    pending = list(words)
    while pending:
        option, equals, text = pending.pop(0).partition("=")
        if not option.startswith("--"):
            raise StudyError(f"expected an option such as --n-steps, not {option!r}. Quote a value with spaces.")
        name = option.removeprefix("--").replace("-", "_")
        if equals or (pending and not pending[0].startswith("--")):
            value = read_value(text if equals else pending.pop(0), option)
        else:
            name, value = name.removeprefix("no_"), not name.startswith("no_")
        if name in settings:
            raise StudyError(f"{option} is given twice.")
        settings[name] = value
    return settings


def _train(options: argparse.Namespace) -> int:
    settings = parse_settings(options.settings)

    from sb3_a2c_variants.common.threads import limited_threads
    from sb3_a2c_variants.study.single import train

    def show(point: dict[str, float]) -> None:
        print(f"step {point['steps']:>11,} {point['seconds']:>9.1f} s   score {point['score']:>10.5g}", flush=True)

    require("threads", options.threads, whole(1, 4096))
    with limited_threads(options.threads):
        out, settings = train(
            options.env, options.seed, settings, options.out, options.resume, options.checkpoint_minutes, show
        )
    actions = "greedy" if settings["eval"]["deterministic"] else "sampled"
    print(f"A score is the mean raw return of {settings['eval']['episodes']} separate episodes with {actions} actions.")
    print(f"Model: {out / 'model.zip'}")
    return 0


def _ablate(options: argparse.Namespace) -> int:
    given = {name: getattr(options, name) for name in ("seeds", "steps")}
    study = Study.load(options.study, **{name: read_value(text, f"--{name}") for name, text in given.items() if text})
    out = options.out or Path("results", Path(options.study).stem)
    results = study.run(out, jobs=options.jobs, ray=options.ray, retry_failed=options.retry_failed)
    _show(results)
    return int((results.runs["status"] == "failed").any())


def _report(options: argparse.Namespace) -> int:
    from sb3_a2c_variants.study.results import Results

    _show(Results(options.folder))
    return 0


def _show(results: "Results") -> None:
    from sb3_a2c_variants.study.terminal import print_summary

    print_summary(results)
    print(f"Report: {results.report().resolve()}")


if __name__ == "__main__":
    sys.exit(main())
