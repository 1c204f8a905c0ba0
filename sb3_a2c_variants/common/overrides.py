"""A fast path may stand in for a method only while nobody has changed that method."""

from collections.abc import Iterable
from typing import Any

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "gymnasium.", "torch.", "sb3_a2c_variants.")


def overridden(instance: Any, stock: type, *names: str) -> str | None:
    """
    The first of these methods of ``stock`` that ``instance`` does not have as the library wrote it.

    It may have been changed in a subclass, on the instance, or by a patch of the library's own class. A method that
    the library no longer has counts too.

    :param instance: An object, or a class.
    :param names: By default, every method of ``stock``.
    """
    for name in names or method_names(stock):
        method, original = (getattr(each, name, None) for each in (instance, stock))
        function = getattr(method, "__func__", method)
        if function is None or function is not getattr(original, "__func__", original) or not _is_a_librarys(function):
            return name
    return None


def method_names(kind: type) -> Iterable[str]:
    """Those that a class has from a library's Python code, or that a patch has put in their place."""
    classes = (each for each in kind.__mro__ if f"{each.__module__}.".startswith(_LIBRARIES))
    members = {name: member for each in reversed([*classes]) for name, member in vars(each).items()}
    return [name for name, member in members.items() if name[:2] != "__" and _is_method(member)]


def _is_method(member: Any) -> bool:
    return isinstance(member, classmethod) or (callable(member) and not isinstance(member, type))


def _is_a_librarys(function: Any) -> bool:
    """By where its code was written: ``functools.wraps`` would copy ``__module__`` to a patch."""
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
            return False
        function = getattr(function, "__wrapped__", None)
    return True
