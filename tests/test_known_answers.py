"""Problems whose answer is known without any implementation, solved by ``learn()``."""

import numpy as np
import pytest
import torch as th
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_a2c_variants import A2CVariant
from tests.stock import Hooks
from tests.toy_envs import ASplit, Fork, RandomWalk, Tabular, Treadmill, copies


def tabular(env, values=0.0, **settings):
    """A model with one weight for each state, a uniform policy and these values."""
    policy_kwargs = {"net_arch": []} | settings.pop("policy_kwargs", {})
    model = A2CVariant("MlpPolicy", env, **{"seed": 0, "policy_kwargs": policy_kwargs} | settings)
    with th.no_grad():
        model.policy.action_net.weight.zero_()
        model.policy.value_net.weight[0] = th.tensor(values)
    return model


def critic(model):
    return model.policy.predict_values(th.arange(model.observation_space.n)).detach().numpy().ravel()


def actor(model):
    return model.policy.get_distribution(th.tensor([0])).distribution.probs.detach().numpy().ravel()


@pytest.mark.parametrize(
    ("value", "reward", "next_value", "advantage"), [(5, 2, 6, 2.4), (5, -1, 4, -2.4), (7.5, 3, 5, 0)]
)
def test_an_action_grows_likelier_as_its_advantage_says(engine, value, reward, next_value, advantage):
    class OneStep(Tabular):
        n_states = 2

        def move(self, action):
            return 1, reward

    model = tabular(OneStep(), [value, next_value], gamma=0.9, n_steps=1, engine=engine).learn(1)
    assert model.rollout_buffer.advantages.item() == pytest.approx(advantage, abs=1e-6)
    assert np.sign(actor(model)[model.rollout_buffer.actions.item()] - 0.5) == np.sign(advantage)
    assert np.sign(critic(model)[0] - value) == np.sign(advantage)


@pytest.mark.parametrize(("stop_gradient", "values"), [(True, [0.5, 1, 0]), (False, [0.5, 0.75, 0.25])])
def test_a_split(engine, stop_gradient, values):
    settings = {"gamma": 1, "bootstrap_steps": 1, "n_steps": 4, "learning_rate": "linear(0.02, 0)"}
    model = tabular(copies(ASplit, 16), stop_gradient=stop_gradient, engine=engine, **settings).learn(20_000)
    assert critic(model) == pytest.approx(values, abs=0.03)


@pytest.mark.parametrize("variant", [{}, {"full_episodes": True}, {"stop_gradient": False}], ids=str)
def test_a_time_limit_is_not_an_end(variant):
    env = copies(lambda: TimeLimit(Treadmill(), 3), 2)
    model = tabular(env, gamma=0.8, learning_rate="linear(0.05, 0)", **variant).learn(4_000)
    assert critic(model) == pytest.approx([5], abs=0.02)


def early_walk_error(seed, rate, **settings):
    """The critic's mean error over its first 10 episodes, with one plain gradient step after each."""
    sgd = {"optimizer_class": th.optim.SGD}
    model = tabular(RandomWalk(), gamma=1, full_episodes=True, policy_kwargs=sgd, seed=seed, **settings)
    model.policy.value_net.bias.requires_grad_(False)
    model.learning_rate, model.max_grad_norm, model.n_steps, errors = rate, np.inf, 100, []
    for _ in range(10):
        model.learn(1, reset_num_timesteps=False)
        errors.append(np.sqrt(np.mean((critic(model) - RandomWalk.VALUES) ** 2)))
    return np.mean(errors)


@pytest.mark.parametrize(("name", "choices"), [("bootstrap_steps", [1, 6, 1000]), ("gae_lambda", [0, 0.85, 1])])
def test_the_random_walk_is_learnt_fastest_in_the_middle(name, choices):
    low, middle, high = (
        min(np.mean([early_walk_error(seed, rate, **{name: choice}) for seed in range(3)]) for rate in (1, 3, 9, 27))
        for choice in choices
    )
    assert middle < 0.95 * min(low, high)


def gradients_towards_the_long_way(n_envs, updates, **settings):
    """Each update's estimate of dJ / d(logit of the long way), before clipping, for a policy that never moves."""
    frozen = {"learning_rate": 0, "max_grad_norm": np.inf, "gamma": 1, "full_episodes": True}
    model = tabular(copies(Fork, n_envs), [2.5, 3, 3, 3, 3], **frozen, **settings)
    gradients = []

    def note(callback):
        if model._n_updates:
            gradients.append(-model.policy.action_net.weight.grad[1, 0].item())

    model.learn(10**9, Hooks(rollout_start=note, step=lambda _: len(gradients) < updates))
    return np.array(gradients[50:])


@pytest.mark.parametrize("n_envs", [1, 3])
def test_whole_episodes_and_a_baseline_add_no_bias(n_envs):
    # dJ = p (1 - p) (LONG - SHORT), over a mean length of 3. A mean over each batch would flip its sign.
    exact = 0.25 * (Fork.LONG - Fork.SHORT) / 3
    plain, with_baseline = (gradients_towards_the_long_way(n_envs, 4_000, baseline=each) for each in (False, True))
    for gradients in plain, with_baseline:
        standard_error = gradients.std() / np.sqrt(len(gradients))
        assert standard_error < exact / 10
        assert gradients.mean() == pytest.approx(exact, abs=3 * standard_error + 0.03 * exact)
    assert with_baseline.var() < plain.var() / 10


def test_reinforce_takes_the_long_way():
    model = tabular(Fork(), gamma=1, full_episodes=True, baseline=False, learning_rate=0.01, max_grad_norm=np.inf)
    assert actor(model.learn(10_000))[1] > 0.9


def test_cartpole_is_learnt():
    model = A2CVariant("MlpPolicy", make_vec_env("CartPole-v1", 8), seed=0).learn(60_000)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 5, seed=1), 5)[0] > 150
