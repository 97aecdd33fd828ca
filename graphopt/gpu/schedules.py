"""The GPU's schedulers, each a list of transformations. thread.x never leaves its warp."""

from __future__ import annotations

from graphopt.fusion.decompose.primitives import Index, volume
from graphopt.fusion.plan.nest import Access, Nest
from graphopt.fusion.plan.strides import contiguous_along, inner_run
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.persistence import kept_in_registers, kept_in_shared_memory
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.staging import Layout, Order
from graphopt.fusion.schedule.transposing import through_tiles, tiled_domain
from graphopt.gpu import sizes
from graphopt.gpu.sizes import WARP
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


def _vectorised(domain: Domain, nest: Nest, axes: Index, align: bool = True) -> Axis:
    """All the axes as one axis of vectors, each within a run and at an aligned address."""
    width, (lead, run) = sizes.lanes(nest, axes), inner_run(nest, axes)
    length = volume(run)
    if length.hi < sizes.SHORT_RUN and length % width is not sc.ZERO:
        lead, run, align = (), axes, False
    merged = domain.merge(domain.axes(run), "run")
    streams = contiguous_along(nest, run[-1]) if run and align else []
    if streams and length % width is not sc.ZERO:
        start = sc.substitute(streams[0].offset, dict.fromkeys(run, sc.ZERO))
        if start % width is not sc.ZERO and start.lo >= 0 and start.free.isdisjoint(_buffers(nest)):
            ragged = sc.named("ragged", sc.where(sc.eq(length % width, 0), 0, 1))
            # Whole rows that are not ragged start aligned, so their shift is 0 by itself.
            amount = start % width * (1 if start % length is sc.ZERO else ragged)
            merged = domain.shift(merged, amount, ragged * (width - 1))
    vectors, lane = domain.split(merged, width, "vector lane")
    domain.bind(Binding.VECTOR, lane)
    return domain.merge([*domain.axes(lead), vectors], "vectors")


def _buffers(nest: Nest) -> set[Expr]:
    return {access.buffer for access in nest.accesses} | {s.target.symbol for s in nest.stages}


def onto(domain: Domain, axis: Axis, binding: Binding, size: Expr | int, name: str) -> Axis:
    """Bind the fastest part of an axis to threads, and return the rest."""
    rest, threads = domain.split(axis, size, f"{name} {binding.value.replace('.', '_')}")
    domain.bind(binding, threads)
    return rest


def pointwise(nest: Nest, block: int | None = None) -> Schedule:
    domain = Domain(nest.rows)
    vectors = _vectorised(domain, nest, nest.rows)
    blocks = onto(domain, vectors, Binding.THREAD_X, block or sizes.BLOCK, "block")
    domain.bind(Binding.GRID, blocks)
    return Schedule("pointwise", nest, domain)


def elementwise(nest: Nest) -> Schedule:
    """One element for each thread: the least code, for sizes that are seldom met."""
    domain = Domain(nest.rows)
    elements = domain.merge(domain.axes(nest.rows), "elements")
    domain.bind(Binding.GRID, onto(domain, elements, Binding.THREAD_X, sizes.BLOCK, "block"))
    return Schedule("elementwise", nest, domain)


