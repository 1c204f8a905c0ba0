"""Runs to stop and resume, and what the tests of saving, checkpoints and faults have in common."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.envs import VectorEnvAdapter
from tests.toy_envs import IMAGE, Diary, diaries

ROOT = Path(__file__).parents[1]
SMALL = {"net_arch": [8]}
NORMALIZERS = {"normalize_observations": True, "normalize_values": True, "rescale_actions": True}
NATURAL = NORMALIZERS | {"natural_gradient": True}


class At(BaseCallback):
    """Calls ``action(model)`` once, in the first ``event`` at or after ``step``. Training stops if it gives False."""

    def __init__(self, step, action=lambda model: False, event="step"):
        super().__init__()
        self.step, self.action, self.event = step, action, event

    def _happens(self, event):
        if event != self.event or self.model.num_timesteps < self.step:
            return True
        self.event = None
        return self.action(self.model) is not False

    def _on_rollout_start(self):
        self._happens("rollout_start")

    def _on_step(self):
        return self._happens("step")

    def _on_rollout_end(self):
        self._happens("rollout_end")


def learned(model):
    """The weights and the optimizer's state, as one new array."""
    parameters, state = list(model.policy.parameters()), model.policy.optimizer.state
    tensors = parameters + [th.as_tensor(value) for each in parameters for _, value in sorted(state[each].items())]
    return th.cat([each.detach().cpu().flatten() for each in tensors]).numpy()


def outcome(model):
    """All in which two runs could differ."""
    normalizer = model.get_vec_normalize_env()
    return {
        "learned": learned(model).tolist(),
        "counters": [model.num_timesteps, model._n_updates],
        "ent_coef": model.logger.name_to_value["train/ent_coef"],
        "episodes": [[float(each["r"]), int(each["l"])] for each in model.ep_info_buffer],
        "returns": normalizer and [*normalizer.returns.tolist(), float(normalizer.ret_rms.var)],
    }


def finish(model, steps):
    return model.learn(steps - model.num_timesteps, reset_num_timesteps=False)


def run_script(code, *arguments, folder):
    """Run ``code`` as the script of a new interpreter, and return what it printed."""
    script = Path(folder, "script.py")
    script.write_text(f"import sys\nsys.path.append({str(ROOT)!r})\n{textwrap.dedent(code)}")
    result = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def forked(function):
    """A real process, leading a group of its own, without the seconds that importing torch takes."""
    process = multiprocessing.get_context("fork").Process(target=lambda: (os.setpgrp(), function()))
    process.start()
    os.setpgid(process.pid, process.pid)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def exit_code(process):
    # join() would also wait for the process's forked children.
    wait_for(lambda: process.exitcode is not None)
    return process.exitcode


def in_processes(make_env, n_envs=2):
    return SubprocVecEnv([make_env] * n_envs, start_method="fork")


def async_vector(makers):
    return VectorEnvAdapter(gym.vector.AsyncVectorEnv(makers, autoreset_mode="SameStep"))


def cartpoles(n_envs=3):
    return make_vec_env("CartPole-v1", n_envs, env_kwargs={"max_episode_steps": 13})


def pendulums(n_envs=2):
    return make_vec_env("Pendulum-v1", n_envs, env_kwargs={"max_episode_steps": 11})


def batched(mode, **kwargs):
    return gym.make_vec("CartPole-v1", 3, vectorization_mode=mode, max_episode_steps=13, **kwargs)


class GlobalDice(Diary):
    """It draws from the global generators, as many environments do."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed), np.random.seed(seed), th.manual_seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, random.random() + np.random.rand() + th.rand(()).item(), *rest


class Dropout(FlattenExtractor):
    def forward(self, observations):
        return th.dropout(super().forward(observations), 0.3, self.training)


class OwnForward(ActorCriticPolicy):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


def counting_schedule():
    calls = 0

    def schedule(progress_remaining):
        nonlocal calls
        calls += 1
        return 1e-3 / calls

    return schedule


ON_EITHER_ENGINE = {
    "default": (cartpoles, {}),
    "no seed": (cartpoles, {"seed": None}),
    "schedules": (
        cartpoles,
        {"learning_rate": "lin_0.01", "ent_coef": "cosine(0.1, 0)", "critic_learning_rate": lambda left: left / 99},
    ),
    "tuned entropy, Adam": (
        cartpoles,
        {"ent_coef": "auto", "target_entropy": "linear(0.6, 0.1, steps=200)", "use_rms_prop": False},
    ),
    "full episodes": (cartpoles, {"full_episodes": True, "baseline": False}),
    "residual gradient": (diaries, {"bootstrap_steps": 2, "stop_gradient": False, "gae_lambda": 0.9}),
    "masks": (lambda: diaries(actions="multi_discrete"), {"use_masking": True, "ent_coef": "auto_0.1"}),
    "gSDE, VecNormalize": (lambda: VecNormalize(pendulums()), {"use_sde": True, "sde_sample_freq": 3}),
    "Dict, VecNormalize": (
        lambda: VecNormalize(diaries(observations="dict", actions="box"), norm_obs_keys=["z"]),
        {"policy": "MultiInputPolicy"},
    ),
    "natural gradient": (pendulums, NATURAL),
    "natural gradient, Dict, masks": (
        lambda: diaries(observations="dict"),
        NATURAL | {"policy": "MultiInputPolicy", "use_masking": True, "ent_coef": "auto", "n_steps": 2},
    ),
    "stacked frames": (lambda: VecFrameStack(VecNormalize(cartpoles()), 3), {}),
    "global generators": (GlobalDice, {}),
    "processes": (lambda: VecNormalize(VecMonitor(in_processes(GlobalDice))), {}),
    "batched CartPole": (lambda: batched("vector_entry_point"), {}),
    "sync vector": (lambda: VecNormalize(VectorEnvAdapter(batched("sync"))), {}),
    "same-step vector": (lambda: batched("sync", vector_kwargs={"autoreset_mode": "SameStep"}), {}),
}
ON_TORCH = {
    "async vector": (lambda: VecNormalize(VectorEnvAdapter(batched("async"))), {}),
    "LSTM": (diaries, {"policy": "MlpLstmPolicy", "use_masking": True, "policy_kwargs": {"lstm_hidden_size": 4}}),
    "CNN": (
        lambda: diaries(2, observations=IMAGE),
        {"policy": "CnnPolicy", "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 4}}, "n_steps": 20},
    ),
    "dropout, SGD": (
        cartpoles,
        {
            "critic_learning_rate": 0.01,
            "policy_kwargs": {
                "features_extractor_class": Dropout,
                "optimizer_class": th.optim.SGD,
                "optimizer_kwargs": {"momentum": 0.9},
            },
        },
    ),
    "own policy, gSDE": (pendulums, {"policy": OwnForward, "use_sde": True}),
}
RUNS = {
    f"{name}, {engine}": (make_env, settings | {"engine": engine})
    for engine, runs in {"numba": ON_EITHER_ENGINE, "torch": ON_EITHER_ENGINE | ON_TORCH}.items()
    for name, (make_env, settings) in runs.items()
}


def small_model(env=None, algorithm=A2CVariant, **settings):
    settings = {"policy": "MlpPolicy", "seed": 0} | settings
    settings["policy_kwargs"] = SMALL | settings.get("policy_kwargs", {})
    return algorithm(env=cartpoles() if env is None else env, **settings)
