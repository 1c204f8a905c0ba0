"""
A model's attributes, to and from the tables in its file.

Stock's keys hold only what stock can open. Our own arguments, the schedules and ``VecNormalize`` lie under one key.
"""

import inspect
import json
import warnings
from dataclasses import asdict
from typing import Any

import cloudpickle
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.save_util import data_to_json

from sb3_a2c_variants import __version__, arguments, schedules
from sb3_a2c_variants.base import VariantBase
from sb3_a2c_variants.buffer import VariantBuffer
from sb3_a2c_variants.persistence.archive import FORMAT_VERSION, OUR_KEY, Archive, Unreadable
from sb3_a2c_variants.training.entropy import EntropyTuner

STOCK_ARGUMENTS = frozenset(inspect.signature(A2C).parameters)
NORMALIZATION = "vec_normalize"
# The saved weights and optimizer state fit no other value of these.
SETTLED = frozenset({"use_sde", "use_rms_prop", "rms_prop_eps", "policy_kwargs"})


def to_save(model: VariantBase, exclude: set[str]) -> dict[str, Any]:
    """The model's attributes as they are to be written."""
    attributes = dict(vars(model))
    own = sorted((model.argument_names() - STOCK_ARGUMENTS) & attributes.keys())
    settings = {name: attributes.pop(name) for name in own}
    settings |= {name: getattr(model, name) for name in arguments.SCHEDULED} | {NORMALIZATION: model._vec_normalize_env}
    if model.lr_schedule != schedules.as_schedule(model.learning_rate):
        settings["learning_rate"] = model.lr_schedule  # SB3's way of changing the rate is to set this.
    if issubclass(model.rollout_buffer_class or object, VariantBuffer):
        settings |= {name: attributes.pop(name) for name in ("rollout_buffer_class", "rollout_buffer_kwargs")}
    settings = {name: _as_text(value) for name, value in settings.items() if name not in exclude}
    present = {name: _present(model, name, settings[name]) for name in arguments.SCHEDULED if name in settings}
    attributes |= {name: present[name] for name in present.keys() & STOCK_ARGUMENTS}
    attributes[OUR_KEY] = {
        "format_version": FORMAT_VERSION,
        "package_version": __version__,
        "settings": json.loads(data_to_json(settings)),
        "present": present,
        "tuner": model._tuner and asdict(model._tuner),
        "mean_batch_size": model._mean_batch_size,
    }
    return attributes


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, schedules.Schedule) and value.has_text_form else value


def _present(model: VariantBase, name: str, value: Any) -> float | None:
    if name == "ent_coef" and model._tuner:
        return model._tuner.coefficient
    if value is None or value == "auto":
        return None
    # A copy is asked: a user's function may keep state, and saving must not change the run.
    return float(model._present(name, cloudpickle.loads(cloudpickle.dumps(value))))


def loaded(archive: Archive, known: frozenset[str], given: dict[str, Any], exact: bool) -> dict[str, Any]:
    """
    The attributes of the model in ``archive``.

    :param known: The arguments that the loading class takes.
    :param given: Values to use in place of the saved ones, which are then not unpickled.
    :param exact: Refuse a schedule that cannot be unpickled, rather than hold it at its last value.
    """
    settings, present = archive.ours.get("settings", {}), archive.ours.get("present", {})
    # Stock keeps our key when it saves a file again, so what has been changed there since must win.
    changed_in_stock = {name for name, value in present.items() if archive.data.get(name, value) != value}
    table = archive.data | {
        name: settings[name] for name in settings.keys() & ({*known, NORMALIZATION} - changed_in_stock)
    }
    given = {"lr_schedule": None} | given
    attributes = {name: _unpacked(archive, name, entry, exact) for name, entry in table.items() if name not in given}
    attributes |= {name: value for name, value in given.items() if name in table or name in known}

    checked = sorted(attributes.keys() & known & arguments.RULES.keys())
    try:
        arguments.check(**{name: attributes[name] for name in checked})
    except ValueError as error:
        raise ValueError(f"In {archive.name}, {error} Pass another value to load().") from None
    if "stats_window_size" in attributes:
        attributes["_stats_window_size"] = attributes.pop("stats_window_size")
    attributes["rollout_buffer_kwargs"] = dict(attributes.get("rollout_buffer_kwargs") or {})
    if "policy_kwargs" in given:
        attributes["policy_kwargs"] = _saved_optimizer(archive) | dict(given["policy_kwargs"] or {})
    if archive.ours.get("tuner") and attributes.get("ent_coef") == settings.get("ent_coef"):
        attributes["_tuner"] = EntropyTuner(**archive.ours["tuner"])
    return attributes | {"_mean_batch_size": archive.ours.get("mean_batch_size")}


def _unpacked(archive: Archive, name: str, entry: Any, exact: bool) -> Any:
    try:
        return archive.unpack(entry)
    except Unreadable as error:
        problem = f"The {name} in {archive.name} cannot be used: {error}."
        remedy = f"Pass it again, with custom_objects={{{name!r}: ...}}."
        stock_rate = max(float(archive.optimizer_options()["lr"]), 0.0)
        last_values = archive.ours.get("present", {"learning_rate": stock_rate})
        if exact or name not in last_values:
            raise ValueError(f"{problem} {remedy}") from error
        warnings.warn(f"{problem} It stays at its last value, {last_values[name]:g}. {remedy}", stacklevel=6)
        return last_values[name]


def _saved_optimizer(archive: Archive) -> dict[str, Any]:
    """The constructor puts RMSprop into ``policy_kwargs``, so the user's own copy lacks it."""
    # SB3 writes each entry's text beside the pickle.
    is_default = archive.data.get("policy_kwargs", {}).get("optimizer_class") == str(th.optim.RMSprop)
    return {"optimizer_class": th.optim.RMSprop} if is_default else {}


def refuse_changes(archive: Archive, overrides: dict[str, Any]) -> None:
    """The arguments in ``SETTLED`` may be given again, but not changed."""
    optimizer = archive.optimizer_options()
    saved = {"use_sde": archive.data.get("use_sde", False), "use_rms_prop": "alpha" in optimizer}
    if saved["use_rms_prop"]:
        saved["rms_prop_eps"] = optimizer["eps"]
    if overrides.get("policy_kwargs") is not None:
        saved["policy_kwargs"] = _unpacked(archive, "policy_kwargs", archive.data["policy_kwargs"], exact=True)
        overrides = overrides | {"policy_kwargs": saved["policy_kwargs"] | dict(overrides["policy_kwargs"])}
    for name in sorted(saved.keys() & overrides.keys()):
        if overrides[name] != saved[name]:
            raise ValueError(
                f"{name}={overrides[name]!r} is not allowed: the weights and the optimizer's state were saved with "
                f"{saved[name]!r}. Leave it out, or copy the weights to a new model with policy.load_state_dict()."
            )
