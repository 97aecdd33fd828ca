"""The GPU's schedules for attention that extends a cache.

One launch writes the caches. A few queries then take one more, in which a warp shares each key.
Many queries go through memory, since the tensor cores of onnxruntime's products outrun that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.attending import DOT
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Index,
    Stage,
    extent,
    extents,
    is_in_memory,
    linear,
    load,
    volume,
)
from graphopt.fusion.plan.attention import AttentionNest
from graphopt.fusion.plan.nest import Nest, NestBuilder, refined
from graphopt.fusion.schedule.choice import Choice
from graphopt.fusion.schedule.domain import Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.splitting import consumer_of
from graphopt.gpu import sizes
from graphopt.gpu.schedules import onto, outer_reduction, unrolled
from graphopt.gpu.sizes import WARP
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, DType
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr

Chooser = Callable[[Nest], Choice]
_MOST_LANES = 8


@dataclass(frozen=True)
class Matrices:
    """A dense stack of them, from the start of a buffer."""

    buffer: Expr
    shape: tuple[Expr, Expr, Expr]


@dataclass(frozen=True)
class RuntimeProduct:
    """One that onnxruntime's own operator computes."""

    left: Matrices
    right: Matrices
    is_transposed: bool  # of the right factor
    result: Matrices


@dataclass(frozen=True)
class Fork:
    """One launch or two where the `condition` holds, and otherwise some steps through scratch."""

    condition: Expr
    direct: Choice
    scratch: Sequence[Buffer]
    steps: Sequence[Choice | RuntimeProduct]


def attend(nest: Nest, factor_type: DType, usual: bool, choose: Chooser) -> Iterator[Choice | Fork]:
    """`choose` schedules a plain nest. The products' factors are rounded to `factor_type`."""
    attention = AttentionNest(nest)
    yield from map(choose, _cache_nests(attention.caches))
    queries, keys, width = (
        volume(attention.tall),
        extent(attention.key_axis),
        volume(attention.wide),
    )
    is_few, direct = sc.FALSE, Choice()
    if usual and extent(attention.depth) is width and int(width) <= _MOST_LANES * WARP:
        rows = volume(attention.batch) * queries
        is_few = (keys > 0) & ((queries <= sizes.FEW_QUERIES) | (rows * keys <= sizes.FEW_SCORES))
        leaves_idle = (rows < sizes.BUSY_BLOCKS) & (keys > 2 * sizes.SHARE_KEYS)
        direct.offer(leaves_idle, lambda: _in_shares(attention))
        direct.otherwise(lambda: _by_warps(attention))
    stages = _ThroughMemory(attention, factor_type)
    steps = [choose(each) if isinstance(each, Nest) else each for each in stages.steps()]
    yield Fork(is_few, direct, stages.scratch, steps)


def _cache_nests(stores: Sequence[Stage]) -> list[Nest]:
    """The keys and the values share a launch if they have one shape."""
    by_shape: dict[Index, list[Stage]] = {}
    for store in stores:
        alike = by_shape.setdefault(extents(store.axes), [])
        axes = alike[0].axes if alike else store.axes
        renamed = store.rewritten(sc.Rewrite(dict(zip(store.axes, axes, strict=True))))
        alike.append(replace(renamed, axes=axes))
    return [refined(Nest(alike[0].axes, (), tuple(alike))) for alike in by_shape.values()]


