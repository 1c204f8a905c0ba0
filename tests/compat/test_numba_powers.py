import numba
import numpy as np
import pytest

from sb3_a2c_variants.compat.numba_powers import CheckingPowers


def powers(form, base, k):
    if form == 0:
        return float(base**k)
    if form == 1:
        return float(pow(base, k))
    if form == 2:
        return float(np.power(base, k))
    if form == 3:
        return float(sum([base**j for j in (k, k)]) / 2)
    base **= k
    return float(base)


def test_an_integer_to_a_negative_power_is_an_error_and_not_zero():
    checked = numba.njit(pipeline_class=CheckingPowers)(powers)
    for form in range(5):
        assert (checked(form, 2, 3), checked(form, 2.0, -1)) == (8, 0.5)
        with pytest.raises(ValueError, match="negative power"):
            checked(form, 2, -1)
