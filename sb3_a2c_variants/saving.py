"""
Saving and loading. A file is SB3's zip with present numbers under stock's keys, so that stock can open it,
and our settings under one key of our own. A checkpoint is the same file with one more member.
"""

import base64
import inspect
import json
import pickle
import warnings
import zipfile
from collections.abc import Iterable
from copy import copy
from dataclasses import asdict
from functools import partial
from typing import Any, BinaryIO, Self

import cloudpickle
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import data_to_json, json_to_data
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants import __version__, arguments, run_state
from sb3_a2c_variants.archive import FORMAT_VERSION, OUR_KEY, PYTHON, Archive, PathOrFile, atomic_file
from sb3_a2c_variants.base import VariantBase
from sb3_a2c_variants.buffer import VariantBuffer
from sb3_a2c_variants.entropy import EntropyTuner
from sb3_a2c_variants.envs.statistics import with_statistics
from sb3_a2c_variants.schedules import Schedule

RUN_MEMBER = "run.pkl"
STOCK_ARGUMENTS = frozenset(inspect.signature(A2C).parameters)
# The constructor takes these, but a file has already settled them.
NOT_FOR_LOAD = {"policy", "env", "device", "_init_setup_model"}


class Saveable(VariantBase):
    """``save``, ``load`` and checkpoints for :class:`~sb3_a2c_variants.A2CVariant`."""

    # Loaded with the model, and waiting for an environment.
    _saved_normalization: VecNormalize | None = None

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model, with ``VecNormalize``'s statistics. If that fails, an earlier file is left as it was."""
        with atomic_file(path) as file:
            self._write(file, set(exclude or ()), include)

    def save_checkpoint(self, path: PathOrFile) -> None:
        """
        Save all that the run is, so that :meth:`load_checkpoint` goes on from it exactly.

        Called by a callback during a rollout, it waits for that rollout's update.
        """
        if self._is_learning and not self._is_between_updates:
            self._postponed += (partial(self.save_checkpoint, path),)
            return
        with atomic_file(path) as file:
            self._write(file, set(), None)
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr(RUN_MEMBER, cloudpickle.dumps(run_state.capture(self)))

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
        :param kwargs: Constructor arguments to change.
        """
        model = cls._read(Archive(path), device, custom_objects or {}, print_system_info, kwargs)
        if env is not None:
            model._attach(env, force_reset)
        elif model._saved_normalization is not None and model._saved_normalization.norm_obs:
            warnings.warn(
                "The model was trained under VecNormalize, so predict() needs normalised observations. Pass env= to "
                "load(), or pass each through model.get_vec_normalize_env().normalize_obs().",
                stacklevel=2,
            )
        return model

    @classmethod
    def load_checkpoint(cls, path: PathOrFile, env: Any, device: th.device | str = "auto", **kwargs: Any) -> Self:
        """
        Take up a run; ``learn(remaining, reset_num_timesteps=False)`` then goes on.

        :param env: Built as the run's was. If its state cannot be restored, a warning says that new episodes begin.
        :param kwargs: As for :meth:`load`.
        """
        archive = Archive(path)
        if RUN_MEMBER not in archive.members:
            raise ValueError(f"{archive.name} is a saved model, not a checkpoint. Open it with load().")
        model = cls._read(archive, device, kwargs.pop("custom_objects", None) or {}, False, kwargs)
        model._attach(env, force_reset=True, overwrite_statistics=True)
        run_state.restore(model, pickle.loads(archive.members[RUN_MEMBER]), archive)
        return model

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on ``env`` from now on. It must have the same spaces and as many environments."""
        env = self._as_vec_env(env, self.verbose)
        if self._saved_normalization is not None:
            env = with_statistics(env, self._saved_normalization)
        super().set_env(env, force_reset)
        self._saved_normalization = None

    def _attach(self, env: Any, force_reset: bool, overwrite_statistics: bool = False) -> None:
        """Give a model that has just been loaded its environment, which may have another size."""
        env = self._as_vec_env(env, self.verbose)
        if self._saved_normalization is not None:
            env = with_statistics(env, self._saved_normalization, overwrite_statistics)
        force_reset |= env.num_envs != self.n_envs
        self._saved_normalization, self.n_envs = None, env.num_envs
        super().set_env(env, force_reset)
        if self.seed is not None:
            env.seed(int(self.seed))
        self.rollout_buffer = self._new_buffer()
        self._choose_engine()

    def _excluded_save_params(self) -> list[str]:
        private = [name for name in [*vars(VariantBase), *VariantBase.__annotations__] if name.startswith("_")]
        ours = set(private) - {"_last_obs", "_last_episode_starts"}
        return [*super()._excluded_save_params(), *ours, "_saved_normalization", "lr_schedule", OUR_KEY]

    def _write(self, file: BinaryIO, exclude: set[str], include: Iterable[str] | None) -> None:
        present = {"learning_rate": self.policy.optimizer.param_groups[0]["lr"], "ent_coef": self._present_ent_coef()}
        for name in ("critic_learning_rate", "target_entropy"):
            if callable(getattr(self, name)):
                present[name] = self._present(name, getattr(self, name))

        stock = copy(self)
        attributes = vars(stock)
        moved = (self.argument_names() - STOCK_ARGUMENTS - NOT_FOR_LOAD) & attributes.keys()
        settings = {name: attributes.pop(name) for name in sorted(moved)}
        if isinstance(self.learning_rate, str | Schedule):
            settings["learning_rate"], attributes["learning_rate"] = self.learning_rate, present["learning_rate"]
        settings["ent_coef"], attributes["ent_coef"] = self.ent_coef, present["ent_coef"]
        if issubclass(self.rollout_buffer_class or object, VariantBuffer):
            for name, default in (("rollout_buffer_class", None), ("rollout_buffer_kwargs", {})):
                settings[name], attributes[name] = attributes[name], default
        settings = {
            k: str(v) if isinstance(v, Schedule) and v.has_text_form else v
            for k, v in settings.items()
            if k not in exclude
        }

        normalization = self._vec_normalize_env
        attributes[OUR_KEY] = {
            "format_version": FORMAT_VERSION,
            "package_version": __version__,
            "python": PYTHON,
            "settings": json.loads(data_to_json(settings)),
            "present": {name: float(value) for name, value in present.items()},
            "tuner": self._tuner and asdict(self._tuner),
            "mean_batch_size": self._mean_batch_size,
            "vec_normalize": normalization and base64.b64encode(cloudpickle.dumps(normalization)).decode(),
        }
        BaseAlgorithm.save(stock, file, exclude, [*(include or ()), OUR_KEY])  # type: ignore[arg-type]

    @classmethod
    def _read(
        cls,
        archive: Archive,
        device: th.device | str,
        custom_objects: dict[str, Any],
        print_system_info: bool,
        overrides: dict[str, Any],
    ) -> Self:
        arguments.refuse_unknown(overrides, cls.argument_names() - NOT_FOR_LOAD, f"{cls.__name__}.load")
        arguments.check(
            **{name: value for name, value in (custom_objects | overrides).items() if name in arguments.RULES}
        )
        ours = archive.ours
        saved = {name: value for name, value in ours.get("settings", {}).items() if name in cls.argument_names()}
        replaced = _stand_ins(archive, archive.data | saved, custom_objects | overrides) | custom_objects
        settings = json_to_data(json.dumps(saved), replaced | overrides) | overrides
        if "stats_window_size" in settings:
            settings["_stats_window_size"] = settings.pop("stats_window_size")
        optimizer_settings = {name: settings.pop(name) for name in ("use_rms_prop", "rms_prop_eps") if name in settings}
        if ours.get("tuner") and settings.get("ent_coef") == saved.get("ent_coef"):
            settings["_tuner"] = EntropyTuner(**ours["tuner"])
        settings["_mean_batch_size"] = ours.get("mean_batch_size")

        model = super().load(archive.content, None, device, replaced, print_system_info, **settings)
        vars(model).pop(OUR_KEY, None)
        _refuse_another_optimizer(model.policy.optimizer, **optimizer_settings)
        if ours.get("vec_normalize"):
            model._vec_normalize_env = model._saved_normalization = pickle.loads(
                base64.b64decode(ours["vec_normalize"])
            )
        return model


