"""
A model's attributes as the tables in its file.

Stock's keys hold only what stock can open. Our own arguments, the schedules, the learner's state and ``VecNormalize``
lie under one key.
"""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, BinaryIO

import cloudpickle
from stable_baselines3 import A2C
from stable_baselines3.common.save_util import data_to_json, save_to_zip_file

from sb3_a2c_variants import __version__, schedules
from sb3_a2c_variants.buffer import VariantBuffer
from sb3_a2c_variants.compat.sb3 import Forwarded
from sb3_a2c_variants.envs.statistics import to_store
from sb3_a2c_variants.persistence.archive import FORMAT_VERSION, OUR_KEY
from sb3_a2c_variants.training.learner import Learner
from sb3_a2c_variants.training.settings import Progress

STOCK_ARGUMENTS = frozenset(inspect.signature(A2C).parameters)
NORMALIZATION = "vec_normalize"
NOT_FOR_STOCK = "with normalisers (open this file with sb3_a2c_variants.A2CVariant.load)"


def write(
    model: Any,
    file: BinaryIO,
    left_out: set[str],
    state_dicts: list[str],
    variables: list[str],
    progress: Progress,
    notes: dict[str, Any],
) -> None:
    """
    :param left_out: The attributes that are not saved.
    :param state_dicts: With ``variables``, the attributes that torch saves, as SB3 lists them.
    :param notes: More entries for our key.
    """
    left_out = left_out | {name.partition(".")[0] for name in state_dicts + variables}
    everything = vars(model) | Forwarded.values_of(model) | {NORMALIZATION: to_store(model.get_vec_normalize_env())}
    attributes = {name: value for name, value in everything.items() if name not in left_out}
    with _naming_what_fails(attributes):
        data = _tables(attributes, model.argument_names(), model.learner, progress)
        data[OUR_KEY] |= notes
        tensors = {name: attrgetter(name)(model) for name in variables}
        save_to_zip_file(file, data, model.get_parameters(), tensors)  # type: ignore[arg-type]


def _tables(attributes: dict[str, Any], own: frozenset[str], learner: Learner, progress: Progress) -> dict[str, Any]:
    """:param own: The names of the model's arguments."""
    data = dict(attributes)
    settings = {name: data.pop(name) for name in sorted(data.keys() & {*own - STOCK_ARGUMENTS, NORMALIZATION})}
    if issubclass(data.get("rollout_buffer_class") or object, VariantBuffer):
        settings |= {name: data.pop(name) for name in ("rollout_buffer_class", "rollout_buffer_kwargs")}
    scheduled = [name for name in learner.settings.declared("schedule_of") if name in attributes]
    settings |= {name: _as_text(getattr(learner.settings, name)) for name in scheduled}
    present = {name: _present(name, settings[name], learner, progress) for name in scheduled}
    data |= {name: present[name] for name in present.keys() & STOCK_ARGUMENTS}
    if learner.settings.normalizes:
        # Stock would drop the normalisers, at worst with a warning. This way it fails, and prints the remedy.
        settings["policy_class"], data["policy_class"] = data["policy_class"], NOT_FOR_STOCK
    data[OUR_KEY] = {
        "format_version": FORMAT_VERSION,
        "package_version": __version__,
        "settings": json.loads(data_to_json(settings)),
        "present": present,
        "learner": json.loads(data_to_json(learner.state_dict())),
    }
    return data


@contextmanager
def _naming_what_fails(attributes: dict[str, Any]) -> Iterator[None]:
    """Turn an error in saving these into one that names its cause."""
    try:
        yield
    except Exception as error:
        if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own.
            raise error.__context__ from None
        for name, value in attributes.items():
            try:
                cloudpickle.dumps(value)
            except Exception as cause:
                raise TypeError(
                    f"model.{name} cannot be saved: {cause}. Leave it out with save(exclude=[{name!r}]), or with a "
                    "subclass's _excluded_save_params()."
                ) from cause
        raise


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, schedules.Schedule) and value.has_text_form else value


def _present(name: str, value: Any, learner: Learner, progress: Progress) -> float | None:
    if name == "ent_coef" and learner.tuner:
        return learner.tuner.coefficient
    if value is None or value == "auto":
        return None
    # A copy is asked: a user's function may keep state, and saving must not change the run.
    return float(progress.value(name, cloudpickle.loads(cloudpickle.dumps(value))))
