"""Where a saved model or a rule plays: a run's environment, with the changes that the user asks for."""

import os
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.references import import_home, split
from sb3_a2c_variants.common.rules import refuse_unknown_keys
from sb3_a2c_variants.presets.models import MAKING_ENVS
from sb3_a2c_variants.presets.settings import Settings, checked, count, merge
from sb3_a2c_variants.runs.finding import places_of, settings_in
from sb3_a2c_variants.study.folder import read_json
from sb3_a2c_variants.study.run.evaluation import in_one_process
from sb3_a2c_variants.study.run.models import build_envs
from sb3_a2c_variants.study.run.training import with_its_line
from sb3_a2c_variants.study.run.user_code import activate
from sb3_a2c_variants.study.spec.run_setup import Setup, references
from sb3_a2c_variants.study.spec.settings import plain, texts_in

#: No run trains on the next 6,000 seeds, or is evaluated on them while it trains.
FIRST_SEED = 10_000
MAX_EPISODES = 100_000


def check_episodes(episodes: int, seed: int) -> None:
    count(1, MAX_EPISODES).require("episodes", episodes)
    count(0, 2**31 - 1 - episodes).require("seed", seed)


@dataclass(frozen=True)
class Stage:
    """:param directory: The working directory in which the environment finds its data."""

    setup: Setup
    directory: Path

    @property
    def settings(self) -> Settings:
        return self.setup.settings

    def import_code(self) -> None:
        """A model's file names the classes of the user's policy by their module alone."""
        with self.in_use(), self._naming_faults():
            for home, _ in map(split, references(self.settings)):
                if home.endswith(".py"):
                    import_home(home, self.setup.root)

    @contextmanager
    def environments(self, count: int, seed: int, **changes: Any) -> Iterator[VecEnv]:
        changes = {"n_envs": count, "vectorize": in_one_process(self.settings)} | changes
        with self.in_use():
            with self._naming_faults():
                env = build_envs(self.setup, seed, **changes)
            with closing(env):
                yield env

    def without(self, *names: str) -> "Stage":
        settings = {key: value for key, value in self.settings.items() if key not in names}
        return replace(self, setup=replace(self.setup, settings=settings))

    def in_use(self) -> chdir[Path]:
        """Within the block, imports give this run's files, and relative paths mean what they did in training."""
        if self.setup.files:
            activate(self.setup)
        return chdir(self.directory)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except SettingsError:
            raise
        except Exception as error:
            raise with_its_line(error, self.setup) from error


def stage_for(folder: Path | None, env: str | None, changes: Settings) -> Stage:
    """:param folder: The run's, if there is one. Paths in ``env`` and ``changes`` are from the working directory."""
    changes = merge(plain(changes, "settings"), {} if env is None else {"env": plain(env, "env")})
    refuse_unknown_keys(changes, ("env", *MAKING_ENVS), "setting")
    trained: Settings = {}
    root = directory = Path.cwd()
    if folder is not None:
        described = read_json(folder / "setup.json")
        trained = settings_in(described)
        trained.pop("measures", None)
        try:
            root, directory = places_of(folder, described)
        except SettingsError:
            if env is None:  # With another environment, the run's own files may not be needed.
                raise
        if not root == directory.resolve() == Path.cwd():
            changes = _from_here(changes)
    settings = checked(merge(trained, changes))
    _refuse_hidden(settings)
    return Stage(Setup.create(settings, root), directory)


def _from_here(value: Any) -> Any:
    """Settings with the whole path of each file that they name, since they will be used from another folder."""
    if isinstance(value, dict):
        return {_whole_path(key, ".py:"): _from_here(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_from_here, value))
    return _whole_path(value, "") if isinstance(value, str) else value


def _whole_path(text: str, mark: str) -> str:
    file = text.rpartition(":")[0] if ".py:" in text else text
    return os.path.abspath(file) + text[len(file) :] if mark in text and os.path.isfile(file) else text


def _refuse_hidden(settings: Settings) -> None:
    given = {f"env-kwargs.{name}": value for name, value in settings.get("env_kwargs", {}).items()}
    for option, value in (given | {"wrappers": settings.get("wrappers")}).items():
        if any("<hidden " in text for text in texts_in(value)):
            raise SettingsError(f"the run's folder holds no secrets. Give this one again: --{option} VALUE.")
