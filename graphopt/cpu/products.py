"""The CPU's scheduler for matrix products.

A task takes a block of rows against one panel of columns. It goes through the depth a slice at a
time, so that the panel's slice stays in the cache while each tile of rows meets it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from graphopt.cpu.operands import Product, uncast
from graphopt.cpu.targets import LANES, Target
from graphopt.fusion.decompose.primitives import load, volume
from graphopt.fusion.schedule.choice import Choice
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.staging import Layout, Memory, Order
from graphopt.fusion.schedule.tensorizing import Instruction, Tensorized
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr

_MOST_VECTORS = 4  # of a tile
_MOST_TILE_ROWS = 8  # more rows than the first-level cache has ways would evict one another
_BLOCK_ROWS = 144
_LEAST_BLOCK_ROWS = 48
_SLICE = 384
_FEW_ROWS = 12  # up to which widening a panel first would cost more than it saves
_ENOUGH_TASKS = 16
_LINE_BYTES = 64


@dataclass(frozen=True)
class Tiling:
    """A tile has `vectors`, and the last of the `heights` in rows, but for a matrix's last tile."""

    name: str
    instruction: Instruction
    heights: tuple[int, ...]
    vectors: int
    block_rows: int = _BLOCK_ROWS
    least_tasks: int = _ENOUGH_TASKS
    stages_panel: bool = False  # whether each slice is first copied to the stack, as float32


