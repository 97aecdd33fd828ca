"""From a scheduled nest to the loop IR. Nothing here knows one schedule from another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from graphopt.fusion.combining import Accumulator, combine_level
from graphopt.fusion.domain import Axis, Binding, Domain
from graphopt.fusion.looping import Body, Known, Loops
from graphopt.fusion.loops import Assign, Declare, Function, Statement, Store, read
from graphopt.fusion.nest import ignoring_minus_infinity
from graphopt.fusion.persistence import kept_values
from graphopt.fusion.precision import quickened
from graphopt.fusion.prefetch import with_loads_ahead
from graphopt.fusion.primitives import Buffer, Stage, extents, linear, load, unravel, volume
from graphopt.fusion.schedule import Keep, Schedule, streams
from graphopt.fusion.tiles import fetch_tile
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr

THREADS = (Binding.THREAD_X, Binding.THREAD_Y, Binding.THREAD_Z)


def lower_schedule(
    schedule: Schedule, *, peel: bool = False, quick: Collection[str] = ()
) -> Function:
    function = _Lowering(schedule, peel).function()
    return quickened(function, quick) if quick else function


def _index_of(domain: Domain, binding: Binding) -> Expr:
    return next((leaf.index for leaf in domain.bound_to(binding)), sc.ZERO)


def _slot(leaves: Sequence[Axis]) -> Expr:
    return linear([leaf.index for leaf in leaves], [leaf.extent for leaf in leaves])


class _Lowering:
    def __init__(self, schedule: Schedule, peel: bool) -> None:
        self.schedule, self.nest, self.domain = schedule, schedule.nest, schedule.domain
        self.peel, domain = peel, self.domain
        self.lane = _index_of(domain, Binding.VECTOR)
        self.threads = tuple(_index_of(domain, binding) for binding in THREADS)
        grid = [leaf.index for leaf in domain.bound_to(Binding.GRID) if leaf.index is not sc.ZERO]
        self.task = sc.position("task", volume(grid))
        self.on_grid = sc.Rewrite(dict(zip(grid, unravel(self.task, extents(grid)), strict=True)))
        self.row_bounds, self.column_bounds = (
            self.on_grid(domain.bounds(r)) for r in (False, True)
        )
        self.loops = Loops(domain, self.row_bounds & self.column_bounds, self.lane, peel)

        # Row loops before the first column loop enclose everything. Those after it make arrays.
        serial = domain.bound_to(Binding.SERIAL, Binding.UNROLLED)
        first = next((i for i, leaf in enumerate(serial) if domain.is_reduced(leaf)), len(serial))
        self.outer, self.sweep = serial[:first], serial[first:]
        self.inner_rows = [leaf for leaf in self.sweep if not domain.is_reduced(leaf)]
        self.vector_rows = not any(map(domain.is_reduced, domain.bound_to(Binding.VECTOR)))
        self.accumulators = {
            stage.target.symbol: Accumulator(stage, _slot(self.inner_rows), self.lane)
            for stage in self.nest.reductions
        }
        self.streams = {access.buffer for access in streams(self.nest)}
        # Padded once with -inf, a row in registers needs no mask there beside it.
        in_registers = schedule.keep is Keep.REGISTERS
        self.unguarded = ignoring_minus_infinity(self.nest) if in_registers else {}
        self.serial = itertools.count()
        self.shared: dict[Expr, Buffer] = {}
        self.writes: dict[Expr, Buffer] = {}
        self.tiled: dict[Expr, Expr] = {}

    def function(self) -> Function:
        body: list[Statement] = []
        if self.schedule.tile is not None:
            fetch = fetch_tile(self.schedule, self.on_grid, self.lane, self.peel)
            body, self.tiled = fetch.statements, fetch.loads
            self.shared |= {buffer.symbol: buffer for buffer in fetch.buffers}
        body += self.loops.around(self.outer, {}, self._row)
        reads = dict.fromkeys(a.buffer for a in self.nest.accesses if a.buffer not in self.writes)
        stores = {stage.target.symbol for stage in self.nest.stages}
        x, y, z = self.threads
        return Function(
            self.schedule.name,
            _described(self.schedule),
            body,
            self.task,
            _index_of(self.domain, Binding.CLUSTER),
            (x, y, z),
            self.lane,
            sorted((symbol for symbol in reads if symbol not in stores), key=sc.by_rank),
            list(self.writes.values()),
            list(self.shared.values()),
        )

    def _placed(self, expr: Expr) -> Expr:
        """An expression of the nest in terms of the loops, with its reductions in registers."""

        def resident(new: Expr) -> Expr:
            if new.op == "load" and new.args[0] in self.accumulators:
                return self.accumulators[new.args[0]].result(self.vector_rows)
            return new

        expr = self.on_grid(self.domain.express(sc.substitute(expr, self.tiled)))
        return sc.Rewrite({}, resident, frozenset(self.accumulators))(expr)

    def _looped(self, leaves: Sequence[Axis], known: Known, body: Body) -> Sequence[Statement]:
        return self.loops.around(leaves, known, body, frozenset(leaf.index for leaf in self.outer))

    def _store(self, target: Buffer, offset: Expr, value: Expr, guard: Expr) -> Store:
        self.writes[target.symbol] = target
        return Store(target.symbol, offset, value, guard)

    def _row(self, known: Known) -> list[Statement]:
        inputs = map(self._placed, self.unguarded.values())
        padded = sc.Rewrite({x: sc.where(self.column_bounds, x, -math.inf) for x in inputs})
        sweeps = [
            {stage: tuple(padded(self._placed(value)) for value in stage.values) for stage in sweep}
            for sweep in self.nest.sweeps
        ]
        columns = frozenset(leaf.index for leaf in self.domain.reduced)
        roots = [[value for values in sweep.values() for value in values] for sweep in sweeps]
        body: list[Statement] = []
        at_hand: dict[Expr, Expr] = {}
        for sweep, kept in zip(
            sweeps, kept_values(roots, columns, self.schedule.keep), strict=True
        ):
            body += self._sweep(sweep, kept, at_hand, known)
        return [*body, *self._looped(self.inner_rows, known, self._finish_row)]

    def _sweep(
        self,
        stages: dict[Stage, tuple[Expr, ...]],
        kept: Sequence[Expr],
        at_hand: dict[Expr, Expr],
        known: Known,
    ) -> list[Statement]:
        """One pass over the columns, and the levels of rfactor that finish its reductions."""
        sums = [self.accumulators[stage.target.symbol] for stage in stages if stage.reducer]
        slots = int(sc.product(leaf.extent for leaf in self.inner_rows))
        body: list[Statement] = [line for each in sums for line in each.declare(slots)]
        body += self._looped(self.inner_rows, known, lambda _: [each.reset() for each in sums])
        recalled = sc.Rewrite(at_hand)
        homes = {value: self._home(value, len(at_hand) + i, body) for i, value in enumerate(kept)}

        def point(sure: Known) -> list[Statement]:
            given = sc.Rewrite(sure)
            lines = [self._keep(home, given(recalled(value))) for value, home in homes.items()]
            for stage, values in stages.items():
                values = tuple(given(recalled(value)) for value in values)
                if stage.reducer is not None:
                    accumulator = self.accumulators[stage.target.symbol]
                    real = sc.TRUE if stage in self.unguarded else given(self.column_bounds)
                    lines.append(accumulator.absorb(values, real))
                else:
                    offset, guard = self._placed(stage.offset), self.row_bounds & self.column_bounds
                    lines.append(self._store(stage.target, offset, values[0], given(guard)))
            return lines

        sweep = self._looped(self.sweep, known, point)
        body += with_loads_ahead(sweep, self.lane, self.streams, self.serial)
        at_hand.update(homes)
        levels = self.schedule.chain if sums else ()
        joins = [
            line for level in levels for line in combine_level(level, sums, self.lane, self.shared)
        ]
        if joins:
            body += self._looped(self.inner_rows, known, lambda _: joins)
        return body

    def _home(self, value: Expr, number: int, declarations: list[Statement]) -> Expr:
        """The expression that reads a kept value back."""
        symbol, slot = sc.symbol(f"kept{number}", value.dtype), _slot(self.sweep)
        if self.schedule.keep is not Keep.SHARED:
            declarations.append(Declare(symbol, self.schedule.kept_slots))
            return read(symbol, slot, self.lane)
        own = (*reversed(self.threads), self.lane)
        trips = sc.product(leaf.extent for leaf in self.sweep)
        self.shared[symbol] = Buffer(symbol, trips * volume(own))
        return load(symbol, slot * volume(own) + linear(own, extents(own)))

    @staticmethod
    def _keep(home: Expr, value: Expr) -> Statement:
        if home.op == "read":
            return Assign([home.args[0]], home.args[1], [value])
        return Store(home.args[0], home.args[1], value, sc.TRUE)

    def _finish_row(self, known: Known) -> list[Statement]:
        """What is stored once per row. Of the threads that share the row, the first does it."""
        sharing = filter(self.domain.is_reduced, self.domain.bound_to(*THREADS, Binding.CLUSTER))
        guard = sc.and_(
            sc.substitute(self.row_bounds, known), *(leaf.index < 1 for leaf in sharing)
        )
        stores: list[tuple[Buffer, Expr, Expr]] = []
        for stage in self.nest.stages:
            symbol = stage.target.symbol
            if self.schedule.spans_grid:
                if stage.reducer is not None:
                    buffers, offset = self.schedule.partials(stage)
                    state = self.accumulators[symbol].state(self.vector_rows)
                    stores += [(b, offset, part) for b, part in zip(buffers, state, strict=True)]
            elif symbol in self.nest.exported:
                result = self.accumulators[symbol].result(self.vector_rows)
                stores.append((stage.target, stage.offset, result))
            elif not self.nest.sweeps_columns(stage):
                value = sc.substitute(self._placed(stage.values[0]), known)
                stores.append((stage.target, stage.offset, value))
        return [self._store(target, self._placed(at), value, guard) for target, at, value in stores]


def _described(schedule: Schedule) -> str:
    lines = [str(schedule.domain)]
    for level in schedule.chain if len(schedule.chain) > 1 else ():
        names = ", ".join(f"{leaf.name} ({level.binding(leaf).value})" for leaf in level.reduced)
        lines.append(f"{'then' if level.rfactor_domain is None else 'rfactor':9}reduce {names}")
    return "\n".join(lines)
