"""To Numba, ``2 ** -1`` is the integer 0. This compiler makes it an error, as NumPy does."""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.core import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.ir_utils import build_definitions, find_callname, guard
from numba.core.untyped_passes import InlineClosureLikes
from numba.extending import overload

POWERS = (("pow", "builtins"), ("power", "numpy"))


def _check_power(base: Any, exponent: Any) -> None:
    raise NotImplementedError


@overload(_check_power, strict=False)
def _check_power_for(base: Any, exponent: Any) -> Any:
    holds: Any = np.any if isinstance(exponent, types.Array) else bool

    def check(base: Any, exponent: Any) -> None:
        if holds(exponent < 0):
            raise ValueError("Compiled code cannot raise an integer to a negative power. Use a float: 2.0 ** -k.")

    is_whole = all(isinstance(getattr(each, "dtype", each), types.Integer | types.Boolean) for each in (base, exponent))
    return check if is_whole else lambda base, exponent: None


def _operands(function: Any, statement: Any) -> list[Any]:
    """The base and the exponent, if the statement takes a power."""
    value: Any = getattr(statement, "value", None)
    kind = value.op if isinstance(value, ir.Expr) else None
    if kind in ("binop", "inplace_binop") and value.fn in (operator.pow, operator.ipow):
        return [value.lhs, value.rhs]
    return list(value.args[:2]) if kind == "call" and guard(find_callname, function, value) in POWERS else []


@register_pass(mutates_CFG=False, analysis_only=False)
class _CheckPowers(FunctionPass):
    _name = "check_integer_powers"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        for block in function.blocks.values():
            body = []
            for statement in block.body:
                if len(operands := _operands(function, statement)) == 2:
                    place = statement.loc
                    check, result = (block.scope.redefine(name, place) for name in ("$check", "$checked"))
                    body.append(ir.Assign(ir.Global("check_power", _check_power, place), check, place))
                    body.append(ir.Assign(ir.Expr.call(check, operands, (), place), result, place))
                body.append(statement)
            block.body = body
        function._definitions = build_definitions(function.blocks)
        return True


class CheckingPowers(CompilerBase):
    """For the option ``pipeline_class``."""

    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.add_pass_after(_CheckPowers, InlineClosureLikes)
        pipeline.finalize()
        return [pipeline]
