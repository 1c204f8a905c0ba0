"""What is hooked to torch's objects, and what a module holds, which torch offers no public or quick way to ask."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import count
from typing import Any

import torch as th
from torch import nn
from torch.distributions import Distribution
from torch.utils.hooks import RemovableHandle

MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
PARAMETER_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
GLOBAL_STEP_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
MEMBERS = ("_modules", "_parameters")

_never_twice = count()


def _any_set(owner: Any, *names: str) -> bool:
    """A name that has gone counts as a hook, so torch itself does the work."""
    return any(getattr(owner, name, True) for name in names)


def has_hook(module: nn.Module) -> bool:
    return _any_set(module, *MODULE_HOOKS)


def has_global_hook() -> bool:
    """Whether one is registered for all modules."""
    return _any_set(th.nn.modules.module, *(f"_global{name}" for name in MODULE_HOOKS))


def has_gradient_hook(parameter: th.Tensor) -> bool:
    return _any_set(parameter, *PARAMETER_HOOKS)


def has_step_hook(optimizer: th.optim.Optimizer) -> bool:
    return _any_set(optimizer, *STEP_HOOKS) or _any_set(import_module("torch.optim.optimizer"), *GLOBAL_STEP_HOOKS)


def hooks_ever_made() -> int:
    """A number that changes whenever any hook is registered."""
    try:
        return RemovableHandle.next_id
    except AttributeError:  # Then one may have been, at any time.
        return next(_never_twice)


def members_and_hooks(modules: Iterable[nn.Module]) -> list[dict[Any, Any]]:
    """The modules' own dictionaries of layers, weights and hooks, which change as the modules do."""
    found = (getattr(module, name, None) for module in modules for name in (*MEMBERS, *MODULE_HOOKS))
    return [dictionary for dictionary in found if dictionary]


@contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """Their checks branch on a tensor's value, so they cannot be traced. torch has a setter for this, but no getter."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)
