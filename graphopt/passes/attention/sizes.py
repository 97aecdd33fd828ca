"""Attention's sizes: what is proved of them, and what their names only suggest."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator

from graphopt.ir import scalar as sc
from graphopt.ir.node import Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape, likely
from graphopt.passes.rewriter import Rewriter, need

_PLACEHOLDERS = frozenset(map(sc.dim, ("?", "None")))
_MAX_SYMBOLS = 4


def likely_shape(value: Value) -> Shape:
    return tuple(map(likely, known(value.shape)))


def trusted_shape(value: Value) -> Shape:
    """The likely shape, unless its names say nothing: some exporters give one to every dim."""
    shape = likely_shape(value)
    batch, rest = (frozenset().union(*(d.free for d in part)) for part in (shape[:1], shape[1:]))
    is_telling = batch.isdisjoint(rest) and _PLACEHOLDERS.isdisjoint(batch | rest)
    return shape if is_telling else known(value.shape)


def size_cases(*sizes: Expr) -> Iterator[dict[Expr, Expr]]:
    """Each of their dims as 0, as 1 and as more, which settles what is broadcast."""
    symbols = sorted(frozenset[Expr]().union(*(size.free for size in sizes)), key=sc.by_rank)
    need(len(symbols) <= _MAX_SYMBOLS)
    for choice in itertools.product(*((sc.ZERO, sc.ONE, symbol + 2) for symbol in symbols)):
        yield dict(zip(symbols, choice, strict=True))


def _always(test: Callable[[Expr, Expr], bool], a: Expr, b: Expr) -> bool:
    try:
        return a is b or all(test(*map(sc.Rewrite(case), (a, b))) for case in size_cases(a, b))
    except (NotKnown, ZeroDivisionError):
        return False


def are_equal(a: Expr, b: Expr) -> bool:
    return _always(operator.is_, a, b)


def is_unstretched(size: Expr, by: Expr) -> bool:
    """Whether broadcasting the two together is sure to give the first, or to fail."""

    def stays(a: Expr, b: Expr) -> bool:
        return a is b or a is sc.ZERO or a.lo > 1 or b is sc.ONE

    return sc.broadcast(size, by) is size or _always(stays, size, by)


def are_tied(a: Expr, b: Expr) -> bool:
    """Whether two sizes that are broadcast together must be equal."""
    return is_unstretched(a, b) and is_unstretched(b, a)


def size_along(value: Value, axis: int, rw: Rewriter) -> Value:
    return rw.make("Gather", rw.make("Shape", value), rw.literal([axis]))
