"""The error that a study's author can mend, with its place in the file."""

from collections.abc import Iterable
from difflib import get_close_matches
from textwrap import shorten


class Key(str):
    """A mapping key that remembers where it was written, through every merge of settings."""

    place: str


class StudyError(ValueError):
    """Something is wrong with a study, a preset or a results folder.

    :param message: the cause and the remedy
    :param key: the key at fault; if it was read from a file, the message starts with its place
    """

    def __init__(self, message: str, key: object = None) -> None:
        super().__init__(f"{key.place}: {message}" if isinstance(key, Key) else message)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The closest of the known words or, with none close, all of them."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {choices[close[0]]!r}?"
    separator = "; " if any("," in choice for choice in choices) else ", "
    return f"Choose from: {shorten(separator.join(choices.values()), 500)}."


def refuse_unknown(keys: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for key in keys:
        if key not in known:
            raise StudyError(f"unknown {what} {key!r}. {suggestion(key, known)}", key)


def part_of(key: str, part: str) -> str:
    """A part of a dotted key, with that key's place."""
    if not isinstance(key, Key):
        return part
    placed = Key(part)
    placed.place = key.place
    return placed


def key_in(mapping: Iterable[str], name: str) -> str:
    """The mapping's own key of that name, which knows its place."""
    return next((key for key in mapping if key == name), name)
