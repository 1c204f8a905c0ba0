"""These fail when Numba changes what ``compat/numba.py`` relies on."""

import shutil

import numba
import numpy as np
import pytest

from sb3_a2c_variants.compat.numba import cache_on_disk, undocumented_options


def doubled(number):
    return 2 * number


@pytest.fixture
def in_a_new_process(tmp_path, monkeypatch):
    """Gives ``doubled`` as each new process would have it, and a list that grows when it has to be compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def make():
        kernel, misses = numba.njit(doubled), []
        cache_on_disk(kernel, on_miss=lambda: misses.append(1))
        return kernel, misses

    return make


def test_each_signature_is_compiled_once_and_shares_no_file(in_a_new_process, tmp_path):
    (first, first_misses), (second, second_misses) = in_a_new_process(), in_a_new_process()
    assert (first(2), second(0.25), first_misses, second_misses) == (4, 0.5, [1], [1])
    later, misses = in_a_new_process()
    assert (later(0.25), later(2), misses, sum(later.stats.cache_hits.values())) == (0.5, 4, [], 2)
    assert [path.suffix for path in tmp_path.rglob("*.nb*")] == [".nbc"] * 2


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: whole[:-100], lambda whole: whole[:999] + bytes(64) + whole[1063:]],
    ids=["empty", "cut", "overwritten in part"],
)
def test_a_damaged_file_is_written_again(in_a_new_process, tmp_path, damage):
    in_a_new_process()[0](2)
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    for expected_misses in ([1], []):
        kernel, misses = in_a_new_process()
        assert (kernel(2), misses) == (4, expected_misses)


def test_a_file_or_folder_that_cannot_be_written_is_done_without(in_a_new_process, tmp_path):
    # Root ignores permissions, but cannot write a file where a folder lies, or the other way round.
    in_a_new_process()[0](2)
    (path,) = tmp_path.rglob("*.nbc")
    path.unlink(), path.mkdir()
    kernel, _ = in_a_new_process()
    assert kernel(2) == 4
    shutil.rmtree(tmp_path / "cache"), (tmp_path / "cache").touch()
    assert kernel(0.25) == 0.5


def test_the_undocumented_options_still_hold():
    options = undocumented_options(allocates=False, called_from_python=True)
    assert len(options) == 3
    with pytest.raises(Exception, match="NRT"):
        numba.njit(**options)(lambda: np.zeros(1).sum())()


def test_options_that_are_gone_are_left_out(monkeypatch):
    monkeypatch.delattr("numba.core.cpu.CPUTargetOptions")
    assert undocumented_options(allocates=False, called_from_python=True) == {}
