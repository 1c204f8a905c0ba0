"""The Numba engine notices what it cannot honour, and the policy is trained as stock would train it."""

from copy import deepcopy

import pytest
import torch as th
from torch import nn

from sb3_a2c_variants import A2CVariant
from tests.reference import assert_trains_as_the_reference
from tests.stock import assert_trains_as_stock, weights_of
from tests.toy_envs import diaries


def forward_hook(policy):
    policy.mlp_extractor.policy_net[1].register_forward_hook(lambda module, inputs, output: 3 * output)


def forward_pre_hook(policy):
    policy.value_net.register_forward_pre_hook(lambda module, inputs: 3 * inputs[0])


def backward_hook(policy):
    policy.action_net.register_full_backward_hook(lambda module, d_inputs, d_outputs: (-d_inputs[0],))


def gradient_hook(policy):
    policy.value_net.weight.register_hook(lambda gradient: -gradient)


def hook_on_the_policy(policy):
    policy.register_forward_hook(lambda module, inputs, outputs: (outputs[0], outputs[1] + 1, outputs[2]))


def optimizer_hook(policy):
    def negate(optimizer, args, kwargs):
        policy.action_net.weight.grad *= -1

    policy.optimizer.register_step_pre_hook(negate)


def frozen_parameter(policy):
    policy.mlp_extractor.value_net[0].weight.requires_grad_(False)


def frozen_actor(policy):
    policy.mlp_extractor.policy_net.requires_grad_(False)
    policy.action_net.requires_grad_(False)


def other_activation(policy):
    policy.mlp_extractor.policy_net[1] = nn.Softsign()


def added_layer(policy):
    policy.mlp_extractor.value_net.append(nn.Softsign())


def replaced_method(policy):
    policy.mlp_extractor.forward_critic = lambda features: 2 * policy.mlp_extractor.value_net(features)


def replaced_distribution_method(policy):
    policy.action_dist.entropy = lambda: -policy.action_dist.distribution.entropy()


def optimizer_option(policy):
    policy.optimizer.param_groups[0]["maximize"] = True


def other_optimizer(policy):
    policy.optimizer = th.optim.SGD(policy.parameters(), 0.1)


def tied_weights(policy):
    policy.mlp_extractor.value_net[2].weight = policy.mlp_extractor.policy_net[2].weight


def supported_activation(policy):
    policy.mlp_extractor.policy_net[1] = nn.ELU()


def other_decay(policy):
    policy.optimizer.param_groups[0]["alpha"] = 0.5


def new_optimizer(policy):
    policy.optimizer = th.optim.Adam(policy.parameters(), eps=1e-5)


def loaded_vector(policy):
    policy.load_from_vector(0.9 * policy.parameters_to_vector())


def one_rebound_parameter(policy):
    policy.value_net.weight.data = 2 * policy.value_net.weight.data


def loaded_optimizer_state(policy):
    state = deepcopy(policy.optimizer.state_dict())
    for each in state["state"].values():
        each["square_avg"] += 1e-3
    policy.optimizer.load_state_dict(state)


def cleared_optimizer_state(policy):
    policy.optimizer.state.clear()


def dropped_gradients(policy):
    policy.zero_grad()


FOR_TORCH = [
    forward_hook,
    forward_pre_hook,
    backward_hook,
    gradient_hook,
    hook_on_the_policy,
    optimizer_hook,
    frozen_parameter,
    frozen_actor,
    other_activation,
    added_layer,
    replaced_method,
    replaced_distribution_method,
    optimizer_option,
    other_optimizer,
    tied_weights,
]
FOR_NUMBA = [
    supported_activation,
    other_decay,
    new_optimizer,
    loaded_vector,
    one_rebound_parameter,
    loaded_optimizer_state,
    cleared_optimizer_state,
    dropped_gradients,
]
# Looking for these at every step would cost too much. Made in mid-rollout, they hold from the update that ends it.
SEEN_BETWEEN_ROLLOUTS = [added_layer, replaced_method, tied_weights, one_rebound_parameter]


