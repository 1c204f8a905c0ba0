"""Check a file's values against the signature of the class that will get them.

Few classes check their own arguments, and to Python the text ``"false"`` is true.
"""

import inspect
import re
from collections.abc import Mapping
from difflib import get_close_matches
from inspect import Parameter
from typing import Any

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.rules import FLAG, suggestion
from sb3_a2c_variants.presets.settings import NUMBER

TRUE_OR_FALSE = FLAG._replace(allowed="true or false, without quotes")
_NUMBER = NUMBER._replace(allowed="a number, without quotes")
_WORDS = ("true", "false", "yes", "no", "on", "off")


def check_arguments(taker: Any, given: Mapping[str, Any], reserved: int = 0, also: tuple[str, ...] = ()) -> None:
    """Refuse a name that ``taker`` does not know, and a flag or a number of the wrong type.

    :param reserved: How many of the first parameters the caller fills in itself.
    :param also: Names that are allowed, although they are not ``taker``'s.
    """
    parameters, takes_any = _parameters(taker)
    filled, known = list(parameters)[:reserved], list(parameters)[reserved:]
    name = getattr(taker, "__name__", taker)
    for key, value in given.items():
        if key in filled:
            raise SettingsError(f"{name} is given its {key} automatically. Remove it.", key)
        if key in parameters:
            _check_type(key, value, parameters[key])
        elif not takes_any and key not in also:
            hint = suggestion(key, known) if known else "It takes none."
            raise SettingsError(f"{name} got an unexpected keyword argument {key!r}. {hint}", key)
        elif isinstance(value, str) and value.lower() in ("true", "false"):
            TRUE_OR_FALSE.require(key, value)


def _parameters(taker: Any) -> tuple[dict[str, Parameter], bool]:
    """The named parameters, with those of the base classes that ``**kwargs`` may reach. And whether any name goes."""
    is_class = isinstance(taker, type)
    functions = [vars(each)["__init__"] for each in taker.__mro__ if "__init__" in vars(each)] if is_class else [taker]
    found: dict[str, Parameter] = {}
    takes_any = False
    for function in functions:
        try:
            parameters = list(inspect.signature(function).parameters.values())[is_class:]
        except ValueError:  # A compiled class.
            return found, True
        named = (each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
        found |= {each.name: each for each in named if each.name not in found}
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
        takes_any = True
    return found, takes_any


def _check_type(key: str, value: Any, parameter: Parameter) -> None:
    if parameter.annotation is not parameter.empty:
        # As text, because a module may postpone its annotations.
        text = inspect.formatannotation(parameter.annotation)
        kinds = set(re.findall(r"\w+", text)) - {"Optional", "Union", "None", "NoneType", "typing"}
        if kinds == {"bool"} and (value is not None or isinstance(parameter.default, bool)):
            TRUE_OR_FALSE.require(key, value)
        elif kinds and kinds <= {"int", "float", "Tensor", "torch"} and isinstance(value, str | bool | dict):
            _NUMBER.require(key, value)
        if kinds & {"str", "Literal"}:
            return
    # A default says less: `render=False` may well take "human". So only text that looks like a slip is refused.
    if not isinstance(value, str) or isinstance(parameter.default, str):
        return
    if value.lower() in ("true", "false") or (
        isinstance(parameter.default, bool) and get_close_matches(value.lower(), _WORDS, cutoff=0.7)
    ):
        TRUE_OR_FALSE.require(key, value)
    if NUMBER.accepts(parameter.default) and re.fullmatch(r"[-+]?[\d.,][\d.,_ eE+-]*|\$\{\w+\}", value):
        _NUMBER.require(key, value)
