"""The natural gradient against autograd's Fisher matrix, its steps against their KL, and its critic against truth."""

from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.training import kfac, natural_gradient
from tests.long_runs import NATURAL, At, OwnForward, learned
from tests.stock import Hooks, weights_of
from tests.test_drop_in import Normed, OwnTrunk
from tests.toy_envs import ACTION_SPACES, IMAGE, UNIT_BOX, ASplit, Bandit, RandomWalk, choice_counts, copies, diaries


def natural_model(env, policy="MlpPolicy", layers=(5, 4), **settings):
    settings = {"natural_gradient": True, "target_kl": 1e-3, "n_steps": 16, "seed": 0} | settings
    model = A2CVariant(policy, env, policy_kwargs={"net_arch": [*layers]}, **settings)
    th.nn.init.normal_(model.policy.action_net.weight, std=0.5)  # So that the hidden layers matter from the start.
    return model


def actor_layers(policy):
    return [*policy.mlp_extractor.policy_net[::2], policy.action_net]


def flat(layer, weights=lambda parameter: parameter.detach()):
    return th.column_stack([weights(layer.weight), weights(layer.bias)]).flatten().double()


def rollout_of(model):
    buffer = model.rollout_buffer
    observations, actions = (th.tensor(each).flatten(0, 1) for each in (buffer.observations, buffer.actions))
    return observations, actions.flatten() if isinstance(model.action_space, spaces.Discrete) else actions.float()


def scores(policy, observations, actions):
    """For each layer, a row for each sample: the gradient of its action's log-probability."""
    rows = []
    for log_prob in policy.evaluate_actions(observations, actions)[1]:
        policy.zero_grad()
        log_prob.backward(retain_graph=True)
        rows.append([flat(layer, lambda parameter: parameter.grad) for layer in actor_layers(policy)])
    return [th.stack(each) for each in zip(*rows, strict=True)]


def first_step(model):
    """The policy before, and for each layer of the actor the loss's gradient and the step that was taken."""
    before = deepcopy(model.policy)
    layers = actor_layers(model.learn(1).policy)
    gradients = [flat(layer, lambda parameter: parameter.grad) for layer in layers]
    return before, gradients, [flat(new) - flat(old) for old, new in zip(actor_layers(before), layers, strict=True)]


def solve(fisher, gradient):
    return -th.linalg.solve(fisher + natural_gradient.ACTOR_DAMPING * th.eye(len(fisher)), gradient)


def cosine(first, second):
    return th.cosine_similarity(th.cat(first), th.cat(second), dim=0).item()


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_in_one_state_the_step_is_that_of_each_layers_exact_fisher_matrix(engine, actions):
    """Where all inputs are the same, the mean of a Kronecker product is the product of the means."""
    state = np.float32([0.5, -1, 2])
    model = natural_model(diaries(observations=spaces.Box(state, state), actions=actions), engine=engine)
    before, gradients, steps = first_step(model)
    fishers = [rows.T @ rows / len(rows) for rows in scores(before, *rollout_of(model))]
    assert cosine(steps, [*map(solve, fishers, gradients)]) > 0.9999 and cosine(steps, gradients) > -0.95


def test_over_many_states_the_step_is_near_that_of_the_exact_fisher_matrix(engine):
    model = natural_model(diaries(8, observations=spaces.Box(0, 4, (3,))), layers=[], n_steps=32, engine=engine)
    model.policy.action_net.weight.data *= 0.2
    before, (gradient,), step = first_step(model)
    observations = rollout_of(model)[0]
    chances = before.get_distribution(observations).distribution.probs.detach().double()
    fisher = 0
    for action in range(4):  # The exact expectation over the actions
        (rows,) = scores(before, observations, th.full((len(observations),), action))
        fisher = fisher + rows.T @ (chances[:, action, None] * rows) / len(rows)
    exact = [solve(fisher, gradient)]
    assert cosine(step, exact) > 0.98 > 0.8 > cosine([-gradient], exact)


def distributions(policy, observations, masks):
    """torch's own, one for each dimension."""
    outputs = policy.action_net(policy.mlp_extractor.forward_actor(policy.extract_features(observations))).double()
    space = policy.action_space
    if isinstance(space, spaces.Box):
        return [th.distributions.Normal(outputs, policy.log_std.double().exp())]
    if isinstance(space, spaces.MultiBinary):
        outputs = th.stack([th.zeros_like(outputs), outputs], 2).flatten(1)
    logits = outputs.masked_fill(~th.tensor(np.concatenate(masks)), -1e4) if masks else outputs
    return [th.distributions.Categorical(logits=each) for each in logits.split(choice_counts(space), 1)]


