"""The GPU's schedulers. A thread moves 16 bytes at a time; thread.x never leaves its warp."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from graphopt.fusion.domain import Axis, Binding, Domain
from graphopt.fusion.lower import lower_schedule
from graphopt.fusion.nest import Access, Nest, in_fewer_sweeps
from graphopt.fusion.primitives import Index, extent, volume
from graphopt.fusion.schedule import (
    Choice,
    Keep,
    Schedule,
    Tile,
    Tuning,
    across_grid,
    contiguous_along,
    inner_run,
    reduces_outer_axis,
    tiled_domain,
    transposed_axis,
)
from graphopt.gpu.device import Gpu
from graphopt.ir import scalar as sc
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr

WARP = 32
# The launcher asks the device for these: the bytes of a block, and the blocks of a cluster.
SHARED_LIMIT, CLUSTER_LIMIT = sc.dim("shared_limit"), sc.dim("cluster_limit")
_MOST_PEERS = 8  # the largest cluster that every GPU with clusters can run
_FIRST_WITH_CLUSTERS = 90
_ACCESS_BYTES = 16
_BLOCK = 256
_ROW_THREADS = 512  # which leaves each 128 registers
_SHORT_ROWS_BLOCK = 128  # the threads that short rows make up together
_KEEPING_TRIPS = 2  # the fewest over a row in shared memory: each thread has its joins to pay for
_USUAL_ELEMENTS, _KEPT_ELEMENTS = 16, 32  # of a row, per thread: by default, and at most
_KEPT_VECTORS = 4  # per thread, of a row whose length is not known ahead
_SHORT_RUN = 16
_LOADS_AHEAD = 4  # of each stream, that a thread has in flight as it sweeps a long row
_SHARE_STEPS = 16
_PEER_VECTORS = 2048  # of a row, kept by each block of a cluster unless the row is too long
_JOINING_COLUMNS = range(128, 8193)  # of a reader that finishes another nest's reduction
_BUSY_BLOCKS = 256  # about two for each multiprocessor
_MIN_TILE = 16
_LEAST_SHARED, _MOST_SHARED = 64 << 10, 227 << 10  # that a block can have, over all devices
_UNTUNED = Tuning()


def limits(gpu: Gpu) -> dict[Expr, int]:
    """What the launcher will be told, with machine code for this GPU."""
    peers = _MOST_PEERS if gpu.architecture >= _FIRST_WITH_CLUSTERS else 1
    return {SHARED_LIMIT: gpu.shared_bytes, CLUSTER_LIMIT: peers}


def _width(nest: Nest, axes: Index) -> int:
    """Lanes per thread: 16 bytes of the narrowest stream, and no more than 32 of the widest."""
    streams = contiguous_along(nest, axes[-1]) if axes else []
    sizes = [access.buffer.dtype.size for access in streams or nest.accesses] or [4]
    return min(_ACCESS_BYTES // min(sizes), 2 * _ACCESS_BYTES // max(sizes), 8)


def _vectorised(
    domain: Domain, nest: Nest, axes: Index, flat: bool = False, align: bool = True
) -> Axis:
    """All the axes as one axis of vectors, each within a run and at an aligned address."""
    width, (lead, run) = _width(nest, axes), inner_run(nest, axes)
    length = volume(run)
    if flat or (length.hi < _SHORT_RUN and length % width is not sc.ZERO):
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


def _power_of_two(size: Expr, most: int) -> Expr:
    """The least that covers `size`, but no more than `most`."""
    return sc.pow2(sc.minimum(sc.ceil_log2(size), most.bit_length() - 1))


def _onto(domain: Domain, axis: Axis, binding: Binding, size: Expr | int, name: str) -> Axis:
    """Bind the fastest part of an axis to threads, and return the rest."""
    rest, threads = domain.split(axis, size, f"{name} {binding.value.replace('.', '_')}")
    domain.bind(binding, threads)
    return rest


def pointwise(nest: Nest, flat: bool = False, tuning: Tuning = _UNTUNED) -> Schedule:
    domain, block = Domain(nest.rows), tuning.scaled(_BLOCK)
    vectors = _vectorised(domain, nest, nest.rows, flat)
    domain.bind(Binding.GRID, _onto(domain, vectors, Binding.THREAD_X, block, "block"))
    return Schedule("pointwise", nest, domain)


def _tiled_bytes(nest: Nest, accesses: list[Access]) -> int:
    """For each point of a tile. An access has a tile for each guard that it is loaded under."""
    loads = {load for stage in nest.stages for load in stage.loads()}
    return sum(load.dtype.computed_as.size for load in loads if Access(*load.args[:2]) in accesses)


def transpose(nest: Nest, axis: Expr, accesses: list[Access]) -> Schedule:
    def side(whole: Axis, _: bool) -> int:
        size = whole.extent.static
        wasteful = size is not None and 0 < size % 64 <= 32 and size < 512
        return 32 if wasteful or _tiled_bytes(nest, accesses) > 8 else 64

    domain, row, column = tiled_domain(nest, axis, side)
    fetch, step, width = domain.clone(), len(domain.history), _width(nest, nest.rows)
    threads = min(_BLOCK, int(row.extent * column.extent) // width)
    for each, slow, fast in ((domain, column, row), (fetch, row, column)):
        vectors, lane = each.split(fast, width, "vector lane")
        each.bind(Binding.VECTOR, lane)
        steps = _onto(each, each.merge([slow, vectors], "tile"), Binding.THREAD_X, threads, "step")
        each.bind(Binding.UNROLLED, steps)
    tile = Tile(fetch, frozenset(accesses), row.index, column.index, step, swizzled=True)
    return Schedule("transpose", nest, domain, tile=tile)


def _row_domain(nest: Nest) -> tuple[Domain, Axis]:
    domain = Domain(nest.rows, nest.columns)
    return domain, _vectorised(domain, nest, nest.columns)


def _across_threads(domain: Domain, nest: Nest, threads: Axis) -> None:
    """A row's threads as lanes of a warp and warps of a block. Short rows share a block."""
    in_warp = sc.named("thread_x_count", _power_of_two(threads.extent, WARP))
    warps = _onto(domain, threads, Binding.THREAD_X, in_warp, "thread_y")
    domain.bind(Binding.THREAD_Y, warps)
    together = sc.clamp(_SHORT_ROWS_BLOCK // (in_warp * warps.extent), 1, 64)
    rows = domain.merge(domain.axes(nest.rows), "rows")
    domain.bind(Binding.GRID, _onto(domain, rows, Binding.THREAD_Z, together, "block"))


def _kept_vectors(nest: Nest, elements: int) -> int:
    """How many vectors of its row each thread holds: about this many elements, if they fit."""
    vectors, width = _row_domain(nest)[1].extent.static, _width(nest, nest.columns)
    if vectors is None:
        return _KEPT_VECTORS * elements // _USUAL_ELEMENTS

    def waste(count: int) -> tuple[bool, float, int]:
        threads = -(-vectors // count)
        padded = -(-threads // WARP) * WARP if threads > WARP else 1 << (threads - 1).bit_length()
        # Fewer threads to a row mean fewer steps to join them, as long as their loads coalesce.
        return (
            padded > _ROW_THREADS,
            round(padded * count / vectors, 1),
            abs(count * width - elements),
        )

    counts = range(1, _KEPT_ELEMENTS // width + 1)
    fitting = [count for count in counts if count == 1 or vectors // count >= 8]
    one_warp = [count for count in fitting if waste(count)[1] <= 1.1 and vectors <= count * WARP]
    return min(one_warp if one_warp and elements == _USUAL_ELEMENTS else fitting, key=waste)


def persistent(nest: Nest, elements: int) -> Schedule:
    (domain, vectors), count = _row_domain(nest), _kept_vectors(nest, elements)
    steps, threads = domain.split(vectors, count, "step threads", outer=True)
    domain.bind(Binding.UNROLLED, steps)
    _across_threads(domain, nest, threads)
    name = "persistent normalisation" if len(nest.sweeps) > 1 else "inner reduction"
    return Schedule(name, nest, domain, Keep.REGISTERS, count)


def _unrolled(domain: Domain, steps: Axis, thorough: bool = True) -> Axis:
    """Less so in the general variant, whose steps are long and whose sizes are rare."""
    steps, ahead = domain.split(steps, _LOADS_AHEAD if thorough else 2, "step ahead")
    domain.bind(Binding.UNROLLED, ahead)
    return steps


def inner_reduction(nest: Nest, thorough: bool = True) -> Schedule:
    domain, vectors = _row_domain(nest)
    count = _power_of_two(vectors.extent // _LOADS_AHEAD, _ROW_THREADS)
    steps, threads = domain.split(vectors, count, "steps threads")
    _unrolled(domain, steps, thorough)
    _across_threads(domain, nest, threads)
    return Schedule("inner reduction", nest, domain)


def split_inner_reduction(nest: Nest, shares: int | None = None) -> Schedule:
    """In as many shares as the row's length calls for, or in a fixed number that take turns."""
    domain, vectors = _row_domain(nest)
    steps, threads = domain.split(vectors, _BLOCK, "steps threads")
    if shares is None:
        turns = max(_SHARE_STEPS // _LOADS_AHEAD, 1)
        domain.bind(Binding.GRID, domain.split(_unrolled(domain, steps), turns, "share turn")[0])
    else:
        steps, share = domain.split(steps, shares, "turns share")
        domain.bind(Binding.GRID, share)
        _unrolled(domain, steps)
    _across_threads(domain, nest, threads)
    return Schedule("split inner reduction", nest, domain)


def in_shared_memory(nest: Nest) -> Schedule:
    """A row is read once, into the shared memory of a block or of all the blocks in a cluster."""
    domain, vectors = _row_domain(nest)
    wanted = _power_of_two(sc.ceil_div(vectors.extent, _PEER_VECTORS), _MOST_PEERS)
    peers = sc.named("peer_count", sc.clamp(CLUSTER_LIMIT, 1, wanted))
    # Equal trips of as few warps as cover the row, so that little of the room is padding.
    warp_trips = sc.ceil_div(vectors.extent, peers * (_LOADS_AHEAD * WARP))
    trips = sc.maximum(sc.ceil_div(warp_trips, _ROW_THREADS // WARP), _KEEPING_TRIPS)
    warps = sc.named("warps", sc.clamp(sc.ceil_div(warp_trips, trips), 1, _ROW_THREADS // WARP))
    steps, threads = domain.split(vectors, warps * WARP, "steps threads")
    _unrolled(domain, _onto(domain, steps, Binding.CLUSTER, peers, "turns"))
    _across_threads(domain, nest, threads)
    return Schedule("shared-memory normalisation", nest, domain, Keep.SHARED)


def _outer_block(nest: Nest) -> int:
    """As many threads as can each leave all their lanes' accumulators in shared memory."""
    states = (known(s.reducer).identity(s.target.symbol.dtype) for s in nest.reductions)
    each = _width(nest, nest.rows) * sum(part.dtype.size for state in states for part in state)
    return min(_BLOCK, _LEAST_SHARED >> (each - 1).bit_length())


def outer_reduction(nest: Nest, thorough: bool = True, split: bool = False) -> Schedule:
    """Each lane has a row of its own. With too few to fill a warp, the warp shares them."""
    domain, block = Domain(nest.rows, nest.columns), _outer_block(nest)
    rows = _vectorised(domain, nest, nest.rows, align=False)
    columns = domain.merge(domain.axes(nest.columns), "columns")
    if narrow := volume(inner_run(nest, nest.rows)[1]).hi <= 2 * _width(nest, nest.rows):
        columns = _onto(
            domain, columns, Binding.THREAD_X, _power_of_two(columns.extent // 4, WARP), "lines"
        )
    else:
        rows = _onto(domain, rows, Binding.THREAD_X, WARP, "warps")
    in_warp = domain.bound_to(Binding.THREAD_X)[0].extent
    deep = _power_of_two(columns.extent // 4, block // WARP)
    if narrow:
        deep = sc.where(in_warp < WARP, 1, deep)
    steps = _onto(domain, columns, Binding.THREAD_Y, deep, "steps")
    together = sc.clamp(block // (in_warp * deep), 1, 64)
    blocks = _onto(domain, rows, Binding.THREAD_Z, together, "block")
    domain.bind(Binding.GRID, blocks)
    steps = _unrolled(domain, steps, thorough)
    if split:
        wanted = sc.ceil_div(2 * _BUSY_BLOCKS, sc.maximum(blocks.extent, 1))
        turns = sc.maximum(sc.ceil_div(steps.extent, wanted), 2)
        domain.bind(Binding.GRID, domain.split(steps, turns, "share turn")[0])
    return Schedule(f"{'split ' * split}outer reduction", nest, domain)


def _blocks(schedule: Schedule) -> Expr:
    return sc.product(leaf.extent for leaf in schedule.domain.bound_to(Binding.GRID))


def shared_layout(sizes: list[Expr]) -> list[Expr]:
    """Where each of these many bytes starts, and the total. NVRTC may read into the padding."""
    starts = [sc.ZERO]
    for size in sizes:
        starts.append(starts[-1] + sc.ceil_div(size, _ACCESS_BYTES) * _ACCESS_BYTES)
    return starts


def choose(nest: Nest, thorough: bool, tuning: Tuning) -> Choice:
    """A `thorough` choice has a schedule for each range of sizes; otherwise just the safest."""
    choice = Choice(tuning.avoided)
    if not nest.columns:
        lead, run = inner_run(nest, nest.rows)
        if thorough and (found := transposed_axis(nest, lead)) is not None:
            roomy = (extent(found[0]) >= _MIN_TILE) & (volume(run) >= _MIN_TILE)
            if _tiled_bytes(nest, found[1]) * WARP * WARP <= _LEAST_SHARED:
                choice.offer(roomy, partial(transpose, nest, *found))
        if thorough and lead and not volume(run).is_const:
            choice.offer(volume(run) < _SHORT_RUN, partial(pointwise, nest, flat=True))
        return choice.otherwise(partial(pointwise, nest, tuning=tuning))

    length, streaming = volume(nest.columns), in_fewer_sweeps(nest)
    split = partial(
        across_grid, nest, inner=inner_reduction, outer=outer_reduction, pointwise=pointwise
    )
    if reduces_outer_axis(nest):
        whole = outer_reduction(streaming, thorough)
        if thorough:
            idle = (_blocks(whole) < _BUSY_BLOCKS) & (length >= 512)
            choice.offer(idle, lambda: split(partial(outer_reduction, split=True)))
        return choice.otherwise(lambda: whole)
    vectors = _row_domain(nest)[1].extent
    if thorough or vectors.is_const:
        elements = tuning.scaled(_USUAL_ELEMENTS)
        fits = (vectors > 0) & (vectors <= _kept_vectors(nest, elements) * _ROW_THREADS)
        choice.offer(fits, partial(persistent, nest, elements))
    if thorough and len(nest.sweeps) > 1 and not choice.is_complete:
        kept = in_shared_memory(nest)
        buffers = lower_schedule(kept).shared
        needed = shared_layout([buffer.size * buffer.symbol.dtype.size for buffer in buffers])[-1]
        if needed.lo <= _MOST_SHARED:
            choice.offer(needed <= SHARED_LIMIT, lambda: kept)
    if thorough:
        choice.offer(_leaves_idle(nest), partial(split, split_inner_reduction))
    return choice.otherwise(partial(inner_reduction, streaming, thorough))


def _leaves_idle(nest: Nest) -> Expr:
    """Whether the rows are long, and too few for a block each to keep the device busy."""
    vectors = _row_domain(nest)[1].extent
    return (volume(nest.rows) < 2 * _BUSY_BLOCKS) & (vectors >= 2 * _BLOCK * _SHARE_STEPS)


def _can_join(nest: Nest, reader: Nest, later: Sequence[Nest]) -> bool:
    """Whether the reader can finish a split reduction of a whole tensor, in the same launch."""
    is_whole_tensor = not nest.rows and nest.sweeps == [list(nest.stages)]
    needed = any(not nest.exported.isdisjoint(a.buffer for a in each.accesses) for each in later)
    has_room = len(reader.columns) == 1 and volume(reader.columns).static in _JOINING_COLUMNS
    fits = is_whole_tensor and not needed and has_room and not reduces_outer_axis(reader)
    return fits and _leaves_idle(nest) is not sc.FALSE


def choose_all(nests: Sequence[Nest], thorough: bool, tuning: Tuning) -> Iterator[Choice]:
    """A choice for each nest, or one for two where the second joins the shares of the first."""
    while nests:
        nest, *nests = nests
        if thorough and nests and _can_join(nest, nests[0], nests[1:]):
            reader, *nests = nests
            producer = split_inner_reduction(
                nest, min(int(volume(reader.columns)), 2 * _BUSY_BLOCKS)
            )
            yield Choice(
                options=[
                    (sc.TRUE, [producer, persistent(producer.joined_in(reader), _USUAL_ELEMENTS)])
                ]
            )
        else:
            yield choose(nest, thorough, tuning)
