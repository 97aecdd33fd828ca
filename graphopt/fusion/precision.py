"""Quicker division and exp, for kernels whose results are all rounded to float16."""

from __future__ import annotations

from dataclasses import replace

from graphopt.fusion.loops import Function, rewritten
from graphopt.fusion.primitives import Program
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT16, FLOAT32
from graphopt.ir.scalar import Expr

_STEPS = frozenset({"ceil", "eq", "floor", "floored_mod", "le", "lt", "round", "truncated_mod"})


def _is_step(expr: Expr) -> bool:
    """Whether the last bit of an operand can change the result entirely."""
    truncates = expr.op == "cast" and expr.args[0].dtype.is_float and not expr.dtype.is_float
    return truncates or expr.op in _STEPS


def allows_quick_math(program: Program) -> bool:
    """Whether an error in float32's last bits is sure to be lost in the rounding."""
    if any(s.target.symbol.dtype is not FLOAT16 for s in program.stages if s.reducer is None):
        return False
    reduced = {stage.target.symbol for stage in program.stages if stage.reducer is not None}
    steps = filter(_is_step, sc.walk(value for s in program.stages for value in s.values))
    return not any(expr.op in ("div", "exp") or expr in reduced for expr in sc.walk(steps))


def quickened(function: Function) -> Function:
    def quick(expr: Expr) -> Expr:
        if expr.dtype is not FLOAT32 or expr.op not in ("div", "exp"):
            return expr
        if expr.op == "div" and function.lane not in expr.args[1].free:
            return expr.args[0] * (1 / expr.args[1])
        return sc.call(f"quick_{expr.op}", *expr.args)

    on_vectors = sc.Rewrite({}, quick, frozenset([function.lane]))
    return replace(function, body=rewritten(function.body, on_vectors))
