"""Changes to a model that its workers would not see. Each is refused by name, since dropping it would be silent."""

from collections.abc import Callable, Iterator, Sequence
from pickle import PickleBuffer
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_a2c_variants.a2c import A2CVariant
from sb3_a2c_variants.a3c.environments import patched_methods
from sb3_a2c_variants.a3c.history import State
from sb3_a2c_variants.a3c.messages import Patches
from sb3_a2c_variants.buffer import VariantBuffer
from sb3_a2c_variants.common.overrides import method_names, overridden
from sb3_a2c_variants.compat.torch import has_gradient_hook, has_hook
from sb3_a2c_variants.engines.optimizer import DeviceArray
from sb3_a2c_variants.envs.layers import layers

# A worker does the work of these without a model.
NOT_CALLED = (
    "train",
    "collect_rollouts",
    "_update_learning_rate",
    "_update_current_progress_remaining",
    "_update_info_buffer",
)
BUFFER_SETTINGS = ("gamma", "gae_lambda", "bootstrap_steps")
STATE_NAMES = {
    "learner": "the learner's state",
    "optimizer": "the policy's weights or the optimizer's state",
    "buffers": "one of the policy's buffers",
    "statistics": "VecNormalize's statistics",
}


class LostEdit(RuntimeError):
    """A callback has changed something that the workers cannot take up."""


def refuse_own_methods(model: A2CVariant) -> None:
    if method := overridden(model, A2CVariant, *NOT_CALLED):
        raise TypeError(
            f"A3C's workers would not call this class's {method}(). "
            "Use a rollout_buffer_class, a schedule or a callback instead, or A2CVariant."
        )


def refuse_patched_policy(policy: ActorCriticPolicy) -> None:
    """A copy would drop a parameter's hook, and a patch on an instance would go on calling the original."""
    parts = [*policy.named_modules(prefix="policy"), ("policy.optimizer", policy.optimizer)]
    parts.append(("policy.action_dist", policy.action_dist))
    lost = [f"the patched {name}.{method}()" for name, part in parts for method in patched_methods(part)]
    lost += [f"the hook on {name}" for name, each in policy.named_parameters("policy") if has_gradient_hook(each)]
    if lost:
        raise TypeError(f"A3C cannot copy {lost[0]} to its workers. Make the change in a subclass instead.")


def refuse_changed_buffer(model: A2CVariant) -> None:
    """Each worker makes a buffer of its own from the settings."""
    for method in patched_methods(model.rollout_buffer):
        raise TypeError(
            f"A3C's workers would not call the patched rollout_buffer.{method}(). Pass a rollout_buffer_class."
        )
    for name in BUFFER_SETTINGS:
        if getattr(model.rollout_buffer, name) != getattr(model, name):
            raise ValueError(
                f"A3C's workers would not see rollout_buffer.{name}. Set model.{name}, which reaches them."
            )


def class_patches(policy: ActorCriticPolicy, env: VecEnv, originals: Sequence[gym.Env]) -> Patches:
    """The patched methods of the classes that a worker uses."""
    used = {DummyVecEnv, RunningMeanStd, VariantBuffer, *map(type, [*layers(env), *policy.modules(), policy.optimizer])}
    used |= {type(policy.action_dist), *(type(each.unwrapped) for each in originals)}
    return {kind: names for kind in used if (names := _patched(kind))}


def refuse_missing_patches(patches: Patches) -> None:
    """In a worker, whose process may have imported those classes anew."""
    for kind, names in patches.items():
        for name, _ in sorted(names - _patched(kind)):
            raise TypeError(
                f"The patch of {kind.__name__}.{name}() does not reach A3C's processes. Apply it at the top of "
                "your script, outside `if __name__ == '__main__':`, or use backend='thread'."
            )


def _patched(kind: type) -> set[tuple[str, str]]:
    """Each with the name that its code was written under, which tells a patch from a subclass's own method."""
    methods = {name: getattr(kind, name) for name in method_names(kind) if overridden(kind, kind, name)}
    return {(name, each.__code__.co_qualname if hasattr(each, "__code__") else "") for name, each in methods.items()}


class EditWatch:
    """Notices what a callback does to the model, which during ``learn()`` only shows a version from the store."""

    def __init__(self, model: A2CVariant, read_state: Callable[[], State]) -> None:
        self._model, self._state, self._structure = model, read_state, dict(self._parts(model))
        self.note_values()

    def note_values(self) -> None:
        self._values = {name: _array_bytes(part) for name, part in self._state().items()}

    def check_values(self) -> None:
        for name, part in self._state().items():
            if _array_bytes(part) != self._values[name]:
                self.check_structure()
                self._refuse(STATE_NAMES[name])

    def check_structure(self) -> None:
        for name, value in self._parts(self._model):
            if name not in self._structure or self._structure[name] != value:
                self._refuse(name)

    @staticmethod
    def _parts(model: Any) -> Iterator[tuple[str, Any]]:
        optimizer = model.policy.optimizer
        for name, module in model.policy.named_modules(prefix="policy"):
            yield name, (module, has_hook(module), patched_methods(module))
        for name, parameter in model.policy.named_parameters("policy"):
            yield f"{name}.requires_grad", parameter.requires_grad
        yield "policy.optimizer", optimizer
        yield "policy.optimizer.param_groups", [group | {"lr": 0, "params": 0} for group in optimizer.param_groups]
        yield "the wrappers of training_env", layers(model.env)
        yield "n_workers or backend", (model.n_workers, model.backend)

    @staticmethod
    def _refuse(what: str) -> None:
        raise LostEdit(
            f"A callback has changed {what}, but A3C's workers are already further on. Make the change in "
            "on_training_start or between calls of learn(), or use A2CVariant."
        )


def _array_bytes(tree: Any) -> list[Any]:
    if isinstance(tree, dict | list):
        return [each for part in (tree.values() if isinstance(tree, dict) else tree) for each in _array_bytes(part)]
    return [np.asarray(tree).tobytes()] if isinstance(tree, np.ndarray | DeviceArray | PickleBuffer | bytes) else []
