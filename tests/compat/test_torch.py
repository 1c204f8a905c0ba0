"""These fail when torch renames what ``compat.torch`` reads."""

from importlib import import_module

import pytest
import torch as th
from torch.utils.hooks import RemovableHandle

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.compat import torch as compat
from tests.stock import assert_trains_as_stock


def nothing(*_):
    pass


@pytest.fixture
def layer():
    return th.nn.Linear(1, 1)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_modules_hooks_are_seen(layer, kind):
    made = compat.hooks_ever_made()
    assert not compat.has_hook(layer) and not compat.has_global_hook() and compat.hooks_ever_made() == made
    getattr(layer, f"register_{kind}_hook")(nothing)
    assert compat.has_hook(layer) and compat.hooks_ever_made() != made
    with getattr(th.nn.modules.module, f"register_module_{kind}_hook")(nothing):
        assert compat.has_global_hook()


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_weights_hooks_are_seen(layer, register):
    assert not compat.has_gradient_hook(layer.weight)
    getattr(layer.weight, register)(nothing)
    assert compat.has_gradient_hook(layer.weight)


@pytest.mark.parametrize("kind", ["pre", "post"])
def test_an_optimizers_hooks_are_seen(layer, kind):
    optimizer = th.optim.SGD(layer.parameters())
    assert not compat.has_step_hook(optimizer)
    with getattr(import_module("torch.optim.optimizer"), f"register_optimizer_step_{kind}_hook")(nothing):
        assert compat.has_step_hook(optimizer)
    getattr(optimizer, f"register_step_{kind}_hook")(nothing)
    assert compat.has_step_hook(optimizer)


def test_a_modules_members_are_live(layer):
    layers = th.nn.Sequential(layer)
    found = compat.members_and_hooks([layers, layer])
    layers.append(added := th.nn.Tanh())
    layer.bias = None
    assert found == [{"0": layer, "1": added}, {"weight": layer.weight, "bias": None}]


@pytest.mark.parametrize("names", ["MODULE_HOOKS", "PARAMETER_HOOKS", "STEP_HOOKS", "GLOBAL_STEP_HOOKS"])
def test_where_a_name_has_gone_torch_does_the_work(monkeypatch, names):
    monkeypatch.setattr(compat, names, ("_renamed",))
    assert assert_trains_as_stock(calls=(30,))[0].engine_name == "torch"


def test_without_a_count_of_hooks_the_policy_is_looked_at_anew(monkeypatch):
    monkeypatch.delattr(RemovableHandle, "next_id")
    assert compat.hooks_ever_made() != compat.hooks_ever_made()
    assert A2CVariant("MlpPolicy", "CartPole-v1").learn(10).learner.n_updates == 2


def test_distributions_check_their_arguments_again_after_the_block():
    th.distributions.Distribution.set_default_validate_args(True)
    with compat.unvalidated_distributions():
        th.distributions.Normal(0.0, -1.0)
    with pytest.raises(ValueError, match="scale"):
        th.distributions.Normal(0.0, -1.0)
