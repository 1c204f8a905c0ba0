"""A3C makes A2C's updates, each exactly once, and learns."""

import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.common import kernels as compiled
from sb3_a2c_variants.engines.fused_optimizer import FusedOptimizer
from sb3_a2c_variants.engines.numba import mlp
from sb3_a2c_variants.training.learner import Learner
from sb3_a2c_variants.training.settings import Progress
from tests.a3c.toys import Calls, ConstantTarget, CountingSGD, Scripted, weights


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, space.shape[0])
        self.norm = th.nn.BatchNorm1d(space.shape[0])

    def forward(self, observations):
        return self.norm(observations)


def cartpoles():
    return make_vec_env("CartPole-v1", 3, env_kwargs={"max_episode_steps": 17})


def normalized_pendulums():
    return VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 23})), 2)


LARGE = {"net_arch": [512, 512], "ortho_init": False}
NORMALIZERS = {"normalize_observations": True, "normalize_values": True}
SAME_UPDATES = {
    "default": (cartpoles, {}),
    "torch": (cartpoles, {"engine": "torch", "ent_coef": "cosine(0.1, 0)", "learning_rate": "lin_1e-3"}),
    "n-step": (cartpoles, {"bootstrap_steps": 2, "stop_gradient": False, "critic_learning_rate": 1e-4}),
    "reinforce": (cartpoles, {"full_episodes": True, "baseline": False, "ent_coef": "auto", "use_rms_prop": False}),
    "gsde": (normalized_pendulums, {"use_sde": True, "gae_lambda": 0.9, "normalize_advantage": True}),
    "lstm": (cartpoles, {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 8}}),
    "large": (cartpoles, {"policy_kwargs": LARGE}),
    "normalizers": (partial(make_vec_env, "Pendulum-v1", 2), NORMALIZERS | {"rescale_actions": True}),
    "natural gradient": (cartpoles, NORMALIZERS | {"natural_gradient": True}),
    "adagrad": (cartpoles, {"policy_kwargs": {"optimizer_class": th.optim.Adagrad}}),
    "batch norm": (cartpoles, {"policy_kwargs": {"features_extractor_class": BatchNormExtractor}}),
}


def test_only_a_large_network_releases_the_gil_and_its_numbers_are_the_same(monkeypatch):
    def trained():
        model = A2CVariant("MlpPolicy", cartpoles(), policy_kwargs=LARGE, seed=0).learn(60)
        engine = model.engines.current()
        backward = compiled.sized_for(len(engine.optimizer.weights), mlp.backward, rows=model.n_steps * model.n_envs)
        kernels = engine.optimizer._step, engine._acting.run.func, backward
        return model.policy.state_dict(), {each.targetoptions["nogil"] for each in kernels}

    large, large_releases = trained()
    monkeypatch.setattr(compiled, "RELEASE_GIL_FROM", 10**9)
    small, small_releases = trained()
    th.testing.assert_close(large, small)
    assert (large_releases, small_releases) == ({True}, {False})


def trained_twice(algorithm, make_env, settings, **own):
    model = algorithm(**{"policy": "MlpPolicy", "env": make_env(), "seed": 3} | settings | own)
    return model.learn(300).learn(150, reset_num_timesteps=False)


@pytest.mark.parametrize(("name", "backend"), [*((name, "thread") for name in SAME_UPDATES), ("gsde", "process")])
def test_one_worker_makes_the_updates_of_a2c(name, backend):
    expected = trained_twice(A2CVariant, *SAME_UPDATES[name])
    with trained_twice(A3C, *SAME_UPDATES[name], n_workers=1, backend=backend) as model:
        th.testing.assert_close(model.policy.state_dict(), expected.policy.state_dict(), rtol=0, atol=1e-7)
        th.testing.assert_close(*(each.policy.optimizer.state_dict()["state"] for each in (model, expected)))
        assert (model.num_timesteps, model._n_updates) == (expected.num_timesteps, expected._n_updates)
        assert [each["r"] for each in model.ep_info_buffer] == [each["r"] for each in expected.ep_info_buffer]
        assert model.logger.name_to_value["a3c/staleness_max"] == 0


@pytest.mark.parametrize("name", ["default", "n-step", "reinforce", "gsde", "lstm"])
def test_vtrace_changes_nothing_without_lag(name):
    with trained_twice(A3C, *SAME_UPDATES[name], n_workers=1, vtrace=True) as model:
        np.testing.assert_allclose(weights(model), weights(trained_twice(A2CVariant, *SAME_UPDATES[name])), atol=2e-4)


