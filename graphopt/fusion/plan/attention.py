"""Finding attention among a program's stages: a product by the softmax of another product.

It goes by what the stages compute, so it does not matter which operators spelled them, or what
scales, caps and masks lie between the first product and the softmax.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.attention import unless_hidden
from graphopt.fusion.decompose.primitives import Stage, extent, extents, unravel
from graphopt.fusion.plan.nest import Nest
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.scalar import Expr

DOT = sc.symbol("dot", FLOAT32)
_MOST_DEPTH = 512  # of a head, whose queries and results wait in the cache


class Factors(NamedTuple):
    """The values of an attention stage. `score` is in terms of DOT, the sum of `query * key`."""

    score: Expr
    value: Expr
    query: Expr
    key: Expr


def is_attention(stage: Stage) -> bool:
    return stage.reducer in reducers.ATTENTIONS


class AttentionNest:
    """A nest of attention. The `tall` axes are the queries of one key, and `wide` those of a value.

    `caches` are its stores of keys and values, and `epilogue` those of its results.
    """

    def __init__(self, nest: Nest) -> None:
        place = next(i for i, stage in enumerate(nest.stages) if is_attention(stage))
        self.nest, self.stage = nest, nest.stages[place]
        self.caches, self.epilogue = nest.stages[:place], nest.stages[place + 1 :]
        self.factors = score, value, query, key = Factors(*self.stage.values)
        (self.key_axis,) = nest.columns
        inner = (a for a in query.free | key.free if sc.is_position(a) and a not in self.stage.axes)
        self.depth = next(inner)
        self.wide = tuple(
            a for a in nest.rows if a in value.free - score.free - query.free - key.free
        )
        # Heads that share a mask's row go side by side, so that a block spans few positions.
        tall = (axis for axis in nest.rows if axis not in key.free | value.free)
        self.tall = tuple(sorted(tall, key=lambda axis: axis not in score.free))
        self.batch = tuple(axis for axis in nest.rows if axis not in (*self.tall, *self.wide))


def with_attention(stages: Sequence[Stage]) -> list[Stage]:
    """Each attention as one stage, with no buffer for its scores."""
    result = list(stages)
    for mixing in stages:
        is_product = mixing.reducer is reducers.MMA and len(mixing.reduced) == 1
        if is_product and (found := _recognised(mixing, result)) is not None:
            attention, inner = found
            others = [stage for stage in result if stage is not mixing and stage not in inner]
            if not any(
                stage.reads(each.target) for stage in (*others, attention) for each in inner
            ):
                result = [attention if s is mixing else s for s in result if s not in inner]
    return result


def _term_at(product: Stage, offset: Expr, step: Expr) -> Expr:
    """What a product sums for its result at `offset`."""
    kept = [axis for axis in product.axes[:-1] if axis is not sc.ZERO]
    names = dict(zip(kept, unravel(offset, extents(kept)), strict=True))
    return sc.substitute(product.values[0], names | {product.reduced[0]: step})


def _spans_keys(reader: Stage, scores: Stage) -> bool:
    """Whether a reduction goes once along a row of the scores, from its start to its end."""
    reads = [load for load in reader.loads() if load.args[0] is scores.target.symbol]
    if len(reads) != 1 or len(reader.reduced) != 1 or reads[0].args[2] is not sc.TRUE:
        return False
    (key,), keys = reader.reduced, extent(scores.axes[-2])
    start = reads[0].args[1] - key
    return extent(key) is keys and key not in start.free and start % keys is sc.ZERO


def _unrounded(value: Expr) -> Expr:
    while value.op == "cast" and value.args[0].dtype.is_float:
        value = value.args[0]
    return value


def _recognised(mixing: Stage, stages: Sequence[Stage]) -> tuple[Stage, list[Stage]] | None:
    """The attention that ends in this product, and the three stages inside it."""
    by_result = {stage.target.symbol: stage for stage in stages if stage.reducer is not None}
    term, (key_axis,) = mixing.values[0], mixing.reduced
    if term.op != "mul" or term.dtype is not FLOAT32:
        return None
    guarded, value = _unrounded(term.args[0]), term.args[1]
    kept = guarded.args[2] if guarded.op == "where" else guarded
    weight = _unrounded(kept)
    results = [e for e in sc.walk([weight]) if e.op == "load" and e.args[0] in by_result]
    by_kind = {by_result[load.args[0]].reducer: load for load in results}
    dots, peak, total = map(by_kind.get, (reducers.MMA, reducers.MAX, reducers.SUM))
    if dots is None or peak is None or total is None or weight.op != "mul":
        return None
    # Only a softmax has this form, so its maximum and its sum are those of the score's own row.
    power, inner = weight.args[0], [by_result[load.args[0]] for load in (dots, peak, total)]
    if power.op != "quick_exp" or weight is not power * (1 / total) or power.args[0].op != "sub":
        return None
    score = power.args[0].args[0]
    reducer = {
        kept: reducers.ATTENTION,
        sc.where(~sc.eq(kept, kept), 0, kept): reducers.GUARDED_ATTENTION,
        unless_hidden(kept, score): reducers.SPARING_ATTENTION,
    }.get(guarded)
    if not (reducer and _spans_keys(inner[1], inner[0]) and _spans_keys(mixing, inner[0])):
        return None
    depth = sc.position("depth", extent(inner[0].reduced[0]))
    factors = _term_at(inner[0], dots.args[1], depth)
    if factors.op != "mul":
        return None
    query, key = factors.args
    wide = mixing.axes[-2]
    fits = all(0 < (extent(axis).static or 0) <= _MOST_DEPTH for axis in (depth, wide))
    is_apart = key_axis not in query.free | peak.free | total.free and wide not in weight.free
    if not (fits and is_apart and wide in value.free and key_axis in key.free):
        return None
    values = Factors(sc.substitute(score, {dots: DOT}), value, query, key)
    return replace(mixing, values=tuple(values), reducer=reducer), inner
