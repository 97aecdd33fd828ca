"""Rebuilding expressions with some of their parts replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from graphopt.ir.scalar import builder, indexing
from graphopt.ir.scalar.expr import Expr, const, intern, remembered

_BUILDERS: dict[str, Callable[..., Expr]] = {
    "add": builder.add,
    "sub": builder.sub,
    "mul": builder.mul,
    "div": builder.div,
    "neg": builder.neg,
    "min": builder.minimum,
    "max": builder.maximum,
    "lt": builder.lt,
    "le": builder.le,
    "eq": builder.eq,
    "not": builder.not_,
    "and": builder.and_,
    "or": builder.or_,
    "where": builder.where,
    "xor": builder.xor,
    "pow2": builder.pow2,
    "ceil_log2": builder.ceil_log2,
    "floordiv": indexing.floordiv,
    "mod": indexing.mod,
    "negative": indexing.is_negative,
    "zero": indexing.is_zero,
    "broadcast": indexing.broadcast,
    "product": lambda *factors: builder.product(factors),
}


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other operands, simplified afresh."""
    return expr if tuple(args) == expr.args else _rebuilt(expr, tuple(args))


@remembered
def _rebuilt(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    if expr.op == "sum":
        assert isinstance(expr.value, tuple)
        *scales, offset = expr.value
        parts = [arg * scale for arg, scale in zip(args, scales, strict=True)]
        return indexing.add_all([*parts, const(offset)])
    if expr.op == "named":
        return builder.named(str(expr.value), args[0])
    if expr.op == "cast":
        return builder.cast(args[0], expr.dtype)
    if expr.op in _BUILDERS:
        return _BUILDERS[expr.op](*args)
    return intern(expr.op, expr.dtype, args, expr.value, (expr.lo, expr.hi))


class Rewrite:
    """Replaces whole subexpressions, all at once, and then lets `finish` alter each new node.

    Only expressions that depend on a symbol of `touching` are entered.
    """

    def __init__(
        self,
        replacements: Mapping[Expr, Expr],
        finish: Callable[[Expr], Expr] | None = None,
        touching: frozenset[Expr] | None = None,
    ) -> None:
        self._done = dict(replacements)
        self._finish = finish
        if touching is None and finish is None:
            touching = frozenset().union(*(old.free for old in replacements))
        self._touching = touching

    def __call__(self, expr: Expr) -> Expr:
        if (done := self._done.get(expr)) is not None:
            return done
        untouched = self._touching is not None and self._touching.isdisjoint(expr.free)
        if untouched or expr.op == "symbol":
            return expr
        new = rebuild(expr, [self(arg) for arg in expr.args])
        self._done[expr] = new = self._finish(new) if self._finish else new
        return new


def substitute(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return Rewrite(replacements)(expr)


def evaluate(expr: Expr, values: Mapping[Expr, int]) -> int:
    """The value of an index expression or predicate, given all its symbols."""
    return _evaluated(expr, *(values[symbol] for symbol in expr.free))


@remembered
def _evaluated(expr: Expr, *numbers: int) -> int:
    return int(substitute(expr, dict(zip(expr.free, map(const, numbers), strict=True))))
