"""A process's global random generators, from which environments, dropout and custom policies draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th


def capture(device: th.device | None = None) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": th.get_rng_state().numpy(),
        "cuda": th.cuda.get_rng_state(device).numpy() if device and device.type == "cuda" else None,
    }


def restore(streams: dict[str, Any], device: th.device | None = None) -> None:
    random.setstate(streams["python"])
    np.random.set_state(streams["numpy"])
    th.set_rng_state(th.from_numpy(streams["torch"]))
    if streams["cuda"] is not None and device and device.type == "cuda":
        th.cuda.set_rng_state(th.from_numpy(streams["cuda"]), device)


@contextmanager
def kept(device: th.device | None = None) -> Iterator[None]:
    """Put the generators back when the block ends."""
    streams = capture(device)
    try:
        yield
    finally:
        restore(streams, device)
