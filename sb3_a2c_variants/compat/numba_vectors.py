"""Sixteen float32 numbers as one value in compiled code. LLVM maps it to the vector registers of any processor."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
_VECTOR, _INDEX = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)


class _VectorType(types.Type):
    pass


_vector = _VectorType("float32x16")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _pointer(context: Any, builder: Any, kind: Any, array: Any, row: Any, column: Any) -> Any:
    return cgutils.get_item_pointer(
        context, builder, kind, context.make_array(kind)(context, builder, array), [row, column]
    )


def _zeros(typing_context: Any) -> Any:
    return _vector(), lambda *_: _VECTOR([0.0] * LANES)


def _load(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(builder.bitcast(_pointer(context, builder, array, *given), _VECTOR.as_pointer()), align=4)

    return (_vector(array, types.intp, types.intp), generate) if array == types.float32[:, ::1] else None


def _store(typing_context: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        target, row, column, vector = given
        for lane in range(LANES):  # LLVM joins these where the row is contiguous.
            pointer = _pointer(context, builder, array, target, row, builder.add(column, column.type(lane)))
            builder.store(builder.extract_element(vector, _INDEX(lane)), pointer)
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp, _vector), generate


def _add_multiple(typing_context: Any, total: Any, factor: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        total, factor, vector = given
        first = builder.insert_element(_VECTOR(ir.Undefined), factor, _INDEX(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)([0] * LANES))
        return builder.fadd(total, builder.fmul(factors, vector, flags=["contract"]), flags=["contract"])

    return _vector(_vector, types.float32, _vector), generate


zeros: Any = intrinsic(_zeros)
load: Any = intrinsic(_load)
"""``load(array, row, column)`` is ``array[row, column : column + LANES]``, unchecked."""
store: Any = intrinsic(_store)
"""``store(array, row, column, vector)`` writes there."""
add_multiple: Any = intrinsic(_add_multiple)
"""``add_multiple(total, factor, vector)`` is ``total + factor * vector``."""
