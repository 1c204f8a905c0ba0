"""What cannot be exported rightly is refused, and nothing is lost."""

import sys

import numpy as np
import pytest
import torch as th

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.runs import export
from sb3_a2c_variants.runs.exporting import actor, twins
from sb3_a2c_variants.runs.exporting.graph import Graph
from tests.runs.exporting.conftest import TOYS, train
from tests.runs.exporting.toys import Toy

OLDER = b"an older file"


@pytest.fixture
def refused(out):
    def refused(message, run, **arguments):
        out.parent.mkdir(exist_ok=True)
        out.write_bytes(OLDER)
        with pytest.raises(SettingsError, match=message):
            export(run, out, **{"check_steps": 30} | arguments)
        assert list(out.parent.iterdir()) == [out] and out.read_bytes() == OLDER

    return refused


@pytest.fixture
def traced_once(monkeypatch):
    """Tracing takes seconds. Later exports get the first one's graph, whatever their model."""
    first, to_onnx = [], Graph.to_onnx
    monkeypatch.setattr(Graph, "to_onnx", lambda graph: first[0] if first else first.append(to_onnx(graph)) or first[0])


@pytest.fixture
def saved(tmp_path):
    """Saves a model, and returns the arguments that export it."""

    def saved(model, actions="box"):
        model.save(tmp_path / "model.zip")
        return {"run": tmp_path / "model.zip", "env": f"{TOYS}:Toy", "env_kwargs": {"actions": actions}}

    return saved


@pytest.mark.parametrize(
    ("wrappers", "name"),
    [
        ([f"{TOYS}:Shifted"], "Shifted"),
        ([f"{TOYS}:Shifted", f"{TOYS}:Mirrored", "FlattenObservation"], "Mirrored"),
        ([{"StickyAction": {"repeat_action_probability": 0}}], "StickyAction"),
    ],
)
def test_a_wrapper_that_cannot_go_in_is_named_with_the_remedy(saved, refused, wrappers, name):
    arguments = saved(A2CVariant("MlpPolicy", Toy())) | {"wrappers": wrappers}
    refused(f"Add --keep-wrapper {name},", **arguments)
    refused(f"no wrapper 'Shift' to keep. Name one of .*{name}", keep_wrapper="Shift", **arguments)


def test_a_plain_wrapper_is_caught_when_it_changes_something(saved, refused, out, traced_once):
    arguments = saved(A2CVariant("MlpPolicy", Toy(), seed=0))
    for how in ("observation", "action", "repeat"):
        refused("--keep-wrapper Meddling", wrappers=[{f"{TOYS}:Meddling": {"how": how}}], **arguments)
    assert "check: Meddling" in export(out=out, wrappers=[{f"{TOYS}:Meddling": {"how": "not"}}], **arguments)


def test_normalize_observation_without_its_statistics(saved, refused):
    refused("lacks the statistics", wrappers=["NormalizeObservation"], **saved(A2CVariant("MlpPolicy", Toy())))


def test_atari_keeps_its_wrapper_and_its_frame_stack_goes_in(refused, out):
    pytest.importorskip("ale_py")
    settings = {"policy": "CnnPolicy", "steps": 5, "max_episode_steps": 200, "frame_stack": 4}
    network = {"features_extractor_kwargs": {"features_dim": 16}}
    wrappers = ["stable_baselines3.common.atari_wrappers:AtariWrapper"]
    run = train(env="ale_py:PongNoFrameskip-v4", wrappers=wrappers, policy_kwargs=network, **settings)
    refused("--keep-wrapper AtariWrapper", run)
    description = export(run, out, keep_wrapper="AtariWrapper", check_steps=60)
    assert "uint8 [batch, 84, 84, 1]" in description and "leave off your environment: VecFrameStack" in description


def test_the_check_fails_a_continuous_action_that_is_slightly_off(saved, refused, monkeypatch):
    monkeypatch.setattr(actor, "clipped", lambda actions, box: twins.clipped(1.01 * actions, box))
    refused("the file gave the action .* where predict", **saved(A2CVariant("MlpPolicy", Toy(), seed=0)))


@pytest.mark.parametrize(("policy", "actions"), [("MlpPolicy", "discrete"), ("MlpLstmPolicy", "dials")])
def test_the_check_passes_a_near_tie_and_fails_a_wider_gap(saved, refused, out, traced_once, policy, actions):
    """The file is of a model that prefers the first action. In the others, the second is ahead."""
    model = A2CVariant(policy, Toy(actions=actions), policy_kwargs={"net_arch": []})

    def with_lead(lead):
        with th.no_grad():
            model.policy.action_net.weight.fill_(0.01)
            model.policy.action_net.bias.copy_(th.tensor([5, 5 + lead, 0, 1, 0][: len(model.policy.action_net.bias)]))
        return saved(model, actions)

    export(out=out, check_steps=30, **with_lead(-1e-5))
    first = np.ravel(model.predict(np.zeros(3), deterministic=True)[0])[0]
    export(out=out, check_steps=30, **with_lead(1e-5))
    assert np.ravel(model.predict(np.zeros(3), deterministic=True)[0])[0] == first + 1
    refused("the file gave the action", **with_lead(1e-3))


@pytest.mark.parametrize(
    ("extractor", "message"),
    [("Branching", r"cannot be put into ONNX at toys.py, line \d+"), ("FixedBatch", r"x\.shape\[0\]")],
)
def test_code_that_cannot_be_traced(refused, capfd, extractor, message):
    refused(message, train(policy_kwargs={"features_extractor_class": f"{TOYS}:{extractor}"}))
    assert capfd.readouterr() == ("", "")


def test_the_models_own_file_is_never_the_target(saved):
    arguments = saved(A2CVariant("MlpPolicy", Toy()))
    with pytest.raises(SettingsError, match=r"such as policy\.onnx"):
        export(out=arguments["run"], **arguments)
    A2CVariant.load(arguments["run"])


@pytest.mark.parametrize("module", ["onnx", "onnxruntime", "onnxscript"])
def test_a_missing_extra(refused, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    refused(r'^export needs an extra\. .* pip install "\.\[onnx\]"$', "nowhere")
