"""The CPU's schedulers. A task is what a thread takes up; a vector is one cache line of floats."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from functools import partial

from graphopt.cpu.targets import LANES
from graphopt.fusion.decompose.primitives import Index, extent, extents, linear, volume
from graphopt.fusion.plan.nest import Access, Nest
from graphopt.fusion.plan.strides import inner_run, reduces_outer_axis, streams, transposed_axis
from graphopt.fusion.schedule.blocking import summed_in_blocks
from graphopt.fusion.schedule.choice import Choice, Tuning
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.persistence import kept_on_stack
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.splitting import across_grid
from graphopt.fusion.schedule.staging import Layout, Order
from graphopt.fusion.schedule.transposing import through_tiles, tiled_domain
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr

_SHORT_RUN = 8  # elements; below this, most of a vector would be padding
_TASK_VECTORS = 256
_LEAST_TAPS = 3  # loads of one tensor, each under another guard
_MOST_STREAMS = 6
_TILE_ROWS, _TILE_COLUMNS = 256, 16
_COLUMN_VECTORS = 64  # of accumulators, which stay in the first-level cache
_KEPT_VECTORS = 512
_SHARE_VECTORS = 1024
_ENOUGH_TASKS = 16
_MAX_SHARES = 32


def _vectorised(domain: Domain, nest: Nest, axes: Index, flat: bool) -> tuple[list[Axis], Axis]:
    """The slower axes, and the vectors along the innermost run, or along all the axes if `flat`."""
    lead, run = inner_run(nest, axes)
    if flat or volume(run).hi < _SHORT_RUN:
        lead, run = (), axes
    vectors, lane = domain.split(domain.merge(domain.axes(run), "run"), LANES, "vector lane")
    domain.bind(Binding.VECTOR, lane)
    return domain.axes(lead), vectors


def _in_tiles(domain: Domain, axis: Axis, size: int, names: str) -> tuple[Axis, Axis]:
    """Tiles of at most `size`, and of even size where the extent is static."""
    if (total := axis.extent.static) is not None:
        size = math.ceil(total / math.ceil(total / size))
    return domain.split(axis, size, names)


def _interleaved(nest: Nest) -> Index:
    """The last axes, if they deal a few long runs out in turn, as a channel shuffle does.

    Vectors across those would have to divide for each lane.
    """
    lead, run = inner_run(nest, nest.rows)
    if not lead or not volume(run).is_const or volume(run).hi >= _SHORT_RUN:
        return ()
    in_order = linear(nest.rows, extents(nest.rows))
    is_flat = all((each.offset - in_order).free.isdisjoint(nest.rows) for each in streams(nest))
    return () if is_flat or volume(inner_run(nest, lead)[1]).hi < _SHORT_RUN else run


def pointwise(nest: Nest, flat: bool = False) -> Schedule:
    domain, turns = Domain(nest.rows), _interleaved(nest)
    lead, vectors = _vectorised(domain, nest, nest.rows[: len(nest.rows) - len(turns)], flat)
    domain.reorder(*domain.axes(turns), *domain.bound_to(Binding.VECTOR))
    domain.bind(Binding.UNROLLED, *domain.axes(turns))  # each turn may then drop the others' work
    cut, room = vectors, _TASK_VECTORS // int(volume(turns))
    while lead and cut.extent.hi <= room // 2:
        room, cut = room // cut.extent.hi, lead.pop()
    chunks, _ = _in_tiles(domain, cut, room, "chunk step")
    domain.bind(Binding.GRID, *lead, chunks)
    schedule = Schedule("pointwise", nest, domain)
    schedule.likely = domain.express(_interior(nest))
    return schedule


def _interior(nest: Nest) -> Expr:
    """Where a window lies wholly inside its image, if the nest slides one."""
    loads = [each for each in nest.expressions() if each.op == "load"]
    guards = Counter(buffer for buffer, _ in {(each.buffer, each.guard) for each in loads})
    taps = (each for each in loads if guards[each.buffer] >= _LEAST_TAPS)
    tests = (test for tap in taps for test in sc.conjuncts(tap.guard))
    return sc.and_(*(t for t in tests if t.op == "negative" and t.free.isdisjoint(nest.rows[-1:])))


def _in_few_streams(nest: Nest) -> list[Nest]:
    """Equal tensors start at like addresses, so more than a cache has ways evict one another."""
    parts = [replace(nest, stages=nest.stages[:1])]
    for stage in nest.stages[1:]:
        joined = replace(nest, stages=(*parts[-1].stages, stage))
        before, after = ({each.buffer for each in streams(n)} for n in (parts[-1], joined))
        if len(after) > _MOST_STREAMS and len(before) > 2:
            parts.append(replace(nest, stages=(stage,)))
        else:
            parts[-1] = joined
    return parts


def transpose(nest: Nest, axis: Expr, accesses: list[Access]) -> Schedule:
    """Whole cache lines are copied into a tile, where no stride makes them evict one another.

    Without `accesses`, the loops are tiled but the operands are read where they lie.
    """
    domain, row, column = tiled_domain(
        nest, axis, lambda _, is_run: _TILE_ROWS if is_run else _TILE_COLUMNS
    )
    fetch = domain.clone()
    for each, slow, fast in ((domain, column, row), (fetch, row, column)):
        each.reorder(slow, fast)
        each.bind(Binding.VECTOR, each.split(fast, LANES, "vector lane")[1])
    layout = Layout((column, row), Order.TURNED)
    return through_tiles(Schedule("transpose", nest, domain), accesses, layout, fetch)


def _row_domain(nest: Nest) -> tuple[Domain, list[Axis], Axis]:
    domain = Domain(nest.rows, nest.columns)
    domain.bind(Binding.GRID, *domain.axes(nest.rows))
    return domain, *_vectorised(domain, nest, nest.columns, flat=False)


def inner_reduction(nest: Nest) -> Schedule:
    return summed_in_blocks("inner reduction", nest, _row_domain(nest)[0])


def _row_vectors(nest: Nest) -> Expr:
    _, lead, vectors = _row_domain(nest)
    return sc.product(axis.extent for axis in (*lead, vectors))


def persistent(nest: Nest) -> Schedule:
    schedule = summed_in_blocks("persistent normalisation", nest, _row_domain(nest)[0])
    return kept_on_stack(schedule, _KEPT_VECTORS)


def split_inner_reduction(nest: Nest) -> Schedule:
    domain, lead, vectors = _row_domain(nest)
    if vectors.extent.hi >= _SHARE_VECTORS or not lead:
        shares, _ = _in_tiles(domain, vectors, _SHARE_VECTORS, "share step")
        domain.bind(Binding.GRID, *lead, shares)
    else:
        size = _SHARE_VECTORS // vectors.extent.hi
        shares, _ = _in_tiles(domain, domain.merge(lead, "lines"), size, "share line")
        domain.bind(Binding.GRID, shares)
    return summed_in_blocks("split inner reduction", nest, domain)


def outer_reduction(nest: Nest, tile: int = _COLUMN_VECTORS, split: bool = False) -> Schedule:
    """Each lane has a row of its own, so no lanes are ever combined."""
    domain = Domain(nest.rows, nest.columns)
    lead, vectors = _vectorised(domain, nest, nest.rows, flat=tile == 1)
    chunks, step = _in_tiles(domain, vectors, tile, "chunk step")
    domain.bind(Binding.GRID, *lead, chunks)
    if split:
        columns = domain.merge(domain.axes(nest.columns), "columns")
        size = sc.maximum(sc.ceil_div(columns.extent, _MAX_SHARES), 64)
        domain.bind(Binding.GRID, domain.split(columns, size, "share column")[0])
    domain.reorder(step)
    return summed_in_blocks(f"{'split ' * split}outer reduction", nest, domain)


def _readers_condition(nest: Nest) -> Expr:
    """Of a row, for any of its results to be read."""
    values = (store.values[0] for store in nest.stores)
    return sc.or_(*(v.args[1] if v.op == "unread_unless" else sc.TRUE for v in values))


def sparse_reduction(nest: Nest, wanted: Expr) -> Schedule:
    """Most rows are not `wanted`. A task is all those that share the test, and starts with it."""
    domain = Domain(nest.rows, nest.columns)
    first, *others = (axis for axis in nest.rows if axis not in wanted.free)
    domain.bind(Binding.GRID, *domain.axes(axis for axis in nest.rows if axis in wanted.free))
    _, vectors = _vectorised(domain, nest, (*others,), flat=True)
    chunks, step = _in_tiles(domain, vectors, _COLUMN_VECTORS // extent(first).hi, "chunk step")
    domain.reorder(chunks, *domain.axes([*nest.columns, first]), step)
    schedule = Schedule("sparse reduction", nest, domain)
    schedule.wanted = wanted
    return schedule


def choose(nest: Nest, usual: bool, tuning: Tuning) -> Choice:
    """For the `usual` plan, a schedule for each range of sizes; otherwise just the safest."""
    choice = Choice(tuning.avoided)
    if not nest.columns:
        lead, run = inner_run(nest, nest.rows)
        if usual and lead and not volume(run).is_const:
            choice.offer(volume(run) < _SHORT_RUN, partial(pointwise, nest, flat=True))
        if (found := transposed_axis(nest, lead)) is not None and volume(run).hi >= _SHORT_RUN:
            axis, accesses = found
            choice.offer(extent(axis) >= LANES, partial(transpose, nest, axis, accesses))
            choice.offer(sc.TRUE, partial(transpose, nest, axis, []))
        return choice.otherwise(lambda: [pointwise(part) for part in _in_few_streams(nest)])

    if (wanted := _readers_condition(nest)) is not sc.TRUE:
        return choice.otherwise(partial(sparse_reduction, nest, wanted))
    rows, length = volume(nest.rows), volume(nest.columns)
    split = partial(
        across_grid, nest, inner=inner_reduction, outer=outer_reduction, pointwise=pointwise
    )
    if reduces_outer_axis(nest):
        if usual:
            narrow = (rows < LANES // 4) & (length >= _SHARE_VECTORS)  # they would idle the lanes
            choice.offer(narrow, partial(split, split_inner_reduction))
            tasks = volume(nest.rows[:-1]) * sc.ceil_div(
                extent(nest.rows[-1]), LANES * _COLUMN_VECTORS
            )
            few = (tasks < _ENOUGH_TASKS) & (length >= 256) & (rows * length >= 1 << 16)
            choice.offer(
                few | (length >= 1 << 16), lambda: split(partial(outer_reduction, split=True))
            )
        return choice.otherwise(partial(outer_reduction, nest))
    if usual and nest.rows:
        choice.offer(length < LANES, partial(outer_reduction, nest, tile=1))
    if len(nest.sweeps) > 1 and (usual or length.is_const):
        choice.offer(_row_vectors(nest) <= _KEPT_VECTORS, partial(persistent, nest))
    if usual:
        few = (rows < _ENOUGH_TASKS) & (length >= 2 * _SHARE_VECTORS * LANES)
        choice.offer(few | (length > 1 << 20), partial(split, split_inner_reduction))
    return choice.otherwise(partial(inner_reduction, nest))