def transpose(nest: Nest, axis: Expr, accesses: list[Access]) -> Schedule:
    point_bytes = sizes.tiled_bytes(nest, accesses)
    domain, row, column = tiled_domain(
        nest, axis, lambda whole, _: sizes.tile_side(whole.extent, point_bytes)
    )
    fetch, width = domain.clone(), sizes.lanes(nest, nest.rows)
    threads = min(sizes.BLOCK, int(row.extent * column.extent) // width)
    for each, slow, fast in ((domain, column, row), (fetch, row, column)):
        vectors, lane = each.split(fast, width, "vector lane")
        each.bind(Binding.VECTOR, lane)
        steps = onto(each, each.merge([slow, vectors], "tile"), Binding.THREAD_X, threads, "step")
        each.bind(Binding.UNROLLED, steps)
    layout = Layout((row, column), Order.SWIZZLED)
    return through_tiles(Schedule("transpose", nest, domain), accesses, layout, fetch)


def _row_domain(nest: Nest) -> tuple[Domain, Axis]:
    domain = Domain(nest.rows, nest.columns)
    return domain, _vectorised(domain, nest, nest.columns)


def row_vectors(nest: Nest) -> Expr:
    return _row_domain(nest)[1].extent


def _across_threads(domain: Domain, nest: Nest, threads: Axis) -> None:
    """A row's threads as lanes of a warp and warps of a block. Short rows share a block."""
    in_warp = sc.named("thread_x_count", sizes.power_of_two(threads.extent, WARP))
    warps = onto(domain, threads, Binding.THREAD_X, in_warp, "thread_y")
    domain.bind(Binding.THREAD_Y, warps)
    together = sc.clamp(sizes.SHORT_ROWS_BLOCK // (in_warp * warps.extent), 1, 64)
    rows = domain.merge(domain.axes(nest.rows), "rows")
    domain.bind(Binding.GRID, onto(domain, rows, Binding.THREAD_Z, together, "block"))


def persistent(nest: Nest, count: int) -> Schedule:
    """Each thread holds `count` vectors of its row."""
    domain, vectors = _row_domain(nest)
    steps, threads = domain.split(vectors, count, "step threads", outer=True)
    domain.bind(Binding.UNROLLED, steps)
    _across_threads(domain, nest, threads)
    name = "persistent normalisation" if len(nest.sweeps) > 1 else "inner reduction"
    return kept_in_registers(Schedule(name, nest, domain), count)


def unrolled(domain: Domain, steps: Axis, usual: bool = True) -> Axis:
    """Less so in the general variant, whose steps are long and whose sizes are rare."""
    steps, ahead = domain.split(steps, sizes.LOADS_AHEAD if usual else 2, "step ahead")
    domain.bind(Binding.UNROLLED, ahead)
    return steps


def inner_reduction(nest: Nest, usual: bool = True) -> Schedule:
    domain, vectors = _row_domain(nest)
    count = sizes.power_of_two(vectors.extent // sizes.LOADS_AHEAD, sizes.ROW_THREADS)
    steps, threads = domain.split(vectors, count, "steps threads")
    unrolled(domain, steps, usual)
    _across_threads(domain, nest, threads)
    return Schedule("inner reduction", nest, domain)


def split_inner_reduction(nest: Nest, shares: int | None = None) -> Schedule:
    """In as many shares as the row's length calls for, or in a fixed number that take turns."""
    domain, vectors = _row_domain(nest)
    steps, threads = domain.split(vectors, sizes.BLOCK, "steps threads")
    if shares is None:
        turns = max(sizes.SHARE_STEPS // sizes.LOADS_AHEAD, 1)
        domain.bind(Binding.GRID, domain.split(unrolled(domain, steps), turns, "share turn")[0])
    else:
        steps, share = domain.split(steps, shares, "turns share")
        domain.bind(Binding.GRID, share)
        unrolled(domain, steps)
    _across_threads(domain, nest, threads)
    return Schedule("split inner reduction", nest, domain)


def in_shared_memory(nest: Nest) -> Schedule:
    """A row is read once, into the shared memory of a block or of all the blocks in a cluster."""
    domain, vectors = _row_domain(nest)
    peers, warps = sizes.keeping_threads(vectors.extent)
    steps, threads = domain.split(vectors, warps * WARP, "steps threads")
    unrolled(domain, onto(domain, steps, Binding.CLUSTER, peers, "turns"))
    _across_threads(domain, nest, threads)
    return kept_in_shared_memory(Schedule("shared-memory normalisation", nest, domain))


def outer_reduction(nest: Nest, usual: bool = True, split: bool = False) -> Schedule:
    """Each lane has a row of its own. With too few to fill a warp, the warp shares them."""
    domain, block = Domain(nest.rows, nest.columns), sizes.outer_block(nest)
    rows = _vectorised(domain, nest, nest.rows, align=False)
    columns = domain.merge(domain.axes(nest.columns), "columns")
    if narrow := volume(inner_run(nest, nest.rows)[1]).hi <= 2 * sizes.lanes(nest, nest.rows):
        columns = onto(
            domain,
            columns,
            Binding.THREAD_X,
            sizes.power_of_two(columns.extent // 4, WARP),
            "lines",
        )
    else:
        rows = onto(domain, rows, Binding.THREAD_X, WARP, "warps")
    in_warp = domain.bound_to(Binding.THREAD_X)[0].extent
    deep = sizes.power_of_two(columns.extent // 4, block // WARP)
    if narrow:
        deep = sc.where(in_warp < WARP, 1, deep)
    steps = onto(domain, columns, Binding.THREAD_Y, deep, "steps")
    together = sc.clamp(block // (in_warp * deep), 1, 64)
    blocks = onto(domain, rows, Binding.THREAD_Z, together, "block")
    domain.bind(Binding.GRID, blocks)
    steps = unrolled(domain, steps, usual)
    if split:
        wanted = sc.ceil_div(2 * sizes.BUSY_BLOCKS, sc.maximum(blocks.extent, 1))
        turns = sc.maximum(sc.ceil_div(steps.extent, wanted), 2)
        domain.bind(Binding.GRID, domain.split(steps, turns, "share turn")[0])
    return Schedule(f"{'split ' * split}outer reduction", nest, domain)
