"""From a schedule to the loop IR. Nothing here knows one scheduler from another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from graphopt.fusion.decompose.primitives import Buffer, Stage, extent, extents, unravel, volume
from graphopt.fusion.loops.combining import Accumulator, combine_level
from graphopt.fusion.loops.limits import Body, Known, Loops
from graphopt.fusion.loops.precision import quickened
from graphopt.fusion.loops.prefetch import with_loads_ahead
from graphopt.fusion.loops.statements import Function, Let, Prefetch, Statement, Store, When
from graphopt.fusion.loops.storage import Storage
from graphopt.fusion.loops.tiles import Tiles
from graphopt.fusion.plan.factors import Term
from graphopt.fusion.plan.nest import ignoring_minus_infinity
from graphopt.fusion.plan.strides import swept_streams
from graphopt.fusion.schedule.blocking import rounds_off
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.splitting import shares_of
from graphopt.fusion.schedule.staging import Staged
from graphopt.fusion.schedule.tensorizing import Tensorized
from graphopt.ir import operators
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr

Sums = Mapping[Expr, Accumulator]  # by the symbol of each reduction's result
_THREADS = (Binding.THREAD_X, Binding.THREAD_Y, Binding.THREAD_Z)


def build_loops(schedule: Schedule, *, peel: bool = False, quick: Collection[str] = ()) -> Function:
    """With `peel`, full vectors and the likely case get loops of their own.

    `quick` are the operations that may be so.
    """
    function = _LoopBuilder(schedule, peel).function()
    return quickened(function, quick) if quick else function


class _LoopBuilder:
    """A sweep runs in the first domain of the rfactor chain, and what follows it in the last."""

    def __init__(self, schedule: Schedule, peel: bool) -> None:
        self.schedule, self.nest, domain = schedule, schedule.nest, schedule.domain
        self.producer, self.consumer = schedule.chain[0], schedule.chain[-1]
        self.lane = domain.index_of(Binding.VECTOR)
        grid = [leaf.index for leaf in domain.bound_to(Binding.GRID) if leaf.index is not sc.ZERO]
        self.task = sc.position("task", volume(grid))
        self.on_grid = sc.Rewrite(dict(zip(grid, unravel(self.task, extents(grid)), strict=True)))
        self.row_bounds = self.on_grid(self.consumer.bounds(reduction=False))
        self.column_bounds = self.on_grid(domain.bounds(reduction=True))
        self.peel = peel
        self.storage = Storage(schedule, self.on_grid, peel)
        bounds = self.row_bounds & self.column_bounds
        self.loops = Loops(domain, bounds, self.lane, peel)
        self.staging_loops = Loops(domain, bounds, self.lane, peel, self.storage.fetch)
        places = {staged.value: staged for staged in schedule.staged}
        self.accumulators = {
            stage.target.symbol: Accumulator(stage, places[stage.target.symbol].layout, self.lane)
            for stage in self.nest.reductions
        }
        padded = {staged.value for staged in schedule.staged if staged.padding is not None}
        softmaxes = ignoring_minus_infinity(self.nest) if padded else {}
        self.unguarded = {stage for stage, value in softmaxes.items() if value in padded}
        self.streams = {access.buffer for access in swept_streams(self.nest)}
        self.live = self._placed(self.nest.live, self.consumer, {})
        if self.lane in self.live.free or schedule.spans_grid:
            self.live = sc.TRUE
        self.serial = itertools.count()
        self.writes: dict[Expr, Buffer] = {}

    def function(self) -> Function:
        body = self.storage.fetch(None, frozenset())
        body += self._rows()
        if self.schedule.wanted is not sc.TRUE:
            body = [When(self.on_grid(self.schedule.wanted), body)]
        reads = {access.buffer for access in self.nest.accesses}
        reads -= {stage.target.symbol for stage in self.nest.stages}
        domain = self.schedule.domain
        x, y, z = map(domain.index_of, _THREADS)
        return Function(
            self.schedule.name,
            str(self.schedule),
            body,
            self.task,
            domain.index_of(Binding.CLUSTER),
            (x, y, z),
            self.lane,
            sorted(reads, key=sc.by_rank),
            list(self.writes.values()),
            list(self.storage.shared.values()),
        )

    def _rows(self) -> Sequence[Statement]:
        """The likely case is told from the rest in the outermost loop that can."""
        outer, likely = self.schedule.outer, self.on_grid(self.schedule.likely)
        if not self.peel or likely.is_const or self.lane in likely.free:
            return self.staging_loops.around(outer, {}, self._row)
        count = max((i + 1 for i, leaf in enumerate(outer) if leaf.index in likely.free), default=0)
        open_ = frozenset(leaf.index for leaf in outer[:count])

        def cases(known: Known) -> list[Statement]:
            sure = {**known, **dict.fromkeys(sc.conjuncts(likely), sc.TRUE)}
            return [
                When(test, self.staging_loops.around(outer[count:], given, self._row, open_))
                for test, given in ((likely, sure), (~likely, known))
            ]

        return self.staging_loops.around(outer[:count], {}, cases)

    def _placed(self, expr: Expr, domain: Domain, at_hand: Known) -> Expr:
        """An expression of the nest in terms of a domain's loops, and of the staged values."""

        def resident(new: Expr) -> Expr:
            if new.op == "load" and new.buffer in self.accumulators:
                total = self.accumulators[new.buffer]
                if (piece := self.nest.piece) is not sc.ZERO:
                    total = total.in_slot(
                        sc.substitute(total.slot, {piece: new.offset % extent(piece)})
                    )
                return total.result(self.schedule.has_rows_in_lanes)
            return new

        expr = self.on_grid(domain.express(sc.substitute(expr, at_hand)))
        return sc.Rewrite({}, resident, frozenset(self.accumulators))(expr)

    def _looped(self, leaves: Sequence[Axis], known: Known, body: Body) -> Sequence[Statement]:
        """Only a sweep, which has a loop over columns, computes what is staged inside the row."""
        enclosing = frozenset(leaf.index for leaf in self.schedule.outer)
        is_sweep = any(map(self.schedule.domain.is_reduced, leaves))
        return (self.staging_loops if is_sweep else self.loops).around(
            leaves, known, body, enclosing
        )

    def _store(self, target: Buffer, offset: Expr, value: Expr, guard: Expr) -> Store:
        self.writes[target.symbol] = target
        return Store(target.symbol, offset, value, guard)

    def _unless_dead(self, known: Known, live: Body, dead: Body) -> Sequence[Statement]:
        test = sc.substitute(self.live, known)
        if test is sc.TRUE:
            return live(known)
        return [
            When(test, live({**known, self.live: sc.TRUE, test: sc.TRUE})),
            When(~test, dead({**known, self.live: sc.FALSE, test: sc.FALSE})),
        ]

    def _row(self, known: Known) -> Sequence[Statement]:
        """A dead row is not swept. In a tile of rows, each is told apart as it is stored."""
        if self.schedule.inner_rows or not self.nest.columns:
            return self._live_row(known)
        return self._unless_dead(known, self._live_row, self._dead_row)

    def _dead_row(self, known: Known) -> list[Statement]:
        stores = list(filter(self.nest.sweeps_columns, self.nest.stores))
        zeros = self._looped(self.schedule.sweep, known, self._point(stores, [], {}, {}))
        return [*(zeros if stores else ()), *self._finish_row(known)]

    def _live_row(self, known: Known) -> list[Statement]:
        body: list[Statement] = []
        at_hand = dict(self.storage.fetched)
        waiting = [s for s in self.schedule.staged if s.loops is None and s.value.op != "symbol"]
        for stages in self.nest.sweeps:
            computed = set(sc.walk(value for stage in stages for value in stage.values))
            kept = [s for s in waiting if s.value in computed and s.value not in at_hand]
            body += [line for staged in kept for line in self.storage.declared(staged)]
            body += self._sweep(stages, kept, at_hand, known)
            at_hand |= {staged.value: self.storage.reading(staged) for staged in kept}
        rows = [
            a
            for a in self.schedule.inner_rows
            if a.extent is sc.ONE or a.index is not self.nest.piece
        ]
        rows += self.schedule.domain.bound_to(Binding.REPEAT)
        if self.schedule.tensorized is None:
            return [*body, *self._looped(rows, known, self._finish_row)]
        cut = max((i + 1 for i, leaf in enumerate(rows) if leaf.index in self.live.free), default=0)
        open_ = frozenset(leaf.index for leaf in (*self.schedule.outer, *rows[:cut]))

        def stores(sure: Known) -> Sequence[Statement]:
            return self.loops.around(rows[cut:], sure, self._finish_row, open_)

        return [
            *body,
            *self._looped(rows[:cut], known, lambda k: self._unless_dead(k, stores, stores)),
        ]

    def _sweep(
        self, stages: Sequence[Stage], kept: Sequence[Staged], at_hand: Known, known: Known
    ) -> list[Statement]:
        """One pass over the columns, and the levels of rfactor that finish its reductions."""
        sums = [self.accumulators[stage.target.symbol] for stage in stages if stage.reducer]
        inner_rows = self.schedule.inner_rows
        body: list[Statement] = [line for each in sums for line in each.declare()]
        if self.schedule.tensorized is not None:
            return [*body, *self._product(self.schedule.tensorized, stages[0], at_hand, known)]
        body += self._looped(inner_rows, known, lambda _: [each.reset() for each in sums])
        point = partial(self._point, stages, kept, at_hand)
        if self.schedule.blocks:
            sweep = self._in_blocks(self.schedule.blocks, filter(rounds_off, stages), known, point)
        else:
            sweep = self._looped(self.schedule.sweep, known, point(self.accumulators))
        body += with_loads_ahead(sweep, self.lane, self.streams, self.serial)
        levels, shared = self.schedule.chain if sums else (), self.storage.shared
        if joins := [
            line for each in levels for line in combine_level(each, sums, self.lane, shared)
        ]:
            body += self._looped(inner_rows, known, lambda _: joins)
        return body

    def _in_blocks(
        self, blocks: Axis, sums: Iterable[Stage], known: Known, point: Callable[[Sums], Body]
    ) -> Sequence[Statement]:
        """The loops of a sweep. After each block, the accumulators take in its own sums."""
        sweep, rows = self.schedule.sweep, self.schedule.inner_rows
        outer, inner = sweep[: sweep.index(blocks) + 1], sweep[sweep.index(blocks) + 1 :]
        open_ = frozenset(leaf.index for leaf in (*self.schedule.outer, *outer))
        own = {s.target.symbol: self.accumulators[s.target.symbol].of_block() for s in sums}
        joins = [
            line for key, block in own.items() for line in self.accumulators[key].take_in(block)
        ]

        def by_row(lines: Sequence[Statement]) -> Sequence[Statement]:
            return self._looped(rows, known, lambda _: lines) if lines else ()

        def terms(sure: Known, totals: Sums) -> Sequence[Statement]:
            return self.staging_loops.around(inner, sure, point(totals), open_)

        def one_block(sure: Known) -> list[Statement]:
            return [*terms(sure, self.accumulators | own), *by_row(joins)]

        long: list[Statement] = [line for block in own.values() for line in block.declare()]
        long += by_row([block.reset() for block in own.values()])
        long += self._looped(outer, known, one_block)
        is_short = sc.eq(blocks.extent, 1)
        if len(outer) > 1 or is_short is sc.FALSE:
            return long
        # For a short row, that would cost as much as its terms.
        short = [Let(blocks.index, sc.ZERO), *terms(known, self.accumulators)]
        return [When(is_short, short), When(~is_short, long)]

    def _product(
        self, tile: Tensorized, stage: Stage, at_hand: Known, known: Known
    ) -> list[Statement]:
        """A sweep in which each tile is rfactor's producer, and the accumulators its consumer."""
        total, sweep = self.accumulators[stage.target.symbol], self.schedule.sweep
        bounds = sc.conjuncts(self.row_bounds & self.column_bounds)
        value = self._placed(stage.values[0], self.producer, at_hand)
        term = operators.known(Term.of(sc.substitute(value, dict.fromkeys(bounds, sc.TRUE))))
        if self.live.free.isdisjoint([tile.vectors.index]):
            live = sc.substitute(self.live, dict.fromkeys(bounds, sc.TRUE))
            term = term._replace(live=term.live & live)
        is_first = sc.and_(*(a.index < 1 for a in self.consumer.reduced if a not in tile.depth))
        ahead = [Prefetch(load.buffer, self.on_grid(load.offset)) for load in tile.ahead]
        tiles = list(Tiles(tile, self.loops, total, is_first).product(term, ahead))
        lines = self._looped(sweep[: sweep.index(tile.depth[0])], known, lambda _: tiles)
        resets = self._looped(self.schedule.inner_rows, known, lambda _: [total.reset()])
        needs_reset = volume(self.nest.columns) < 1 if term.scale is None else sc.TRUE
        return [*lines] if needs_reset is sc.FALSE else [When(needs_reset, resets), *lines]

    def _point(
        self,
        stages: Sequence[Stage],
        kept: Sequence[Staged],
        at_hand: Known,
        totals: Sums,
    ) -> Body:
        def placed(value: Expr) -> Expr:
            return self._placed(value, self.producer, at_hand)

        padded = sc.Rewrite(
            {
                placed(s.value): sc.where(self.column_bounds, placed(s.value), s.padding)
                for s in kept
                if s.padding is not None
            }
        )
        keeping = {staged: padded(placed(staged.value)) for staged in kept}
        values = {stage: [padded(placed(value)) for value in stage.values] for stage in stages}

        def point(sure: Known) -> list[Statement]:
            given = sc.Rewrite(sure)
            lines = [self.storage.writing(staged, given(v)) for staged, v in keeping.items()]
            for stage in stages:
                elements = tuple(map(given, values[stage]))
                if stage.reducer is not None:
                    real = sc.TRUE if stage in self.unguarded else given(self.column_bounds)
                    lines.append(totals[stage.target.symbol].absorb(elements, real))
                else:
                    guard = given(self.row_bounds & self.column_bounds)
                    lines.append(
                        self._store(stage.target, placed(stage.offset), elements[0], guard)
                    )
            return lines

        return point

    def _finish_row(self, known: Known) -> list[Statement]:
        """What is stored once per row. Of the threads that share the row, the first does it."""
        schedule, given = self.schedule, sc.Rewrite(known)
        meeting = schedule.domain.bound_to(*_THREADS, Binding.CLUSTER)
        is_first = (leaf.index < 1 for leaf in meeting if schedule.domain.is_reduced(leaf))
        guard = sc.and_(given(self.row_bounds), *is_first)

        def placed(expr: Expr) -> Expr:
            return given(self._placed(expr, self.consumer, self.storage.fetched))

        if not schedule.spans_grid:
            stores = (stage for stage in self.nest.stores if not self.nest.sweeps_columns(stage))
            return [
                self._store(s.target, placed(s.offset), placed(s.values[0]), guard) for s in stores
            ]
        lines: list[Statement] = []
        for stage in self.nest.reductions:
            buffers, offset = shares_of(schedule, stage)
            state = self.accumulators[stage.target.symbol].state(schedule.has_rows_in_lanes)
            for buffer, part in zip(buffers, state, strict=True):
                lines.append(self._store(buffer, placed(offset), part, guard))
        return lines
