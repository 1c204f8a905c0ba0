"""The results folder, and the processes that fill it."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from sb3_a2c_variants.study import Results, StudyError
from sb3_a2c_variants.study.run import provenance, training
from tests.study.conftest import TINY, run_here, tiny_study, wait_for


def records(home):
    return {path: path.read_bytes() for path in home.glob("out/runs/*/seed-*.json")}


def test_only_missing_runs_are_made(home):
    run_here(tiny_study(home, variants={"a": {}}), home)
    first = records(home)
    results = run_here(tiny_study(home, seeds=3, variants={"renamed": {}, "b": {"gamma": 0.5}}), home)
    assert first.items() < records(home).items()  # a run made again would have other times
    assert len(records(home)) == len(results.runs) == 6


@pytest.mark.parametrize("change", ["setting", "evaluation", "source", "imported source", "version"])
def test_a_change_neither_reuses_nor_deletes_a_result(home, monkeypatch, change):
    source = home / "my_env.py"
    source.write_text(source.read_text().replace("PAY = 1.0", "from wages import WAGE\n\nPAY = 1.0 * WAGE"))
    (home / "wages.py").write_text("WAGE = 1")
    run_here(tiny_study(home, "Constant", seeds=1), home)
    first = records(home)
    if change == "source":
        source.write_text(source.read_text().replace("PAY = 1.0", "PAY = 2.0"))
    if change == "imported source":
        (home / "wages.py").write_text("WAGE = 2")
    if change == "version":
        monkeypatch.setattr(provenance, "_version", lambda name: "99")
    base = {"setting": {"gamma": 0.5}, "evaluation": {"eval": {"episodes": 3}}}.get(change)
    results = run_here(tiny_study(home, "Constant", base, seeds=1), home)
    assert first.items() < records(home).items()
    assert results.runs["final"][0] == (10 if "source" in change else 5)


def test_an_edit_to_an_installed_environment_is_a_change(home, monkeypatch):
    (home / "site").mkdir()
    source = (home / "my_env.py").rename(home / "site" / "installed_env.py")
    monkeypatch.syspath_prepend(home / "site")
    for _ in range(2):
        run_here(tiny_study(home, envs="installed_env:Constant", seeds=1), home)
        source.write_text(source.read_text() + "\n")
        provenance._package_digest.cache_clear()  # as a new process would find it
    assert len(records(home)) == 2


def test_what_the_users_file_imports_from_elsewhere_counts(home, monkeypatch):
    (home / "site").mkdir()
    (home / "site" / "simulator.py").write_text("raise ImportError('imported only to be recorded')")
    monkeypatch.syspath_prepend(home / "site")
    with (home / "my_env.py").open("a") as file:
        file.write("def render():\n    import psutil, simulator, not_installed")
    found = training.check(tiny_study(home).cells[0].setup)["provenance"]
    assert found["versions"]["psutil"] == psutil.__version__
    assert set(found["sources"]) == {"my_env.py", "simulator"}


def test_a_study_that_another_replaces_can_be_reported_again(home):
    for _ in range(2):
        first = run_here(tiny_study(home, seeds=1, variants={"old": {}}), home).runs
    run_here(tiny_study(home, seeds=1, variants={"new": {"gamma": 0.5}}), home)
    (earlier,) = home.glob("out/earlier/*")
    earlier.replace(home / "out" / "study.json")
    assert Results(home / "out").runs.equals(first)


def test_an_edit_to_our_algorithm_repeats_our_runs_and_not_stocks(home, monkeypatch):
    monkeypatch.setattr(provenance, "_PACKAGE", home)
    for text in ("before", "after"):
        (home / "a2c.py").write_text(text)
        provenance._package_digest.cache_clear()
        run_here(tiny_study(home, seeds=1, variants={"stock": {}, "ours": {"algorithm": "A2CVariant"}}), home)
    assert len(records(home)) == 3


def test_a_worker_with_other_versions_makes_no_run(home):
    setup = tiny_study(home).cells[0].setup
    expected = training.check(setup)["provenance"]
    expected["versions"]["torch"] = "1.0"
    with pytest.raises(StudyError, match=r"torch 1\.0, torch 2"):
        training.run(setup, 0, expected, None)


def test_failed_runs_are_repeated_only_on_request(home):
    (home / "flag").touch()
    study = tiny_study(home, "Faulty", {"env_kwargs": {"fault": "raise", "flag": str(home / "flag")}}, seeds=1)
    run_here(study, home)
    (home / "flag").unlink()
    assert list(run_here(study, home).runs["status"]) == ["failed"]
    assert list(run_here(study, home, retry_failed=True).runs["status"]) == ["done"]
    (kept,) = home.glob("out/runs/*/failed-*-seed-0.json")
    assert "the <simulator> broke" in json.loads(kept.read_text())["traceback"]


@pytest.mark.parametrize(("content", "message"), [('{"format": 2}', "has format 2"), ('{"mine": 1}', "not a study's")])
def test_a_newer_or_foreign_folder_is_left_alone(home, content, message):
    (home / "out").mkdir()
    (home / "out" / "study.json").write_text(content)
    with pytest.raises(StudyError, match=message):
        run_here(tiny_study(home), home)
    assert (home / "out" / "study.json").read_text() == content


def test_worker_processes_give_the_same_scores_and_a_crash_costs_one_run(home):
    variants = {"sound": {}, "crash": {"env_kwargs": {"fault": "crash"}}}
    results = tiny_study(home, "Faulty", seeds=1, variants=variants).run(home / "pool", jobs=2, progress=False)
    assert list(results.runs["status"]) == ["done", "failed"]
    assert "process died (Killed)" in results.runs["error"][1]
    here = run_here(tiny_study(home, "Faulty", seeds=1), home)
    assert list(results.curves["score"]) == list(here.curves["score"])


def test_a3c_rows_run_in_a_worker_on_a_users_environment(home):
    variants = {backend: {"backend": backend} for backend in ("thread", "process")}
    base = {"algorithm": "A3C", "n_workers": 2, "n_envs": 4, "normalize": True, "steps": 400}
    study = tiny_study(home, "Constant", base, seeds=1, variants=variants, eval={"every": 200})
    results = study.run(home / "out", jobs=1, progress=False)
    assert list(results.runs["final"]) == [5, 5]
    assert (results.runs["steps"] >= 400).all()
    assert list(results.differences["batch size"]) == [10, 10]


def start(home):
    script = "from sb3_a2c_variants.study import Study; Study.load('study.yaml').run('out', jobs=1)"
    return subprocess.Popen([sys.executable, "-c", script], cwd=home, stderr=subprocess.DEVNULL)


def test_commands_share_a_folder_and_take_over_from_one_that_is_killed(home):
    flag = home / "hold"
    flag.touch()
    base = TINY | {"env_kwargs": {"fault": "wait", "flag": str(flag)}}
    study = {"envs": ["./my_env.py:Faulty"], "steps": 40, "seeds": 4, "base": base, "eval": {"every": 40}}
    (home / "study.yaml").write_text(json.dumps(study))
    with start(home) as victim, start(home) as survivor:
        try:
            wait_for(lambda: len([path for path in home.glob("hold-*") if path.read_text()]) == 2)
            assert Counter(path.name for path in home.glob("out/runs/*/seed-*")) == {"seed-0": 1, "seed-1": 1}
            (orphan,) = psutil.Process(victim.pid).children()
            os.kill(victim.pid, signal.SIGKILL)
            wait_for(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE)
            assert set(Results(home / "out").runs["status"]) == {"missing"}
            flag.unlink()
            assert survivor.wait(120) == 0
        finally:
            victim.kill()
            survivor.kill()
    assert list(Results(home / "out").runs["status"]) == ["done"] * 4
