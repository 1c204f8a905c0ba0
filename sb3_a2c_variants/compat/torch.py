"""Whether anything is hooked to a torch object, which torch offers no public way to ask."""

from typing import Any

import torch as th
from torch import nn

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _any_set(owner: Any, *names: str) -> bool:
    """A name that has gone counts as a hook, so torch itself does the work."""
    return any(getattr(owner, name, True) for name in names)


def has_hook(module: nn.Module) -> bool:
    return _any_set(module, *_MODULE_HOOKS)


def has_global_hook() -> bool:
    """Whether one is registered for all modules."""
    return _any_set(th.nn.modules.module, *(f"_global{name}" for name in _MODULE_HOOKS))
