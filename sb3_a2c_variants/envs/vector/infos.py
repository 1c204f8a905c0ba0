"""Gymnasium's one dictionary of arrays, read as SB3's one dictionary for each environment."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Info = dict[str, Any]


def info_of(batch: Info, index: int) -> Info:
    """One environment's entries. Gymnasium marks who has ``key`` in a mask named ``_key``."""
    info = {}
    for key, value in batch.items():
        mask = batch.get(f"_{key}")
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in batch
        if is_mask or (mask is not None and not mask[index]):
            continue
        if isinstance(value, dict):
            info[key] = info_of(value, index)
        elif isinstance(value, np.ndarray) and value.shape:
            info[key] = value[index]
        else:
            info[key] = value
    return info


class StepInfos(Sequence):
    """
    The ``infos`` of one step. A dictionary is built when first read, then kept, so that edits to it last.

    :param batch: the vector environment's own ``infos``
    :param size: the number of environments
    """

    __slots__ = ("_batch", "_infos")

    def __init__(self, batch: Info, size: int) -> None:
        self._batch = batch
        self._infos: list[Info | None] = [None] * size

    def __len__(self) -> int:
        return len(self._infos)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        info = self._infos[index]
        if info is None:
            info = self._infos[index] = info_of(self._batch, index)
            info["TimeLimit.truncated"] = False
        return info

    def __setitem__(self, index: int, info: Info) -> None:
        self._infos[index] = info

    def __iter__(self) -> Iterator[Info]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> list[Info]:
        return list(self)
