"""Matrix products. For a small layer, BLAS spends more time on copying its operands than on multiplying them."""

import numpy as np

from sb3_a2c_variants.common.kernels import lean_subkernel, subkernel
from sb3_a2c_variants.compat.numba_vectors import LANES, add_multiple, load, store, zeros

# With more weights in a layer, BLAS is faster.
SMALL_LAYER = 128 * 128


@subkernel
def multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    np.dot(left, right, out)  # BLAS, after a check of the shapes.


@lean_subkernel
def multiply_small(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """``out = left @ right``, in tiles that stay in registers. A last tile overlaps the one before."""
    (rows, depth), columns = left.shape, right.shape[1]
    assert len(right) == depth and out.shape == (rows, columns) and columns >= LANES
    for top in range(0, rows, 4):
        a, b, c, d = top, min(top + 1, rows - 1), min(top + 2, rows - 1), min(top + 3, rows - 1)
        row_a, row_b, row_c, row_d = left[a], left[b], left[c], left[d]
        for start in range(0, columns, LANES):
            column = min(start, columns - LANES)
            sum_a = sum_b = sum_c = sum_d = zeros()
            for k in range(depth):
                vector = load(right, k, column)
                sum_a, sum_b = add_multiple(sum_a, row_a[k], vector), add_multiple(sum_b, row_b[k], vector)
                sum_c, sum_d = add_multiple(sum_c, row_c[k], vector), add_multiple(sum_d, row_d[k], vector)
            store(out, a, column, sum_a)
            store(out, b, column, sum_b)
            store(out, c, column, sum_c)
            store(out, d, column, sum_d)
