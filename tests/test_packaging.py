import os
import shutil
import subprocess
import sys
import zipfile
from configparser import ConfigParser

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.long_runs import ROOT

PACKAGE = "sb3_a2c_variants"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder into which a wheel, built from a copy of the sources, has been unpacked."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / PACKAGE, source / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    return site


def files_under(folder):
    return {
        path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    }


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(installed):
    assert files_under(installed / PACKAGE) == files_under(ROOT / PACKAGE)
    (metadata,) = (path for path in installed.iterdir() if path.name != PACKAGE)
    assert f"a2c-variants = {PACKAGE}.cli:main" in (metadata / "entry_points.txt").read_text()
    assert list(metadata.rglob("LICENSE"))


TRAIN = f"""
import {PACKAGE}
model = {PACKAGE}.A2CVariant("MlpPolicy", "CartPole-v1").learn(100)
print({PACKAGE}.__file__, model.engine_name, model._n_updates)
"""


def test_it_trains_from_a_folder_that_it_cannot_write_to(installed, tmp_path):
    # Root ignores permissions, but cannot make a folder where a file lies.
    for folder in {path.parent for path in installed.rglob("*.py")}:
        (folder / "__pycache__").touch()
    variables = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    variables |= {"PYTHONPATH": str(installed), "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", TRAIN], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert run.stdout == f"{installed / PACKAGE / '__init__.py'} numba 20\n", run.stderr
    assert list(tmp_path.rglob("*.nbc")), "what was compiled is not kept in the user's cache"


def test_every_requirement_has_a_pinned_version_that_meets_it():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {
        canonicalize_name(name): version for name, version in (each.split("==") for each in lines if "==" in each)
    }
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    for text in (setup["options"]["install_requires"] + setup["options.extras_require"]["dev"]).split():
        requirement = Requirement(text)
        assert pinned[canonicalize_name(requirement.name)] in requirement.specifier, text