@pytest.mark.parametrize("actions", ACTION_SPACES)
@pytest.mark.parametrize("variant", [{}, {"use_masking": True}, {"ent_coef": "auto", "bootstrap_steps": 2}], ids=str)
def test_the_measured_kl_is_the_target_and_is_logged(engine, actions, variant):
    variant = {} if actions == "box" and "use_masking" in variant else variant
    model = natural_model(diaries(actions=actions), engine=engine, target_kl="linear(1e-3, 1e-4, steps=480)", **variant)
    for _ in range(10):
        before = deepcopy(model.policy)
        buffer = model.learn(1, reset_num_timesteps=False).rollout_buffer
        old, new = (distributions(each, rollout_of(model)[0], buffer.masks) for each in (before, model.policy))
        kl = sum(map(th.sum, map(th.distributions.kl_divergence, old, new))).item() / 48
        assert kl == pytest.approx(1e-3 - 9e-4 * model.num_timesteps / 480, rel=0.15)
        assert model.logger.name_to_value["train/kl"] == pytest.approx(kl, rel=1e-3)


def test_no_logit_leaps_where_the_policy_is_all_but_certain():
    model = natural_model(copies(Bandit, 4), layers=[], ent_coef=1.0, target_kl=0.01)
    model.policy.action_net.bias.data[0] = 14
    before = model.policy.action_net(th.ones(1))
    assert 0.5 < (model.learn(1).policy.action_net(th.ones(1)) - before).abs().max() <= 1.001


@pytest.mark.parametrize(
    "variant", [{}, {"full_episodes": True, "baseline": False}, {"stop_gradient": False, "gae_lambda": 0.5}], ids=str
)
def test_both_engines_take_the_same_steps(variant):
    def trained(engine):
        env = diaries(observations="dict", actions=UNIT_BOX)
        return weights_of(
            natural_model(env, "MultiInputPolicy", engine=engine, **NATURAL, **variant).learn(
                40 if "full_episodes" in variant else 200
            )
        )

    th.testing.assert_close(trained("numba"), trained("torch"), atol=2e-3, rtol=0)


