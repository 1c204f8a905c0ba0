import numpy as np
import pytest

from sb3_a2c_variants.study import Results, StudyError
from sb3_a2c_variants.study.spec.cells import POOLED
from tests.study.folders import run, write_folder


def test_what_each_kind_of_run_counts_for(tmp_path):
    records = [run([0, 10, 40]), run([-20, 60], "diverged", "NaN"), run([0], "failed", "broke"), None, run([0, 80])]
    results = write_folder(tmp_path, {("E", "a"): records})
    assert list(results.runs["status"]) == ["done", "diverged", "failed", "missing", "done"]
    np.testing.assert_allclose(results.runs["final"], [40, -20, np.nan, np.nan, 80])
    np.testing.assert_allclose(results.runs["area"], [25, -20, np.nan, np.nan, 80], atol=1e-9)
    assert results.runs["steps_per_second"][0] == 25
    assert results.summary.loc[0, ["done", "diverged", "failed", "missing"]].tolist() == [2, 1, 1, 1]
    assert len(results.curves) == 8


def test_environments_are_normalised_before_they_are_pooled(tmp_path):
    runs = {
        ("small", "a"): [run([0, 0.2, 0.5])] * 5,
        ("small", "b"): [run([0, 0.2, 1])] * 4 + [run([-99, 0, 99])],
        ("large", "a"): [run([-1000, -900, -500])] * 5,
        ("large", "b"): [run([-1000, -900, 0])] * 5,
    }
    results = write_folder(tmp_path, runs)
    assert results.scales[["low", "high"]].to_numpy().tolist() == [[0, 1], [-1000, 0]]
    pooled = results.summary[results.summary["env"] == POOLED]
    assert list(pooled["final"]) == [0.5, 1]
    assert pooled.iloc[1][["final_improves", "final_verdict"]].tolist() == [1, "better"]


def test_a_stated_range_is_used(tmp_path):
    results = write_folder(tmp_path, {(env, "a"): [run([0, 0, 5])] for env in "EF"}, score_range=[0, 20])
    assert results.summary["final"][0] == 0.25


def test_a_variant_without_runs_in_one_environment_is_not_pooled(tmp_path):
    runs = {(env, variant): [run([0, 1, 2])] for env in "EF" for variant in "ab"} | {("F", "b"): [None]}
    final = write_folder(tmp_path, runs).summary.set_index(["env", "variant"])["final"]
    assert np.isnan(final[POOLED, "b"]) and final["E", "b"] == 2


def test_time_to_a_score_counts_a_miss_as_infinite(tmp_path):
    quick, slow, never = run([0, 9, 0]), run([0, 0, 9]), run([0, 0, 0])
    results = write_folder(tmp_path, {("E", "a"): [quick, slow, never], ("E", "b"): [quick, never, never]})
    table = results.time_to_score({"E": 9})
    assert table[["reached", "seconds", "steps"]].to_numpy().tolist() == [[2, 4, 100], [1, np.inf, np.inf]]


def test_differences_show_defaults_and_leave_out_what_is_the_same(tmp_path):
    points = {"b": {"gamma": 0.9, "n_steps": 5, "normalize": True, "policy_kwargs": {"net_arch": [8]}}}
    table = write_folder(tmp_path, {("E", name): [run([0, 0, 0])] for name in "ab"}, points).differences
    assert list(table.columns) == [
        "env",
        "variant",
        "gamma",
        "normalize",
        "policy_kwargs.net_arch",
        "batch size",
        "updates",
    ]
    assert table.to_numpy().tolist() == [
        ["E", "a", "0.99", "false", "default", 5, 20],
        ["E", "b", "0.9", "true", "[8]", 5, 20],
    ]


def test_a_folder_without_a_study_is_refused(tmp_path):
    with pytest.raises(StudyError, match=r"holds no study\.json"):
        Results(tmp_path)
