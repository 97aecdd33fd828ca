"""The GPU's schedule for windows that overlap, as those of a depthwise convolution do.

Each thread computes a band of results along one axis, and loads what their windows share once.
Neighbouring threads lie along the image's rows, so that their loads coalesce.
"""

from __future__ import annotations

import math
from dataclasses import replace

from graphopt.fusion.decompose.primitives import Stage, extent
from graphopt.fusion.plan.nest import Access, Nest
from graphopt.fusion.schedule.domain import Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.gpu import sizes
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr

_LEAST_SHARED_LOADS = 3  # with fewer, whole vectors save more than a band would
_LARGE_WINDOW = 64  # loads, whose bands must be short to fit in registers


def sliding_axis(nest: Nest) -> Expr | None:
    """One along which nearby points load the same elements: the image's height, if it can be."""
    for axis in nest.rows[-2:]:
        moving = {access for access in nest.accesses if axis in access.offset.free}
        for step in range(1, sizes.SHORT_BAND):  # a dilated window meets itself further on
            onward = sc.Rewrite({axis: axis + step})
            shared = moving.intersection(Access(a.buffer, onward(a.offset)) for a in moving)
            if len(shared) >= _LEAST_SHARED_LOADS:
                return axis
    return None


def band_length(nest: Nest, axis: Expr) -> int:
    """As even a share of the axis as there can be."""
    size = extent(axis).static
    if size is None:
        return sizes.SHORT_BAND
    is_short = axis is nest.rows[-1] or len(nest.accesses) > _LARGE_WINDOW
    return math.ceil(size / math.ceil(size / (sizes.SHORT_BAND if is_short else sizes.BAND)))


def stencil(nest: Nest, axis: Expr, length: int) -> Schedule:
    """For an axis of at least this `length`."""
    band = sc.position("band", sc.ceil_div(extent(axis), length))
    rows = tuple(band if row is axis else row for row in nest.rows)
    rows = tuple(row for row in rows if row is not sc.ZERO)
    stages = [each for stage in nest.stages for each in _unrolled(stage, axis, band, length)]
    domain = Domain(rows)
    blocks, threads = domain.split(domain.merge(domain.axes(rows)), sizes.BLOCK, "block thread_x")
    domain.bind(Binding.GRID, blocks)
    domain.bind(Binding.THREAD_X, threads)
    banded = Nest(rows, (), tuple(replace(stage, axes=rows) for stage in stages))
    return Schedule("stencil", banded, domain)


def _unrolled(stage: Stage, axis: Expr, band: Expr, length: int) -> list[Stage]:
    """A store for each place in a band. Equal loads are then one expression, and so one load.

    The last band is moved back to end with the axis. At the places that it then shares with the
    band before, it stores its own last result again, so that no two threads write one element.
    """
    size = extent(axis)
    start = sc.position("start", size - length + 1)  # whose range settles most tests of the edges
    first = band * length if size % length is sc.ZERO else sc.minimum(band * length, size - length)
    stages = [stage.rewritten(sc.Rewrite({axis: start + place})) for place in range(length)]
    if start is not sc.ZERO:
        stages = [each.rewritten(sc.Rewrite({start: first})) for each in stages]
    last = stages[-1]

    def own(place: int, each: Stage) -> Stage:
        is_shared = first + place < band * length
        offset = sc.where(is_shared, last.offset, each.offset)
        value = sc.where(is_shared, last.values[0], each.values[0])
        return replace(each, offset=offset, values=(value,))

    return [own(place, each) for place, each in enumerate(stages)]
