"""The private attributes that SB3's own methods, and subclasses written for it, expect a model to have."""

from typing import Any


class Forwarded:
    """A model's attribute that one of its parts owns. Until that part is built, the model holds the value."""

    def __init__(self, part: str, attribute: str) -> None:
        self._part, self._attribute = part, attribute

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        part = vars(model).get(self._part)
        return vars(model).get(self._name) if part is None else getattr(part, self._attribute)

    def __set__(self, model: Any, value: Any) -> None:
        if (part := vars(model).get(self._part)) is None:
            vars(model)[self._name] = value
        else:
            vars(model).pop(self._name, None)
            setattr(part, self._attribute, value)

    @classmethod
    def values_of(cls, model: Any) -> dict[str, Any]:
        declared = (item for kind in type(model).__mro__ for item in vars(kind).items())
        return {name: getattr(model, name) for name, member in declared if isinstance(member, cls)}
