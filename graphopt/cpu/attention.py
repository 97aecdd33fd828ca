"""The CPU's scheduler for attention: two products around the online softmax, a tile at a time.

A task takes a block of the queries that share their keys. For each slice of the keys it runs a few
small nests, which the other schedulers schedule, and which hand their tiles on in the cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphopt.cpu import products, schedules
from graphopt.cpu.masks import Visible, visible_keys
from graphopt.cpu.operands import Product
from graphopt.cpu.targets import LANES, Target
from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Index,
    Stage,
    extent,
    extents,
    linear,
    load,
    unravel,
    volume,
)
from graphopt.fusion.decompose.reducers import Reducer, State, softmax_exp
from graphopt.fusion.plan.attention import DOT, AttentionNest
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.schedule.choice import Choice
from graphopt.fusion.schedule.domain import Binding, Domain
from graphopt.fusion.schedule.pipeline import Launch, Part, Pipeline, Repeat, Size, only_if
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, INT64
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr
from graphopt.ir.scalar.expr import MAX_DIM

_SLICE_KEYS = 256
_SCORES_APART = _SLICE_KEYS + LANES  # so that the rows of a tile fall in different cache sets
_BLOCK_QUERIES = 48  # which the height of every tile divides
_FEW_QUERIES = 16
_FEW_QUERIES_HEIGHT = 4
_MOST_DOTTED_QUERIES = 3  # more repay the turning of the keys
_ENOUGH_TASKS = 16
_LEAST_SHARE_KEYS = 64
_MOST_KEYS = 1 << 28  # whose vectors a float32 can number


def _buffer(name: str, size: int) -> Buffer:
    return Buffer(sc.symbol(name, FLOAT32), sc.const(size))


def _key_number(name: str) -> Expr:
    return sc.symbol(name, lo=0, hi=MAX_DIM - 1)


def _unravelled(axes: Index, offset: Expr) -> dict[Expr, Expr]:
    return dict(zip(axes, unravel(offset, extents(axes)), strict=True))


def _pointwise(name: str, axes: Index, *stores: tuple[Buffer, Expr, Expr]) -> Schedule:
    axes = tuple(axis for axis in axes if axis is not sc.ZERO)
    stages = tuple(Stage(target, offset, (value,), axes) for target, offset, value in stores)
    schedule = schedules.pointwise(Nest(axes, (), stages))
    schedule.name = name
    return schedule


class _Block:
    """The nests of one task, which has at most `most` queries from the `first`.

    The state of the online softmax is in `peaks`, `totals` and `mixed`.
    """

    def __init__(
        self,
        attention: AttentionNest,
        target: Target,
        batch: Index,
        first: Expr,
        most: int,
        panels: Expr | None = None,
    ) -> None:
        self.attention, self.target, self.most = attention, target, most
        self.panels = panels  # the keys, if they are packed
        self.count = sc.symbol("query_count", lo=1, hi=most)
        self.row, self.wide = (
            sc.position("query", self.count),
            sc.position("part", volume(attention.wide)),
        )
        self.names = dict(zip(attention.batch, batch, strict=True))
        self.names |= _unravelled(attention.tall, first + self.row)
        self.names |= _unravelled(attention.wide, self.wide)
        depth, width = int(extent(attention.depth)), int(extent(self.wide))
        self.queries, self.scores = (
            _buffer("queries", most * depth),
            _buffer("scores", most * _SCORES_APART),
        )
        self.mixed, self.mixed_at = _buffer("mixed", most * width), self.row * width + self.wide
        self.peaks, self.totals, self.raised, self.added, self.kept = (
            _buffer(name, most + LANES) for name in "peaks totals raised added kept".split()
        )
        self.bounds = _buffer("bounds", 2)

    @property
    def buffers(self) -> list[Buffer]:
        by_query = [self.peaks, self.totals, self.raised, self.added, self.kept]
        return [self.queries, self.scores, self.mixed, self.bounds, *by_query]

    def _at_row(self, buffer: Buffer) -> Expr:
        return load(buffer.symbol, self.row)

    @property
    def state(self) -> State:
        return (
            self._at_row(self.peaks),
            self._at_row(self.totals),
            load(self.mixed.symbol, self.mixed_at),
        )

    def start(self) -> list[Part]:
        row, depth = self.row, self.attention.depth
        peak, total, mixed = known(self.attention.stage.reducer).identity(FLOAT32)
        total = sc.where(extent(self.attention.key_axis) < 1, 1, total)  # no keys give 0, not NaN
        query = sc.substitute(self.attention.factors.query, self.names)
        return [
            _pointwise("queries", (row, depth), (self.queries, row * extent(depth) + depth, query)),
            _pointwise("no scores yet", (row,), (self.peaks, row, peak), (self.totals, row, total)),
            _pointwise("no values yet", (row, self.wide), (self.mixed, self.mixed_at, mixed)),
        ]

    def seen(self, visible: Visible, start: Expr, stop: Expr) -> list[Part]:
        """Gives `start` the first vector of keys that the block can see, and `stop` their end."""
        stages, keys = list[Stage](), extent(self.attention.key_axis)
        ends = ((reducers.MIN, visible.first), (reducers.MAX, visible.last))
        for number, (reducer, value) in enumerate(ends):
            result, value = _buffer(f"bound{number}", 1), sc.substitute(value, self.names)
            stages.append(Stage(result, sc.ZERO, (value,), (self.row,), reducer, (self.row,)))
            stages.append(Stage(self.bounds, sc.const(number), (load(result.symbol, sc.ZERO),), ()))
        first, last = (
            sc.wrap_index(
                sc.cast(sc.minimum(load(self.bounds.symbol, at), _MOST_KEYS), INT64), keys
            )
            for at in (sc.ZERO, sc.ONE)
        )
        is_countable = keys < _MOST_KEYS
        return [
            schedules.inner_reduction(Nest((), (self.row,), tuple(stages))),
            Size(start, sc.where(is_countable, first, 0)),
            Size(stop, sc.where(is_countable, sc.minimum((last + 1) * LANES, keys), keys)),
        ]

    def over_keys(self, start: Expr, stop: Expr, caches: Sequence[Stage] = ()) -> Repeat:
        """Each slice of the `caches` is written just before it is read."""
        lap = _key_number("lap")
        count, first = sc.symbol("key_count", lo=1, hi=_SLICE_KEYS), start + lap * _SLICE_KEYS
        key = sc.position("key", count)
        placed = sc.Rewrite(self.names | {self.attention.key_axis: first + key})
        parts: list[Part] = [Size(count, sc.minimum(stop - first, _SLICE_KEYS))]
        for store in caches:
            along = self.attention.depth if self.attention.depth in store.axes else self.wide
            copy = (store.target, placed(store.offset), placed(store.values[0]))
            parts.append(_pointwise("cache", (key, along), copy))
        parts += [*self._scores(placed, key), *self._softmax(key), self._mixing(placed, key)]
        return Repeat(lap, sc.ceil_div(sc.maximum(stop - start, 0), _SLICE_KEYS), parts)

    def _product(
        self, name: str, axes: Index, term: Expr, store: tuple[Buffer, Expr, Expr], in_place: bool
    ) -> Schedule:
        """The store's value is in terms of DOT, the sum of the terms along the last of the axes."""
        rows, (target, offset, value) = axes[:-1], store
        sums, at = Buffer(sc.symbol("products", FLOAT32), volume(rows)), linear(rows, extents(rows))
        stages = (
            Stage(sums, at, (term,), axes, reducers.MMA, axes[-1:]),
            Stage(target, offset, (sc.substitute(value, {DOT: load(sums.symbol, at)}),), rows),
        )
        product = known(Product.of(Nest(rows, axes[-1:], stages), {}))
        tiling = products.tiling_for(product, self.target)
        heights = tiling.heights[-1:]
        if self.most <= _FEW_QUERIES:
            heights = (1, min(heights[-1], _FEW_QUERIES_HEIGHT))
        whole = replace(
            tiling,
            stages_panel=not in_place,
            name=name,
            heights=heights,
            block_rows=self.most + heights[-1],
            least_tasks=1,
        )
        return products.tiled(product, whole)

    def _scores(self, placed: sc.Rewrite, key: Expr) -> list[Part]:
        factors, depth = self.attention.factors, self.attention.depth
        term = load(self.queries.symbol, self.row * extent(depth) + depth) * placed(
            factors.key if self.panels is None else self.panels
        )
        store = (self.scores, self.row * _SCORES_APART + key, placed(factors.score))
        tiled = self._product(
            "scores", (self.row, key, depth), term, store, self.panels is not None
        )
        offsets = (each.args[1] for each in sc.walk([term]) if each.op == "load")
        is_turned = any(sc.coefficient_of(offset, key) is sc.ONE for offset in offsets)
        if self.panels is not None or is_turned:
            return [tiled]
        is_few = self.count <= _MOST_DOTTED_QUERIES
        return [only_if(is_few, self._dotted(key, term, store)), only_if(~is_few, [tiled])]

    def _dotted(self, key: Expr, term: Expr, store: tuple[Buffer, Expr, Expr]) -> list[Part]:
        """The scores as sums across the lanes, for which the keys need not be turned."""
        rows, depth, (scores, at, score) = (key, self.row), self.attention.depth, store
        sums = _buffer("dot", self.most * _SCORES_APART)
        stages = (
            Stage(sums, at, (term,), (*rows, depth), reducers.MMA, (depth,)),
            Stage(scores, at, (load(sums.symbol, at),), rows),
        )
        domain = Domain(rows, (depth,))
        keys, steps = domain.axes([key, depth])
        domain.bind(Binding.GRID, keys)
        domain.bind(Binding.VECTOR, domain.split(steps, LANES, "vector lane")[1])
        finished = sc.substitute(score, {DOT: load(scores.symbol, at)})
        return [
            Schedule("dot products", Nest(rows, (depth,), stages), domain),
            _pointwise("scores", (self.row, key), (scores, at, finished)),
        ]

    def _softmax(self, key: Expr) -> list[Part]:
        """The scores become powers, under the highest peak so far. `kept` rescales earlier sums."""
        row, axes, stages = self.row, (self.row, key), list[Stage]()
        at = row * _SCORES_APART + key

        def reduced(name: str, reducer: Reducer, value: Expr) -> Expr:
            target = _buffer(name, self.most)
            stages.append(Stage(target, row, (value,), axes, reducer, (key,)))
            return self._at_row(target)

        score = load(self.scores.symbol, at)
        peak = sc.maximum(reduced("peak", reducers.MAX, score), self._at_row(self.peaks))
        power = softmax_exp(score - peak)
        total = reduced("total", reducers.SUM, power)
        stages.append(Stage(self.scores, at, (power,), axes))
        stages += [
            Stage(self.raised, row, (peak,), (row,)),
            Stage(self.added, row, (total,), (row,)),
        ]
        powers = schedules.inner_reduction(Nest((row,), (key,), tuple(stages)))
        powers.name = "powers"
        raised, kept = self._at_row(self.raised), self._at_row(self.kept)
        rescaled = _pointwise(
            "online softmax",
            (row,),
            (self.kept, row, softmax_exp(self._at_row(self.peaks) - raised)),
            (self.totals, row, self._at_row(self.totals) * kept + self._at_row(self.added)),
            (self.peaks, row, raised),
        )
        return [powers, rescaled]

    def _mixing(self, placed: sc.Rewrite, key: Expr) -> Schedule:
        term = load(self.scores.symbol, self.row * _SCORES_APART + key) * placed(
            self.attention.factors.value
        )
        store = (self.mixed, self.mixed_at, self.state[2] * self._at_row(self.kept) + DOT)
        value = term.args[1]
        is_whole = extent(self.wide) % LANES is sc.ZERO and value.op == "load"
        in_place = is_whole and sc.coefficient_of(value.args[1], self.wide) is sc.ONE
        return self._product("values", (self.row, self.wide, key), term, store, in_place)

    def storing(self, *stores: tuple[Buffer, Expr, Expr]) -> Schedule:
        placed = sc.Rewrite(self.names)
        moved = ((target, placed(offset), placed(value)) for target, offset, value in stores)
        return _pointwise("results", (self.row, self.wide), *moved)


