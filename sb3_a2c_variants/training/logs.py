"""What an update logs."""

from typing import TYPE_CHECKING

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_a2c_variants.training.update import Gradient

if TYPE_CHECKING:
    from sb3_a2c_variants.a2c import A2CVariant

KEYS = "learning_rate explained_variance entropy_loss policy_loss value_loss entropy ent_coef grad_norm"
EXCLUDED = {f"train/{key}": ("",) for key in KEYS.split()} | {"train/n_updates": ("tensorboard",)}
EXCLUDED_WITH_STD = EXCLUDED | {"train/std": ("",)}


def record_update(model: "A2CVariant", gradient: Gradient, learning_rate: float, grad_norm: float) -> None:
    values = {
        "train/learning_rate": learning_rate,
        "train/n_updates": model._n_updates,
        "train/explained_variance": gradient.explained_variance,
        "train/entropy_loss": -gradient.entropy,
        "train/policy_loss": gradient.policy_loss,
        "train/value_loss": gradient.value_loss,
        "train/entropy": gradient.entropy,
        "train/ent_coef": gradient.ent_coef,
        "train/grad_norm": grad_norm,
    }
    logger, excluded = model.logger, EXCLUDED
    if (log_std := model._engine.log_std()) is not None:
        values["train/std"], excluded = float(np.add.reduce(np.exp(log_std), None)) / log_std.size, EXCLUDED_WITH_STD
    if type(logger) is Logger and "record" not in vars(logger):
        # The same as a record() for each key, which would take a tenth of a small network's update.
        logger.name_to_value.update(values)
        logger.name_to_excluded.update(excluded)
    else:
        for key, value in values.items():
            logger.record(key, value, exclude=excluded[key][0] or None)
