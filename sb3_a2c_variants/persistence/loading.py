"""A model from the tables in its file, with the changes that the caller of ``load`` asks for."""

import warnings
from collections.abc import Callable
from typing import Any

import torch as th

from sb3_a2c_variants.common.rules import refuse_unknown_arguments
from sb3_a2c_variants.envs.statistics import made_usable
from sb3_a2c_variants.persistence.archive import OUR_KEY, Archive, Unreadable
from sb3_a2c_variants.persistence.saving import NORMALIZATION
from sb3_a2c_variants.training.settings import Settings

# The attribute that tells a model that it is being built to be loaded, and onto which device.
DEVICE = "_loading_onto"


def read(
    algorithm: Any,
    stock_load: Callable[..., Any],
    archive: Archive,
    device: th.device | str,
    custom_objects: dict[str, Any],
    overrides: dict[str, Any],
    print_system_info: bool = False,
    exact: bool = False,
) -> Any:
    """
    A model of the class ``algorithm``, which has no environment yet.

    :param stock_load: SB3's own ``load``, bound to that class.
    :param custom_objects: Values to use in place of the saved ones, which are then not unpickled.
    :param overrides: Arguments to change.
    :param exact: Refuse a schedule that cannot be unpickled, rather than hold it at its last value.
    """
    known = algorithm.argument_names() - {"policy", "env", "device", "_init_setup_model"}
    refuse_unknown_arguments(overrides, known, f"{algorithm.__name__}.load")
    Settings.check(device=device)
    attributes = _attributes(archive, algorithm.settings_class, known, custom_objects, overrides, exact)
    # SB3 takes custom_objects for the keys of its table, and keywords for any other.
    others = {name: value for name, value in attributes.items() if name not in archive.data}
    model = stock_load(
        archive.content,
        device="cpu" if device == "auto" else device,
        custom_objects=attributes | {OUR_KEY: None},
        print_system_info=print_system_info,
        **others | {DEVICE: device},
    )
    vars(model).pop(OUR_KEY, None)
    model.learner.load_state_dict(model.learner.state_dict() | _learner_state(archive, model.ent_coef))
    return model


def _attributes(
    archive: Archive,
    kind: type[Settings],
    known: frozenset[str],
    custom_objects: dict[str, Any],
    overrides: dict[str, Any],
    exact: bool,
) -> dict[str, Any]:
    kind.check(**{name: value for name, value in (custom_objects | overrides).items() if name in known})
    settings, present = archive.ours.get("settings", {}), archive.ours.get("present", {})
    # Stock keeps our key when it saves a file again, so what has been changed there since must win.
    changed_in_stock = {name for name, value in present.items() if archive.data.get(name, value) != value}
    ours = settings.keys() & ({*known, NORMALIZATION, "policy_class"} - changed_in_stock)
    table = archive.data | {name: settings[name] for name in ours}

    fixed = {name: overrides[name] for name in overrides.keys() & kind.declared("fixed")}
    _refuse_changes(archive, table, fixed)
    given = {"lr_schedule": None} | custom_objects | {name: overrides[name] for name in overrides.keys() - fixed}
    attributes = {name: _unpacked(archive, name, entry, exact) for name, entry in table.items() if name not in given}
    attributes |= {name: value for name, value in given.items() if name in table or name in known}
    try:
        kind.check(**{name: attributes[name] for name in sorted(attributes.keys() & known)})
    except ValueError as error:
        raise ValueError(f"In {archive.name}, {error} Pass another value to load().") from None

    if normalizer := made_usable(attributes.pop(NORMALIZATION, None)):
        attributes.setdefault("_vec_normalize_env", normalizer)
    if "stats_window_size" in attributes:
        attributes["_stats_window_size"] = attributes.pop("stats_window_size")
    attributes["rollout_buffer_kwargs"] = dict(attributes.get("rollout_buffer_kwargs") or {})
    if "policy_kwargs" in given:
        attributes["policy_kwargs"] = _saved_optimizer(archive) | dict(given["policy_kwargs"] or {})
    return attributes


def _learner_state(archive: Archive, ent_coef: Any) -> dict[str, Any]:
    """What the file has of it. A tuned entropy coefficient starts again if ``ent_coef`` has been changed."""
    state = {name: archive.unpack(entry) for name, entry in archive.ours.get("learner", {}).items()}
    state.pop("n_updates", None)  # It is one of stock's attributes too, and stock may have trained on.
    return state if ent_coef == archive.ours.get("settings", {}).get("ent_coef") else state | {"tuner": None}


def warn_of_missing_statistics(archive: Archive, model: Any) -> None:
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and normalizer.norm_obs and model.env is None:
        warnings.warn(
            "The model was trained under VecNormalize, so predict() needs normalised observations. Pass env= to "
            "load(), or pass each through model.get_vec_normalize_env().normalize_obs().",
            stacklevel=3,
        )
    elif normalizer is None and not archive.ours and archive.data.get("_last_original_obs") is not None:
        warnings.warn(
            f"{archive.name} was trained under VecNormalize, whose statistics stock A2C saves in a file of their "
            "own. Pass env=VecNormalize.load(that_file, env).",
            stacklevel=3,
        )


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


def _refuse_changes(archive: Archive, table: dict[str, Any], fixed: dict[str, Any]) -> None:
    """The settings that the weights depend on may be given again, but not changed."""
    saved: Any
    for name, value in sorted(fixed.items()):
        if name in ("use_rms_prop", "rms_prop_eps"):  # These are known by the optimizer alone.
            options = archive.optimizer_options()
            saved = "alpha" in options if name == "use_rms_prop" else options["eps"] if "alpha" in options else value
        else:
            saved = _unpacked(archive, name, table.get(name, False), exact=True)
        if (saved | dict(value or {}) if name == "policy_kwargs" else value) != saved:
            raise ValueError(
                f"{name}={value!r} is not allowed: the weights and the optimizer's state were saved with "
                f"{saved!r}. Leave it out, or copy the weights to a new model with policy.load_state_dict()."
            )