@pytest.mark.parametrize("engine", ["numba", "torch"])
@pytest.mark.parametrize(("baseline", "stop_gradient"), [(True, True), (False, True), (True, False)])
def test_vtrace_gradient_follows_the_formula(engine, baseline, stop_gradient):
    gamma, gae_lambda, horizon, steps = 0.9, 0.8, 3, 12
    env = make_vec_env("CartPole-v1", 2, env_kwargs={"max_episode_steps": 11})
    settings = {"gamma": gamma, "gae_lambda": gae_lambda, "bootstrap_steps": horizon, "n_steps": steps}
    model = A2CVariant(
        "MlpPolicy", env, seed=0, engine=engine, baseline=baseline, stop_gradient=stop_gradient, **settings
    )
    seen = []
    names = ("obs_tensor", "actions", "log_probs", "rewards", "new_obs", "dones", "infos")
    callback = Calls(lambda c: seen.append([np.asarray(c.locals[name]).copy() for name in names]))
    model.collect_rollouts(env, model._setup_learn(100, callback)[1], model.rollout_buffer, steps)
    policy = model.policy
    policy.load_from_vector(weights(model) + np.random.default_rng(0).normal(0, 0.1, weights(model).shape))

    loss, ratios_seen = 0, []
    for i in range(2):
        values, log_probs, ratios, deltas = [], [], [], []
        for observations, actions, old_log_probs, rewards, new_obs, dones, infos in seen:
            value, log_prob, _ = policy.evaluate_actions(th.tensor(observations[[i]]), th.tensor(actions[[i]]))
            following = policy.predict_values(th.tensor(infos[i].get("terminal_observation", new_obs[i]))[None])
            goes_on = not dones[i] or infos[i]["TimeLimit.truncated"]
            values.append(value.sum())
            log_probs.append(log_prob.sum())
            ratios.append(min(1.0, np.exp(log_prob.item() - old_log_probs[i])))
            deltas.append(rewards[i] + gamma * goes_on * following.sum() - value.sum())
        for t in range(steps):
            advantage = 0
            for u in range(t, min(t + horizon, steps)):
                advantage += (gamma * gae_lambda) ** (u - t) * np.prod(ratios[t : u + 1]) * deltas[u]
                if seen[u][5][i]:
                    break
            weight, target = advantage if baseline else advantage + ratios[t] * values[t], values[t] + advantage
            error = (target.detach() if stop_gradient else target) - values[t]
            loss += (-log_probs[t] * weight.detach() + 0.5 * error**2) / (2 * steps)
        ratios_seen += ratios
    expected = th.autograd.grad(loss, list(policy.parameters()))

    model.learner.gradient(model.rollout_buffer, Progress(1.0, 0), vtrace=True)
    assert min(ratios_seen) < 0.95 and max(ratios_seen) == 1 and model.rollout_buffer.bootstraps
    th.testing.assert_close([parameter.grad for parameter in policy.parameters()], list(expected), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("vtrace", [False, True])
def test_vtrace_computes_its_gradient_on_the_newest_weights(vtrace):
    with A3C("MlpPolicy", lambda: Scripted(delay=0.002), n_workers=6, vtrace=vtrace) as model:
        staleness = model.learn(600, log_interval=None).logger.name_to_value["a3c/staleness_mean"]
    assert staleness < 1 if vtrace else staleness > 3


@pytest.fixture
def eager_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("eager_thread_switches")
def test_sixteen_threads_apply_each_gradient_exactly_once(monkeypatch):
    """Adam, run by torch over all the gradients in the order of their turns, reaches the same weights."""
    gradients, by_thread, step = [], set(), FusedOptimizer.step

    def recording_step(optimizer, *settings):
        gradients.append([parameter.grad.clone() for parameter in optimizer.parameters])
        by_thread.add(threading.get_ident())
        return step(optimizer, *settings)

    monkeypatch.setattr(FusedOptimizer, "step", recording_step)
    settings = {"use_rms_prop": False, "policy_kwargs": {"net_arch": [8]}, "seed": 0}
    replayed = A2CVariant("MlpPolicy", Scripted(), **settings).policy
    with A3C("MlpPolicy", lambda: Scripted(delay=1e-4), n_workers=16, **settings) as model:
        model.learn(4000, log_interval=None)
        assert sum(model.env.get_attr("steps")) == model.num_timesteps == 5 * len(gradients) == 5 * model._n_updates
    for gradient in gradients:
        for parameter, part in zip(replayed.parameters(), gradient, strict=True):
            parameter.grad = part
        th.nn.utils.clip_grad_norm_(replayed.parameters(), 0.5)
        replayed.optimizer.step()

    assert 4000 <= model.num_timesteps < 4000 + 16 * 5 and len(by_thread) == 16
    assert {state["step"].item() for state in model.policy.optimizer.state.values()} == {len(gradients)}
    np.testing.assert_allclose(weights(model), replayed.parameters_to_vector(), atol=1e-5)
    logged = model.logger.name_to_value
    assert logged["a3c/staleness_max"] >= logged["a3c/staleness_mean"] > 1
    assert sum(logged[f"a3c/share_worker_{worker}"] for worker in range(16)) == pytest.approx(1)


def test_processes_apply_each_gradient_exactly_once_with_any_optimizer():
    policy_kwargs = {"net_arch": [], "optimizer_class": CountingSGD}
    settings = {"rollout_buffer_class": ConstantTarget, "max_grad_norm": np.inf, "learning_rate": 2**-8}
    with A3C(
        "MlpPolicy", Scripted(delay=1e-3), n_workers=3, backend="process", policy_kwargs=policy_kwargs, **settings
    ) as model:
        model.learn(4000, log_interval=None)
        rollouts = sum(model.env.get_attr("steps")) // 5
    assert model.policy.value_net.bias.item() == pytest.approx(rollouts * 2**-8, abs=2**-10)
    assert next(iter(model.policy.optimizer.state.values()))["count"] == rollouts == model._n_updates
    assert model.logger.name_to_value["a3c/staleness_max"] > 0


@pytest.mark.parametrize("callback", [None, Calls()], ids=["newest only", "history"])
@pytest.mark.parametrize("in_turn", [False, True])
def test_state_that_is_added_to_the_learner_is_shared(callback, in_turn, monkeypatch):
    """As a step rule with running factors would add it."""
    plain = {name: getattr(Learner, name) for name in ("state_dict", "load_state_dict", "apply")}

    def factors(learner):
        return vars(learner).setdefault("factors", np.zeros((2, 3)).T)

    def load_state_dict(learner, state):
        plain["load_state_dict"](learner, state)
        factors(learner)[:] = state["factors"][0]

    def apply(learner, gradient, progress):
        factors(learner)[:] += gradient.samples
        return plain["apply"](learner, gradient, progress)

    monkeypatch.setattr(Learner, "state_dict", lambda self: plain["state_dict"](self) | {"factors": [factors(self)]})
    monkeypatch.setattr(Learner, "load_state_dict", load_state_dict)
    monkeypatch.setattr(Learner, "apply", apply)
    monkeypatch.setattr(Learner, "needs_newest_weights", in_turn)
    with A3C("MlpPolicy", lambda: Scripted(delay=1e-4), n_workers=3) as model:
        model.learn(300, callback, log_interval=None)
    assert set(model.learner.factors.ravel()) == {model.num_timesteps}
    assert (model.logger.name_to_value["a3c/staleness_max"] == 0) == in_turn


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_the_policys_normalizers_pool_the_samples_of_all_workers(backend):
    def always_paying(offset):  # PopArt does not count a batch whose targets are all zero.
        return TransformReward(Scripted(offset=offset, delay=2e-4), lambda reward: reward + 1)

    functions = [partial(always_paying, offset) for offset in (0, 100)]
    with A3C("MlpPolicy", functions, n_workers=2, backend=backend, **NORMALIZERS) as model:
        offsets = np.repeat([0, 100], model.learn(400).env.get_attr("steps"))
    (standardizer,) = model.policy.standardizers
    assert standardizer.moments[:2, 0].tolist() == pytest.approx([offsets.mean(), offsets.var()])
    assert standardizer.count == model.policy.value_net.moments[2] == len(offsets) == model.num_timesteps


def test_a_slow_worker_holds_up_no_other():
    with A3C("MlpPolicy", [lambda: Scripted(delay=0.05), lambda: Scripted(delay=1e-4)]) as model:
        assert model.learn(2000).logger.name_to_value["a3c/share_worker_0"] < 0.2


def best_of_several_evaluations(model, env, steps, good_enough):
    """A2C's score swings, and several workers are not repeatable, so one fixed moment would make a flaky test."""
    for _ in range(24):
        model.learn(steps, reset_num_timesteps=False)
        if (score := evaluate_policy(model, env, 4)[0]) > good_enough:
            break
    return score


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_learns_cartpole(backend):
    with A3C("MlpPolicy", make_vec_env("CartPole-v1", 8), n_workers=2, backend=backend, seed=0) as model:
        assert best_of_several_evaluations(model, make_vec_env("CartPole-v1", 4), 20_000, 400) > 400


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_learns_pendulum(backend):
    env = VecNormalize(make_vec_env("Pendulum-v1", 16), gamma=0.9, norm_obs=False)
    settings = {"gamma": 0.9, "gae_lambda": 0.9, "n_steps": 8, "learning_rate": 1e-3}
    with A3C("MlpPolicy", env, n_workers=2, backend=backend, seed=0, **settings) as model:
        assert best_of_several_evaluations(model, make_vec_env("Pendulum-v1", 4), 60_000, -400) > -400
