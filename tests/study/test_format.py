"""A results folder that release 0.1.0 wrote, with the tables that it gave. Every later release must open it whole."""

import io
import shutil
from pathlib import Path

import pandas as pd
import pytest

from sb3_a2c_variants.study import Results
from tests.study.conftest import run_here, tiny_study

DATA = Path(__file__).parents[1] / "data" / "format-1"


@pytest.fixture
def folder(home):
    return shutil.copytree(DATA / "study", home / "out")


@pytest.mark.parametrize("name", ["runs", "curves", "summary", "differences"])
def test_its_tables_are_the_releases(folder, name):
    expected = pd.read_csv(DATA / "study-tables" / f"{name}.csv")
    found = getattr(Results(folder), name)[list(expected.columns)]
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(found.to_csv(index=False))), expected)


def test_it_has_a_report(folder):
    page = Results(folder).report().read_text(encoding="utf-8")
    assert all(words in page for words in ("Release 0.1", "ours, bootstrap_steps=3", "runs failed", "runs diverged"))


def test_a_new_study_in_it_loses_nothing(folder, home):
    before = Results(folder).runs
    run_here(tiny_study(home, seeds=1), home)
    (earlier,) = folder.glob("earlier/*")
    earlier.replace(folder / "study.json")
    assert Results(folder).runs.equals(before)
