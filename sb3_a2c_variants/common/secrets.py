"""Keep passwords, keys and the values of ``${NAME}`` variables out of what is stored or printed."""

import hashlib
import mmap
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from sb3_a2c_variants.common.errors import SettingsError

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_PLACEHOLDER = re.compile(r"<hidden \w{8}>|" + VARIABLE.pattern)
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|(api|access|auth|private|refresh|session)[_-]?(key|token)"
    r"|(^|[^a-z])(key|token|pass|pwd?|pin|auth|authorization|bearer|cookie|dsn)s?([_-](value|header|string))?\d*$"
)
_NOT_SECRET_NAME = re.compile(
    r"(obs|observation|info|filter|state|goal|reward|pixel|render)_keys?$|(?<!api)(?<!access)(?<!auth)_tokens$"
)
# The password of scheme://user:password@host or https://token@host, and name=value in a connection string.
_PASSWORD_IN_ADDRESS = re.compile(r"(://[^/:@\s]*:|https?://)([^/\s]+)(?=@)")
_PAIR = re.compile(r"(?<![\w-])([\w-]+)=([^&;\s]+)")
# In Python source, text that is given to a name: password = "...", key: str = "..." or {"token": "..."}.
_ASSIGNED_TEXT = re.compile(
    r"""(?<!\w)(\w+)["']?\]?\s*(?::[\w |]+=|[=:,])\s*\(?\s*(?:[rbf]?(?:"{3}|'{3}|["'])[^"'\n]{4}|\d{6})"""
)
_QUOTED = re.compile(r"""(["'])(.*?)\1""")
# What a machine makes up as a key: a long run of letters and digits, with several of each.
_RANDOM_WORD = re.compile(r"(?<![^\W_])(?=(?:\d*[a-zA-Z]){3})(?=(?:[a-zA-Z]*\d){3})[a-zA-Z\d]{20}")
# Shorter text is too common to be replaced wherever it occurs.
_SHORTEST = 4
_SHORTEST_VARIABLE = 8  # USE_AUTH=false is no secret.

_placeholders: dict[str, str] = {}


def looks_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _NOT_SECRET_NAME.search(words)


def holds_secret(source: str) -> bool:
    """Whether Python source seems to have a password or a key written into it."""
    pairs = [pair for _, text in _QUOTED.findall(source) for pair in _PAIR.findall(text)]
    names = _ASSIGNED_TEXT.findall(source) + [name for name, value in pairs if not value.startswith(("{", "%"))]
    return bool(_PASSWORD_IN_ADDRESS.search(source) or _RANDOM_WORD.search(source)) or any(map(looks_secret, names))


def note_secret_variables() -> None:
    """Count such variables as ``API_KEY`` among the known secrets: the user's code may have read them itself."""
    for name, value in os.environ.items():
        if looks_secret(name) and name != "PWD" and len(value) >= _SHORTEST_VARIABLE:
            _remember(value, f"${{{name}}}")


def with_variables(text: str, key: str | None = None) -> str:
    """The text with each ``${NAME}`` replaced by that variable of the process's environment."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise SettingsError(f"the environment variable {match[1]} is not set. Export it, and try again.", key)
        _remember(os.environ[match[1]], match[0])
        return os.environ[match[1]]

    return VARIABLE.sub(value, text)


def hidden(value: Any, name: str = "") -> Any:
    """Plain data with each secret replaced by ``<hidden 1a2b3c4d>``. Different secrets stay different.

    :param name: The setting that holds the value.
    """
    is_secret = looks_secret(name)
    if isinstance(value, dict):
        return {key: hidden(item, name if is_secret else str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [hidden(item, name) for item in value]
    if is_secret and value is not None and not isinstance(value, bool):
        return _hide(str(value))
    if not isinstance(value, str):
        return value
    value = _PASSWORD_IN_ADDRESS.sub(lambda match: match[1] + _hide(match[2]), value)
    return _PAIR.sub(lambda match: f"{match[1]}={_hide(match[2])}" if looks_secret(match[1]) else match[0], value)


def scrubbed(text: str) -> str:
    """A message without the secrets that this process has met."""
    for secret in sorted(_placeholders, key=len, reverse=True):
        for form in (secret, repr(secret)[1:-1]):
            text = text.replace(form, _placeholders[secret])
    return text


def revealed(text: str) -> str:
    """The reverse of :func:`scrubbed`, as far as this process knows the secrets and has the variables."""
    secrets = {placeholder: secret for secret, placeholder in _placeholders.items()}
    return _PLACEHOLDER.sub(
        lambda match: os.environ.get(match[1], match[0]) if match[1] else secrets.get(match[0], match[0]), text
    )


def blank_out_secrets(log: Path, settings: Iterable[str]) -> None:
    """Overwrite with stars the known secrets in a file, and the variables that these texts name.

    The file keeps its length, because other processes may be appending to it.
    """
    for text in settings:
        with suppress(SettingsError):
            with_variables(text)
    if _placeholders and log.exists() and log.stat().st_size:
        with log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            for secret in map(os.fsencode, sorted(_placeholders, key=len, reverse=True)):
                for start in [match.start() for match in re.finditer(re.escape(secret), content)]:
                    content[start : start + len(secret)] = b"*" * len(secret)


@cache
def fingerprint(secret: str) -> str:
    """Tells one value from another. It is short and slow to compute, so that it is of little use for guessing."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), b"sb3-a2c-variants", 200_000, dklen=4).hex()


def _hide(secret: str) -> str:
    if not secret or secret == "<hidden" or _PLACEHOLDER.fullmatch(secret):
        return secret
    placeholder = f"<hidden {fingerprint(secret)}>"
    _remember(secret, placeholder)
    return placeholder


def _remember(secret: str, placeholder: str) -> None:
    if len(secret) >= _SHORTEST:
        _placeholders.setdefault(secret, placeholder)
