"""What a user reads, edits, patches or sets has its effect in stock A2C, or raises an error that names it."""

import gc
import os
import sys
import threading
from copy import deepcopy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.a3c.copies import portable_envs
from sb3_a2c_variants.envs.layers import layers
from tests.a3c.toys import Calls, Scripted, fails_once, weights

BACKENDS = pytest.mark.parametrize("backend", ["thread", "process"])


def wrapped():
    return VecFrameStack(VecNormalize(VecMonitor(DummyVecEnv([partial(Scripted, offset=7)] * 2))), 2)


EDITS = {
    "policy's weights": lambda c: c.model.policy.value_net.bias.data.add_(1),
    "optimizer's state": lambda c: next(iter(c.model.policy.optimizer.state.values()))["square_avg"].add_(1),
    "statistics": lambda c: setattr(c.training_env.venv.obs_rms, "count", 1.0),
    "requires_grad": lambda c: c.model.policy.action_net.requires_grad_(False),
    "param_groups": lambda c: c.model.policy.optimizer.param_groups[0].update(weight_decay=0.1),
    r"policy\.action_net": lambda c: setattr(c.model.policy, "action_net", deepcopy(c.model.policy.action_net)),
    "training_env": lambda c: setattr(c.training_env, "venv", VecNormalize(c.training_env.venv.venv)),
    r"locals\['values'\]": lambda c: c.locals["values"].add_(1),
    r"locals\['obs_tensor'\]": lambda c: c.locals["obs_tensor"].add_(1),
    "TimeLimit.truncated": lambda c: c.locals["infos"][0].update({"TimeLimit.truncated": True}),
    r"model\.gamma": lambda c: setattr(c.model.rollout_buffer, "gamma", 0.5),
}


@pytest.mark.parametrize("named", EDITS)
@pytest.mark.parametrize("step", [7, 20], ids=["early", "in the last rollout"])
def test_an_edit_that_cannot_reach_the_workers_is_named(named, step):
    def edit(callback):
        if callback.n_calls == step:
            EDITS[named](callback)

    with A3C("MlpPolicy", wrapped(), n_workers=1) as model, pytest.raises(RuntimeError, match=named):
        model.learn(200, Calls(edit))


def test_a_callback_may_note_its_own_things_in_infos_and_use_the_policy():
    def use(callback):
        callback.locals["infos"][0]["mine"] = callback.locals["values"] + 1
        callback.model.predict(callback.locals["new_obs"])
        deepcopy(callback.model.policy.state_dict())

    with A3C("MlpPolicy", wrapped()) as model:
        assert model.learn(100, Calls(use)).num_timesteps >= 100


@pytest.mark.parametrize(
    "name", ["buf_rews", "buf_dones", "buf_infos", "reset_infos", "returns", "episode_returns", "stacked_obs"]
)
def test_a_value_that_would_be_stale_raises_until_training_ends(name):
    def read(callback):
        return np.asarray(getattr(layer, name))

    env = wrapped()
    layer = next(each for each in reversed(layers(env)) if name in vars(each))
    with A3C("MlpPolicy", env) as model, pytest.raises(RuntimeError, match=f"training_env.{name} is not available"):
        model.learn(100, Calls(read))
    assert env.reset().shape == (2, 4) and env.step(np.zeros(2))[1].shape == (2,)


@pytest.mark.parametrize("engine", ["numba", "torch"])
def test_what_a_callback_reads_is_what_it_reads_in_a2c(engine):
    def seen_by(algorithm, **settings):
        def read(callback):
            model, env = callback.model, callback.training_env.venv
            seen.append([env.get_original_obs(), env.get_original_reward(), weights(model)])
            seen.append([model.rollout_buffer.pos, model.rollout_buffer.buffer_size, len(model.ep_info_buffer)])
            seen.append(model.policy.value_net.bias.grad.clone() if callback.n_calls > 5 else 0)

        seen = []
        algorithm("MlpPolicy", wrapped(), seed=0, engine=engine, **settings).learn(60, Calls(read))
        return seen

    th.testing.assert_close(seen_by(A3C, n_workers=1), seen_by(A2CVariant))


def test_the_values_after_a_rollout_are_not_mistaken_for_the_last_steps():
    with A3C("MlpPolicy", Scripted) as model, pytest.raises(RuntimeError, match=r"locals\['values'\] is not available"):
        model.learn(100, Calls(on_rollout_end=lambda callback: callback.locals["values"].mean()))


