"""The factors of a product's term, and keeping the left one in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Stage,
    extents,
    is_in_memory,
    linear,
    load,
    volume,
)
from graphopt.fusion.decompose.words import Word
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr

_WORDS = {word.product: word for word in Word}


class Term(NamedTuple):
    """The product of two words. That of integers may be `(product - offset) * scale`, in floats.

    Where it is not `live`, the left factor is zero, and so the term may be skipped.
    """

    left: Expr
    right: Expr
    word: Word
    scale: Expr | None = None
    offset: Expr | None = None
    live: Expr = sc.TRUE

    @staticmethod
    def of(value: Expr) -> Term | None:
        if value.op == "zero_unless":
            term = Term.of(value.args[0])
            return term and term._replace(live=value.args[1])
        if value.op not in _WORDS:
            return None
        left, right = value.args
        product, offset = left.args if left.op == "sub" else (left, None)
        if product.op == "cast" and (inner := Term.of(product.operand)) and inner.word.elements > 1:
            return inner._replace(scale=right, offset=offset)
        return Term(left, right, _WORDS[value.op])


def with_stored_factors(stages: Sequence[Stage]) -> list[Stage]:
    """A left factor that is computed goes to memory first, since each panel reads all of it.

    Whatever leads up to a product is thereby its prologue.
    """
    result: list[Stage] = []
    for stage in stages:
        term = Term.of(stage.values[0]) if stage.reducer is reducers.MMA else None
        axes = tuple(axis for axis in stage.axes if term and axis in term.left.free)
        if term and axes and not is_in_memory(term.left):
            symbol = sc.symbol(f"{stage.target.symbol.name}_rows", term.left.dtype)
            offset = linear(axes, extents(axes))
            result.append(Stage(Buffer(symbol, volume(axes)), offset, (term.left,), axes))
            stage = replace(stage, values=(load(symbol, offset) * term.right,))
        result.append(stage)
    return result
