"""Through their one user, which needs each of them."""

import numba
import numpy as np
import pytest

from sb3_a2c_variants.engines.numba.products import multiply_small

compiled = numba.njit(lambda left, right, out: multiply_small(left, right, out))


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_small_product_is_numpys_and_writes_nowhere_else(order):
    rng = np.random.default_rng(0)
    for rows, depth, columns in rng.integers([2, 2, 16], [12, 9, 50], (60, 3)):
        left = np.array(rng.standard_normal((rows, depth)), np.float32, order=order)
        right, memory = rng.standard_normal((depth, columns), np.float32), np.full(rows * columns + 64, 7, np.float32)
        compiled(left, right, out := memory[32:-32].reshape((rows, columns), order=order))
        np.testing.assert_allclose(out, left @ right, atol=1e-5)
        assert (memory[:32] == 7).all() and (memory[-32:] == 7).all()
