"""The package's own errors. Scripts written for stock catch ``ValueError``, so each of them is that too."""

from typing import Any, Self


class Key(str):
    """A key of a settings file, which remembers where it was written.

    :param place: Such as ``"study.yaml, line 3"``.
    :param number: The key as a whole number, if it was written as one.
    """

    place: str | None
    number: int | None

    def __new__(cls, text: str, place: str | None = None, number: int | None = None) -> "Key":
        key = super().__new__(cls, text)
        key.place, key.number = place, number
        return key


class SettingsError(ValueError):
    """Something is wrong with a preset, a study or a results folder.

    :param message: The cause and the remedy.
    :param key: The key at fault. If it was read from a file, the message starts with its file and line.
    """

    def __init__(self, message: str, key: Any = None) -> None:
        super().__init__(f"{key.place}: {message}" if isinstance(key, Key) and key.place else message)


class NotFiniteError(FloatingPointError, ValueError):
    """A number that is NaN or infinite."""

    remedy = ""

    @classmethod
    def of(cls, quantity: str, where: str) -> Self:
        """:param where: Such as "environment 3 at step 120"."""
        return cls(
            f"The {quantity} of {where} is NaN or infinite. Training stopped before it could change the weights. "
            f"{cls.remedy}"
        )


class EnvironmentFault(NotFiniteError):
    """It came from the environment, or was given to ``predict``: no setting of the algorithm would mend it."""

    remedy = "Correct the environment, or bound what it returns."


class Divergence(NotFiniteError):
    """It came from the policy or its gradient."""

    remedy = "Lower the learning rate or target_kl, or normalise the observations and rewards."
