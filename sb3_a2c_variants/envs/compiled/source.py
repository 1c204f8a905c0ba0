"""
All the code and the constants that an environment's methods reach, found in their bytecode.

Compiled code is cached under a digest of these. Numba's own cache would miss an edit to a helper or to a constant.
"""

import dis
import hashlib
import inspect
import linecache
import sys
import uuid
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache, partial
from itertools import pairwise, takewhile
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numba.extending import is_jitted

from sb3_a2c_variants.compat.numba_objects import is_frozen, type_of

METHODS = ("reset_state", "step_state", "observe", "allowed_actions")
# Their functions are left for Numba to know, or to refuse.
LIBRARIES = sys.stdlib_module_names | {"numpy", "numba", "scipy", "pandas", "torch", "gymnasium"}
ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
THIS_PROCESS = uuid.uuid4().hex

Path = tuple[str, ...]
"""A name from outside a function, with the attributes that follow it: ``("np", "random", "rand")``."""


class CompileError(ValueError):
    """An environment cannot be compiled. The message shows the line at fault."""

    @classmethod
    def at(cls, file: str, line: int, cause: str) -> "CompileError":
        return cls(f"{file}, line {line}, cannot be compiled:\n    {linecache.getline(file, line).strip()}\n{cause}")


class Source:
    """
    :ivar functions: The user's own, each with what it reads from its module and its closure.
    :ivar methods: Those of the environment that may be called, by name, as are its ``properties``.
    :ivar parameters: The names of the attributes that are read afresh at each use.
    :ivar constants: The attributes that become part of the code: text, ``None``, enum members and functions.
    :ivar unusable: The attributes that are neither, which is an error only if they turn out to be read.
    :ivar lookups: Each gives the present value of a name that the functions read from a module, closure or class.
    :ivar frozen: The global arrays that Numba copies into the code, each with its content.
    :ivar is_cacheable: False if it uses an object whose content the digest cannot cover, such as a jitclass.
    """

    def __init__(self, env: Any) -> None:
        self.functions: dict[FunctionType, dict[Path, Any]] = {}
        self.methods: dict[str, FunctionType] = {}
        self.properties: dict[str, FunctionType] = {}
        self.parameters: list[str] = []
        self.constants: dict[str, Any] = {}
        self.unusable: dict[str, Any] = {}
        self.lookups: list[Callable[[], Any]] = []
        self.frozen: list[tuple[np.ndarray, bytes]] = []
        self.name, self.is_cacheable = type(env).__name__, True
        self._env, self._seen = env, set[str]()
        for name in METHODS:
            self._add_attribute(name)
        code = [
            (each.__code__, each.__defaults__, each.__kwdefaults__, reads) for each, reads in self.functions.items()
        ]
        text = self._describe((code, self.methods, self.properties, self.parameters, self.constants))
        self.digest = hashlib.sha256(text.encode()).hexdigest()

    def _add_attribute(self, name: str) -> None:
        """Any attribute that the code reads may be the environment's, since ``self`` can be handed on."""
        if name in self._seen:
            return
        self._seen.add(name)
        declared = inspect.getattr_static(self._env, name, self)
        if declared is self:
            return
        if isinstance(declared, property) and (getter := own_function(declared.fget)):
            self.properties[name] = getter
            return self._add_function(getter)
        value = getattr(self._env, name)
        if isinstance(value, MethodType) and value.__self__ is self._env and (method := own_function(value.__func__)):
            self.methods[name] = method
            self._add_function(method)
        elif value is None or isinstance(value, str | Enum) or own_function(value):
            self.constants[name] = value
            self._add_function(own_function(value))
        elif type_of(value) is not None:
            self.parameters.append(name)
        else:
            self.unusable[name] = value

    def _add_function(self, function: FunctionType | None) -> None:
        if function is None or function in self.functions:
            return
        reads = self.functions[function] = {}
        paths, attributes = _names_in(function.__code__)
        outside = function.__globals__ | closure_of(function)
        for path, line in paths.items():
            if path[0] in outside:
                value, length = outside[path[0]], 1
                self.lookups.append(_lookup_of(path[0], function))
                while length < len(path) and _is_namespace(value) and hasattr(value, path[length]):
                    if not is_library(value):
                        self.lookups.append(partial(getattr, value, path[length], None))
                    value, length = getattr(value, path[length]), length + 1
                _refuse_global_stream(value, function, line)
                reads[path[:length]] = value
                self._add_function(own_function(value))
        for name in attributes:
            self._add_attribute(name)

    def _describe(self, value: Any) -> str:
        """Text that differs whenever the compiled code could."""
        if function := own_function(value):
            return (
                f"function {list(self.functions).index(function)}"
                if function in self.functions
                else self._opaque(value)
            )
        if isinstance(value, CodeType):
            return _describe_code(value)
        if isinstance(value, dict):
            return self._describe(list(value.items()))
        if isinstance(value, tuple | list):
            return f"{getattr(value, '_fields', '')}({', '.join(map(self._describe, value))})"
        if isinstance(value, np.ndarray) and not is_frozen(value):
            return self._opaque(value)
        if isinstance(value, np.ndarray | np.generic):
            self.frozen += [(value, value.tobytes())] if isinstance(value, np.ndarray) else []
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        if isinstance(value, Enum):
            return f"{value.name} of {self._describe(type(value))}"
        if value is None or isinstance(value, int | float | complex | str | bytes):
            return repr(value)
        if isinstance(value, type) and issubclass(value, Enum):
            return repr((value.__mro__, list(value)))
        if isinstance(value, type) and issubclass(value, tuple | Exception):
            return self._describe((repr(value), getattr(value, "_fields", 0), getattr(value, "_field_defaults", 0)))
        if is_library(value) and hasattr(value, "__name__"):
            return f"{getattr(value, '__module__', '')}.{value.__name__}"
        return self._opaque(value)

    def _opaque(self, value: Any) -> str:
        self.is_cacheable = False
        return f"object {id(value)} of {THIS_PROCESS}"


