"""RL Zoo's ``ExperimentManager`` for our algorithms. It can be extended only through its private names."""

from pathlib import Path
from typing import Any

import optuna
from rl_zoo3 import hyperparams_opt
from rl_zoo3.exp_manager import ExperimentManager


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

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: Any) -> Any:
        # The file holds what a preset has chosen. The Zoo drops the policy, and needs one to drop.
        settings = {name: value for name, value in hyperparams.items() if name != "preset"}
        return super()._load_pretrained_agent({"policy": None} | settings, env)

    def _sample(self, trial: optuna.Trial, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Draw from the Zoo's A2C search space, without the values that would contradict the variant."""
        narrowed: Any = _NarrowedTrial(trial, getattr(self, "_hyperparams", {}))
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