def tiling_for(product: Product, target: Target) -> Tiling:
    """The tile that fills the registers best, and wastes least of the last panel."""
    (instruction,), parts = target.matrix_instructions, LANES // target.register_lanes
    room = (target.registers - instruction.spare_registers) // parts
    total = sc.ceil_div(volume(product.wide), LANES).static

    def height(vectors: int) -> int:
        return min(room // vectors - 1, _MOST_TILE_ROWS)

    def worth(vectors: int) -> tuple[float, bool, int]:
        panels = math.ceil(total / vectors) if total else _ENOUGH_TASKS
        used = total / (panels * vectors) if total else 1
        reuse = height(vectors) * vectors * parts / (height(vectors) + vectors * parts)
        is_shared_evenly = panels >= _ENOUGH_TASKS or panels % 4 == 0
        # Two instructions to a load are enough.
        return round(used * min(reuse, 2), 1), is_shared_evenly, vectors

    vectors = max(range(1, min(_MOST_VECTORS, room // 2) + 1), key=worth)
    rows = height(vectors)
    heights = (*range(2, rows, 2), rows)
    return Tiling("product", instruction, heights, vectors, stages_panel=not product.is_in_panels)


def _evenly(total: Expr, most: int, pieces: Expr | int = 1) -> Expr:
    """The size of at least that many equal pieces, none above `most`."""
    count = sc.maximum(sc.ceil_div(total, most), pieces)
    return sc.clamp(sc.ceil_div(total, count), 1, most)


def _block_tiles(tiles: Expr, other_tasks: Expr, tiling: Tiling) -> Expr:
    """Smaller blocks where there would be too few tasks for the threads to end together."""
    height = tiling.heights[-1]
    wanted = sc.ceil_div(tiling.least_tasks, sc.maximum(other_tasks, 1))
    blocks = sc.clamp(tiles * height // _LEAST_BLOCK_ROWS, 1, wanted)
    return sc.named("tile_count", _evenly(tiles, max(tiling.block_rows // height, 1), blocks))


def _slice_depth(depth: Expr) -> int:
    even = int(_evenly(depth, _SLICE)) if depth.is_const else _SLICE
    return min(math.ceil(even / LANES) * LANES, depth.hi)


def tiled(product: Product, tiling: Tiling) -> Schedule:
    nest = product.nest
    domain = Domain((*nest.rows, nest.piece), nest.columns)
    (pieces,), (depth,) = domain.axes([nest.piece]), domain.axes(nest.columns)
    wide = domain.merge(domain.axes(product.wide), "wide")
    tall = domain.merge(domain.axes(product.tall), "tall")
    panels, columns = domain.split(wide, tiling.vectors * LANES, "panel column")
    tiles, rows = domain.split(tall, tiling.heights[-1], "tiles row")
    block_tiles = _block_tiles(tiles.extent, panels.extent * volume(product.batch), tiling)
    blocks, tile = domain.split(tiles, block_tiles, "block tile")
    slices, step = domain.split(depth, _slice_depth(depth.extent), "slice step")
    domain.reorder(blocks, panels, slices, pieces, tile, step, rows, columns)
    domain.bind(Binding.GRID, *domain.axes(product.batch), blocks, panels)

    along_depth = domain.clone()
    along_depth.reorder(step)
    along_depth.bind(Binding.VECTOR, along_depth.split(step, LANES, "vector lane")[1])
    vectors, lane = domain.split(columns, LANES, "vector lane")
    domain.bind(Binding.VECTOR, lane)

    schedule, weight = Schedule(tiling.name, nest, domain), uncast(product.right)
    if product.left.op != "load":
        layout = Layout((tile, rows, step))
        schedule.stage(product.left, "rows", slices, Memory.SHARED, layout, along_depth)
    if tiling.stages_panel:
        is_turned = weight.op == "load" and sc.coefficient_of(weight.args[1], depth.index) is sc.ONE
        if is_turned and step.extent % LANES is sc.ZERO:
            layout, loops = Layout((step, columns), Order.TURNED), along_depth
        else:
            layout, loops = Layout((step, columns)), domain.clone()
        schedule.stage(product.right, "panel", pieces, Memory.SHARED, layout, loops)
    ahead = []
    if product.is_in_panels and depth.extent.is_const:
        corner = dict.fromkeys((a.index for a in (vectors, lane, step)), sc.ZERO)
        start = sc.substitute(domain.express(weight.args[1]), corner)
        places = _ahead(tiling, weight, depth, slices, tile, step)
        ahead = [load(weight.args[0], start + place) for place in places]
    schedule.tensorize(Tensorized(tiling.instruction, step, rows, vectors, tiling.heights, ahead))
    return schedule


def _ahead(
    tiling: Tiling, weight: Expr, depth: Axis, slices: Axis, tile: Axis, step: Axis
) -> list[Expr]:
    """What each step asks the cache for, counted from the start of its slice of the panel.

    A few rows fetch the next panel, in the order of its addresses. Many rows fetch the next slice,
    each tile a share of it, at a pace that memory can keep.
    """
    stream = depth.extent * LANES  # from one vector of the panel to the next
    next_panel = stream * tiling.vectors - slices.index * step.extent * LANES
    if tiling.block_rows <= _FEW_ROWS:
        width, line = tiling.vectors * LANES, _LINE_BYTES // weight.dtype.size
        place = next_panel + (slices.index * step.extent + step.index) * width
        return [place + offset for offset in range(0, width, line)]
    sharing = sc.named("sharing", sc.maximum(tile.extent // tiling.vectors, 1))
    pace = sc.named("pace", sc.ceil_div(LANES, sharing))
    onward = sc.where(slices.index + 1 < slices.extent, step.extent * LANES, next_panel)
    vector = sc.minimum(tile.index // sharing, tiling.vectors - 1)
    return [onward + stream * vector + (tile.index % sharing * step.extent + step.index) * pace]


def choose(product: Product, target: Target, usual: bool) -> Choice:
    """All the variants sum in one order, so a row's result does not depend on those beside it."""
    choice, rows, tiling = Choice(), volume(product.tall), tiling_for(product, target)
    schedule = partial(tiled, product)
    if not usual:
        return choice.otherwise(partial(schedule, replace(tiling, heights=tiling.heights[-1:])))
    held = target.registers * target.register_lanes // LANES
    vectors = min(sc.ceil_div(volume(product.wide), LANES).hi, _MOST_VECTORS, held // 2)
    one = replace(tiling, name="product of one row", heights=(1,), vectors=vectors, block_rows=1)
    choice.offer(rows <= 1, partial(schedule, one))
    if product.is_in_panels and product.right.op == "cast":
        few = replace(tiling, name="product of a few rows", block_rows=_FEW_ROWS)
        choice.offer(rows <= _FEW_ROWS, partial(schedule, few))
        tiling = replace(tiling, stages_panel=True)
    return choice.otherwise(partial(schedule, tiling))
