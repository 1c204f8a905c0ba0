"""The BLAS libraries that NumPy and Numba call, for limiting their threads."""

from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  Loads the one that Numba calls, so that it is found.

    return ThreadpoolController().select(user_api="blas")