@pytest.mark.parametrize(
    ("change", "event"),
    [
        (change, event)
        for change in FOR_TORCH + FOR_NUMBA
        for event in ("training_start", "rollout_start", "step", "rollout_end")
        if event != "step" or change not in SEEN_BETWEEN_ROLLOUTS
    ],
)
def test_a_change_under_the_engine_trains_as_in_stock(change, event):
    def once(self):
        if self.num_timesteps == (21 if event == "step" else 30):
            change(self.model.policy)

    settings = {"ent_coef": 0.1, "policy_kwargs": {"net_arch": [6, 6]}}
    model, _ = assert_trains_as_stock(calls=(30, 30), hooks={event: once}, **settings)
    assert model.engine_name == ("torch" if change in FOR_TORCH else "numba")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (forward_hook, "policy_net.1 has a hook"),
        (frozen_parameter, "value_net.0.weight is frozen"),
        (other_activation, "Softsign"),
        (optimizer_option, "maximize"),
        (other_optimizer, "SGD"),
    ],
)
def test_the_reason_is_printed_or_raised(change, reason, capsys):
    auto, numba = (A2CVariant("MlpPolicy", diaries(), verbose=1, engine=each) for each in ("auto", "numba"))
    change(auto.policy)
    auto.learn(15)
    assert reason in capsys.readouterr().out.partition("Using the torch engine, because")[2]

    change(numba.policy)
    before = weights_of(numba)
    with pytest.raises(ValueError, match=f"engine='numba' cannot run this policy: .*{reason}"):
        numba.learn(15)
    assert weights_of(numba).equal(before)


def test_an_optimizer_of_some_weights_trains_only_those():
    model = A2CVariant("MlpPolicy", diaries())
    model.policy.optimizer = th.optim.RMSprop(model.policy.value_net.parameters())
    before = deepcopy(model.policy.state_dict())
    after = model.learn(30).policy.state_dict()
    assert {name for name in after if not after[name].equal(before[name])} == {"value_net.weight", "value_net.bias"}


def test_numba_takes_over_again_when_a_hook_is_removed():
    model = A2CVariant("MlpPolicy", diaries())
    handle = model.policy.value_net.register_forward_hook(lambda *_: None)
    assert model.learn(15).engine_name == "torch"
    handle.remove()
    assert model.learn(15).engine_name == "numba"


def test_a_global_hook_is_honoured():
    model, calls = A2CVariant("MlpPolicy", diaries()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        model.learn(15)
    assert model.policy.action_net in calls


def test_a_misshapen_layer_is_an_error_and_no_write_past_an_array():
    model = A2CVariant("MlpPolicy", diaries(1))
    model.policy.value_net = nn.Linear(64, 30)
    model.policy.optimizer = th.optim.RMSprop(model.policy.parameters())
    with pytest.raises(AssertionError):
        model.learn(5)


@pytest.mark.parametrize("optimizer", [th.optim.RMSprop, th.optim.SGD])
def test_a_thawed_critic_takes_the_critics_rate(optimizer):
    policy_kwargs = {"optimizer_class": optimizer}
    model = A2CVariant("MlpPolicy", diaries(), critic_learning_rate=0, policy_kwargs=policy_kwargs, engine="torch")
    layer = model.policy.mlp_extractor.value_net[0].requires_grad_(False)
    before = layer.weight.clone()
    model.learn(15)
    layer.requires_grad_(True)
    model.learn(15)
    assert layer.weight.equal(before)


class Learnt(nn.Linear):
    def __init__(self, space):
        super().__init__(3, 4)
        self.features_dim = 4


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("optimizer", [th.optim.RMSprop, th.optim.AdamW])
def test_the_critics_rate_spares_a_shared_extractor(optimizer, shared):
    policy_kwargs = {"features_extractor_class": Learnt, "share_features_extractor": shared}
    policy_kwargs |= {"optimizer_class": optimizer, "optimizer_kwargs": {"eps": 1e-5}}
    model = assert_trains_as_the_reference(diaries(), critic_learning_rate=0.01, policy_kwargs=policy_kwargs)
    assert len(model.policy.optimizer.param_groups) == 1
