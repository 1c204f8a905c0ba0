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


def test_the_untrained_policys_score_is_no_part_of_the_area(tmp_path):
    results = write_folder(tmp_path, {("E", "a"): [run([untrained, 10, 30]) for untrained in (0, -1e6)]})
    assert list(results.runs["area"]) == [20, 20]


@pytest.mark.parametrize("gap", [run([0], "failed", "broke"), None], ids=["failed", "missing"])
def test_losing_the_worst_runs_wins_no_verdict(tmp_path, gap):
    whole = [run([0, seed, seed]) for seed in range(20)]
    runs = {("E", "a"): whole, ("E", "lossy"): [gap] * 12 + whole[12:]}
    runs["E", "good"] = [gap] + [run([0, 99 + seed, 99 + seed]) for seed in range(19)]
    summary = write_folder(tmp_path, runs).summary.set_index("variant")
    assert list(summary["final_verdict"][1:]) == list(summary["area_verdict"][1:]) == ["cannot tell", "better"]
    lossy = summary.loc["lossy"]
    assert lossy["final_improves_low"] < 0.5 and lossy["final_low"] < summary["final"]["a"]


def test_a_failed_run_never_reaches_a_score(tmp_path):
    results = write_folder(tmp_path, {("E", "a"): [run([0, 9, 9])] + [run([0], "failed", "broke")] * 2})
    assert results.time_to_score({"E": 9})[["runs", "reached", "steps"]].to_numpy().tolist() == [[3, 1, np.inf]]


def test_all_verdicts_of_a_report_are_corrected_together(tmp_path):
    """Winning all 25 pairs of runs has p = 0.008: enough alone, but not as one environment of eight."""
    low, high = ([run([0, level + seed, level + seed]) for seed in range(5)] for level in (0, 9))
    runs = {(env, variant): high if (env, variant) == ("A", "b") else low for env in "ABCDEFGH" for variant in "ab"}
    alone = write_folder(tmp_path / "one", {key: runs[key] for key in [("A", "a"), ("A", "b")]}).summary
    assert alone["final_verdict"][1] == "better"
    assert set(write_folder(tmp_path / "eight", runs).summary["final_verdict"].dropna()) == {"cannot tell"}
