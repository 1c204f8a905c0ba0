"""SB3's logger: where it writes, and what an update records."""

import os
from pathlib import Path

from stable_baselines3.common.logger import Logger, configure
from stable_baselines3.common.utils import configure_logger

EXCLUDED = {"train/n_updates": "tensorboard"}


def record(logger: Logger, figures: dict[str, float]) -> None:
    for key, value in figures.items():
        logger.record(key, value, EXCLUDED.get(key))


def open_logger(
    verbose: int, tensorboard_log: str | os.PathLike | None, name: str, goes_on: bool, own_run: str | None
) -> Logger:
    """
    Stock's logger, but a run that goes on does so in its own folder. Stock would take the newest, whoever's it is.

    :param own_run: The name of the folder that the model has been writing to, such as ``A2C_3``.
    """
    if tensorboard_log is not None and goes_on and own_run and own_run.rpartition("_")[0] == Path(name).name:
        folder = Path(tensorboard_log, name).with_name(own_run)
        return configure(str(folder), ["stdout", "tensorboard"] if verbose >= 1 else ["tensorboard"])
    return configure_logger(verbose, tensorboard_log and os.fspath(tensorboard_log), name, not goes_on)
