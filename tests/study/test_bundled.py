import numpy as np
import pytest
import torch

from sb3_a2c_variants.study import Study, make_model
from sb3_a2c_variants.study.bundled import a2c_measures, a2c_tasks
from sb3_a2c_variants.study.run.training import check
from sb3_a2c_variants.study.study import bundled_studies
from tests.study.conftest import run_here


@pytest.mark.parametrize("name", bundled_studies())
def test_each_bundled_study_passes_its_checks(home, name):
    cells = Study.load(name).cells
    assert len(cells) > 1
    for cell in cells:
        assert "torch" in check(cell.setup)["provenance"]["versions"]


def test_the_a_split_study_finds_the_known_values(home):
    last = run_here(Study.load("a-split", seeds=1, eval={"every": 10**6}), home).curves.groupby("variant").last()
    values = last[["value_of_A", "value_of_B", "value_of_C"]]
    assert list(values.loc["stop-gradient"]) == pytest.approx([0.5, 1, 0], abs=0.04)
    assert list(values.loc["no stop-gradient"]) == pytest.approx([0.5, 0.75, 0.25], abs=0.04)


@pytest.mark.parametrize(("actions", "pay"), [([0], 0.2), ([1, 0], 0), ([1] * 6, 1)])
def test_what_the_corridor_pays(actions, pay):
    env = a2c_tasks.Decoy()
    env.reset()
    outcomes = [env.step(action)[1:3] for action in actions]
    assert outcomes == [(0, False)] * (len(actions) - 1) + [(pay, True)]


def test_variance_inflation_of_independent_and_of_repeated_rows():
    rows = torch.randn(4000, 3, generator=torch.Generator().manual_seed(0))
    assert a2c_measures.variance_inflation(rows, 8) == pytest.approx(1, abs=0.1)
    assert a2c_measures.variance_inflation(rows.repeat_interleave(8, 0), 8) == pytest.approx(8, abs=0.01)


def test_gradient_variance_on_a_bandit():
    """One room, paying 0.2 or 1. Only the logits' biases have a gradient: (weight of the action) * (+-1/2, -+1/2)."""
    env = f"{a2c_tasks.__name__}:Decoy"
    model = make_model(env, n_envs=400, env_kwargs={"rooms": 1}, policy_kwargs={"net_arch": [1]})
    with torch.no_grad():
        for weights in model.policy.parameters():
            weights.zero_()
        model.policy.value_net.bias.fill_(0.5)
    measured = a2c_measures.gradient_variance(model, model.env)
    with_baseline, without = (2 * np.var([(0.2 - value) / 2, -(1 - value) / 2]) for value in (0.5, 0))
    assert measured["gradient_variance"] == pytest.approx(with_baseline, rel=0.05)
    assert measured["variance_relative_to_REINFORCE"] == pytest.approx(with_baseline / without, rel=1e-3)
