"""Limiting the threads of torch and of the BLAS libraries that NumPy and Numba call."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  Loads the BLAS that Numba calls, so that it is found.
import torch as th
from threadpoolctl import ThreadpoolController


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limited_threads(count: int, torch_too: bool = True) -> Iterator[None]:
    """
    Use ``count`` threads until the block ends. Sums are rounded differently on other counts.

    BLAS has one limit for the process. OpenMP, under torch, has one for each thread that calls it.
    """
    before = th.get_num_threads()
    try:
        with _blas().limit(limits=count):
            if torch_too:
                th.set_num_threads(count)
            yield
    finally:
        if torch_too:
            th.set_num_threads(before)
