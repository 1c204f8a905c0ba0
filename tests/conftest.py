import pytest
import torch as th

# The tests' networks are tiny: a second thread only gets in the way of the other test processes.
th.set_num_threads(1)


@pytest.fixture(params=["numba", "torch"])
def engine(request):
    return request.param
