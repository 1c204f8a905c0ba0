"""What a checkpoint holds besides the model: the random streams, an open rollout and the environments."""

import random
import warnings
from typing import Any

import numpy as np
import torch as th

from sb3_a2c_variants.archive import Archive
from sb3_a2c_variants.base import VariantBase
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.envs import state as env_state


def capture(model: VariantBase) -> dict[str, Any]:
    """Built-in types and arrays where possible, so that later releases can read it whatever they rename."""
    run: dict[str, Any] = {
        "python_random": random.getstate(),
        "numpy_random": np.random.get_state(),
        "torch_random": th.get_rng_state().numpy(),
        "cuda_random": th.cuda.get_rng_state(model.device).numpy() if model.device.type == "cuda" else None,
        "noise": model._noise.state(),
        "n_envs": model.n_envs,
    }
    try:
        run["envs"] = model._env_state()
    except env_state.NotRestorable as error:
        return run | {"envs": str(error)}
    is_open = model._rollout_is_open and model._last_obs is not None
    return run | {
        "position": (model._last_obs, model._last_episode_starts, model._memory),
        "open_rollout": model.rollout_buffer.open_state() if is_open else None,
    }


def restore(model: VariantBase, run: dict[str, Any], archive: Archive) -> None:
    assert model.env is not None
    model._noise = Noise.from_state(run["noise"])
    try:
        if isinstance(run["envs"], str):
            raise env_state.NotRestorable(run["envs"])
        if run["n_envs"] != model.n_envs:
            raise env_state.NotRestorable(f"the run had {run['n_envs']} environments, not {model.n_envs}")
        if any(map(archive.cannot_run, run["envs"])):
            raise env_state.NotRestorable("it holds code of another Python version")
        model._restore_env_state(run["envs"])
    except env_state.NotRestorable as error:
        warnings.warn(
            f"New episodes begin, so the run will not be exactly the one that was stopped. "
            f"The environment's state was not restored: {error}.",
            stacklevel=3,
        )
        model.env.seed(model._noise.new_seed())  # The model's seed would replay the run's first episodes.
    else:
        model._last_obs, model._last_episode_starts, model._memory = run["position"]
        if run["open_rollout"]:
            model.rollout_buffer.reopen(run["open_rollout"])
            model._rollout_is_open = True
    random.setstate(run["python_random"])
    np.random.set_state(run["numpy_random"])
    th.set_rng_state(th.from_numpy(run["torch_random"]))
    if run["cuda_random"] is not None and model.device.type == "cuda":
        th.cuda.set_rng_state(th.from_numpy(run["cuda_random"]), model.device)
