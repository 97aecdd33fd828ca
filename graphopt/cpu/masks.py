"""Which keys an attention's masks leave to each query, so that the rest are never multiplied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphopt.cpu.schedules import inner_reduction
from graphopt.cpu.targets import LANES
from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.attending import DOT
from graphopt.fusion.decompose.primitives import extent
from graphopt.fusion.plan.attention import AttentionNest
from graphopt.fusion.plan.nest import Nest, NestBuilder
from graphopt.fusion.schedule.pipeline import Pipeline, Size
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, INT64
from graphopt.ir.scalar import Expr
from graphopt.ir.scalar.expr import MAX_DIM

_HIDING = -1e20  # an ordinary key that its mask puts this far below another gets no weight
_MOST_ENERGY = 1e20  # of a head's keys, if they are ordinary: the sum of their squares
_MOST_KEYS = 1 << 28  # whose vectors a float32 can number
_GENTLE = frozenset("add cast div max min mul neg sub symbol tanh where".split())


@dataclass(frozen=True)
class Visible:
    """`nests` find each query's `first` and `last` vector of keys, which these two then load.

    A block of queries goes over `count` of the `keys`, from the vector `start`.
    """

    nests: Sequence[Nest]
    first: Expr
    last: Expr
    keys: Expr

    start = sc.symbol("first_vector", lo=0, hi=MAX_DIM - 1)
    count = sc.symbol("seen_keys", lo=0, hi=MAX_DIM - 1)

    def bound(self, pipeline: Pipeline, query: Expr) -> None:
        """Give `start` and `count` their values for the block in hand."""

        def end(name: str, reducer: reducers.Reducer, value: Expr) -> Expr:
            found = pipeline.extreme(name, reducer, pipeline.placed(value), query, inner_reduction)
            return sc.wrap_index(sc.cast(sc.minimum(found, _MOST_KEYS), INT64), self.keys)

        first = end("first_seen_vector", reducers.MIN, self.first)
        last = end("last_seen_vector", reducers.MAX, self.last)
        is_countable = self.keys < _MOST_KEYS
        stop = sc.where(is_countable, sc.minimum((last + 1) * LANES, self.keys), self.keys)
        pipeline.parts.append(Size(self.start, sc.where(is_countable, first, 0)))
        pipeline.parts.append(Size(self.count, sc.maximum(stop - self.start * LANES, 0)))


def visible_keys(attention: AttentionNest, keys: Expr) -> Visible | None:
    """It goes by the masks' values, so causal masks, windows and padding are all one to it."""
    score, key, rows = attention.factors.score, attention.key_axis, attention.nest.rows
    mask = sc.substitute(score, {DOT: sc.const(0, FLOAT32)})
    is_gentle = all(each.op in _GENTLE for each in sc.walk([score]) if DOT in each.free)
    # If each head has a mask of its own, a second look at it costs what it may save.
    is_shared = not score.free.issuperset((*attention.batch, *attention.tall))
    is_shown = attention.factors.weight is not sc.ZERO  # a hidden key's weight is stored too
    if key not in mask.free or is_shown or not (is_gentle and is_shared):
        return None
    masks = NestBuilder([axis for axis in rows if axis in mask.free], (key,))
    is_hidden = mask - masks.reduce("mask_peak", reducers.MAX, mask) < _HIDING
    vector = sc.cast(key // LANES, FLOAT32)
    first = masks.reduce("earliest", reducers.MIN, sc.where(is_hidden, math.inf, vector))
    last = masks.reduce("latest", reducers.MAX, sc.where(is_hidden, 0, vector))
    first, last = masks.by_row("first_seen", first), masks.by_row("last_seen", last)
    # A NaN or a huge number may come through a mask that is added, so that nothing is hidden.
    heads = NestBuilder([axis for axis in rows if axis in keys.free], (attention.depth, key))
    energy = heads.by_row("energy", heads.reduce("squares", reducers.SUM, keys * keys))
    may_skip, end = energy < _MOST_ENERGY, sc.cast((extent(key) - 1) // LANES, FLOAT32)
    first, last = sc.where(may_skip, first, 0), sc.where(may_skip, last, end)
    live = attention.live  # what a dead query sees does not count
    first, last = sc.where(live, first, math.inf), sc.where(live, last, 0)
    return Visible((masks.built(), heads.built()), first, last, extent(key))
