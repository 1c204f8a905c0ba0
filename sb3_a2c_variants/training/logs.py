"""SB3's logger: where it writes, and what an update records."""

import os
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger, configure
from stable_baselines3.common.utils import configure_logger

EXCLUDED = {"train/n_updates": "tensorboard"}


def record(logger: Logger, figures: dict[str, float]) -> None:
    for key, value in figures.items():
        logger.record(key, value, EXCLUDED.get(key))


def open_logger(model: BaseAlgorithm, name: str, own_run: str | None) -> tuple[Logger, str | None]:
    """
    Stock's logger, but a run that goes on does so in its own folder. Stock would take the newest, whoever's it is.

    :param own_run: The name of the folder that the model has been writing to, such as ``A2C_3``.
    :return: The logger, and that name from now on.
    """
    root, goes_on = model.tensorboard_log, model.num_timesteps > 0
    if root is not None and goes_on and own_run and own_run.rpartition("_")[0] == Path(name).name:
        folder = Path(root, name).with_name(own_run)
        logger = configure(str(folder), ["stdout", "tensorboard"] if model.verbose >= 1 else ["tensorboard"])
    else:
        logger = configure_logger(model.verbose, root and os.fspath(root), name, not goes_on)
    return logger, root and Path(str(logger.dir)).name
