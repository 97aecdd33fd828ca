"""The CPU's scheduler for attention.

The queries are split into blocks, and the keys into slices. The two products and the softmax are
placed at the loop over the slices. Where there are few queries, rfactor shares the keys out too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from graphopt.cpu import products, schedules
from graphopt.cpu.masks import Visible, visible_keys
from graphopt.cpu.operands import Product
from graphopt.cpu.targets import LANES, Target
from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.attending import DOT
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
from graphopt.fusion.decompose.reducers import State, softmax_exp
from graphopt.fusion.plan.attention import AttentionNest
from graphopt.fusion.plan.nest import Nest, NestBuilder
from graphopt.fusion.schedule.choice import Choice
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.pipeline import Pipeline
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.splitting import consumer_of, shares_of
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, INT64
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr

_SLICE_KEYS = 256
_BLOCK_QUERIES = 48  # which the height of every tile divides
_FEW_QUERIES = 16
_FEW_QUERIES_HEIGHT = 4
_MOST_DOTTED_QUERIES = 3  # more repay the turning of the keys
_ENOUGH_TASKS = 16
_LEAST_SHARE_KEYS = 64


def choose(nest: Nest, target: Target, usual: bool) -> Choice:
    attention, choice = AttentionNest(nest), Choice()
    queries, keys = volume(attention.tall), extent(attention.key_axis)
    if usual and keys.hi > _LEAST_SHARE_KEYS:
        is_few = (queries > 0) & (queries <= _FEW_QUERIES) & (keys > 0)
        choice.offer(is_few, partial(by_keys, attention, target))
    return choice.otherwise(partial(by_queries, attention, target))


def by_queries(attention: AttentionNest, target: Target) -> list[Schedule]:
    """A task for each block of queries, which goes over the keys that they can see."""
    packing, panels = _in_panels(attention)
    launches = [*_caches_first(attention), packing]
    domain, keys = _in_blocks(attention, _BLOCK_QUERIES)
    if visible := visible_keys(attention, panels):
        launches += map(schedules.inner_reduction, visible.nests)
        keys = domain.narrow(keys, visible.start * LANES, visible.count)
    flash = _Flash("attention", attention, domain, keys, target)
    return [*launches, flash.finished(panels, visible)]


def by_keys(attention: AttentionNest, target: Target) -> list[Schedule]:
    """For a few queries: rfactor along the keys, so that the threads can share one query.

    Each key is then one task's alone, and that task writes its place in the caches too.
    """
    domain, keys = _in_blocks(attention, _FEW_QUERIES)
    wanted = sc.ceil_div(_ENOUGH_TASKS, sc.maximum(volume(attention.batch), 1))
    length = sc.ceil_div(sc.ceil_div(keys.extent, sc.maximum(wanted, 1)), LANES) * LANES
    if attention.factors.weight is sc.ZERO:  # to store the weights, a task needs the whole sum
        share, keys = domain.split(keys, sc.maximum(length, _LEAST_SHARE_KEYS), "share own")
        domain.bind(Binding.GRID, share)
    is_own = all(set(attention.batch) <= set(store.axes) for store in attention.caches)
    flash = _Flash("attention split by keys", attention, domain, keys, target)
    producer = flash.finished(caches=attention.caches if is_own else ())
    consumers = [schedules.outer_reduction(consumer_of(producer))] if producer.spans_grid else []
    return [*(() if is_own else _caches_first(attention)), producer, *consumers]


def _in_blocks(attention: AttentionNest, queries: int) -> tuple[Domain, Axis]:
    """A grid of batches and blocks, whose tile is queries by a head; and the keys."""
    domain = Domain(attention.nest.rows, [attention.key_axis])
    tall = domain.merge(domain.axes(attention.tall), "queries")
    head = domain.merge(domain.axes(attention.wide), "head")
    block, query = domain.split(tall, queries, "query_block query")
    domain.reorder(*domain.axes(attention.batch), block, query, head, *domain.reduced)
    domain.bind(Binding.GRID, *domain.axes(attention.batch), block)
    domain.bind(Binding.TILE, query, head)
    return domain, domain.reduced[0]


def _caches_first(attention: AttentionNest) -> list[Schedule]:
    return [schedules.pointwise(Nest(store.axes, (), (store,))) for store in attention.caches]


def _in_panels(attention: AttentionNest) -> tuple[Schedule, Expr]:
    """Turns the keys once for all the blocks of queries, into the layout of a packed weight."""
    factor, key, depth = attention.factors.key, attention.key_axis, attention.depth
    outer = tuple(axis for axis in attention.batch if axis in factor.free)
    shape = (*extents(outer), sc.ceil_div(extent(key), LANES), extent(depth), sc.const(LANES))
    panels = Buffer(sc.symbol("key_panels", FLOAT32), sc.product(shape))
    offset = linear((*outer, key // LANES, depth, key % LANES), shape)
    nest = Nest((*outer, depth, key), (), (Stage(panels, offset, (factor,), (*outer, depth, key)),))
    across = [access for access in nest.accesses[1:] if access.stride(depth) is sc.ONE]
    return schedules.transpose(nest, depth, across), load(panels.symbol, offset)


class _Flash:
    """Places the stages of the online softmax. Its state is a peak, a total and a mixed value."""

    def __init__(
        self, name: str, attention: AttentionNest, domain: Domain, keys: Axis, target: Target
    ) -> None:
        self.attention, self.target = attention, target
        self.query_leaf, head = domain.bound_to(Binding.TILE)
        self.slices, self.key_leaf = domain.split(keys, _SLICE_KEYS, "key_slice key")
        domain.bind(Binding.TILE, self.key_leaf)
        nest = replace(attention.nest, stages=(attention.stage, *attention.epilogue))
        self.pipeline = Pipeline(name, nest, domain)
        self.row, self.wide = self.pipeline.span(self.query_leaf), self.pipeline.span(head)

    def finished(
        self,
        panels: Expr | None = None,
        visible: Visible | None = None,
        caches: Sequence[Stage] = (),
    ) -> Pipeline:
        """The keys may lie in `panels`. A slice of the `caches` is written just before its use."""
        pipeline = self.pipeline
        if self.attention.live is sc.TRUE or extent(self.row).hi <= _FEW_QUERIES or caches:
            self._attend(panels, visible, caches)
        else:
            count = self._up_to_last_live()
            with pipeline.only_if(count > 0):
                self.row = pipeline.span(self.query_leaf, count)
                self._attend(panels, visible, caches)
            self.row = pipeline.span(self.query_leaf)
        self._place("results", (self.row, self.wide), self._results())
        return pipeline

    def _up_to_last_live(self) -> Expr:
        """How many of the block's queries that is."""
        pipeline, row = self.pipeline, self.row
        number = sc.where(pipeline.placed(self.attention.live), sc.cast(row + 1, FLOAT32), 0)
        count = pipeline.extreme(
            "live_queries", reducers.MAX, number, row, schedules.inner_reduction
        )
        return sc.wrap_index(sc.cast(count, INT64), extent(row) + 1)

    def _state(self) -> State:
        tile = self.pipeline.tile
        return tile("peaks", self.row), tile("totals", self.row), tile("mixed", self.row, self.wide)

    def _attend(
        self, panels: Expr | None, visible: Visible | None, caches: Sequence[Stage]
    ) -> None:
        pipeline, row, wide, depth = self.pipeline, self.row, self.wide, self.attention.depth
        if visible:
            visible.bound(pipeline, row)
        factors, reducer = self.attention.factors, known(self.attention.stage.reducer)
        queries = pipeline.tile("queries", row, depth)
        self._store("queries", (row, depth), {queries: pipeline.placed(factors.query)})
        (peak, total, mixed), identity = self._state(), reducer.identity(FLOAT32)
        no_total = sc.where(extent(self.attention.key_axis) < 1, 1, identity[1])  # 0, and not NaN
        self._store("no scores yet", (row,), {peak: identity[0], total: no_total})
        self._store("no values yet", (row, wide), {mixed: identity[2]})
        shown = None if factors.weight is sc.ZERO else factors.weight
        has_slices = self.slices.extent > 1
        with pipeline.at(self.slices):
            key = pipeline.span(self.key_leaf)
            for cache in caches:
                self._place("cache", (key, depth if depth in cache.axes else wide), [cache])
            scores = pipeline.tile("scores", row, key)
            self._scores(scores, queries, panels, key)
            if shown is not None:
                with pipeline.only_if(has_slices):
                    self._show("scores as they are", key, scores)
            kept = self._softmax(scores, peak, total, key)
            value = pipeline.placed(factors.value)
            is_whole = extent(wide) % LANES is sc.ZERO and value.op == "load"
            in_place = is_whole and sc.coefficient_of(value.offset, wide) is sc.ONE
            mixing = self._sums((row, wide), key, scores * value, mixed, mixed * kept + DOT)
            pipeline.compute("values", self._tiled(mixing, in_place))
        if shown is not None:
            with pipeline.at(self.slices):
                key = pipeline.span(self.key_leaf)
                last, earlier = pipeline.tile("scores", row, key), softmax_exp(shown - peak)
                for applies, power in ((~has_slices, last), (has_slices, earlier)):
                    with pipeline.only_if(applies):
                        self._show("weights", key, reducer.finish((peak, total, power)))

    def _show(self, name: str, key: Expr, value: Expr) -> None:
        """Store it in the output that is to hold the weights."""
        output, offset, _ = self.attention.factors.weight.args
        target = Buffer(output, self.attention.nest.points // extent(self.wide))
        self._place(name, (self.row, key), [Stage(target, offset, (value,), ())])

    def _results(self) -> list[Stage]:
        """The epilogue, or else this task's share of the state."""
        stage, state = self.attention.stage, self._state()
        if self.pipeline.spans_grid:
            buffers, offset = shares_of(self.pipeline, stage)
            return [Stage(b, offset, (part,), ()) for b, part in zip(buffers, state, strict=True)]
        result = {load(stage.target.symbol, stage.offset): known(stage.reducer).finish(state)}
        return [store.rewritten(sc.Rewrite(result)) for store in self.attention.epilogue]

    def _place(self, name: str, axes: Index, stores: Sequence[Stage]) -> None:
        axes = tuple(axis for axis in axes if axis is not sc.ZERO)
        placed = (replace(store.rewritten(self.pipeline.placed), axes=axes) for store in stores)
        self.pipeline.compute(name, schedules.pointwise(Nest(axes, (), tuple(placed))))

    def _store(self, name: str, axes: Index, values: Mapping[Expr, Expr]) -> None:
        nest = NestBuilder(axes)
        for element, value in values.items():
            nest.store(*self.pipeline.place_of(element), value)
        self.pipeline.compute(name, schedules.pointwise(nest.built()))

    def _sums(self, rows: Index, step: Expr, term: Expr, element: Expr, value: Expr) -> Nest:
        """A product, whose sum is DOT in the `value` that it stores."""
        nest = NestBuilder(rows, (step,))
        sums = nest.reduce("products", reducers.MMA, term)
        nest.store(*self.pipeline.place_of(element), sc.substitute(value, {DOT: sums}))
        return nest.built()

    def _tiled(self, nest: Nest, in_place: bool) -> Schedule:
        product, most = known(Product.of(nest, {})), extent(self.row).hi
        tiling = products.tiling_for(product, self.target)
        height = tiling.heights[-1]
        heights = (1, min(height, _FEW_QUERIES_HEIGHT)) if most <= _FEW_QUERIES else (height,)
        tiling = replace(tiling, heights=heights, block_rows=most + heights[-1], least_tasks=1)
        return products.tiled(product, replace(tiling, stages_panel=not in_place))

    def _scores(self, scores: Expr, queries: Expr, panels: Expr | None, key: Expr) -> None:
        pipeline, row, depth = self.pipeline, self.row, self.attention.depth
        factor = pipeline.placed(self.attention.factors.key if panels is None else panels)
        score, term = pipeline.placed(self.attention.factors.score), queries * factor
        tiled = self._tiled(self._sums((row, key), depth, term, scores, score), panels is not None)
        offsets = (each.offset for each in sc.walk([factor]) if each.op == "load")
        if panels is not None or any(sc.coefficient_of(at, key) is sc.ONE for at in offsets):
            pipeline.compute("scores", tiled)
            return
        is_few = extent(row) <= _MOST_DOTTED_QUERIES
        with pipeline.only_if(~is_few):
            pipeline.compute("scores", tiled)
        with pipeline.only_if(is_few):  # sums across the lanes, so the keys need not be turned
            nest = self._sums((key, row), depth, term, scores, DOT)
            domain = Domain(nest.rows, nest.columns)
            keys, steps = domain.axes([key, depth])
            domain.bind(Binding.GRID, keys)
            domain.bind(Binding.VECTOR, domain.split(steps, LANES, "vector lane")[1])
            pipeline.compute("dot products", Schedule("", nest, domain))
            self._store("scores", (row, key), {scores: sc.substitute(score, {DOT: scores})})

    def _softmax(self, scores: Expr, peak: Expr, total: Expr, key: Expr) -> Expr:
        """The scores become powers, under the highest peak so far. Returns earlier sums' scale."""
        pipeline, nest = self.pipeline, NestBuilder((self.row,), (key,))
        raised, added, kept = (pipeline.tile(n, self.row) for n in ("raised", "added", "kept"))
        highest = sc.maximum(nest.reduce("peak", reducers.MAX, scores), peak)
        power = softmax_exp(scores - highest)
        powers = nest.reduce("total", reducers.SUM, power)
        for element, value in ((scores, power), (raised, highest), (added, powers)):
            nest.store(*pipeline.place_of(element), value)
        pipeline.compute("powers", schedules.inner_reduction(nest.built()))
        rescaled = {kept: softmax_exp(peak - raised), total: total * kept + added, peak: raised}
        self._store("online softmax", (self.row,), rescaled)
        return kept
