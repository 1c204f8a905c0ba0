"""A run is reused only while all that it read is unchanged."""

import json
import tempfile
from pathlib import Path

import pytest

from sb3_a2c_variants.study import StudyError
from sb3_a2c_variants.study.run import provenance, runner, training
from tests.study.conftest import run_here, tiny_study

SIMULATOR = """
import functools, glob, importlib, os, runpy, subprocess, tempfile
from pathlib import Path
import numpy as np
from my_env import Constant

HERE = Path(__file__).parent

@functools.cache
def cached():
    return float((HERE / "pay.txt").read_text())

class Reading(Constant):
    def __init__(self, path=None, fail_while=None):
        super().__init__()
        self.path, self.fail_while = path, fail_while

    def pay(self, action):
        if self.fail_while and self.steps == 30 and os.path.exists(self.fail_while):
            raise RuntimeError("broke")
        return float({})
"""
WAYS = {
    "a data file": ("pay.txt", "(HERE / 'pay.txt').read_text()"),
    "a path from the working directory": ("pay.txt", "open('pay.txt').read()"),
    "a file that is read once": ("pay.txt", "cached()"),
    "a file opened for update": ("pay.txt", "open(HERE / 'pay.txt', 'r+').read()"),
    "a module imported by name": ("wage.py", "importlib.import_module('wage').PAY"),
    "a script": ("wage.py", "runpy.run_path(HERE / 'wage.py')['PAY']"),
    "a file given to a program": ("pay.txt", "subprocess.check_output(['cat', HERE / 'pay.txt'])"),
    "a file that only a setting names": ("pay.txt", "os.path.getsize(self.path) ** 3 // 6 + 1"),
}


def write(path, pay):
    path.write_text(f"PAY = {pay}" if path.suffix == ".py" else pay)


def reading(home, expression, base=None, **fields):
    (home / "simulator.py").write_text(SIMULATOR.format(expression))
    return tiny_study(home, envs="./simulator.py:Reading", base=base, **fields)


def records(home):
    return {path: path.read_bytes() for path in home.glob("out/runs/*/seed-*.json")}


@pytest.mark.parametrize("way", WAYS)
def test_runs_are_made_again_when_what_they_read_changes(home, monkeypatch, way):
    monkeypatch.chdir(home)
    name, expression = WAYS[way]
    write(home / name, "1")
    study = reading(home, expression, {"env_kwargs": {"path": name}} if "setting" in way else None)
    assert list(run_here(study, home).runs["final"]) == [5, 5]
    first = records(home)
    write(home / name, "1")
    run_here(study, home)
    assert records(home) == first

    write(home / name, "2.")
    assert list(run_here(study, home).runs["final"]) == [10, 10]
    assert {path.read_bytes() for path in home.glob("out/runs/*/stale-*")} == set(first.values())


def test_a_new_file_in_a_folder_that_was_listed_is_a_change(home):
    (home / "days").mkdir()
    study = reading(home, "len(glob.glob(str(HERE / 'days' / '*')))", seeds=1)
    for days in (1, 2):
        (home / "days" / str(days)).touch()
        assert run_here(study, home).runs["final"][0] == 5 * days


def test_what_a_run_writes_itself_is_no_input(home):
    (home / "logs").mkdir()
    log = "print(1, file=open(HERE / 'logs' / 'log', 'a')) or open(HERE / 'logs' / 'log').read(1)"
    simulate = "subprocess.call(f'echo {self.steps} > {HERE}/result', shell=True) or open(HERE / 'result').read()"
    base = {"env_kwargs": {"path": str(home / "logs")}, "tensorboard_log": str(home / "boards")}
    study = reading(home, f"float({log}) + float({simulate} if self.t == 1 else 0)", base)
    assert set(run_here(study, home).runs["status"]) == {"done"}
    first = records(home)
    run_here(study, home)
    assert records(home) == first


