"""Scalar expressions as infix text."""

from __future__ import annotations

from collections.abc import Callable

from graphopt.ir.scalar.expr import Expr, Terms
from graphopt.ir.scalar.polynomial import from_terms, terms_of

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "floordiv": "//",
    "mod": "%",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "and": "and",
    "or": "or",
    "xor": "^",
}


def sides(comparison: Expr) -> tuple[Expr, Expr]:
    """The operands of an index comparison, with no minus sign on either side."""
    terms = terms_of(comparison.args[0])
    left = {monomial: c for monomial, c in terms.items() if c > 0}
    return from_terms(left), from_terms({m: -c for m, c in terms.items() if c < 0})


def polynomial(terms: Terms, factor: Callable[[Expr], str]) -> str:
    text = ""
    for monomial, coefficient in sorted(terms.items(), key=lambda t: (t[1] < 0, not t[0])):
        scale = [] if abs(coefficient) == 1 and monomial else [str(abs(coefficient))]
        text += (" - " if coefficient < 0 else " + ") + " * ".join([*map(factor, monomial), *scale])
    return text[3:] if text.startswith(" + ") else "-" + text[3:]


def show(expr: Expr) -> str:
    if expr.op in ("const", "symbol", "named"):
        return str(expr.value)
    if expr.terms is not None:
        return polynomial(expr.terms, _operand)
    if expr.op in ("negative", "zero"):
        return (" < " if expr.op == "negative" else " == ").join(map(show, sides(expr)))
    if expr.op in _INFIX:
        return f" {_INFIX[expr.op]} ".join(map(_operand, expr.args))
    name = expr.dtype.name if expr.op == "cast" else expr.op
    return f"{name}({', '.join(map(show, expr.args))})"


def _operand(expr: Expr) -> str:
    loose = expr.op in _INFIX or expr.op in ("sum", "product", "negative", "zero")
    return f"({show(expr)})" if loose else show(expr)
