"""A trained model together with its environment, as it was in training."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.spaces import parts
from sb3_a2c_variants.common.threads import limited_threads
from sb3_a2c_variants.presets.wrapper_statistics import read_statistics, write_what_was_learnt
from sb3_a2c_variants.runs.finding import folder_of, model_file
from sb3_a2c_variants.runs.loading import load_model
from sb3_a2c_variants.runs.stage import FIRST_SEED, Stage, check_episodes, stage_for
from sb3_a2c_variants.study.run.episodes import Actor, Step, play
from sb3_a2c_variants.study.run.evaluation import envs_for, training_untouched

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedRun:
    """What :func:`open_run` returns.

    :param file: The model's file.
    :param model: An ``A2CVariant`` (also for A3C), or stock's ``A2C`` or ``PPO``. It is on the CPU.
    :param normalizer: The ``VecNormalize`` of its training, if it had one. Its statistics stay as they are, and
        ``model.predict`` needs ``normalizer.normalize_obs(observations)``.
    :param stage: The environment's settings and the user's code.
    """

    file: Path
    model: Any
    normalizer: VecNormalize | None
    stage: Stage

    @contextmanager
    def environments(self, count: int = 1, seed: int = FIRST_SEED, **changes: Any) -> Iterator[VecEnv]:
        """A ``VecEnv`` with the run's wrappers and frame stack, but no ``VecNormalize``.

        Within the block, the working directory is that of the training, where the environment found its data.

        :param changes: Settings to replace, unchecked.
        """
        with self.stage.environments(count, seed, **changes) as env:
            self._refuse_other_spaces(env)
            self._freeze_wrappers(env)
            yield env

    def play(
        self,
        episodes: int,
        seed: int = FIRST_SEED,
        deterministic: bool = True,
        on_step: Callable[[Step], None] | None = None,
        n_envs: int | None = None,
        **changes: Any,
    ) -> list[float]:
        """The raw returns of some episodes. Episode ``i`` starts with ``reset(seed=seed + i)``.

        :param on_step: Called before each step with its ``observations``, ``episode_starts``, ``masks`` and
            ``actions``, each a batch.
        :param n_envs: How many episodes to play side by side. By default, up to 16.
        :param changes: As for :meth:`environments`.
        """
        check_episodes(episodes, seed)
        actor, count = Actor(self.model, self.normalizer, deterministic), n_envs or envs_for(episodes)
        with training_untouched(self.model), limited_threads(1), self.environments(count, seed, **changes) as env:
            return play(actor, env, self.stage.settings, episodes, seed, on_step)

    def _refuse_other_spaces(self, env: VecEnv) -> None:
        observed = (self.normalizer or self.model).observation_space
        for kind, trained, given, fits in (
            ("observations", observed, env.observation_space, _layout(observed) == _layout(env.observation_space)),
            ("actions", self.model.action_space, env.action_space, self.model.action_space == env.action_space),
        ):
            if not fits:
                raise SettingsError(
                    f"{self.file} was trained on {kind} of {_brief(trained)}, and {self.stage.settings['env']} has "
                    f"{_brief(given)}. Give it the --env, --env-kwargs, --wrappers and --frame-stack of its training."
                )

    def _freeze_wrappers(self, env: VecEnv) -> None:
        if hasattr(self.model, "wrapper_statistics"):
            write_what_was_learnt(env, self.model.wrapper_statistics)
        elif env.has_attr("get_wrapper_statistics") and any(read_statistics(env, 1)[0]):
            logger.warning(f"{self.file} holds no statistics for its observation wrappers. They start afresh.")


def open_run(run: str | os.PathLike[str], *, best: bool = False, env: str | None = None, **settings: Any) -> SavedRun:
    """Open a saved model with its environment. It holds pickles and code, so open only runs that you trust.

    :param run: A folder from ``train``, one run of a study, or a model's file.
    :param best: Take the model of the best evaluation, and not the last.
    :param env: In place of the run's own environment. A model's file that is not in its run's folder needs one.
    :param settings: Changes to ``env_kwargs``, ``max_episode_steps``, ``wrappers``, ``frame_stack`` or ``vectorize``.
    """
    file = model_file(Path(run), best)
    folder = folder_of(file)
    if folder is None and env is None:
        raise SettingsError(f"{file} does not say which environment it is for. Name that with --env.")
    stage = stage_for(folder, env, settings)
    stage.import_code()
    return SavedRun(file, *load_model(file), stage)


def _layout(space: gym.Space) -> dict[str | None, Any]:
    """What a network depends on. Bounds may change with ``env_kwargs``, and SB3 puts an image's channels first."""
    return {
        key: (sorted(part.shape) if is_image_space(part) else part.shape) if isinstance(part, gym.spaces.Box) else part
        for key, part in parts(space).items()
    }


def _brief(space: gym.Space) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 100 or not space.shape else f"{type(space).__name__}{space.shape}"
