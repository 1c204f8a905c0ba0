"""The files of every format version must open in every later release."""

import base64
import json
import re
import zipfile

import numpy as np
import pytest

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.persistence.archive import FORMAT_VERSION
from tests.data.make import HERE, SETTINGS, STEPS, actions_of, make_env
from tests.long_runs import finish, learned, pendulums

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request):
    return HERE / f"format-{request.param}"


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def test_a_model_opens_and_trains_on(folder, expected, engine):
    model = A2CVariant.load(folder / "model.zip", make_env(), engine=engine)
    assert {name: getattr(model, name) for name in SETTINGS} == SETTINGS and model.full_episodes
    np.testing.assert_allclose(actions_of(model), expected["actions"], atol=1e-5)
    assert model.learner.tuner.coefficient == pytest.approx(expected["ent_coef"])
    assert np.isfinite(learned(model.learn(20))).all()


def test_a_checkpoint_goes_on_as_its_run_did(folder, expected, engine):
    model = A2CVariant.load_checkpoint(folder / "checkpoint.zip", make_env(), engine=engine)
    # Another processor rounds otherwise.
    np.testing.assert_allclose(learned(finish(model, STEPS)), expected["learned"], atol=1e-4)


def test_a_checkpoint_with_normalisers_and_the_natural_gradient_goes_on_as_its_run_did(engine):
    folder = HERE / "format-2"
    model = finish(A2CVariant.load_checkpoint(folder / "natural.zip", pendulums(), engine=engine), STEPS)
    expected = json.loads((folder / "expected.json").read_text())["natural"]
    np.testing.assert_allclose(model.policy.parameters_to_vector(), expected, atol=2e-3)


def test_what_is_written_today_pickles_no_class_of_this_package_and_no_code(folder, tmp_path):
    A2CVariant.load(folder / "model.zip", make_env()).learn(20).save_checkpoint(tmp_path / "first.zip")
    A2CVariant.load_checkpoint(folder / "checkpoint.zip", make_env()).save_checkpoint(tmp_path / "second.zip")
    for path in tmp_path.iterdir():
        with zipfile.ZipFile(path) as archive:
            packed = re.findall(rb'":serialized:": "(.*?)"', archive.read("data"))
            pickles = [archive.read("run.pkl"), *map(base64.b64decode, packed)]
        assert len(pickles) > 5 and not any(b"sb3_a2c_variants" in each or b"CodeType" in each for each in pickles)
