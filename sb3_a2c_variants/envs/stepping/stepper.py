"""The way through a stack of ``VecEnv``s: shortcuts where SB3's code is unchanged, and their own code elsewhere."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    StackedObservations,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import Observations
from sb3_a2c_variants.compat.vec_env import SKIPPED_METHODS
from sb3_a2c_variants.envs.checks import Checks, Locate, Step, name_broken_interface
from sb3_a2c_variants.envs.compiled import CompiledVecEnv
from sb3_a2c_variants.envs.guards import Guards
from sb3_a2c_variants.envs.layers import layers
from sb3_a2c_variants.envs.statistics import running_statistics
from sb3_a2c_variants.envs.stepping.compiled import CompiledShortcut
from sb3_a2c_variants.envs.stepping.dummy import DummyShortcut
from sb3_a2c_variants.envs.stepping.frames import FrameStackShortcut, TransposeShortcut
from sb3_a2c_variants.envs.stepping.monitor import MonitorShortcut
from sb3_a2c_variants.envs.stepping.normalizing import NormalizeShortcut
from sb3_a2c_variants.envs.stepping.own_code import OwnCode

WRAPPER_SHORTCUTS: dict[type, Any] = {
    VecNormalize: NormalizeShortcut,
    VecFrameStack: FrameStackShortcut,
    VecMonitor: MonitorShortcut,
    VecTransposeImage: TransposeShortcut,
}
SKIPPED = SKIPPED_METHODS | {CompiledVecEnv: ("step", "step_async", "step_wait", "step_located", "reset", "env_method")}


class Stepper:
    """
    Gives what ``env.reset()`` and ``env.step()`` give, checked, in arrays that no later step writes to.
    Rewards are float32 and dones boolean.

    The user's objects stay in place and hold all the state. From the outside in, each layer takes a shortcut until
    one has none, or has been changed by the user. That layer runs its own code, and so do all under it.
    """

    def __init__(self, env: VecEnv, locate: Locate) -> None:
        self.env, self._locate = env, locate
        self._guards = Guards()
        if isinstance(base := layers(env)[-1], CompiledVecEnv):
            base.refresh()
        self._plan()

    def step(self, actions: np.ndarray) -> Step:
        try:
            step = self._source.step(actions)
        except (TypeError, ValueError) as error:
            name_broken_interface(error)
            raise
        for wrapper in self._wrappers:
            step = wrapper.step(step)
        return step

    def reset(self) -> Observations:
        self.refresh()
        try:
            observations = self._source.reset()
        except (TypeError, ValueError) as error:
            name_broken_interface(error)
            raise
        for wrapper in self._wrappers:
            observations = wrapper.reset(observations)
        return observations

    @property
    def compiled_env(self) -> CompiledVecEnv | None:
        """The environment, if it is compiled and has no wrapper or patch, so that a kernel may step it."""
        return self._source.env if isinstance(self._source, CompiledShortcut) and not self._wrappers else None

    def refresh(self) -> None:
        """Notice a layer that was replaced or a method that was patched. Call it after a user's code has run."""
        for read, seen in self._watched:
            if read() != seen:
                self._plan()
                return

    def close(self) -> None:
        """Leave the environments as they were found. They stay open, and :meth:`refresh` takes them up again."""
        self._guards.remove()

    def _plan(self) -> None:
        stack = layers(self.env)
        self._wrappers: list[Any] = []
        for layer in stack:
            stock = _stock_class(layer)
            if stock not in WRAPPER_SHORTCUTS or layer is stack[-1]:
                break
            self._wrappers.insert(0, WRAPPER_SHORTCUTS[stock](layer))
        # The checks come first, because one NaN would spread through VecNormalize's statistics to every environment.
        checks = Checks(layer, self._locate, under_wrappers=bool(self._wrappers))
        self._source: DummyShortcut | CompiledShortcut | OwnCode
        if isinstance(layer, DummyVecEnv) and stock is DummyVecEnv:
            self._guards.remove()
            self._source = DummyShortcut(layer, checks)
        elif isinstance(layer, CompiledVecEnv) and stock is CompiledVecEnv:
            self._guards.remove()
            self._source = CompiledShortcut(layer, self._locate)
        else:
            self._guards.put_on(stack[-1])
            self._source = OwnCode(layer, checks, self._guards, is_outermost=layer is self.env)
        self._watch(stack, skipped=stack[: len(self._wrappers) + (not isinstance(self._source, OwnCode))])

    def _watch(self, stack: list[VecEnv], skipped: list[VecEnv]) -> None:
        """Note all that the plan rests on, as functions that read it and what they read now."""
        readers: list[Callable[[], Any]] = []
        for layer in skipped:
            readers += [partial(attrgetter(*SKIPPED[kind]), part) for part, kind in _skipped_objects(layer)]
        for wrapper in stack[:-1]:
            readers += [partial(getattr, wrapper, "venv"), partial(_skipped_objects, wrapper)]
        if isinstance(self._source, OwnCode):
            readers.append(self._guards.are_on)
        self._watched = [(read, read()) for read in readers]


def _stock_class(layer: VecEnv) -> type | None:
    """The SB3 class whose shortcut does all that this layer's own code would, if there is one."""
    skipped = _skipped_objects(layer)
    if not skipped or any(overridden(part, kind, *SKIPPED[kind]) for part, kind in skipped):
        return None
    return skipped[0][1]


def _skipped_objects(layer: VecEnv) -> list[tuple[Any, type]]:
    """The objects whose methods a shortcut would skip, each with its class in SB3. The layer itself comes first."""
    if isinstance(layer, VecNormalize):
        return [(layer, VecNormalize), *((each, RunningMeanStd) for each in running_statistics(layer).values())]
    if isinstance(layer, VecFrameStack):
        return [(layer, VecFrameStack), (layer.stacked_obs, StackedObservations)]
    if isinstance(layer, CompiledVecEnv):
        return [(layer, CompiledVecEnv)]
    return [(layer, kind) for kind in (DummyVecEnv, VecMonitor, VecTransposeImage) if isinstance(layer, kind)]
