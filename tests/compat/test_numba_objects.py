import numba
import numpy as np
import pytest

from sb3_a2c_variants.compat.numba_objects import address_for, call_at, new_object_type, type_of, words_of


def test_compiled_code_reads_an_objects_words_and_is_called_by_its_address():
    values = {"pair": (True, -3), "rng": np.random.default_rng(1), "table": np.arange(6.0)[::2], "rate": 0.5}
    types = {name: type_of(value) for name, value in values.items()}
    words = np.array([word for name in values for word in words_of(values[name], types[name])])
    object_at = new_object_type("Example", types)[1]

    @numba.njit
    def read(address, out):
        if not len(out):
            raise KeyError("no room")
        it = object_at(address)
        out[0], out[1], out[2], out[3] = it.pair[0] + it.pair[1], it.rng.random(), it.table[2], it.rate

    out, twin = np.zeros(4), np.random.default_rng(1)
    call = numba.njit(lambda code, address, out: call_at(code, (address, out)))
    call(code := address_for(read, 0, out), words.ctypes.data, out)
    assert out.tolist() == [-2, twin.random(), 4, 0.5] and values["rng"].random() == twin.random()
    with pytest.raises(KeyError, match="no room"):
        call(code, words.ctypes.data, out[:0])
