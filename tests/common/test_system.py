import os

import pytest

from sb3_a2c_variants.common import system


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 6), ("250000 100000", 2), ("50000 100000", 1)])
def test_the_usable_cores(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(system, "_CPU_QUOTA", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text(quota)
    assert system.usable_cores() == cores


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "folder" / "no suffix"
    with system.replacing(path) as file:
        file.write(b"first")
    with pytest.raises(KeyboardInterrupt), system.replacing(path) as file:
        file.write(b"second")
        raise KeyboardInterrupt
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"first"


@pytest.mark.parametrize("mode", [0o400, 0o600, 0o664])
def test_a_replacement_never_has_wider_permissions(tmp_path, mode):
    path = tmp_path / "private"
    path.touch()
    path.chmod(mode)
    with system.replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 & ~mode == 0
    assert path.stat().st_mode & 0o777 == mode