class Counting(BaseFeaturesExtractor):
    """Batch norm as a plain mean over all batches, and a counter of the samples that `counts_when` lets in."""

    def __init__(self, space, counts_when=(True,)):
        super().__init__(space, 2)
        self.norm, self.counts_when = th.nn.BatchNorm1d(2, momentum=None), counts_when
        self.register_buffer("total", th.zeros(2, dtype=th.float64))

    def forward(self, observations):
        if self.training in self.counts_when:
            self.total += th.tensor([len(observations), observations[:, 0].sum()])
        return self.norm(observations)


@BACKENDS
def test_batch_norm_has_seen_each_workers_every_batch_once(backend):
    functions = [partial(Scripted, offset=offset, delay=2e-4) for offset in (0, 100)]
    with A3C(
        "MlpPolicy", functions, n_workers=2, backend=backend, policy_kwargs={"features_extractor_class": Counting}
    ) as model:
        steps = model.learn(400).env.get_attr("steps")
    extractor = model.policy.features_extractor
    assert extractor.total.tolist() == [sum(steps), 100 * steps[1]]
    assert extractor.norm.num_batches_tracked == sum(steps) // 5
    assert extractor.norm.running_mean[0].item() == pytest.approx(100 * steps[1] / sum(steps), rel=1e-4)


def test_a_buffer_that_changes_while_the_policy_acts_is_refused():
    policy_kwargs = {"features_extractor_class": Counting, "features_extractor_kwargs": {"counts_when": (True, False)}}
    refusal = pytest.raises(RuntimeError, match=r"features_extractor\.total changes while the policy acts")
    with A3C("MlpPolicy", Scripted, policy_kwargs=policy_kwargs) as model, refusal:
        model.learn(100)


def test_copies_of_mujoco_keep_what_was_set_and_follow_changes():
    env = gym.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2], env.unwrapped._healthy_reward = -1, 100
    with A3C("MlpPolicy", env, n_workers=2) as model:
        assert [each.opt.gravity[2] for each in model.env.get_attr("model")] == [-1, -1]
        rewards = []
        note = Calls(lambda callback: rewards.append(np.median(callback.locals["rewards"])))
        model.learn(10, note)
        env.unwrapped._healthy_reward = -100
        model.learn(10, note)
    assert rewards[0] > 90 and rewards[-1] < -90


def test_copies_of_box2d_in_processes_keep_what_was_set():
    env = make_vec_env("BipedalWalker-v3")
    env.reset()
    walker = env.envs[0].unwrapped
    walker.hardcore, walker.world.gravity, seen = True, (0, 0), []

    def look(callback):
        seen.append(callback.locals["new_obs"][0, 3])  # The vertical speed.
        assert callback.training_env.get_attr("hardcore") == [True]

    with A3C("MlpPolicy", env, backend="process") as model:
        model.learn(5, Calls(look))
    assert len(seen) == 5 and tuple(deepcopy(portable_envs(env.envs))()[0].unwrapped.world.gravity) == (0, 0)


@pytest.mark.parametrize(
    ("form", "backend"),
    [("environment", "thread"), ("environment", "process"), ("VecEnv", "process"), ("function", "thread")],
)
def test_every_episode_reaches_a_monitors_file(backend, form, tmp_path):
    def monitored():
        with one_at_a_time:
            return Monitor(Scripted(delay=1e-4), str(tmp_path), info_keywords=("level",))

    one_at_a_time = threading.Lock()
    if form == "VecEnv":
        env = make_vec_env(Scripted, 2, monitor_dir=str(tmp_path), monitor_kwargs={"info_keywords": ("level",)})
    else:
        env = monitored if form == "function" else monitored()
    with A3C("MlpPolicy", env, n_workers=2, backend=backend) as model:
        returns = sorted(episode["r"] for episode in model.learn(400).ep_info_buffer)
    rows = load_results(str(tmp_path))
    assert sorted(rows["r"]) == returns and len(rows) >= 39 and set(rows["level"]) == {0}


class Foreign:
    """A batch of environments from another library: no seed(), and none of SB3's private attributes."""

    num_envs, render_mode = 2, None
    observation_space, action_space = Scripted.observation_space, Scripted.action_space

    def get_attr(self, name, indices=None):
        return [getattr(self, name)] * 2


class Bridge(VecEnvWrapper):
    def __init__(self):
        self.venv = Foreign()
        for name in ("num_envs", "observation_space", "action_space", "render_mode"):
            setattr(self, name, getattr(self.venv, name))

    def __getattr__(self, name):
        raise AttributeError(name)

    def reset(self):
        return np.zeros((2, 2), np.float32)

    def step_async(self, actions):
        pass

    def step_wait(self):
        return self.reset(), np.ones(2), np.zeros(2, bool), [{}, {}]

    def close(self):
        pass


