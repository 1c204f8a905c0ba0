"""The choice of an engine for a policy."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.compat.sb3 import BYPASSED, BYPASSED_IF_RECURRENT
from sb3_a2c_variants.compat.torch import has_hook
from sb3_a2c_variants.engines.base import Engine
from sb3_a2c_variants.engines.distributions import distribution_of
from sb3_a2c_variants.engines.numba.engine import NumbaEngine, why_not_numba
from sb3_a2c_variants.engines.torch.engine import CustomPolicyEngine, TorchEngine
from sb3_a2c_variants.engines.torch.gpu.engine import GpuEngine, RecurrentGpuEngine
from sb3_a2c_variants.engines.torch.recurrent import RecurrentEngine


class EngineSelector:
    """
    Keeps the fastest engine that can run the policy, and chooses again when the policy is changed under it.

    :param wanted: The model's ``engine`` argument.
    :ivar watching: Set it to ``False`` while no user's code runs, and nothing is checked.
    """

    def __init__(self, policy: ActorCriticPolicy, wanted: str, masking: bool, verbose: int = 0) -> None:
        self.policy, self.verbose, self.watching = policy, verbose, True
        self._announced: type | None = None
        self._rules: tuple[str, bool] | None = None
        self.configure(wanted, masking)

    def __getstate__(self) -> dict[str, Any]:
        """An engine is bound to one policy's memory, so a copy makes its own."""
        return {name: value for name, value in vars(self).items() if name != "engine"} | {"watching": True}

    def configure(self, wanted: str, masking: bool) -> None:
        """Raise a ``ValueError`` if no engine can do this."""
        if (wanted, masking) != self._rules:
            _choose(self.policy, wanted, masking)
            self._rules = wanted, masking
            vars(self).pop("engine", None)

    @cached_property
    def engine(self) -> Engine:
        """The one last chosen."""
        build, reason = _choose(self.policy, *self._rules)  # type: ignore[misc]
        with th.inference_mode(False):  # A first predict() may run in it, and its tensors could never be trained.
            engine = build()
        if self.verbose >= 1 and type(engine) is not self._announced:
            print(f"Using the {engine.name} engine" + (f", because {reason}" if reason else ""))
        self._announced = type(engine)
        return engine

    def current(self) -> Engine:
        if self.watching and not (self.engine.policy is self.policy and self.engine.is_current()):
            del self.engine
        return self.engine

    def after_step(self) -> Engine:
        """:meth:`current`, with only the checks that are cheap enough for every step."""
        engine = self.engine
        return engine if engine.policy is self.policy and engine.seems_current() else self.current()


def _choose(policy: ActorCriticPolicy, wanted: str, masking: bool) -> tuple[Callable[[], Engine], str | None]:
    """A function that builds the engine and, if ``"auto"`` did not choose Numba, the reason."""
    recurrent = isinstance(policy, RecurrentActorCriticPolicy)
    distribution = distribution_of(policy)
    custom = why_custom(policy)
    reason = None if wanted == "torch" else why_not_numba(policy) or custom
    if wanted == "numba" and reason:
        raise ValueError(f"engine='numba' cannot run this policy: {reason}. Use engine='auto' or engine='torch'.")
    if custom or not distribution:
        if recurrent or masking:
            raise ValueError(
                f"{'Recurrent policies' if recurrent else 'Action masks'} need SB3's own way from the networks to an "
                f"action, but {custom}. Put your changes in a features extractor or an mlp_extractor instead."
            )
        return partial(CustomPolicyEngine, policy), reason
    if wanted != "torch" and not reason:
        return partial(NumbaEngine, policy, distribution), None
    if policy.device.type == "cuda":
        return partial(RecurrentGpuEngine if recurrent else GpuEngine, policy, distribution), reason
    return partial(RecurrentEngine if recurrent else TorchEngine, policy, distribution), reason


def why_custom(policy: ActorCriticPolicy) -> str | None:
    """What is not SB3's on the policy's way from its networks to an action."""
    if distribution_of(policy) is None:
        return "it has its own action distribution"
    recurrent = isinstance(policy, RecurrentActorCriticPolicy)
    stock = RecurrentActorCriticPolicy if recurrent else ActorCriticPolicy
    if name := overridden(policy, stock, *BYPASSED, *(BYPASSED_IF_RECURRENT if recurrent else ())):
        return f"it has its own {name}()"
    return "it has a hook on forward()" if has_hook(policy) else None