def _caches_first(attention: AttentionNest) -> list[Launch]:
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


def by_queries(attention: AttentionNest, target: Target) -> list[Launch]:
    """A task for each block of queries, which goes over the keys that they can see."""
    nest, stage, keys = attention.nest, attention.stage, extent(attention.key_axis)
    packing, panels = _in_panels(attention)
    score, queries, size = attention.factors.score, volume(attention.tall), _BLOCK_QUERIES
    # If each head has a mask of its own, a second look at it costs what it may save.
    is_shared = not score.free.issuperset((*attention.batch, *attention.tall))
    visible = visible_keys(score, panels, attention.depth, nest) if is_shared else None
    grid = (*extents(attention.batch), sc.named("query_blocks", sc.ceil_div(queries, size)))
    job = sc.position("job", sc.product(grid))
    *batch, number = unravel(job, grid)
    block = _Block(attention, target, tuple(batch), number * size, size, panels)
    parts: list[Part] = [
        Size(block.count, sc.minimum(queries - number * size, size)),
        *block.start(),
    ]
    launches, start, stop = [*_caches_first(attention), packing], sc.ZERO, keys
    if visible is not None:
        launches += map(schedules.inner_reduction, visible.nests)
        first, stop = map(_key_number, ("first_vector", "key_end"))
        parts, start = parts + block.seen(visible, first, stop), first * LANES
    result = sc.Rewrite(
        {load(stage.target.symbol, stage.offset): known(stage.reducer).finish(block.state)}
    )
    stores = ((each.target, each.offset, result(each.values[0])) for each in attention.epilogue)
    parts += [block.over_keys(start, stop), block.storing(*stores)]
    return [*launches, Pipeline("attention", nest, job, block.buffers, parts)]


