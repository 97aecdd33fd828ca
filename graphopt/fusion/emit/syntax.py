"""Scalar expressions in C++. The functions named here are in the support headers."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import INDEX, DType
from graphopt.ir.scalar import Expr, text

_TYPES = {
    "index": "Index",
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    "float16": "Half",
    "bfloat16": "BFloat16",
}
_FLOAT_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_INFIX = {"lt": "<", "le": "<=", "eq": "==", "and": "&&", "or": "||", "xor": "^"}
_RENAMED = {"min": "minimum", "max": "maximum", "where": "choose", "round": "round_even"}

Show = Callable[[Expr], str]


def c_type(dtype: DType) -> str:
    return _TYPES.get(dtype.name, dtype.name)


def literal(expr: Expr) -> str:
    value, dtype = expr.number, expr.dtype
    if dtype is dtypes.BOOL:
        return str(value).lower()
    if not dtype.is_float:
        digits = (
            "(-9223372036854775807 - 1)"
            if value == -(2**63)
            else f"{value}{'u' * (value >= 2**63)}"
        )
        return digits if dtype is INDEX else f"{c_type(dtype)}({digits})"
    if dtype is not dtype.computed_as:
        return f"convert<{c_type(dtype)}>({literal(sc.const(value, dtype.computed_as))})"
    if not math.isfinite(value):
        name = "not_a_number" if math.isnan(value) else "-infinity" if value < 0 else "infinity"
        return f"{name}<{c_type(dtype)}>()"
    return repr(float(value)) if dtype is dtypes.FLOAT64 else f"{np.float32(value)!s}f"


def _is_loose(code: str) -> bool:
    """Whether the code has an operator outside any bracket."""
    depth = 0
    for character in code:
        depth += (character in "([") - (character in ")]")
        if depth == 0 and character in " -!":
            return True
    return False


def tight(code: str) -> str:
    return f"({code})" if _is_loose(code) else code


def spelled(expr: Expr, show: Show, divisor: Show | None = None) -> str:
    """The operation itself; `show` gives its operands, and `divisor` a prepared divisor."""
    op, args = expr.op, expr.args
    if op in ("const", "symbol"):
        return literal(expr) if op == "const" else expr.name
    if op == "named":
        return show(args[0])
    if expr.terms is not None:
        return text.polynomial(expr.terms, lambda atom: tight(show(atom)))
    if op in ("negative", "zero"):
        return (" < " if op == "negative" else " == ").join(map(show, text.sides(expr)))
    if op in _INFIX or (op in _FLOAT_INFIX and expr.dtype.is_float):
        return f" {(_INFIX | _FLOAT_INFIX)[op]} ".join(tight(show(arg)) for arg in args)
    if op == "not" or (op == "neg" and expr.dtype.is_float):
        return ("!" if op == "not" else "-") + tight(show(args[0]))
    if op == "cast":
        return f"convert<{c_type(expr.dtype)}>({show(args[0])})"
    if op in ("floordiv", "mod") and divisor is not None and args[0].lo >= 0 <= args[1].lo:
        name = "remainder_of" if op == "mod" else "quotient"
        return f"{name}<Index>({show(args[0])}, {divisor(args[1])})"
    if op == "broadcast":
        return (
            "broadcast_size(" * (len(args) - 1)
            + show(args[0])
            + "".join(f", {show(a)})" for a in args[1:])
        )
    name = {"floordiv": "floored_div", "mod": "floored_mod"}.get(op) or _RENAMED.get(op, op)
    if op in ("add", "sub", "mul", "div", "neg"):
        name = f"integer_{op}"
    return f"{name}{'<Index>' * (expr.dtype is INDEX)}({', '.join(map(show, args))})"


def distinct(name: str, taken: Collection[str]) -> str:
    return f"{name}{len(taken)}" if name in taken else name


class HostCode:
    """Expressions of dims, for a launcher. `declarations` go before any code that it returns."""

    def __init__(self) -> None:
        self.declarations: list[str] = []
        self._names: dict[Expr, str] = {}

    def __call__(self, expr: Expr) -> str:
        if expr.op not in ("named", "floordiv", "mod"):
            return spelled(expr, self)
        if expr not in self._names:  # a division is declared too, so that it is compiled once
            code = spelled(expr, self, self)
            name = str(expr) if expr.op == "named" else expr.op
            self._names[expr] = distinct(name, self._names.values())
            self.declarations.append(f"const int64 {self._names[expr]} = {code};")
        return self._names[expr]


def on_host(expr: Expr) -> str:
    """An expression of dims that needs no declarations."""
    return spelled(expr, on_host, on_host)
