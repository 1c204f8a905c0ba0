"""A fast path may stand in for a method only while nobody has overridden that method."""

from typing import Any


def own_method(instance: Any, stock: type, *names: str) -> str | None:
    """The first of these methods that ``instance``, through its class or itself, does not take from ``stock``."""
    for name in names:
        method = getattr(instance, name)
        if getattr(method, "__func__", method) is not getattr(stock, name):
            return name
    return None
