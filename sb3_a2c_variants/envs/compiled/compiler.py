"""From an environment's source to machine code, or to an error that shows the user's own line."""

import hashlib
import re
from functools import wraps
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.extending import overload_attribute, overload_method

from sb3_a2c_variants.common.kernels import kernel
from sb3_a2c_variants.compat.numba_objects import address_for, new_object_type
from sb3_a2c_variants.compat.numba_powers import CheckingPowers
from sb3_a2c_variants.envs.compiled import stepping
from sb3_a2c_variants.envs.compiled.source import CompileError, Source, closure_of, is_library, own_function

# The user's code means what it means in Python: exact arithmetic, and errors for a bad index or a division by zero.
AS_IN_PYTHON: dict[str, Any] = {
    "boundscheck": True,
    "fastmath": False,
    "error_model": "python",
    "pipeline_class": CheckingPowers,
}

# By digest: the address, and the objects that must live as long as it is used.
_compiled: dict[str, tuple[int, Any]] = {}


def compiled(source: Source, attributes: dict[str, Any], copies: stepping.Copies) -> int:
    """The address of ``stepping.run`` for this source, with attributes of these Numba types."""
    types = [(name, kind.name, _field_names(kind)) for name, kind in attributes.items()]
    digest = hashlib.sha256(repr((source.digest, types)).encode()).hexdigest()[:20]
    if digest not in _compiled:
        kind, env_at = new_object_type(f"{source.name}_{digest}", attributes)
        _Translation(source, digest).add_members_to(kind)
        run = FunctionType(stepping.run.__code__, vars(stepping) | {"env_at": env_at})
        run.__qualname__ += f"_{digest}"
        dispatcher = kernel(run, subject=source.name) if source.is_cacheable else numba.njit(run)
        try:
            _compiled.setdefault(digest, (address_for(dispatcher, copies, True), (dispatcher, source)))
        except (NumbaError, UnsupportedBytecodeError) as error:
            raise _shortened(str(error), source) from None
    return _compiled[digest][0]


def _field_names(kind: Any) -> Any:
    """Those of named tuples, which their types' names leave out."""
    return getattr(kind, "fields", ()), [_field_names(each) for each in getattr(kind, "types", ())]


class _Translation:
    """Copies of the user's functions, in which each name of a helper leads to its compiled copy."""

    def __init__(self, source: Source, digest: str) -> None:
        self._source = source
        self._copies = {each: _copy_of(each, f"{digest}_{index}") for index, each in enumerate(source.functions)}
        self._helpers = {each: numba.njit(**AS_IN_PYTHON)(copy) for each, copy in self._copies.items()}
        for function, reads in source.functions.items():
            self._redirect(self._copies[function], reads)

    def add_members_to(self, kind: type) -> None:
        def add(overload: Any, name: str, function: Any) -> None:
            choose = wraps(function)(lambda *types, **named_types: function)  # Numba reads its signature.
            overload(kind, name, jit_options=AS_IN_PYTHON, strict=False)(choose)

        for name, method in self._source.methods.items():
            add(overload_method, name, self._copies[method])
        for name, getter in self._source.properties.items():
            add(overload_attribute, name, self._copies[getter])
        for name, value in self._source.constants.items():
            add(overload_attribute, name, _returning(self._translated(value)))

    def _redirect(self, copy: FunctionType, reads: dict[tuple[str, ...], Any]) -> None:
        outside, names = copy.__globals__ | closure_of(copy), dict[str, Any]()
        for path, value in reads.items():
            if not is_library(outside[path[0]]) or own_function(value):
                # A module of the user's, or a class, is replaced by a module with the same names.
                namespace = names
                for name in path[:-1]:
                    namespace = vars(namespace.setdefault(name, ModuleType(name)))
                if not (path[-1] in namespace or any(other[:-1] == path for other in reads)):
                    namespace[path[-1]] = self._translated(value)
        for name, cell in zip(copy.__code__.co_freevars, copy.__closure__ or (), strict=True):
            cell.cell_contents = names.pop(name, cell.cell_contents)
        copy.__globals__.update(names)

    def _translated(self, value: Any) -> Any:
        function = own_function(value)
        return value if function is None else self._helpers[function]


def _copy_of(function: FunctionType, suffix: str) -> FunctionType:
    cells = tuple(map(CellType, closure_of(function).values()))
    copy = FunctionType(function.__code__, dict(function.__globals__), None, function.__defaults__, cells)
    # Machine code is linked by name, so two versions of a function must not share one.
    copy.__qualname__, copy.__kwdefaults__ = f"{function.__name__}_{suffix}", function.__kwdefaults__
    return copy


def _returning(value: Any) -> Any:
    return lambda self: value


def _shortened(report: str, source: Source) -> CompileError:
    """Numba's report runs to pages. It gives the innermost cause first, and then the calls that led there."""
    report = re.sub(r"\x1b\[\d+m", "", report)
    files = {function.__code__.co_filename for function in source.functions}
    places = re.finditer(r"(?:During: [^\n]* at|Raised from) (.+?) \((\d+)\)|File \"(.+?)\", line (\d+)", report)
    for place in places:
        file, line = (group for group in place.groups() if group)
        if known := [each for each in files if each == file or each.endswith(file.lstrip("./"))]:
            return CompileError.at(known[0], int(line), _cause(report[: place.start()], source))
    return CompileError(f"{source.name} cannot be compiled. {_cause(report, source)}")


def _cause(report: str, source: Source) -> str:
    if (unknown := re.search(rf"Unknown attribute '(\w+)' of type {source.name}_\w+", report)) is not None:
        if (name := unknown[1]) not in source.unusable:
            return f"{source.name} has no attribute {name!r}. Set it in __init__."
        return (
            f"self.{name} is a {type(source.unusable[name]).__name__}. Compiled code can read numbers, text, "
            "NumPy arrays of numbers, and tuples of numbers or arrays. Convert it in __init__."
        )
    if ours := re.search(r"TypingError: (\w+\(\) .*must return .*)", report):
        return ours[1]
    if "global name 'super'" in report or "LOAD_SUPER_ATTR" in report:
        return "Numba has no super(). Name the class, as in Base.step_state(self, state, action, rng)."
    if re.search(r"setitem\(readonly array|Cannot modify readonly", report):
        return "It writes into an array that is not `state`. Keep all that changes there, or work on a copy."
    if re.search(r"[gs]etitem\([^\n]*array\([^)]*\), (UniTuple\()?float", report):
        return "An index must be an integer, and the state holds floats. Use int(...)."
    innermost = re.split(r"Failed in nopython mode pipeline \(.*\)", report)[-1]
    words = re.split(r"There are \d+ candidate|During:|File \"|raised from", innermost)[0].split()
    return f"Numba says: {' '.join(words):.300}"
