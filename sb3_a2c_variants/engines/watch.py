"""Noticing, in a microsecond or two, that a policy or an optimizer is no longer what an engine was built on."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch as th

_requires_grad = attrgetter("requires_grad")


class Watch:
    """
    :param dictionaries: Each must keep its keys and values.
    :param tensors: Each must keep its memory, and stay frozen or not.
    :param namespaces: Each must gain no key, as it would if a method were replaced on an instance.
    :param methods: Objects, each with the name of a method that must stay the same.
    """

    def __init__(
        self,
        dictionaries: Sequence[Any],
        tensors: Sequence[th.Tensor] = (),
        namespaces: Sequence[Any] = (),
        methods: Sequence[tuple[Any, str]] = (),
    ) -> None:
        self._dictionaries, self._tensors, self._namespaces = list(dictionaries), tensors, namespaces
        self._owners, self._names = [owner for owner, _ in methods], [name for _, name in methods]
        self._defaults = [None] * len(methods)
        self._copies = [dict(dictionary) for dictionary in dictionaries]
        self._marks = self._read_marks()

    def unchanged(self) -> bool:
        try:
            return self._dictionaries == self._copies and self._read_marks() == self._marks
        except RuntimeError:  # A tensor was replaced: identical objects are never compared, and tensors cannot be.
            return False

    def _read_marks(self) -> list[Any]:
        return [
            *map(th.Tensor.data_ptr, self._tensors),
            *map(_requires_grad, self._tensors),
            *map(len, self._namespaces),
            *map(getattr, self._owners, self._names, self._defaults),
        ]
