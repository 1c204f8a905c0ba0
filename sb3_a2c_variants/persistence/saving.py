"""Saving and loading. A file is SB3's zip, which stock can open. A checkpoint is the same with one more member."""

import warnings
import zipfile
from collections import deque
from collections.abc import Iterable
from copy import copy
from functools import partial
from typing import Any, BinaryIO, Self

import cloudpickle
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_a2c_variants import arguments
from sb3_a2c_variants.base import VariantBase
from sb3_a2c_variants.envs.statistics import made_usable, with_statistics
from sb3_a2c_variants.persistence import run_state, saved_settings
from sb3_a2c_variants.persistence.archive import OUR_KEY, Archive, PathOrFile, atomic_file
from sb3_a2c_variants.persistence.saved_settings import NORMALIZATION, SETTLED

# The constructor takes these, but load() has its own way with them.
NOT_FOR_LOAD = {"policy", "env", "device", "_init_setup_model"}


class Saveable(VariantBase):
    """``save``, ``load`` and checkpoints for :class:`~sb3_a2c_variants.A2CVariant`."""

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model, with ``VecNormalize``'s statistics. If that fails, an earlier file is left as it was."""
        with atomic_file(path) as file:
            self._write(file, set(exclude or ()), set(include or ()))

    def save_checkpoint(self, path: PathOrFile) -> None:
        """
        Save all that the run is, so that :meth:`load_checkpoint` goes on from it exactly.

        Called by a callback during a rollout, it waits for that rollout's update.
        """
        if self._is_learning and not self._is_between_updates:
            self._postponed += (partial(self.save_checkpoint, path),)
            return
        run = run_state.capture(self)
        with atomic_file(path) as file:
            self._write(file, set(), set())
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr(run_state.MEMBER, run)

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: PathOrFile,
        env: Any = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """
        Load a file of ours or of stock ``A2C``'s. It holds pickles, so load only files that you trust.

        :param env: The environment to train on. It gets the saved ``VecNormalize`` statistics, if there are any.
        :param custom_objects: Values to use in place of saved ones, which are then not unpickled.
        :param kwargs: Constructor arguments to change.
        """
        archive = Archive(path)
        model = cls._read(archive, device, custom_objects or {}, kwargs, print_system_info)
        if env is not None:
            model._attach(env, force_reset)
        if model.env is None and model._vec_normalize_env is not None and model._vec_normalize_env.norm_obs:
            warnings.warn(
                "The model was trained under VecNormalize, so predict() needs normalised observations. Pass env= to "
                "load(), or pass each through model.get_vec_normalize_env().normalize_obs().",
                stacklevel=2,
            )
        elif not archive.ours and model._last_original_obs is not None and model._vec_normalize_env is None:
            warnings.warn(
                f"{archive.name} was trained under VecNormalize, whose statistics stock A2C saves in a file of their "
                "own. Pass env=VecNormalize.load(that_file, env).",
                stacklevel=2,
            )
        return model

    @classmethod
    def load_checkpoint(
        cls,
        path: PathOrFile,
        env: Any,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Self:
        """
        Take up a run; ``learn(remaining, reset_num_timesteps=False)`` then goes on.

        :param env: Built as the run's was. If its state cannot be restored, a warning says that new episodes begin.
        :param kwargs: As for :meth:`load`.
        """
        archive = Archive(path)
        if run_state.MEMBER not in archive.members:
            raise ValueError(f"{archive.name} is a saved model, not a checkpoint. Open it with load().")
        if "seed" in kwargs and kwargs["seed"] != archive.unpack(archive.data["seed"]):
            raise ValueError("A checkpoint goes on with its own random streams. For another seed, use load().")
        model = cls._read(archive, device, custom_objects or {}, kwargs, exact=True)
        model._attach(env, force_reset=True, overwrite_statistics=True)
        run_state.restore(model, archive)
        return model

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on ``env`` from now on. It needs the same spaces and size, and gets the model's statistics."""
        super().set_env(with_statistics(self._as_vec_env(env, self.verbose), self._vec_normalize_env), force_reset)

    def _attach(self, env: Any, force_reset: bool, overwrite_statistics: bool = False) -> None:
        """Give a model that has just been loaded its environment, which may have another size."""
        env = with_statistics(self._as_vec_env(env, self.verbose), self._vec_normalize_env, overwrite_statistics)
        force_reset |= env.num_envs != self.n_envs
        self.n_envs = env.num_envs
        super().set_env(env, force_reset)
        if self.seed is not None:
            env.seed(int(self.seed))
        self.rollout_buffer = self._new_buffer()
        self._choose_engine()

    def _excluded_save_params(self) -> list[str]:
        # What VariantBase declares is built anew, or saved under our key or in a checkpoint's own member.
        private = {name for name in [*vars(VariantBase), *VariantBase.__annotations__] if name.startswith("_")}
        return [*super()._excluded_save_params(), *private - {"_last_obs", "_last_episode_starts"}, "lr_schedule"]

    def _write(self, file: BinaryIO, exclude: set[str], include: set[str]) -> None:
        stand_in, left_out = copy(self), {*exclude, *self._excluded_save_params()} - include
        try:
            stand_in.__dict__ = saved_settings.to_save(self, left_out)
            BaseAlgorithm.save(stand_in, file, exclude, include)  # type: ignore[arg-type]
        except Exception as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own.
                raise error.__context__ from None
            _name_what_cannot_be_pickled({name: value for name, value in vars(self).items() if name not in left_out})
            raise

    @classmethod
    def _read(
        cls,
        archive: Archive,
        device: th.device | str,
        custom_objects: dict[str, Any],
        overrides: dict[str, Any],
        print_system_info: bool = False,
        exact: bool = False,
    ) -> Self:
        known = cls.argument_names() - NOT_FOR_LOAD
        arguments.refuse_unknown(overrides, known, f"{cls.__name__}.load")
        given = custom_objects | overrides
        arguments.check(
            device=device, **{name: given[name] for name in given if name in known & arguments.RULES.keys()}
        )
        if SETTLED & overrides.keys():
            saved_settings.refuse_changes(archive, overrides)
        given = custom_objects | {name: value for name, value in overrides.items() if name not in SETTLED}
        attributes = saved_settings.loaded(archive, known, given, exact)
        normalization = attributes.pop(NORMALIZATION, None)

        # SB3 takes custom_objects for the keys of its table, and keywords for any other.
        others = {name: value for name, value in attributes.items() if name not in archive.data}
        others["_awaits_weights"] = True
        model = super().load(archive.content, None, device, attributes | {OUR_KEY: None}, print_system_info, **others)
        vars(model).pop(OUR_KEY, None)
        del model._awaits_weights
        model._vec_normalize_env = model._vec_normalize_env or made_usable(normalization)
        if model.ep_info_buffer is not None and model.ep_success_buffer is not None:
            model.ep_info_buffer = deque(model.ep_info_buffer, int(model._stats_window_size))
            model.ep_success_buffer = deque(model.ep_success_buffer, int(model._stats_window_size))
        return model


def _name_what_cannot_be_pickled(attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        try:
            cloudpickle.dumps(value)
        except Exception as error:
            raise TypeError(
                f"model.{name} cannot be saved: {error}. Leave it out with save(exclude=[{name!r}]), or with a "
                "subclass's _excluded_save_params()."
            ) from error