def mean_values(env, states, steps, **settings):
    """The critic's values over the second half of a run. Each step fits its own batch, so single ones are noisy."""
    model, seen = natural_model(copies(env, 32), layers=[], gamma=1.0, **settings), []
    model.learn(
        steps, Hooks(rollout_end=lambda _: seen.append(model.policy.predict_values(th.arange(states)).detach()))
    )
    return th.stack(seen[len(seen) // 2 :]).mean(0).flatten().numpy()


@pytest.mark.parametrize("normalize", [False, True])
def test_the_critic_finds_the_random_walks_values(normalize):
    settings = {"normalize_values": normalize, "normalize_observations": normalize, "gae_lambda": 0.8}
    np.testing.assert_allclose(mean_values(RandomWalk, 19, 60_000, **settings), RandomWalk.VALUES, atol=0.12)


@pytest.mark.parametrize(("stop_gradient", "values"), [(True, [0.5, 1, 0]), (False, [0.5, 0.75, 0.25])])
def test_the_critic_finds_each_losss_answer_to_the_a_split(stop_gradient, values):
    found = mean_values(ASplit, 3, 20_000, bootstrap_steps=1, stop_gradient=stop_gradient, normalize_values=True)
    np.testing.assert_allclose(found, values, atol=0.04)


def test_without_a_critics_loss_the_critic_stays():
    model = natural_model(diaries(), vf_coef=0)
    before = model.policy.value_net.weight.clone()
    assert model.learn(100).policy.value_net.weight.equal(before)


def test_wide_layers_keep_a_state_no_larger_than_a_few_times_their_weights_and_still_learn():
    env = diaries(observations=spaces.Box(-1, 1, (5000,)))
    model = natural_model(env, layers=[kfac.WIDEST_FULL_FACTOR + 1] * 2).learn(100)
    arrays = [each for each in th.utils._pytree.tree_leaves(model.learner.state_dict()) if isinstance(each, np.ndarray)]
    assert sum(each.size for each in arrays) < len(weights_of(model))
    settings = NATURAL | {"target_kl": "linear(0.002, 0)", "policy_kwargs": {"net_arch": [400, 400]}}
    model = A2CVariant("MlpPolicy", copies(Bandit, 8), seed=0, **settings)
    assert model.learn(3000).policy.get_distribution(th.zeros(1)).distribution.probs[0, 1] > 0.9


@pytest.mark.parametrize(
    ("policy", "env", "settings", "reason"),
    [
        ("CnnPolicy", {"observations": IMAGE}, {}, "convolutions"),
        ("MlpLstmPolicy", {}, {}, "LSTM"),
        ("MlpPolicy", {"actions": "box"}, {"use_sde": True}, "gSDE"),
        ("MlpPolicy", {}, {"policy_kwargs": {"features_extractor_class": Normed}}, "features extractor"),
        ("MlpPolicy", {}, {"policy_kwargs": {"activation_fn": th.nn.PReLU}}, "PReLU"),
        ("MlpPolicy", {}, {"critic_learning_rate": 0.1}, "critic_learning_rate"),
        (OwnTrunk, {}, {}, "mlp_extractor"),
        (OwnForward, {}, {}, r"own forward\(\)"),
    ],
)
def test_what_it_cannot_train_is_refused_with_the_reason(policy, env, settings, reason):
    with pytest.raises(ValueError, match=f"natural_gradient=True.*{reason}"):
        A2CVariant(policy, diaries(**env), natural_gradient=True, **settings)


def test_a_gradient_that_is_not_finite_changes_no_weight(engine):
    def spoil(model):
        model.rollout_buffer.advantages[1, 2] = np.nan

    model = natural_model(diaries(), engine=engine)
    before = learned(model)
    with pytest.raises(FloatingPointError, match="gradient of environment 2"):
        model.learn(1, At(0, spoil, "rollout_end"))
    np.testing.assert_array_equal(learned(model), before)


@pytest.mark.parametrize(
    "settings", [{"backend": "thread"}, {"backend": "thread", "vtrace": True}, {"backend": "process"}], ids=str
)
def test_a3c_solves_cartpole_and_pools_the_statistics(settings):
    with A3C.from_preset("auto", make_vec_env("CartPole-v1", 8), n_workers=2, seed=0, **settings) as model:
        model.learn(25_000)
    assert model.policy.standardizers[0].count == model.policy.value_net.moments[2] == model.num_timesteps
    assert model.learner.state_dict()["natural_gradient"]["actor"]["updates"] == model.learner.n_updates
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 5), 5)[0] > 200


def test_momentum_that_has_faded_away_is_not_followed(monkeypatch):
    def silence(self):
        self.model.rollout_buffer.advantages *= 0

    monkeypatch.setattr(natural_gradient, "MOMENTUM", 0.01)
    model = natural_model(diaries(actions=UNIT_BOX), n_steps=2).learn(1)
    before = model.learn(60, Hooks(rollout_end=silence)).policy.action_net.weight.clone()
    assert th.equal(model.learn(120, Hooks(rollout_end=silence)).policy.action_net.weight, before)


@pytest.mark.parametrize("layers", [(5, 3), (5,)])
def test_a_policy_of_other_widths_starts_with_new_factors(layers):
    model = natural_model(diaries()).learn(100)
    model.policy = natural_model(diaries(), layers=layers).policy
    assert model.learn(1).logger.name_to_value["train/kl"] == pytest.approx(1e-3, rel=0.15)


def test_an_adaptive_step_shrinks_with_the_gradient_and_never_passes_the_target():
    def kl_of_each_step(adaptive_kl):
        def fade(self):
            self.model.rollout_buffer.advantages *= 0.5**self.model.learner.n_updates

        model = natural_model(diaries(actions=UNIT_BOX), adaptive_kl=adaptive_kl)
        steps = (model.learn(1, Hooks(rollout_end=fade), reset_num_timesteps=False) for _ in range(30))
        return np.array([each.logger.name_to_value["train/kl"] for each in steps]) / 1e-3

    adaptive, plain = kl_of_each_step(True), kl_of_each_step(False)
    assert plain == pytest.approx(np.ones(30), rel=0.15)
    assert adaptive[0] == plain[0] and adaptive.max() < 1.15 and adaptive[-1] < 0.1