def test_a_temporary_folder_is_no_input(home):
    study = reading(home, "tempfile.TemporaryDirectory().cleanup() or 1")
    assert list(run_here(study, home).runs["final"]) == [5, 5]
    first = records(home)
    run_here(study, home)
    assert records(home) == first


def test_data_in_a_temporary_folder_from_before_the_run_is_an_input(home):
    run_here(reading(home, "1"), home)  # From here on, this process hears of every new folder.
    data = Path(tempfile.mkdtemp(dir=home), "pay.txt")
    study = reading(home, f"open({str(data)!r}).read()")
    for pay in (1, 2):
        data.write_text(str(pay))
        assert list(run_here(study, home).runs["final"]) == [5 * pay] * 2


def test_a_study_stops_if_its_data_changes_between_runs(home, monkeypatch):
    write(home / "pay.txt", "1")
    study = reading(home, WAYS["a data file"][1])
    write_json = runner.write_json

    def edit_after_the_first_run(path, content):
        write_json(path, content)
        if path.name == "seed-0.json":
            write(home / "pay.txt", "2.")

    with monkeypatch.context() as patch, pytest.raises(StudyError, match=r"pay\.txt changed while the study"):
        patch.setattr(runner, "write_json", edit_after_the_first_run)
        run_here(study, home)
    assert list(run_here(study, home).runs["final"]) == [10, 10]


def test_a_checkpoint_from_other_data_is_not_resumed(home, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_MINUTES", 1e-9)
    write(home / "pay.txt", "1")
    (home / "flag").touch()
    base = {"algorithm": "A2CVariant", "env_kwargs": {"fail_while": str(home / "flag")}}
    study = reading(home, "cached()", base, seeds=1)
    assert list(run_here(study, home).runs["status"]) == ["failed"] and list(home.glob("out/**/*.zip"))
    (home / "flag").unlink()
    write(home / "pay.txt", "2.")
    assert list(run_here(study, home).curves["score"]) == [10, 10, 10]


def test_an_edit_to_one_environment_keeps_the_runs_of_another(home):
    write(home / "pay.txt", "1")
    reading(home, "cached()")
    study = tiny_study(home, envs=["./simulator.py:Reading", "CartPole-v1"], seeds=1)
    run_here(study, home)
    write(home / "pay.txt", "2.")
    run_here(study, home)
    assert [path.parent.name[:9] for path in home.glob("out/runs/*/stale-*")] == ["simulator"]


def test_an_edit_to_the_code_that_scores_repeats_stocks_runs_too(home, monkeypatch):
    monkeypatch.setattr(provenance, "_PACKAGE", home / "package")
    (home / "package" / "study" / "run").mkdir(parents=True)
    for text in ("before", "after"):
        (home / "package" / "study" / "run" / "evaluation.py").write_text(text)
        provenance._package_digest.cache_clear()
        run_here(tiny_study(home, seeds=1), home)
    assert len(records(home)) == 2


def test_the_device_is_recorded_and_a_machine_with_another_makes_no_run(home):
    run_here(study := tiny_study(home, seeds=1), home)
    (path,) = home.glob("out/runs/*/setup.json")
    expected = json.loads(path.read_text())
    assert expected["versions"]["device"] == "cpu"
    expected["versions"]["device"] = "cuda"
    with pytest.raises(StudyError, match="would train on cpu, and the other runs on cuda"):
        training.run(study.cells[0].setup, 0, expected, None)


def test_a_variable_is_a_setting_unless_it_is_a_credential(home, monkeypatch):
    base = {"env_kwargs": {"path": "${WAGE}", "fail_while": "${API_KEY}"}}
    study = reading(home, "self.path", base, seeds=1)
    for wage, key, made in (("1", "first", 1), ("1", "second", 1), ("2", "second", 2)):
        monkeypatch.setenv("WAGE", wage)
        monkeypatch.setenv("API_KEY", key)
        assert run_here(study, home).runs["final"][0] == 5 * int(wage)
        assert len(records(home)) == made
