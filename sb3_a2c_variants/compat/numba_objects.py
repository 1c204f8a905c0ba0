"""
Showing compiled code a Python object's attributes, and calling compiled code by its address.

Both hide types. So a training loop is compiled once, whatever the environment that it will step.
"""

import ctypes
import struct
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

GENERATOR = numba.typeof(np.random.default_rng(0))
_GENERATOR_FUNCTIONS = ("next_uint64", "next_uint32", "next_double")


def type_of(value: Any, writable: bool = False) -> Any:
    """The Numba type of a value that :func:`words_of` can describe. Otherwise ``None``."""
    if isinstance(value, bool | np.bool_):
        return types.boolean
    if isinstance(value, int | np.integer):
        return types.int64 if -(2**63) <= value < 2**63 else None
    if isinstance(value, float | np.floating):
        return types.float64
    if type(value) is np.random.Generator:
        return GENERATOR
    if isinstance(value, tuple):
        members = [type_of(each) for each in value]
        return None if None in members else types.BaseTuple.from_types(members, type(value))
    if type(value) in (np.ndarray, np.memmap) and value.dtype.isnative and value.dtype.char in "?bhilqBHILQfd":
        return _array_type(value.dtype, value.ndim, value.flags.c_contiguous, writable, value.flags.aligned)
    return None


@cache
def _array_type(dtype: np.dtype, ndim: int, is_contiguous: bool, writable: bool, aligned: bool) -> Any:
    return types.Array(numba.from_dtype(dtype), ndim, "C" if is_contiguous else "A", not writable, aligned=aligned)


def is_frozen(array: np.ndarray) -> bool:
    """Whether Numba copies this array into code that reads it as a global. Otherwise the code holds its address."""
    return (array.flags.c_contiguous or array.flags.f_contiguous) and array.nbytes <= 10**6


def common_type(kinds: set[Any]) -> Any:
    """The one that holds values of all these types, as a float holds an integer. Otherwise ``None``."""
    if len(kinds) == 1 or None in kinds:
        return next(iter(kinds)) if len(kinds) == 1 else None
    return cpu_target.typing_context.unify_types(*kinds)


def words_of(value: Any, kind: Any) -> list[int]:
    """A number's bits, or where an array or a generator lies. The caller must keep those alive."""
    if kind == GENERATOR:
        bits = value.bit_generator.ctypes
        functions = [ctypes.cast(getattr(bits, name), ctypes.c_void_p).value for name in _GENERATOR_FUNCTIONS]
        return [bits.state_address, *functions]  # type: ignore[list-item]
    if isinstance(kind, types.Array):
        return [value.ctypes.data, *value.shape, *value.strides]
    if isinstance(kind, types.BaseTuple):
        return [word for pair in zip(value, _members(kind), strict=True) for word in words_of(*pair)]
    return [*struct.unpack("q", struct.pack("d", value))] if kind == types.float64 else [int(value)]


class ObjectType(types.Type):
    """In compiled code, the address of the words of these attributes, one after the other."""

    def __init__(self, name: str, attributes: dict[str, Any]) -> None:
        self.attributes = attributes
        super().__init__(name)


def new_object_type(name: str, attributes: dict[str, Any]) -> tuple[type, Any]:
    """A class to register methods on, and the compiled function that makes an object of it from an address."""
    kind = type(name, (ObjectType,), {})
    register_model(kind)(models.OpaqueModel)
    instance = kind(name, attributes)

    @intrinsic
    def object_at(typing_context: Any, address: Any) -> Any:
        return instance(types.intp), lambda context, builder, _, given: builder.inttoptr(given[0], cgutils.voidptr_t)

    return kind, object_at


@infer_getattr
class _AttributeTypes(AttributeTemplate):
    key = ObjectType

    def generic_resolve(self, owner: ObjectType, name: str) -> Any:  # type: ignore[override]
        return owner.attributes.get(name)


@lower_getattr_generic(ObjectType)
def _read_attribute(context: Any, builder: Any, owner: ObjectType, address: Any, name: str) -> Any:
    first = builder.bitcast(address, cgutils.intp_t.as_pointer())
    earlier = list(owner.attributes.values())[: list(owner.attributes).index(name)]
    words = (builder.load(cgutils.gep(builder, first, index)) for index in count(sum(map(_count_words, earlier))))
    return _read(context, builder, owner.attributes[name], words)


def _members(kind: Any) -> list[Any]:
    return list(kind)


def _count_words(kind: Any) -> int:
    if isinstance(kind, types.BaseTuple):
        return sum(map(_count_words, _members(kind)))
    return 1 + (len(_GENERATOR_FUNCTIONS) if kind == GENERATOR else 2 * getattr(kind, "ndim", 0))


def _read(context: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    """The reverse of :func:`words_of`."""
    if kind == GENERATOR:
        bits = cgutils.create_struct_proxy(types.NumPyRandomBitGeneratorType("bit_generator"))(context, builder)
        bits.state_address = bits.state = next(words)
        for name in _GENERATOR_FUNCTIONS:
            setattr(bits, f"fnptr_{name}", next(words))
        generator = cgutils.create_struct_proxy(kind)(context, builder)
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()
    if isinstance(kind, types.Array):
        array, element = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        data = builder.inttoptr(next(words), element.as_pointer())
        shape, strides = ([next(words) for _ in range(kind.ndim)] for _ in range(2))
        size = context.get_abi_sizeof(element)
        context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
        return array._getvalue()
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_read(context, builder, each, words) for each in _members(kind)])
    if kind == types.float64:
        return builder.bitcast(next(words), context.get_value_type(kind))
    return context.cast(builder, next(words), types.int64, kind)


def address_for(dispatcher: Any, *arguments: Any) -> int:
    """Compile a function that returns nothing for arguments like these, and give its address for :func:`call_at`."""
    kinds = tuple(map(numba.typeof, arguments))
    dispatcher.compile(kinds)
    compiled = dispatcher.overloads[kinds]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def _call_at(typing_context: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        convention, kinds = context.call_conv, tuple(arguments)
        function = builder.inttoptr(given[0], convention.get_function_type(types.none, kinds).as_pointer())
        status, _ = convention.call_function(
            builder, function, types.none, kinds, cgutils.unpack_tuple(builder, given[1])
        )
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(types.intp, arguments), generate


call_at: Any = intrinsic(_call_at)
"""In compiled code, ``call_at(address, arguments)``. Unlike a C callback's, the function's errors come through."""
