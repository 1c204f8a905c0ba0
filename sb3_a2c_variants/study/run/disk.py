"""Which models a study keeps, and the disk space that they will take."""

import logging
import shutil
from pathlib import Path

from tqdm import tqdm

from sb3_a2c_variants.common.secrets import hidden
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.folder import BEST, LAST
from sb3_a2c_variants.study.spec.cells import Cell
from sb3_a2c_variants.study.spec.settings import FOR_ENVIRONMENTS

_LARGE = 10**9

logger = logging.getLogger(__name__)


def models_to_keep(cell: Cell, keep_models: bool | str | None) -> tuple[str, ...]:
    """The names of their files."""
    if not keep_models:
        return ()
    for key, value in cell.setup.settings.items():
        if key not in (*FOR_ENVIRONMENTS, "env") and hidden(value, key) != value:
            logger.warning(f"{cell.variant!r} on {cell.env} keeps no models: they would hold the secret in its {key}.")
            return ()
    return (LAST, BEST) if keep_models == "best" else (LAST,)


def announce_space(needed: int, out: Path) -> None:
    """:param needed: Bytes, for the models of the runs that are about to be made."""
    free = shutil.disk_usage(out).free
    message = f"Their models will take about {_size(needed)}, of {_size(free)} free."
    if needed > free:
        raise StudyError(f"the runs cannot start. {message} Make room, or set `keep_models: false`.")
    if needed >= _LARGE:
        logger.warning(f"{message} `keep_models: false` keeps none.")
    elif needed:
        logger.info(message)


def _size(count: int) -> str:
    number = tqdm.format_sizeof(count)
    return f"{number} B" if number[-1].isdigit() else f"{number[:-1]} {number[-1]}B"