def own_function(value: Any) -> FunctionType | None:
    """The plain function, if ``value`` is one of the user's. One under ``@njit`` is compiled again, with our checks."""
    function = value.py_func if is_jitted(value) else value
    return function if isinstance(function, FunctionType) and not is_library(function) else None


def is_library(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(value, np.ufunc) or (isinstance(home, str) and home.partition(".")[0] in LIBRARIES)


def closure_of(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _lookup_of(name: str, function: FunctionType) -> Callable[[], Any]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return partial(getattr, cells[name], "cell_contents") if name in cells else partial(function.__globals__.get, name)


def _is_namespace(value: Any) -> bool:
    """A module, or a class that only holds functions and constants, as in ``Base.step_state(self, ...)``."""
    is_plain_class = type(value) is type and not issubclass(value, tuple) and not is_library(value)
    return is_plain_class or isinstance(value, ModuleType)


def _refuse_global_stream(value: Any, function: FunctionType, line: int) -> None:
    """Numba would compile these, and draw from a hidden stream that neither seeds nor checkpoints reach."""
    owner = type(getattr(value, "__self__", None))
    if owner is np.random.RandomState or owner.__module__ == "random" or value is np.random.seed:
        cause = "It draws from a global random stream. Use the copy's own `rng`, as in rng.random()."
        raise CompileError.at(function.__code__.co_filename, line, cause)


@cache
def _names_in(code: CodeType) -> tuple[dict[Path, int], list[str]]:
    """What the code reads from outside, each with its line, and the names of all the attributes that it reads."""
    paths: dict[Path, int] = {}
    attributes: list[str] = []
    for part in _with_nested(code):
        steps = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        for index, (step, following) in enumerate(pairwise(steps)):
            line = (step.positions and step.positions.lineno) or part.co_firstlineno
            if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in code.co_freevars):
                chain = takewhile(lambda each: each.opname in ATTRIBUTE_READS, steps[index + 1 :])
                paths.setdefault((step.argval, *(each.argval for each in chain)), line)
            elif step.opname in ATTRIBUTE_READS:
                attributes.append(step.argval)
            if step.opname in ATTRIBUTE_READS and step.argval == "flat":
                raise CompileError.at(code.co_filename, line, "Numba does not check an index into .flat. Use .ravel().")
            if following.opname == "STORE_ATTR":
                cause = f"It sets the attribute {following.argval!r}. Keep all that changes in `state`: state[0] = 1."
                raise CompileError.at(code.co_filename, line, cause)
    return paths, attributes


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _describe_code(code: CodeType) -> str:
    """Without its file and lines, so that a comment or a move does not mean compiling again."""
    constants = [_describe_code(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return repr((code.co_code, code.co_exceptiontable, code.co_argcount, code.co_flags, names, constants))
