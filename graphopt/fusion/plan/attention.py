"""A nest of attention: which axes move the queries, the keys and the values."""

from __future__ import annotations

from dataclasses import replace

from graphopt.fusion.decompose.attending import Factors, is_attention
from graphopt.fusion.plan.nest import Nest
from graphopt.ir import scalar as sc


class AttentionNest:
    """The `tall` axes are the queries of one key, and `wide` those of a value.

    `caches` are its stores of keys and values, and `epilogue` those of its results.
    """

    def __init__(self, nest: Nest) -> None:
        place = next(i for i, stage in enumerate(nest.stages) if is_attention(stage))
        self.nest, self.stage = nest, nest.stages[place]
        self.caches, self.epilogue = nest.stages[:place], nest.stages[place + 1 :]
        self.factors = score, value, query, key, _ = Factors(*self.stage.values)
        (self.key_axis,) = nest.columns
        inner = (a for a in query.free | key.free if sc.is_position(a) and a not in self.stage.axes)
        self.depth = next(inner)
        self.wide = tuple(
            a for a in nest.rows if a in value.free - score.free - query.free - key.free
        )
        # Heads that share a mask's row go side by side, so that a block spans few positions.
        tall = (axis for axis in nest.rows if axis not in key.free | value.free)
        self.tall = tuple(sorted(tall, key=lambda axis: axis not in score.free))
        self.live = replace(nest, stages=nest.stages[place:]).live
        if not self.live.free.isdisjoint(self.wide):
            self.live = sc.TRUE
        self.batch = tuple(axis for axis in nest.rows if axis not in (*self.tall, *self.wide))
