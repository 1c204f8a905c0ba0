"""Moving arrays to a GPU and back, as seldom as possible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_a2c_variants.common.kernels import lean_kernel, sized_for


def send(array: np.ndarray, device: th.device) -> th.Tensor:
    """Always in one layout, as another would be rounded differently."""
    return th.as_tensor(array, device=device).contiguous()


def packed(tensors: Sequence[th.Tensor | None]) -> tuple[th.Tensor, list[Any]]:
    """One flat tensor, which takes one transfer, and the shapes of its parts."""
    flat = th.cat([each.detach().reshape(-1) for each in tensors if each is not None]).float()
    return flat, [None if each is None else each.shape for each in tensors]


def unpacked(flat: Any, shapes: list[Any]) -> list[Any]:
    """The parts of an array or a tensor, as views."""
    parts, stop = [], 0
    for shape in shapes:
        parts.append(None if shape is None else flat[stop : (stop := stop + shape.numel())].reshape(shape))
    return parts


def fetch(flat: th.Tensor, shapes: list[Any]) -> list[Any]:
    """What was :func:`packed`, in new arrays."""
    return unpacked(flat.to("cpu", copy=True).numpy(), shapes)


class Mirror:
    """
    A rollout's observations, twice: in pinned memory, from which a GPU reads fastest, and on the GPU.

    Each step's are sent to act on, and stay for the update. That sends the buffer only if it differs from them, as
    after a callback's edit. It hands out copies, as a user's layer may change its input in place.
    """

    def __init__(self, device: th.device) -> None:
        self._device, self._filled = device, 0
        self._allocate(np.empty(0))

    def add(self, step: np.ndarray) -> th.Tensor:
        start, stop = self._filled, self._filled + len(step)
        if not self._has_room(step, stop):
            return send(step, self._device)
        self._filled = stop
        return self._send(step, slice(start, stop))

    def rollout(self, rows: np.ndarray) -> th.Tensor:
        filled, self._filled = self._filled, 0
        if not self._has_room(rows, len(rows)):
            self._allocate(rows)
        elif filled == len(rows) and _same(rows, self._host[:filled]):
            return self._on_device[:filled].clone()
        return self._send(rows, slice(len(rows)))

    def _has_room(self, rows: np.ndarray, stop: int) -> bool:
        return stop <= len(self._host) and (rows.shape[1:], rows.dtype) == (self._host.shape[1:], self._host.dtype)

    def _allocate(self, rows: np.ndarray) -> None:
        dtype = th.from_numpy(np.empty(0, rows.dtype)).dtype
        self._pinned = th.empty(rows.shape, dtype=dtype, pin_memory=self._device.type == "cuda")
        self._host, self._on_device = self._pinned.numpy(), th.empty(rows.shape, dtype=dtype, device=self._device)

    def _send(self, rows: np.ndarray, place: slice) -> th.Tensor:
        # The copy is done before these rows are written again, as the caller waits for what it computes from them.
        self._host[place] = rows
        return self._on_device[place].copy_(self._pinned[place], non_blocking=True).clone()


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    """``np.array_equal`` would write a result for each byte, and take longer than sending them."""
    return sized_for(first.nbytes, _same_bytes)(first.ravel().view(np.uint8), second.ravel().view(np.uint8))


@lean_kernel
def _same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    difference = np.uint8(0)
    for j in range(len(first)):
        difference = np.uint8(difference | (first[j] ^ second[j]))
    return difference == 0