@pytest.mark.parametrize(("make_env", "n_workers"), [(lambda: Bridge, 2), (Bridge, 1)], ids=["function", "whole"])
def test_a_vecenv_of_another_library_trains(make_env, n_workers):
    with A3C("MlpPolicy", make_env(), n_workers=n_workers) as model:
        assert model.learn(40, Calls()).learn(40).num_timesteps >= 40


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mapped files")
@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="the memory is then in a temporary file")
def test_processes_share_memory_outside_dev_shm_and_let_go_of_it():
    def mapped():
        return {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}

    gc.collect()
    before, during = mapped(), set()
    with A3C("MlpPolicy", Scripted, n_workers=1, backend="process") as model:
        model.learn(5, Calls(lambda _: during.update(mapped() - before)))
    gc.collect()
    assert not [path for path in during if path.startswith("/dev/shm/") and "/sem." not in path]
    assert any("memfd:a3c" in path for path in during | before) and not any(
        "memfd:a3c" in path for path in mapped() - before
    )


@BACKENDS
def test_a_stop_keeps_the_workers_environments(backend):
    with A3C("MlpPolicy", Scripted, n_workers=2, backend=backend) as model:
        model.learn(20).env.env_method("set_level", 3)
        model.learn(10**6, Calls(lambda callback: callback.n_calls < 7))
        assert model.learn(50).env.get_attr("level") == [3, 3]


def test_what_was_set_is_set_again_on_a_new_environment(tmp_path):
    functions = [partial(Scripted, delay=0.01), partial(fails_once, "raise", tmp_path / "notes")]
    with A3C("MlpPolicy", functions, max_worker_restarts=1) as model, pytest.warns(RuntimeWarning, match="worker 1"):
        model.env.set_attr("note", "hard", indices=1)
        assert model.learn(100).env.get_attr("note", indices=1) == ["hard"]


def test_hooks_and_an_optimizers_own_attributes_reach_the_threads():
    class Scaled(th.optim.SGD):
        def step(self):
            calls.append(self.label)

    calls = []
    with A3C("MlpPolicy", Scripted, n_workers=1, policy_kwargs={"optimizer_class": Scaled}) as model:
        model.policy.optimizer.label = "step"
        model.policy.optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
        model.learn(10)
    assert calls == ["step", "hook"] * 2


PATCHES = {
    r"train\(\)": lambda model: setattr(model, "train", lambda: None),
    "_update_learning_rate": lambda model: setattr(model, "_update_learning_rate", lambda optimizer: None),
    r"value_net\.forward": lambda model: setattr(model.policy.value_net, "forward", lambda latent: latent[:, :1]),
    r"optimizer\.step": lambda model: setattr(model.policy.optimizer, "step", lambda: None),
    r"hook on policy\.value_net\.bias": lambda model: model.policy.value_net.bias.register_hook(th.zeros_like),
    r"action_dist\.entropy": lambda model: setattr(model.policy.action_dist, "entropy", lambda: 0),
    r"rollout_buffer\.add": lambda model: setattr(model.rollout_buffer, "add", lambda *_: None),
    r"rollout_buffer\.gamma": lambda model: setattr(model.rollout_buffer, "gamma", 0.5),
    "patched step_wait": lambda model: setattr(model.env.unwrapped, "step_wait", lambda: None),
    "patched normalize_reward": lambda model: setattr(model.env.venv, "normalize_reward", np.sign),
}


@pytest.mark.parametrize("named", PATCHES)
def test_a_patch_that_the_workers_would_miss_is_named(named):
    with A3C("MlpPolicy", wrapped()) as model, pytest.raises((TypeError, ValueError), match=named):
        PATCHES[named](model)
        model.learn(20)


def test_a_patched_class_holds_in_threads_and_is_named_for_processes(monkeypatch):
    monkeypatch.setattr(VecNormalize, "normalize_reward", lambda self, reward: 0 * reward + 7)
    rewards = set()
    with A3C("MlpPolicy", wrapped()) as model:
        model.learn(20, Calls(lambda callback: rewards.update(callback.locals["rewards"])))
    assert rewards == {7}
    refusal = pytest.raises(TypeError, match=r"VecNormalize\.normalize_reward")
    with A3C("MlpPolicy", wrapped(), n_workers=1, backend="process") as model, refusal:
        model.learn(20)