def _stand_ins(archive: Archive, table: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Values for what was saved as the bytecode of another Python version."""
    stand_ins = {}
    for name in sorted(archive.unreadable_keys(table)):
        problem = f"{archive.name} holds {name} as code of Python {archive.ours['python']}, which {PYTHON} cannot run."
        if name in given:
            stand_ins[name] = given[name]
        elif name in archive.ours["present"]:
            stand_ins[name] = archive.ours["present"][name]
            warnings.warn(f"{problem} It stays at its last value; pass {name}= to change that.", stacklevel=4)
        else:
            raise ValueError(f"{problem} Pass it again, with custom_objects={{{name!r}: ...}}.")
    return stand_ins


def _refuse_another_optimizer(
    optimizer: th.optim.Optimizer, use_rms_prop: bool | None = None, rms_prop_eps: float | None = None
) -> None:
    is_rms_prop = "rmsprop" in type(optimizer).__name__.lower()
    if use_rms_prop not in (None, is_rms_prop) or (
        is_rms_prop and rms_prop_eps not in (None, optimizer.defaults["eps"])
    ):
        raise ValueError(
            f"use_rms_prop and rms_prop_eps cannot change the saved {type(optimizer).__name__} and its state. "
            "Leave them out, or make a new model and copy the weights with policy.load_state_dict()."
        )
