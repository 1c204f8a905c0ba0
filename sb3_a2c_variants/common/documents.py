"""Read YAML as plain data, the way people write it.

PyYAML parses; the values are built here, because YAML 1.1 reads ``7e-4`` as text, a variant named ``no``
as a boolean and ``010`` as 8, and lets a repeated key replace the first in silence.
"""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from sb3_a2c_variants.common.errors import Key, SettingsError

MAX_BYTES = 100_000
MAX_DEPTH = 16
MAX_VALUES = 50_000

_NUMBER = re.compile(r"[-+]?((0|[1-9](_?\d)*)(\.(\d(_?\d)*)?)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_WORDS = (
    dict.fromkeys(("true", "yes", "on"), True)
    | dict.fromkeys(("false", "no", "off"), False)
    | dict.fromkeys(("null", "none", "~", ""))
    | {sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in (".inf", "inf")}
)


def read_file(path: Path, texts: Collection[str] = ()) -> dict[str, Any]:
    """The mapping in a YAML file. Its keys, at every level, know their line.

    :param texts: Top-level keys whose value is text, even if it looks like a number or is ``none``
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}.") from error
    document = read_value(content, str(path), texts)
    if not isinstance(document, dict):
        raise SettingsError(f"{path} must hold `key: value` lines, such as `envs: [CartPole-v1]`.")
    return document


def read_value(content: str | bytes, source: str, texts: Collection[str] = ()) -> Any:
    """One YAML value. ``source`` names it in errors."""
    if len(content) > MAX_BYTES:
        raise SettingsError(f"{source} is larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        return _Reader(content, source, texts).read()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        assert mark is not None
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = " Use plain spaces, not tabs or no-break spaces." if re.search("[\t\xa0]", mark.buffer or "") else ""
        if "${" in (mark.buffer or ""):
            hint += ' Inside {...} or [...], put a variable in quotes: "${NAME}".'
        raise SettingsError(f"{source}, line {mark.line + 1}: not valid YAML: {problem}.{hint}") from error
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{source} is not UTF-8 text (at position {error.position}). Save it as UTF-8.") from error


def _plain_scalar(text: str) -> Any:
    if len(text) > 40 or not _NUMBER.fullmatch(text):
        return _WORDS.get(text.lower(), text)
    if text.lstrip("+-").replace("_", "").isdigit():
        return int(text)
    number = float(text)
    # 1e5 is how people write a count of steps.
    return int(number) if "e" in text.lower() and number.is_integer() and abs(number) < 2**53 else number


class _Reader(yaml.BaseLoader):
    def __init__(self, content: str | bytes, source: str, texts: Collection[str]) -> None:
        super().__init__(content)
        self.source = source
        self.texts = texts
        self.depth = 0
        self.values = 0

    def read(self) -> Any:
        node = self.get_single_node()
        return None if node is None else self._value(node, 0)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if getattr(event, "tag", None):
            raise self._error(event, f"YAML tags such as {event.tag} are not read. Write a plain value.")
        self.depth += 1
        self._check_depth(event, self.depth)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def _value(self, node: yaml.Node, depth: int) -> Any:
        # Aliases can make a small file deep, endless or huge.
        self._check_depth(node, depth)
        self.values += 1
        if self.values > MAX_VALUES:
            raise self._error(node, f"the file holds more than the limit of {MAX_VALUES:,} values.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        if node.style:
            return node.value
        if re.fullmatch(r"\w+\([^)]*", node.value):
            raise self._error(node, f"a comma ends the value {node.value!r} here. Put the whole of it in quotes.")
        return _plain_scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be a name, not a list or a mapping.")
            is_number = not key_node.style and re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", key_node.value)
            number = int(key_node.value) if is_number else None
            key = Key(unicodedata.normalize("NFC", key_node.value), self._place(key_node), number)
            if key != key.strip() and not key_node.style:
                raise SettingsError(f"{key!r} is indented with no-break spaces. Use plain ones.", key)
            if key in lines:
                raise SettingsError(
                    f"{key!r} is repeated; it is first on line {lines[key]}. Remove or rename one.", key
                )
            lines[key] = key_node.start_mark.line + 1
            is_text = depth == 0 and key in self.texts and isinstance(value_node, yaml.ScalarNode)
            mapping[key] = value_node.value if is_text else self._value(value_node, depth + 1)
        inherited = mapping.pop("<<", {})
        if not isinstance(inherited, dict):
            raise self._error(node, "`<<` takes one mapping, such as `<<: *shared`.")
        return {key: value for key, value in inherited.items() if key not in mapping} | mapping

    def _check_depth(self, where: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(where, f"values are nested deeper than the limit of {MAX_DEPTH}.")

    def _place(self, where: Any) -> str:
        return f"{self.source}, line {where.start_mark.line + 1}"

    def _error(self, where: Any, message: str) -> SettingsError:
        return SettingsError(f"{self._place(where)}: {message}")
