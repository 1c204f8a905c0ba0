"""Run a study and write its report."""

import argparse
from pathlib import Path

from sb3_a2c_variants.cli.report import show
from sb3_a2c_variants.common.documents import read_value
from sb3_a2c_variants.study.study import Study, bundled_studies

EPILOG = f"""a study file:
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


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("study", metavar="STUDY", help="a study file, or the name of a bundled study")
    add("--out", type=Path, metavar="DIR", help="the results folder (results/STUDY)")
    add("--jobs", type=int, metavar="N", help="cores to use (all that are allowed); 0 runs in this process")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    add("--seeds", metavar="N", help="in place of all the study's: a count, or a list such as [100, 101]")
    add("--steps", metavar="N", help="in place of the study's, for every environment and variant")
    add("--keep-models", metavar="WHICH", help="in place of the study's: true, false, or best for that one too")
    add("--retry-failed", action="store_true", help="also repeat the runs that failed")


def run(options: argparse.Namespace) -> int:
    given = {name: text for name in ("seeds", "steps", "keep_models") if (text := getattr(options, name)) is not None}
    study = Study.load(options.study, **{name: read_value(text, f"--{name}") for name, text in given.items()})
    out = options.out or Path("results", Path(options.study).stem)
    try:
        results = study.run(out, jobs=options.jobs, ray=options.ray, retry_failed=options.retry_failed)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Run it again to go on.") from None
    show(results)
    return int((results.runs["status"] == "failed").any())