def by_keys(attention: AttentionNest, target: Target) -> list[Launch]:
    """For a few queries: rfactor along the keys, so that the threads can share one query.

    Each key is then one task's alone, and that task writes its place in the caches too.
    """
    nest, stage, keys = attention.nest, attention.stage, extent(attention.key_axis)
    wanted = sc.ceil_div(_ENOUGH_TASKS, sc.maximum(volume(attention.batch), 1))
    length = sc.ceil_div(sc.ceil_div(keys, sc.maximum(wanted, 1)), LANES) * LANES
    length = sc.named("share_keys", sc.maximum(length, _LEAST_SHARE_KEYS))
    share = sc.position("share", sc.named("share_count", sc.ceil_div(keys, length)))
    grid = (*extents(attention.batch), extent(share))
    job = sc.position("job", sc.product(grid))
    *batch, number = unravel(job, grid)
    block = _Block(attention, target, tuple(batch), sc.ZERO, _FEW_QUERIES)
    axes = (share, *nest.rows)
    offset = linear(axes, extents(axes))
    partials = [Buffer(sc.symbol(f"partial{part}", FLOAT32), volume(axes)) for part in range(3)]
    own = sc.substitute(offset, {share: number}) if share is not sc.ZERO else offset
    is_own = all(set(attention.batch) <= set(store.axes) for store in attention.caches)
    stop = sc.minimum((number + 1) * length, keys)
    parts: list[Part] = [
        Size(block.count, volume(attention.tall)),
        *block.start(),
        block.over_keys(number * length, stop, attention.caches if is_own else ()),
        block.storing(*((b, own, part) for b, part in zip(partials, block.state, strict=True))),
    ]
    shares = tuple(load(buffer.symbol, offset) for buffer in partials)
    joining = replace(stage, values=shares, axes=(*nest.rows, share), reduced=(share,))
    consumer = Nest(nest.rows, (share,), (joining, *attention.epilogue))
    producer = Pipeline("attention split by keys", nest, job, block.buffers, parts)
    return [
        *(() if is_own else _caches_first(attention)),
        producer,
        schedules.outer_reduction(consumer),
    ]


def choose(nest: Nest, target: Target, usual: bool) -> Choice:
    attention, choice = AttentionNest(nest), Choice()
    queries, keys = volume(attention.tall), extent(attention.key_axis)
    if usual and keys.hi > _LEAST_SHARE_KEYS:
        is_few = (queries > 0) & (queries <= _FEW_QUERIES) & (keys > 0)
        choice.offer(is_few, lambda: by_keys(attention, target))
    return choice.otherwise(lambda: by_queries(attention, target))
