"""Train one model, evaluating it between updates, and keep its learning curve."""

import math
import time
from collections.abc import Callable
from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_a2c_variants.presets.environments import env_spec
from sb3_a2c_variants.presets.wrapper_statistics import read_statistics
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.folder import LOGGED
from sb3_a2c_variants.study.run.evaluation import MAX_EVALUATION_ENVS, evaluate
from sb3_a2c_variants.study.run.watch import watch
from sb3_a2c_variants.study.spec.run_setup import Setup
from sb3_a2c_variants.training.callbacks import OccasionalCallback

Point = dict[str, float]
STATISTICS_SECONDS = 2.0


def stop_score(setup: Setup) -> float | None:
    score = setup.settings.get("stop_at")
    if score == "threshold" and (score := env_spec(setup.settings["env"], setup.root).reward_threshold) is None:
        raise StudyError(f"{setup.settings['env']} has no reward_threshold. Give stop_at a score.")
    return score


def _other_threads_seconds() -> float:
    return time.process_time() - time.thread_time()


class Recorder(OccasionalCallback):
    """Evaluates the model at intervals. The time that this takes is not counted as training time.

    What it has recorded is kept in the model, as ``run_progress``, so that a checkpoint holds both or neither.
    """

    def __init__(
        self, setup: Setup, seed: int, on_point: Callable[[Point], None], on_start: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__()
        self.setup = setup
        self.seed = seed
        self.on_point = on_point
        self.on_start = on_start
        self.stop_score = stop_score(setup)
        self.steps = setup.settings["steps"]
        self.progress: dict[str, Any] = {"points": [], "seconds": 0.0, "updates": 0, "reached": False, "logged": {}}
        self.has_begun = False
        self._clock = 0.0
        self._inputs_version = -1
        self._statistics_due = 0.0

    @property
    def curve(self) -> dict[str, list[float | None]]:
        """By column. JSON has no NaN, so a value that is absent or not finite is ``None``."""
        points = self.progress["points"]
        return {
            name: [point[name] if math.isfinite(point.get(name, math.nan)) else None for point in points]
            for name in dict.fromkeys(name for point in points for name in point)
        }

    def train(self, model: Any, *callbacks: BaseCallback) -> None:
        """Take a new model, or one from a checkpoint, to the end of its run."""
        self.init_callback(model)
        self.has_begun = True
        self.progress = vars(model).setdefault("run_progress", self.progress)
        # A run's last checkpoint comes before its last evaluation, so a run that is extended makes that one again.
        is_extended = self.progress.get("steps", math.inf) <= model.num_timesteps < self.steps
        self.progress["steps"] = self.steps
        if not self.progress["points"] or (is_extended and not self.progress["reached"]):
            self._add_point()
        self.on_start()
        self._clock = time.perf_counter()
        if model.num_timesteps < self.steps and not self.progress["reached"]:
            callback = CallbackList([self, *callbacks]) if callbacks else self
            model.learn(self.steps - model.num_timesteps, callback, reset_num_timesteps=not model.num_timesteps)
        if not self.progress["reached"]:
            if model.num_timesteps < self.steps:
                raise KeyboardInterrupt  # A signal stopped the run, and the caller's handler let the process live.
            self._add_point()
        del model.run_progress

    def steps_until_needed(self) -> float:
        return self.progress["due"] - self._steps()

    def on_unseen_updates(self, figures: dict[str, Any]) -> None:
        self._note_figures({key: values.tolist() for key, values in figures.items()})

    def _on_rollout_start(self) -> None:
        updated = self._note_update()
        if updated and self.progress["due"] <= self._steps() < self.steps and not self.progress["reached"]:
            self._add_point()
        self._note_inputs()
        self._note_statistics()

    def _on_step(self) -> bool:
        return not self.progress["reached"]

    def _on_training_end(self) -> None:
        self._note_update()
        self._note_inputs()

    def _note_inputs(self) -> None:
        if self._inputs_version != watch.version:
            self._inputs_version, self.progress["inputs"] = watch.version, watch.inputs()
            self._clock = time.perf_counter()

    def _note_statistics(self) -> None:
        """A checkpoint may come long after an evaluation, and its weights need what the wrappers have learnt since."""
        model: Any = self.model
        if self._clock >= self._statistics_due:
            self._statistics_due = self._clock + STATISTICS_SECONDS
            if hasattr(model, "wrapper_statistics"):
                model.wrapper_statistics.trained = read_statistics(model.env, MAX_EVALUATION_ENVS)

    def _note_update(self) -> bool:
        """Whether there has been an update since the last call; a run may stop and resume within a rollout."""
        progress, now = self.progress, time.perf_counter()
        progress["seconds"] += now - self._clock
        self._clock = now
        model: Any = self.model
        log = model.logger.name_to_value
        updates = log.get("train/n_updates", progress["updates"]) if self.setup.is_stock else model.learner.n_updates
        if progress["updates"] == updates:
            return False
        progress["updates"] = updates
        self._note_figures({key: [log[key]] for key, _ in LOGGED.values() if key in log})
        return True

    def _note_figures(self, figures: dict[str, list[float]]) -> None:
        """One update's losses are noisy, so each point has their mean since the point before."""
        logged = self.progress["logged"]
        for name, (key, sign) in LOGGED.items():
            if values := figures.get(key):
                total, count = logged.get(name, (0.0, 0))
                for value in values:
                    total += sign * float(value)
                logged[name] = total, count + len(values)

    def _add_point(self) -> None:
        progress, steps = self.progress, self._steps()
        point = {"steps": steps, "seconds": progress["seconds"], "updates": self._updates()}
        point |= {name: total / count for name, (total, count) in progress["logged"].items()}
        before = _other_threads_seconds()
        point |= evaluate(self.model, self.setup, self.seed)
        if self.setup.settings["algorithm"] == "A3C" and steps:  # Its threads train on for a while.
            progress["seconds"] += max(0.0, _other_threads_seconds() - before)
        every = self.setup.settings["eval"]["every"]
        reached = self.stop_score is not None and point["score"] >= self.stop_score
        progress.update(
            points=[*progress["points"], point], due=(steps // every + 1) * every, reached=reached, logged={}
        )
        self.on_point(point)
        self._clock = time.perf_counter()

    def _steps(self) -> int:
        """Those that the weights have learnt from. A3C's updates do not always line up with a callback's rollouts."""
        return int(getattr(self.model, "trained_timesteps", self.model.num_timesteps))

    def _updates(self) -> int:
        """Steps of the optimizer. PPO's own counter counts epochs."""
        model = self.model
        minibatches = math.ceil(model.n_steps * model.n_envs / model.batch_size) if isinstance(model, PPO) else 1
        return int(self.progress["updates"] * minibatches)
