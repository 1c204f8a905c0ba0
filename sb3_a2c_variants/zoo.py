"""
RL Zoo's ``train`` and ``enjoy`` with two more algorithms: ``a2c_variant`` and ``a3c``.

The Zoo has no plug-in interface, so this command swaps a few names in its modules before it runs them.
"""

import argparse
import copyreg
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common import callbacks
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.envs.statistics import with_statistics

try:
    import optuna
    from rl_zoo3 import ALGOS, create_test_env, enjoy, hyperparams_opt, train
    from rl_zoo3.exp_manager import ExperimentManager
except ModuleNotFoundError as error:
    error.add_note('RL Zoo is an optional extra: pip install "sb3-a2c-variants[zoo]"')
    raise

ALGORITHMS = {"a2c_variant": A2CVariant, "a3c": A3C}


class VariantExperiment(ExperimentManager):
    """An experiment with one of our algorithms. It reads the Zoo's A2C settings unless given a file."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.config: str = kwargs.get("config") or str(Path(self.config).with_name("a2c.yml"))
        hyperparams_opt.HYPERPARAMS_SAMPLER[self.algo] = self._sample
        hyperparams_opt.HYPERPARAMS_CONVERTER[self.algo] = hyperparams_opt.HYPERPARAMS_CONVERTER["a2c"]

    @staticmethod
    def _preprocess_schedules(hyperparams: dict[str, Any]) -> dict[str, Any]:
        # The Zoo's parser knows only "lin_", which the constructors read too.
        return hyperparams

    def objective(self, trial: optuna.Trial) -> float:
        try:
            return super().objective(trial)
        except FloatingPointError as error:
            # The Zoo prunes a trial that diverges, but expects the ValueError that torch would raise.
            raise optuna.TrialPruned(str(error)) from error

    def _sample(self, trial: optuna.Trial, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Draw from the Zoo's A2C search space, less what would contradict the variant that is being tuned."""
        narrowed: Any = _NarrowedTrial(trial, self._hyperparams)
        return hyperparams_opt.sample_a2c_params(narrowed, *args, **kwargs)


class _NarrowedTrial:
    """A trial that keeps an automatic entropy coefficient, and draws no rollout shorter than the horizon."""

    def __init__(self, trial: optuna.Trial, settings: dict[str, Any]) -> None:
        self._trial, self._settings = trial, settings

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)

    def suggest_float(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "ent_coef" and str(self._settings.get(name)).startswith("auto"):
            # A choice of one, so that the stored trial holds the value that was really used.
            return self._trial.suggest_categorical(name, [self._settings[name]])
        return self._trial.suggest_float(name, *args, **kwargs)

    def suggest_categorical(self, name: str, choices: list[Any]) -> Any:
        if name == "n_steps" and (horizon := self._settings.get("bootstrap_steps")):
            choices = [n_steps for n_steps in choices if n_steps >= horizon] or [horizon]
        return self._trial.suggest_categorical(name, choices)


def _experiment(args: argparse.Namespace, *rest: Any, **kwargs: Any) -> ExperimentManager:
    return (VariantExperiment if args.algo in ALGORITHMS else ExperimentManager)(args, *rest, **kwargs)


def _with_masks(model: Any, env: VecEnv) -> Any:
    """``model`` for a loop that calls ``predict`` and knows nothing of action masks."""
    if not getattr(model, "use_masking", False):
        return model
    return SimpleNamespace(
        predict=lambda *args, **kwargs: model.predict(*args, action_masks=get_action_masks(env), **kwargs)
    )


def _reopened(writer: ResultsWriter) -> tuple[Any, ...]:
    """The Zoo gives each environment an open episode file, which A3C's processes must open again."""
    extra_keys = tuple(writer.logger.fieldnames)[3:]
    return partial(ResultsWriter, extra_keys=extra_keys, override_existing=False), (writer.file_handler.name,)


def _train() -> None:
    def evaluate(model: Any, env: VecEnv, **kwargs: Any) -> Any:
        return evaluate_policy(_with_masks(model, env), env, **kwargs)

    with (
        patch.object(train, "ExperimentManager", _experiment),
        patch.object(callbacks, "evaluate_policy", evaluate),
        patch.dict(copyreg.dispatch_table, {ResultsWriter: _reopened}),
    ):
        train.train()


def _enjoy() -> None:
    envs = []

    def make_env(*args: Any, **kwargs: Any) -> VecEnv:
        envs.append(create_test_env(*args, **kwargs))
        return envs[0]

    def load(algorithm: Any, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The model was trained under VecNormalize")
            model = algorithm.load(*args, **kwargs)
        # The Zoo's copy of the statistics is from the run's end, also for the best model and for a checkpoint.
        with_statistics(envs[0], model.get_vec_normalize_env(), overwrite=True)
        return _with_masks(model, envs[0])

    loaders = {name: SimpleNamespace(load=partial(load, ALGOS[name])) for name in ALGORITHMS}
    with patch.object(enjoy, "create_test_env", make_env), patch.dict(ALGOS, loaders):
        enjoy.enjoy()


def main(argv: Sequence[str] | None = None) -> None:
    scripts = {"train": _train, "enjoy": _enjoy}
    parser = argparse.ArgumentParser(
        prog="python -m sb3_a2c_variants.zoo", description="RL Zoo, with --algo a2c_variant and --algo a3c."
    )
    parser.add_argument("script", choices=scripts, help="train also evaluates and, with -optimize, tunes")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="the Zoo's own; see `train --help`")
    args = parser.parse_args(argv)
    ALGOS.update(ALGORITHMS)
    with patch.object(sys, "argv", [f"{parser.prog} {args.script}", *args.options]):
        scripts[args.script]()


if __name__ == "__main__":
    main()
