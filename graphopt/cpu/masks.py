"""Which keys an attention's masks leave to each query, so that the rest are never multiplied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphopt.cpu.targets import LANES
from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Index,
    Stage,
    extent,
    extents,
    linear,
    load,
    volume,
)
from graphopt.fusion.plan.attention import DOT
from graphopt.fusion.plan.nest import Nest
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.scalar import Expr

_HIDING = -1e20  # an ordinary key that its mask puts this far below another gets no weight
_MOST_ENERGY = 1e20  # of a head's keys, if they are ordinary: the sum of their squares
_GENTLE = frozenset("add cast div max min mul neg sub symbol tanh where".split())


@dataclass(frozen=True)
class Visible:
    """`nests` find each query's `first` and `last` vector of keys, which these two then load."""

    nests: Sequence[Nest]
    first: Expr
    last: Expr


def _are_ordinary(keys: Expr, heads: Index, within: Index) -> tuple[Nest, Expr]:
    """A NaN or a huge number may come through a mask that is added, so that nothing is hidden."""
    offset = linear(heads, extents(heads))
    total, stored = (Buffer(sc.symbol(n, FLOAT32), volume(heads)) for n in ("squares", "energy"))
    stages = (
        Stage(total, offset, (keys * keys,), (*heads, *within), reducers.SUM, within),
        Stage(stored, offset, (load(total.symbol, offset),), heads),
    )
    return Nest(heads, within, stages), load(stored.symbol, offset) < _MOST_ENERGY


def visible_keys(score: Expr, keys: Expr, depth: Expr, attention: Nest) -> Visible | None:
    """It goes by the masks' values, so causal masks, windows and padding are all one to it."""
    (key,), varying = attention.columns, (e for e in sc.walk([score]) if DOT in e.free)
    mask = sc.substitute(score, {DOT: sc.const(0, FLOAT32)})
    if key not in mask.free or not all(expr.op in _GENTLE for expr in varying):
        return None
    rows = tuple(axis for axis in attention.rows if axis in mask.free)
    offset, stages = linear(rows, extents(rows)), list[Stage]()

    def reduced(name: str, reducer: reducers.Reducer, value: Expr) -> Expr:
        target = Buffer(sc.symbol(name, FLOAT32), volume(rows))
        stages.append(Stage(target, offset, (value,), (*rows, key), reducer, (key,)))
        return load(target.symbol, offset)

    def stored(name: str, value: Expr) -> Expr:
        target = Buffer(sc.symbol(name, FLOAT32), volume(rows))
        stages.append(Stage(target, offset, (value,), rows))
        return load(target.symbol, offset)

    is_hidden = mask - reduced("mask_peak", reducers.MAX, mask) < _HIDING
    vector = sc.cast(key // LANES, FLOAT32)
    first = reduced("earliest", reducers.MIN, sc.where(is_hidden, math.inf, vector))
    last = reduced("latest", reducers.MAX, sc.where(is_hidden, 0, vector))
    first, last = stored("first_seen", first), stored("last_seen", last)
    heads = tuple(axis for axis in attention.rows if axis in keys.free)
    checking, may_skip = _are_ordinary(keys, heads, (depth, key))
    end = sc.cast((extent(key) - 1) // LANES, FLOAT32)
    first, last = sc.where(may_skip, first, 0), sc.where(may_skip, last, end)
    return Visible((Nest(rows, (key,), tuple(stages)), checking), first, last)