def _by_warps(attention: AttentionNest, split: bool = False) -> Schedule:
    """A block has one query. Its warps take the keys in turn, each with a head across its threads.

    That is an outer reduction by the online softmax, in which a score is a sum across the warp.
    """
    rows, factors = attention.nest.rows, attention.factors
    part = linear(attention.wide, extents(attention.wide))
    term = sc.substitute(factors.query * factors.key, {attention.depth: part})
    score = sc.substitute(factors.score, {DOT: sc.call("warp_sum", term, sc.TRUE)})
    state = (score, sc.const(1, FLOAT32), factors.value)
    stages = (replace(attention.stage, values=state), *attention.epilogue)

    domain = Domain(rows, [attention.key_axis])
    lanes = sc.maximum(
        sizes.power_of_two(sc.ceil_div(volume(attention.wide), WARP), _MOST_LANES), 2
    )
    head = domain.merge(domain.axes(attention.wide), "head")
    vectors, lane = domain.split(head, lanes, "vector lane")
    domain.bind(Binding.VECTOR, lane)
    whole = onto(domain, vectors, Binding.THREAD_X, WARP, "whole")
    domain.bind(Binding.GRID, *domain.axes((*attention.batch, *attention.tall)), whole)
    (keys,) = domain.axes([attention.key_axis])
    if split:
        share, keys = domain.split(keys, sizes.SHARE_KEYS, "share own")
        domain.bind(Binding.GRID, share)
    unrolled(domain, onto(domain, keys, Binding.THREAD_Y, sizes.BLOCK // WARP, "steps"))
    name = "attention split by keys" if split else "attention"
    return Schedule(name, Nest(rows, (attention.key_axis,), stages), domain)


def _in_shares(attention: AttentionNest) -> list[Schedule]:
    producer = _by_warps(attention, split=True)
    return [producer, outer_reduction(consumer_of(producer))]


class _ThroughMemory:
    """Two products with a softmax between. `scratch` gains each buffer as its step is made."""

    def __init__(self, attention: AttentionNest, factor_type: DType) -> None:
        self._attention, self._type = attention, factor_type
        self.scratch: list[Buffer] = []

    def _buffer(self, name: str, axes: Index) -> tuple[Buffer, Expr]:
        """Its offset at each point, with the batch's axes first."""
        axes = (*self._attention.batch, *axes)
        stem = self._attention.stage.target.symbol.name
        self.scratch.append(Buffer(sc.symbol(f"{stem}_{name}", self._type), volume(axes)))
        return self.scratch[-1], linear(axes, extents(axes))

    def _matrices(self, buffer: Expr, rows: Index, columns: Index) -> Matrices:
        return Matrices(buffer, (volume(self._attention.batch), volume(rows), volume(columns)))

    def _factor(
        self, name: str, value: Expr, rows: Index, columns: Index
    ) -> tuple[list[Nest], Matrices]:
        """Where it lies, as a cache does, or else after a nest that stores it."""
        axes, value = (*self._attention.batch, *rows, *columns), sc.cast(value, self._type)
        if is_in_memory(value) and value.offset is linear(axes, extents(axes)):
            return [], self._matrices(value.buffer, rows, columns)
        target, offset = self._buffer(name, (*rows, *columns))
        nest = refined(Nest(axes, (), (Stage(target, offset, (value,), axes),)))
        return [nest], self._matrices(target.symbol, rows, columns)

    def steps(self) -> list[Nest | RuntimeProduct]:
        attention, factors = self._attention, self._attention.factors
        tall, wide, key, depth = attention.tall, attention.wide, attention.key_axis, attention.depth
        # A power of two that keeps the sums within float16, whenever the scores are.
        headroom = 1 if self._type is FLOAT32 else int(sizes.power_of_two(extent(depth), 1 << 10))
        query_nests, queries = self._factor("queries", factors.query / headroom, tall, (depth,))
        key_nests, keys = self._factor("keys", factors.key, (key,), (depth,))
        value_nests, values = self._factor("values", factors.value, (key,), wide)
        dots, at = self._buffer("dots", (*tall, key))
        weights, _ = self._buffer("weights", (*tall, key))
        mixed, mixed_at = self._buffer("mixed", (*tall, *wide))

        dot = sc.cast(load(dots.symbol, at), FLOAT32) * headroom
        result = load(attention.stage.target.symbol, attention.stage.offset)
        finished = sc.Rewrite({result: sc.cast(load(mixed.symbol, mixed_at), FLOAT32)})
        epilogue = tuple(store.rewritten(finished) for store in attention.epilogue)
        return [
            *(*query_nests, *key_nests, *value_nests),
            RuntimeProduct(queries, keys, True, self._matrices(dots.symbol, tall, (key,))),
            self._softmax(sc.substitute(factors.score, {DOT: dot}), weights, at),
            RuntimeProduct(
                self._matrices(weights.symbol, tall, (key,)),
                values,
                False,
                self._matrices(mixed.symbol, tall, wide),
            ),
            Nest(attention.nest.rows, (), epilogue),
        ]

    def _softmax(self, score: Expr, weights: Buffer, offset: Expr) -> Nest:
        """The attention's own reducer says what a row without a finite score gives."""
        attention = self._attention
        nest = NestBuilder((*attention.batch, *attention.tall), (attention.key_axis,))
        peak = sc.maximum(nest.reduce("row_max", reducers.MAX, score), -FLOAT32.largest)
        power = reducers.softmax_exp(score - peak)
        state = (peak, nest.reduce("row_sum", reducers.SUM, power), power)
        weight = known(attention.stage.reducer).finish(state)
        nest.store(weights, offset, sc.cast(weight, self._type))
        return nest.built()
