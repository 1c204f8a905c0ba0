"""Observations, and what one step leaves for the next, as the tensors of an ONNX graph."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces

Keys: TypeAlias = tuple[str | int, ...]
"""The way to one array in an observation. It is empty unless the space is a ``Dict`` or a ``Tuple``."""
Tensors: TypeAlias = dict[Keys, th.Tensor]
"""A batch of observations."""

ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def array_spaces(space: Any) -> dict[Keys, Any]:
    """In the order in which Gymnasium flattens them. Text and the like, which no policy reads, is left out."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        return {(key, *keys): part for key, child in children for keys, part in array_spaces(child).items()}
    return {(): space} if isinstance(space, ARRAYS) else {}


def input_name(keys: Keys) -> str:
    return ".".join(["observation", *map(str, keys)])


def constant(value: Any, dtype: Any = None) -> th.Tensor:
    return th.from_numpy(np.array(value, dtype))


def torch_dtype(dtype: Any) -> th.dtype:
    return getattr(th, np.dtype(dtype).name)


class State:
    """
    A row of numbers for each environment, all zero when an episode starts. Each part of the graph that remembers
    something reads its share, then writes the next one.

    :param rows: ``None`` reads as zeros, so that a first pass can find out how long a row is.
    """

    def __init__(self, rows: th.Tensor | None) -> None:
        self._rows, self._position = rows, 0
        self._written: list[th.Tensor] = []

    def read(self, batch_size: int, *shape: int) -> th.Tensor:
        if self._rows is None:
            return th.zeros(batch_size, *shape, dtype=th.float64)
        start, self._position = self._position, self._position + math.prod(shape)
        return self._rows[:, start : self._position].reshape(batch_size, *shape)

    def write(self, share: th.Tensor) -> None:
        self._written.append(share.flatten(1))

    def next_rows(self) -> th.Tensor | None:
        if not self._written:
            return None
        is_wide = any(share.dtype.itemsize >= 4 and share.dtype != th.float32 for share in self._written)
        return th.cat([share.to(th.float64 if is_wide else th.float32) for share in self._written], 1)


Transform: TypeAlias = Callable[[Tensors, State], Tensors]
"""What one wrapper does to observations."""
