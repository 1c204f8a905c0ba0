"""Keeping the workers' torch and BLAS threads within the cores."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th

from sb3_a2c_variants.blas import blas
from sb3_a2c_variants.system import usable_cores


def limit_threads(threads: int) -> None:
    """In a worker. OpenMP keeps a count for each thread, so the caller cannot set it."""
    th.set_num_threads(threads)
    blas().limit(limits=threads)


@contextmanager
def threads_for_each(n_workers: int) -> Iterator[int]:
    """A worker's share of the threads. A thread's limits hold for its whole process, so they are restored here."""
    torch_threads = th.get_num_threads()
    threads = max(1, min(torch_threads, usable_cores() // n_workers))
    try:
        with blas().limit(limits=threads):
            th.set_num_threads(threads)
            yield threads
    finally:
        th.set_num_threads(torch_threads)
