"""Quicker arithmetic, for kernels whose results are all rounded to 16 bits."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from graphopt.fusion.decompose.primitives import Program
from graphopt.fusion.loops.statements import Function, rewritten
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from graphopt.ir.scalar import Expr

_STEPS = frozenset({"ceil", "eq", "floor", "floored_mod", "le", "lt", "round", "truncated_mod"})
# The quick form of "add" is a fused multiply-add. Those of "div" and "exp" lose the ends of
# float32's range, which bfloat16 shares.
_HIDDEN_BY = {BFLOAT16: frozenset({"add", "cos", "erf", "sin", "tanh"})}
_HIDDEN_BY[FLOAT16] = _HIDDEN_BY[BFLOAT16] | {"div", "exp"}


def _is_step(expr: Expr) -> bool:
    """Whether the last bit of an operand can change the result entirely."""
    truncates = expr.op == "cast" and expr.operand.dtype.is_float and not expr.dtype.is_float
    return truncates or expr.op in _STEPS


def quick_operations(program: Program) -> frozenset[str]:
    """Those whose error in float32's last bits is sure to be lost when the results are rounded."""
    results = (symbol.dtype for symbol in program.outputs)
    hidden = _HIDDEN_BY[FLOAT16].intersection(*(_HIDDEN_BY.get(dtype, ()) for dtype in results))
    values = (value for stage in program.stages for value in stage.values)
    decisive = set(sc.walk(filter(_is_step, sc.walk(values))))
    for stage in reversed(program.stages):
        if stage.reducer is not None and stage.target.symbol in decisive:
            decisive.update(sc.walk(stage.values))
            hidden -= {"add"}
    return hidden - {expr.op for expr in decisive if expr.dtype is FLOAT32}


def _is_product(expr: Expr) -> bool:
    return expr.op == "mul" or (expr.op == "neg" and expr.operand.op == "mul")


def _contracted(expr: Expr) -> Expr:
    """a * b + c in one rounding. Differences stay, so that equal products still cancel."""
    if expr.op == "add" and expr.dtype is FLOAT32:
        for product, term in (expr.args, expr.args[::-1]):
            if product.op == "mul" and not _is_product(term) and term.op != "neg":
                return sc.call("multiply_add", *product.args, term)
    return expr


def contraction(quick: Collection[str]) -> Callable[[Expr], Expr]:
    """For a nest, before it is scheduled: a value that is computed twice then has the same bits."""
    return sc.Rewrite({}, _contracted) if "add" in quick else lambda expr: expr


def quickened(function: Function, quick: Collection[str]) -> Function:
    def replaced(expr: Expr) -> Expr:
        if expr.dtype is not FLOAT32 or expr.op not in quick:
            return expr
        if expr.op == "add":
            return _contracted(expr)
        if expr.op == "div" and function.lane not in expr.args[1].free:
            return expr.args[0] * (1 / expr.args[1])
        if expr.op == "div" and expr.args[0] is sc.const(1, FLOAT32):
            return sc.call("quick_reciprocal", expr.args[1])
        return sc.call(f"quick_{expr.op}", *expr.args)

    on_vectors = sc.Rewrite({}, replaced, frozenset([function.lane]))
    return replace(function, body=rewritten(function.body, on_vectors))
