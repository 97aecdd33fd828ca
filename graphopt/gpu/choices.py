"""Which of the GPU's schedules a nest gets, at which sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from graphopt.fusion.decompose.attending import is_attention
from graphopt.fusion.decompose.primitives import extent, volume
from graphopt.fusion.loops.building import build_loops
from graphopt.fusion.plan.nest import Nest, in_fewer_sweeps
from graphopt.fusion.plan.strides import inner_run, reduces_outer_axis, transposed_axis
from graphopt.fusion.schedule.choice import Choice, Tuning
from graphopt.fusion.schedule.domain import Binding
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.splitting import across_grid, joined_in
from graphopt.gpu import sizes
from graphopt.gpu.attention import Fork, attend
from graphopt.gpu.schedules import (
    elementwise,
    in_shared_memory,
    inner_reduction,
    outer_reduction,
    persistent,
    pointwise,
    row_vectors,
    split_inner_reduction,
    transpose,
)
from graphopt.gpu.sizes import WARP
from graphopt.gpu.stencils import band_length, sliding_axis, stencil
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import DType
from graphopt.ir.scalar import Expr


def _blocks(schedule: Schedule) -> Expr:
    return sc.product(leaf.extent for leaf in schedule.domain.bound_to(Binding.GRID))


def choose(nest: Nest, usual: bool, tuning: Tuning) -> Choice:
    """For the `usual` plan, a schedule for each range of sizes; otherwise just the safest."""
    choice = Choice(tuning.avoided)
    if not nest.columns:
        lead, run = inner_run(nest, nest.rows)
        if not usual:
            return choice.otherwise(partial(elementwise, nest))
        if (axis := sliding_axis(nest)) is not None:
            band = band_length(nest, axis)
            choice.offer(extent(axis) >= band, partial(stencil, nest, axis, band))
            return choice.otherwise(partial(elementwise, nest))
        if (found := transposed_axis(nest, lead)) is not None:
            roomy = (extent(found[0]) >= sizes.MIN_TILE) & (volume(run) >= sizes.MIN_TILE)
            if sizes.tiled_bytes(nest, found[1]) * WARP * WARP <= sizes.LEAST_SHARED:
                choice.offer(roomy, partial(transpose, nest, *found))
        return choice.otherwise(partial(pointwise, nest, block=tuning.scaled(sizes.BLOCK)))

    length, streaming = volume(nest.columns), in_fewer_sweeps(nest)
    split = partial(
        across_grid, nest, inner=inner_reduction, outer=outer_reduction, pointwise=pointwise
    )
    if reduces_outer_axis(nest):
        whole = outer_reduction(streaming, usual)
        if usual:
            idle = (_blocks(whole) < sizes.BUSY_BLOCKS) & (length >= 512)
            choice.offer(idle, lambda: split(partial(outer_reduction, split=True)))
        return choice.otherwise(lambda: whole)
    vectors = row_vectors(nest)
    if usual or vectors.is_const:
        count = _kept_vectors(nest, tuning.scaled(sizes.USUAL_ELEMENTS))
        fits = (vectors > 0) & (vectors <= count * sizes.ROW_THREADS)
        choice.offer(fits, partial(persistent, nest, count))
    if usual and len(nest.sweeps) > 1 and not choice.is_complete:
        kept = in_shared_memory(nest)
        buffers = build_loops(kept).shared
        needed = sizes.shared_layout(
            [buffer.size * buffer.symbol.dtype.size for buffer in buffers]
        )[-1]
        if needed.lo <= sizes.MOST_SHARED:
            choice.offer(needed <= sizes.SHARED_LIMIT, lambda: kept)
    if usual:
        choice.offer(_leaves_idle(nest), partial(split, split_inner_reduction))
    return choice.otherwise(partial(inner_reduction, streaming, usual))


def _kept_vectors(nest: Nest, elements: int) -> int:
    return sizes.kept_vectors(row_vectors(nest), sizes.lanes(nest, nest.columns), elements)


def _leaves_idle(nest: Nest) -> Expr:
    """Whether the rows are long, and too few for a block each to keep the device busy."""
    vectors = row_vectors(nest)
    return (volume(nest.rows) < 2 * sizes.BUSY_BLOCKS) & (
        vectors >= 2 * sizes.BLOCK * sizes.SHARE_STEPS
    )


def _can_join(nest: Nest, reader: Nest, later: Sequence[Nest], outputs: set[Expr]) -> bool:
    """Whether the reader can finish a split reduction of a whole tensor, in the same launch."""
    is_whole_tensor = not nest.rows and nest.sweeps == [nest.reductions]
    stored = {stage.target.symbol for stage in nest.stores}
    needed = not stored.isdisjoint(outputs | {a.buffer for each in later for a in each.accesses})
    has_room = len(reader.columns) == 1 and volume(reader.columns).static in sizes.JOINING_COLUMNS
    fits = is_whole_tensor and not needed and has_room and not reduces_outer_axis(reader)
    return fits and _leaves_idle(nest) is not sc.FALSE


def choose_all(
    nests: Sequence[Nest], outputs: set[Expr], usual: bool, tuning: Tuning, factor_type: DType
) -> Iterator[Choice | Fork]:
    """A choice for each nest, or one for two where the second joins the shares of the first."""
    while nests:
        nest, *nests = nests
        if any(map(is_attention, nest.stages)):
            yield from attend(nest, factor_type, usual, partial(choose, usual=usual, tuning=tuning))
        elif usual and nests and _can_join(nest, nests[0], nests[1:], outputs):
            reader, *nests = nests
            producer = split_inner_reduction(
                nest, min(int(volume(reader.columns)), 2 * sizes.BUSY_BLOCKS)
            )
            joined = joined_in(producer, reader)
            consumer = persistent(joined, _kept_vectors(joined, sizes.USUAL_ELEMENTS))
            yield Choice(options=[(sc.TRUE, [producer, consumer])])
        else:
            yield choose(nest, usual, tuning)
