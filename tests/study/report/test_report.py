import base64
import csv
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from sb3_a2c_variants.study.report import figures, findings, grid_figures
from sb3_a2c_variants.study.report.terminal import print_summary
from tests.study.folders import run, write_folder

AWKWARD = ["<script>alert(1)</script>", "=1+1", "_$x^$ 50% & \\emph{é}", "[red]../up"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def seeds(count, final):
    return [run([0, final / 2, final + seed]) for seed in range(count)]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    runs = {("E", name): seeds(6, final) for name, final in zip(AWKWARD, (100, 200, 100, 0), strict=True)}
    runs["E", AWKWARD[3]] += [run([0], "failed", "<b>broke</b>"), run([0], "diverged", "NaN")]
    points = {AWKWARD[3]: {"../<i>": "@x"}}
    results = write_folder(tmp_path_factory.mktemp("report"), runs, points, name="<i>mine</i>", stop_at=150)
    return results, Page(results.report())


def test_the_page_stands_alone_and_names_stay_text(awkward):
    _, page = awkward
    assert not page.tags & {"script", "link", "i", "b"}
    assert {*AWKWARD, "<i>mine</i>", "<b>broke</b>"} <= set(page.texts)
    assert len(page.addresses) == 6 and all(address.startswith("data:image/svg+xml") for address in page.addresses)
    for address in page.addresses[:3]:
        assert set(AWKWARD) <= set(ElementTree.fromstring(base64.b64decode(address.split(",")[1])).itertext())


def test_the_page_says_what_was_found_and_how(awkward):
    text = " ".join(awkward[1].texts)
    assert f"Better than “{AWKWARD[0]}”: “=1+1”." in text
    # The last might have won the run that failed.
    assert f"These seeds cannot tell “{AWKWARD[2]}” and “{AWKWARD[3]}” from “{AWKWARD[0]}”." in text
    for words in ("1 of 26 runs failed", "1 of 26 runs diverged", "7 separate episodes with sampled actions", "never"):
        assert words in text


def test_names_stay_text_in_the_files(awkward):
    folder = awkward[0].folder
    with (folder / "tables" / "scores.csv").open(encoding="utf-8") as file:
        assert [row["variant"] for row in csv.DictReader(file)] == [AWKWARD[0], "'=1+1", *AWKWARD[2:]]
    latex = (folder / "tables" / "scores.tex").read_text(encoding="utf-8")
    assert r"{\_\$x\textasciicircum{}\$ 50\% \& \textbackslash{}emph\{é\}}" in latex
    drawings = list(folder.rglob("*.pdf"))
    assert len(drawings) == 6 and {path.parent.name for path in drawings} == {"figures"}
    assert all(re.fullmatch(r"[\w-]+\.pdf", path.name) and path.read_bytes().startswith(b"%PDF") for path in drawings)


def test_names_stay_text_in_the_terminal(awkward, capsys):
    print_summary(awkward[0])
    lines = capsys.readouterr().out.splitlines()
    assert all(any(line.startswith(name) for line in lines) for name in AWKWARD)


@pytest.mark.parametrize(("count", "lines", "shaded"), [(3, 4, False), (5, 1, True)])
def test_few_seeds_are_drawn_singly_and_claim_no_interval(tmp_path, count, lines, shaded):
    results = write_folder(tmp_path, {("E", "a"): seeds(count, 10)})
    (panel,) = figures.learning_curves(results, "steps").axes
    assert len(panel.lines) == lines
    assert list(panel.lines[0].get_ydata()) == [0, 5, 10 + (count - 1) / 2]
    assert bool(panel.collections[0].get_paths()) == shaded
    assert any("fewer than 5" in sentence for sentence in findings.cautions(results)) != shaded


def test_one_slow_run_does_not_stretch_the_curve_by_time(tmp_path):
    runs = seeds(5, 10)
    runs[0]["curve"]["seconds"] = [0, 50, 99]
    (panel,) = figures.learning_curves(write_folder(tmp_path, {("E", "a"): runs}), "seconds").axes
    assert panel.lines[0].get_xdata()[-1] == 4


def test_effects_that_cancel_when_pooled_are_still_told(tmp_path):
    finals = {("E", "a"): 50, ("E", "b"): 100, ("F", "a"): 50, ("F", "b"): 10}
    final, _ = findings.findings(write_folder(tmp_path, {key: seeds(6, final) for key, final in finals.items()}))
    assert final == (
        "Final score over all environments. These seeds cannot tell “b” from “a”. "
        "Single environments differ: “b” is better on E; “b” is worse on F."
    )


def test_a_grid_of_two_arguments_is_a_heat_map(tmp_path):
    points = {f"{a}/{b}": {"gamma": a, "n_steps": b} for a in (1, 2) for b in (10, 20, 30)}
    runs = {("E", name): seeds(1, sum(point.values())) for name, point in points.items()}
    ((_, figure),) = grid_figures.grid_figures(write_folder(tmp_path, runs, points))
    panel = figure.axes[0]
    np.testing.assert_array_equal(panel.images[0].get_array(), [[11, 21, 31], [12, 22, 32]])
    assert [label.get_text() for label in panel.get_xticklabels()] == ["10", "20", "30"]
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("n_steps", "gamma")


def test_a_study_without_one_finished_run_still_has_a_report(tmp_path):
    runs = {(env, name): [None, run([], "failed", "broke")] for env in "EF" for name in "ab"}
    results = write_folder(tmp_path, runs)
    (tmp_path / "figures").mkdir()
    for name in ("earlier.pdf", "users-own.pdf"):
        (tmp_path / "figures" / name).touch()
    (tmp_path / ".report-files").write_text("figures/earlier.pdf")
    print_summary(results)
    assert "4 of 8 runs are still missing" in " ".join(Page(results.report()).texts)
    assert [path.name for path in tmp_path.glob("figures/*")] == ["users-own.pdf"]


def test_the_terminal_gives_the_median_training_time(tmp_path, capsys):
    runs = seeds(3, 10)
    for record, seconds in zip(runs, (2, 7, 90), strict=True):
        record["curve"]["seconds"] = [0, 1, seconds]
    print_summary(write_folder(tmp_path, {("E", "only"): runs}))
    assert next(line for line in capsys.readouterr().out.splitlines() if line.startswith("only")).split()[-1] == "7.00"
