"""Reductions that span the grid: rfactor's last producer and consumer are launches of their own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from graphopt.fusion.decompose.primitives import (
    Buffer,
    Stage,
    extent,
    extents,
    linear,
    load,
    volume,
)
from graphopt.fusion.plan.nest import Nest, cut_between_sweeps, in_fewer_sweeps
from graphopt.fusion.plan.strides import reduces_outer_axis
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.ir import scalar as sc
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr


def shares_of(producer: Schedule, stage: Stage) -> tuple[list[Buffer], Expr]:
    """Where each block leaves its share of a reduction: a buffer for each part of the state.

    Their shape is the last rfactor domain, less what was reduced, which is the consumer's root.
    """
    consumer, dtype = producer.chain[-1], stage.target.symbol.dtype
    rows = [axis for axis in consumer.root if not consumer.is_reduced(axis)]
    # The vector axis stays the fastest, so that stores and loads are contiguous.
    axes = consumer.reduced + rows if producer.has_rows_in_lanes else rows + consumer.reduced
    index = [axis.index for axis in axes]
    parts = range(len(known(stage.reducer).start(dtype)))
    names = (f"{stage.target.symbol.name}_partial{part}" for part in parts)
    buffers = [Buffer(sc.symbol(name, dtype), volume(index)) for name in names]
    return buffers, linear(index, extents(index))


def consumer_of(producer: Schedule) -> Nest:
    """The nest that joins the shares, and stores whatever follows from the result."""
    shares = (leaf.index for leaf in producer.chain[-1].reduced if leaf.index is not sc.ZERO)
    names = {share: sc.position(f"c{k}", extent(share)) for k, share in enumerate(shares)}
    rows, columns, stages = producer.nest.rows, tuple(names.values()), []
    for stage in producer.nest.stages:
        if stage.reducer is not None:
            buffers, offset = shares_of(producer, stage)
            values = tuple(load(b.symbol, sc.substitute(offset, names)) for b in buffers)
            stage = replace(stage, values=values, axes=rows + columns, reduced=columns)
        stages.append(stage)
    return Nest(rows, columns, tuple(stages))


def joined_in(producer: Schedule, reader: Nest) -> Nest:
    """A reader that finishes this reduction of a whole tensor itself, anew for each row.

    That is a sweep like any other, with a share to a column, and saves the consumer's launch.
    """
    consumer, (column,) = consumer_of(producer), reader.columns
    is_share, joins = column < volume(consumer.columns), []
    for stage in consumer.reductions:
        identity = known(stage.reducer).identity(stage.target.symbol.dtype)
        shares = (load(value.buffer, column, is_share) for value in stage.values)
        values = tuple(map(partial(sc.where, is_share), shares, identity))
        joins.append(replace(stage, values=values, axes=(*reader.rows, column), reduced=(column,)))
    results = {store.target.symbol: store.values[0].buffer for store in consumer.stores}
    return replace(reader, stages=(*joins, *reader.rewritten(sc.Rewrite(results)).stages))


def across_grid(
    nest: Nest,
    produce: Callable[[Nest], Schedule],
    *,
    inner: Callable[[Nest], Schedule],
    outer: Callable[[Nest], Schedule],
    pointwise: Callable[[Nest], Schedule],
) -> list[Schedule]:
    """A split reduction: each sweep is a launch for the shares and a launch that joins them."""
    schedules = []
    for piece in cut_between_sweeps(in_fewer_sweeps(nest)):
        if piece.columns:
            schedules.append(producer := produce(piece))
            if producer.spans_grid:
                rest = consumer_of(producer)
                schedules.append((outer if reduces_outer_axis(rest) else inner)(rest))
        else:
            schedules.append(pointwise(piece))
    return schedules
