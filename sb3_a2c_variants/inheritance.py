"""A fast path may stand in for a method only while nobody has overridden that method."""

from functools import cache
from typing import Any

from torch import nn

# Where a torch module keeps the functions that are hooked to it.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_hook(module: nn.Module) -> bool:
    return any(getattr(module, hooks) for hooks in _HOOKS)


def has_global_hook() -> bool:
    """Whether one is registered for all torch modules."""
    return any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)


def own_method(instance: Any, stock: type, *names: str) -> str | None:
    """The first of these methods that ``instance``, through its class or itself, does not take from ``stock``."""
    for name in names:
        method = getattr(instance, name)
        if getattr(method, "__func__", method) is not getattr(stock, name):
            return name
    return None


def replaces_method(instance: Any) -> bool:
    """Whether an attribute of ``instance`` itself hides a method of its class."""
    kind: type = type(instance)
    return not _method_names(kind).isdisjoint(vars(instance))


@cache
def _method_names(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))
