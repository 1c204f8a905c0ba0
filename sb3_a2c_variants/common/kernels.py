"""How this package compiles its Numba kernels and caches them on disk."""

import hashlib
import math
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import numba
import numpy as np

from sb3_a2c_variants.compat.numba import cache_on_disk, undocumented_options

# False under NUMBA_DISABLE_JIT=1. Kernels then run as plain Python, with the same results but far more slowly.
COMPILES = not numba.config.DISABLE_JIT  # type: ignore[attr-defined]

# NumPy makes an array of these a little sooner than one of np.float32, which counts at each step.
FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)

# With fewer weights, handing the GIL to another thread takes longer than a pass over them.
RELEASE_GIL_FROM = 400_000
# In a batch, about this many rows take as long as one row does alone.
ROWS_AT_ONCE = 16

Function = TypeVar("Function", bound=Callable[..., Any])

# Loops may be reordered into SIMD, but NaN and infinity keep their meaning: the fault checks rely on them.
_compiler: Any = partial(numba.njit, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


def _digest_of_kernel_sources() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    compiled = (source for source in sources if b"kernels import" in source or b"numba.extending" in source)
    return hashlib.sha256(b"".join(compiled)).hexdigest()[:12]


_DIGEST = _digest_of_kernel_sources()


@cache
def _announce_compiling(subject: str) -> None:
    print(f"sb3-a2c-variants: compiling {subject} (some seconds, only once)", file=sys.stderr)


def kernel(
    function: Function, allocates: bool = True, holds_gil: bool = True, subject: str = "for this kind of policy"
) -> Function:
    """Compile ``function`` on its first call, once for an installation."""
    if not COMPILES:
        return function
    # Cache files are named after the function. Numba's own key would miss an edit to a callee in another file.
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher = _compiler(nogil=not holds_gil, **undocumented_options(allocates, called_from_python=True))(function)
    cache_on_disk(dispatcher, on_miss=partial(_announce_compiling, subject))
    return dispatcher


def subkernel(function: Function, allocates: bool = True) -> Function:
    """Compile a function that only kernels call. It is cached as part of them."""
    return _compiler(**undocumented_options(allocates, called_from_python=False))(function)


# For functions that make no array. Numba then counts no references to views, which is half a small layer's time.
lean_kernel = partial(kernel, allocates=False)
lean_subkernel = partial(subkernel, allocates=False)
# For one that runs so long that other threads should go on meanwhile.
long_kernel = partial(lean_kernel, holds_gil=False)
# A lean function cannot return a view, unless it becomes part of its caller.
inlined: Any = numba.njit(inline="always")


def is_large(weights: int) -> bool:
    return weights >= RELEASE_GIL_FROM


def copy_memory(source: Any, target: Any) -> None:
    """Between two buffers of one size. NumPy releases the GIL while it copies, which pays only for a large network."""
    source, target = memoryview(source).cast("B"), memoryview(target).cast("B")
    if is_large(source.nbytes // 8):
        np.copyto(np.asarray(target), source)
    else:
        target[:] = source


def sized_for(weights: int, lean: Function, rows: int = 1) -> Function:
    """The lean kernel or, for many weights or many rows, a twin that lets A3C's other threads run meanwhile."""
    return _twin(lean) if COMPILES and is_large(weights * (rows // ROWS_AT_ONCE or 1)) else lean


@cache
def _twin(lean: Any) -> Any:
    plain = lean.py_func
    function = FunctionType(plain.__code__, plain.__globals__, None, plain.__defaults__, plain.__closure__)
    function.__qualname__ += "_nogil"
    return lean_kernel(function, holds_gil=False)


@lean_kernel
def all_finite(numbers: np.ndarray) -> bool:
    """For a flat float32 array."""
    faults = 0
    for j in range(len(numbers)):
        faults += not math.isfinite(numbers[j])
    return faults == 0
