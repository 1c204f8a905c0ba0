"""SB3's ``EvalCallback`` in a resumed run. A new one would write over the best model and the scores so far."""

import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from stable_baselines3.common.callbacks import EvalCallback

from sb3_a2c_variants.persistence.archive import Archive, PathOrFile, zip_path

SCORE = "eval_score"


def score_for(destination: PathOrFile, evaluations: list[EvalCallback]) -> dict[str, float]:
    """If this is where one of the callbacks saves its best model, an entry with the score that it has just found."""
    scores = {_best_model(each): each.last_mean_reward for each in evaluations if each.best_model_save_path}
    path = zip_path(destination)
    return {SCORE: scores[path]} if path in scores else {}


def take_up(evaluation: EvalCallback, steps: int, is_resumed: bool) -> None:
    """
    If the run goes on, give a callback that has not evaluated yet what an earlier one left in its folders.

    :param is_resumed: ``False`` if the model has had other such callbacks since it was loaded. A new one then begins a
        new stage, whose scores may not compare with the last one's.
    """
    if steps == 0 or evaluation.best_mean_reward > -math.inf:
        return
    if evaluation.best_model_save_path and (best := _best_model(evaluation)).exists():
        if is_resumed and (score := _score_in(best)) is not None:
            evaluation.best_mean_reward = score
        else:
            shutil.copy2(best, best.with_stem(f"best_model_before_{steps}"))
    if evaluation.log_path and (log := Path(f"{evaluation.log_path}.npz")).exists():
        earlier = _scores_until(steps, log)
        if earlier and all(len(returns) == evaluation.n_eval_episodes for returns in earlier["results"]):
            evaluation.evaluations_timesteps, evaluation.evaluations_results = earlier["timesteps"], earlier["results"]
            evaluation.evaluations_length = earlier["ep_lengths"]
            evaluation.evaluations_successes = earlier.get("successes", [])
        else:  # It is damaged, or cannot share one table with the scores to come.
            shutil.copy2(log, log.with_stem(f"evaluations_before_{steps}"))


def _score_in(best_model: Path) -> float | None:
    with suppress(ValueError):
        return Archive(best_model).ours.get(SCORE)
    return None


def _scores_until(steps: int, log: Path) -> dict[str, Any] | None:
    with suppress(BadZipFile, EOFError, KeyError, ValueError), np.load(log) as saved:
        return {name: rows[saved["timesteps"][-len(rows) :] <= steps].tolist() for name, rows in saved.items()}
    return None


def _best_model(evaluation: EvalCallback) -> Path:
    return Path(str(evaluation.best_model_save_path), "best_model.zip").resolve()
