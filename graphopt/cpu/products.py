"""The CPU's scheduler for matrix products.

A task takes a block of rows against one panel of columns. It goes through the depth a block at a
time, so that the panel's slice stays in the cache while each tile of rows meets it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from graphopt.cpu.targets import LANES, Target
from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import Index, volume
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.schedule.choice import Choice
from graphopt.fusion.schedule.domain import Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.staging import Layout, Memory, Order
from graphopt.fusion.schedule.tensorizing import Instruction, Tensorized
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.scalar import Expr


def K(name, default):
    return int(os.environ.get(name, default))


_MOST_VECTORS = 4  # of a tile
_MOST_TILE_ROWS = 8  # more rows than the first-level cache has ways would evict one another
_BLOCK_ROWS = K("MC", 144)
_LEAST_BLOCK_ROWS = K("LEAST", 48)
_DEPTH = K("KC", 256)
_FEW_ROWS = K("FEW", 24)  # up to which widening a panel first would cost more than it saves
_ENOUGH_TASKS = K("TASKS", 16)
_STREAM_BYTES = K("STREAM", 2048)  # how far ahead of a few rows their weights are fetched


@dataclass(frozen=True)
class Product:
    """A nest of matrix products. Its `tall` axes move the left factors, and the `wide` the right."""

    nest: Nest
    batch: Index
    tall: Index
    wide: Index
    sizes: Mapping[Expr, Expr]  # of the buffers that it reads

    @staticmethod
    def of(nest: Nest, sizes: Mapping[Expr, Expr]) -> Product | None:
        terms = [stage.values[0] for stage in nest.reductions if stage.reducer is reducers.MMA]
        is_pure = len(nest.columns) == 1 and nest.sweeps == [nest.reductions]
        if not is_pure or len(terms) < len(nest.reductions):
            return None
        if any(term.op != "mul" or term.dtype is not FLOAT32 for term in terms):
            return None
        left, right = (
            set[Expr]().union(*(term.args[side].free for term in terms)) for side in (0, 1)
        )
        tall = tuple(axis for axis in nest.rows if axis not in right)
        wide = tuple(axis for axis in nest.rows if axis in right and axis not in left)
        batch = tuple(axis for axis in nest.rows if axis not in (*tall, *wide))
        return Product(nest, batch, tall, wide, sizes) if wide else None

    def factors(self, side: int) -> list[Expr]:
        return list(dict.fromkeys(stage.values[0].args[side] for stage in self.nest.reductions))

    def is_along_lanes(self, offset: Expr) -> bool:
        """Whether each vector of the wide axes is one run of memory at this offset."""
        return sc.coefficient_of(*self._in_vectors(offset)) is sc.ONE

    def _in_vectors(self, offset: Expr) -> tuple[Expr, Expr]:
        domain = Domain(self.nest.rows)
        _, lane = domain.split(domain.merge(domain.axes(self.wide)), LANES)
        return domain.express(offset), lane.index

    @property
    def is_in_panels(self) -> bool:
        """Whether the right factors can be read where they lie, in whole vectors, one after another."""

        def is_packed(load: Expr) -> bool:
            if load.op != "load" or load.args[2] is not sc.TRUE or load.args[0] not in self.sizes:
                return False
            offset, lane = self._in_vectors(load.args[1])
            in_vectors = ((size % LANES) for size in (offset - lane, self.sizes[load.args[0]]))
            step = sc.coefficient_of(offset, self.nest.columns[0])
            return all(rest is sc.ZERO for rest in in_vectors) and step is sc.const(LANES)

        return all(is_packed(_uncast(factor)) for factor in self.factors(1))


def _uncast(value: Expr) -> Expr:
    return value.args[0] if value.op == "cast" else value


def _tile_shape(product: Product, target: Target, instruction: Instruction) -> tuple[int, int]:
    """The rows and vectors that fill the registers best, and waste least of the last panel."""
    parts = LANES // target.register_lanes
    room = (target.registers - instruction.spare_registers) // parts
    total = sc.ceil_div(volume(product.wide), LANES).static

    def worth(vectors: int) -> float:
        rows = min(room // vectors - 1, _MOST_TILE_ROWS)
        used = total / (math.ceil(total / vectors) * vectors) if total else 1
        return used * min(rows * vectors * parts / (rows + vectors * parts) / 3, 1 + vectors / 100)

    vectors = K("NV", 0) or max(range(1, min(_MOST_VECTORS, room // 2) + 1), key=worth)
    return K("MR", 0) or min(room // vectors - 1, _MOST_TILE_ROWS), vectors


def _evenly(total: Expr, most: int, pieces: Expr | int = 1) -> Expr:
    """The size of at least that many equal pieces, none above `most`."""
    count = sc.maximum(sc.ceil_div(total, most), pieces)
    return sc.clamp(sc.ceil_div(total, count), 1, most)


def tiled(
    product: Product, instruction: Instruction, shape: tuple[int, int], name: str, widened: bool
) -> Schedule:
    """If `widened`, each slice of a panel is first copied to the stack, as float32."""
    nest, (height, width) = product.nest, shape
    domain = Domain(nest.rows, nest.columns)
    wide = domain.merge(domain.axes(product.wide), "wide")
    panels, columns = domain.split(wide, width * LANES, "panel column")
    tiles, rows = domain.split(domain.merge(domain.axes(product.tall), "tall"), height, "tiles row")
    most = max(_BLOCK_ROWS // height, 1) if height > 1 else 1
    others = sc.maximum(panels.extent * volume(product.batch), 1)
    wanted = sc.minimum(
        sc.ceil_div(_ENOUGH_TASKS, others), tiles.extent * height // _LEAST_BLOCK_ROWS
    )
    block_tiles = sc.named("tile_count", _evenly(tiles.extent, most, sc.maximum(wanted, 1)))
    blocks, tile = domain.split(tiles, block_tiles, "block tile")
    (depth,) = domain.axes(nest.columns)
    deepest = _evenly(depth.extent, _DEPTH // LANES * LANES) if depth.extent.is_const else _DEPTH
    slices, step = domain.split(
        depth, sc.minimum(sc.ceil_div(deepest, LANES) * LANES, depth.extent.hi), "slice step"
    )
    domain.reorder(blocks, panels, slices, tile, step, rows, columns)
    domain.bind(Binding.GRID, *domain.axes(product.batch), blocks, panels)

    along_depth = domain.clone()
    along_depth.reorder(step)
    along_depth.bind(Binding.VECTOR, along_depth.split(step, LANES, "vector lane")[1])
    vectors, lane = domain.split(columns, LANES, "vector lane")
    domain.bind(Binding.VECTOR, lane)
    schedule = Schedule(name, nest, domain)
    for factor in product.factors(0):
        if factor.op != "load":
            layout = Layout((tile, rows, step))
            schedule.stage(factor, "rows", slices, Memory.SHARED, layout, along_depth)
    for factor in product.factors(1) if widened or not product.is_in_panels else ():
        load = _uncast(factor)
        is_turned = load.op == "load" and sc.coefficient_of(load.args[1], depth.index) is sc.ONE
        if is_turned and step.extent % LANES is sc.ZERO:
            layout, loops = Layout((step, columns), Order.TURNED), along_depth
        else:
            layout, loops = Layout((step, columns)), domain.clone()
        schedule.stage(factor, "panel", slices, Memory.SHARED, layout, loops)

    def ahead(load: Expr) -> Sequence[Expr]:
        """Parts of the panel's next slice, or of the next panel's first: each tile takes a share."""
        buffer, offset = load.args[0], domain.express(load.args[1])
        stream = LANES * depth.extent

        def at(vector: Expr | int, position: Expr) -> Expr:
            start = sc.substitute(
                offset, {a.index: sc.ZERO for a in (vectors, lane, step) if a.index is not sc.ZERO}
            )
            return sc.call("load", buffer, start + stream * vector + position, sc.TRUE)

        if not K("PF", 1):
            return []
        if "few" in name or height == 1:
            distance = _STREAM_BYTES // buffer.dtype.size
            return [at(vector, step.index * LANES + distance) for vector in range(width)]
        sharing = sc.named("sharing", sc.maximum(tile.extent // width, 1))
        is_last = slices.index + 1 >= slices.extent
        onward = sc.where(
            is_last, stream * width - slices.index * step.extent * LANES, step.extent * LANES
        )
        share = (tile.index % sharing * step.extent + step.index) * sc.named(
            "pace", sc.ceil_div(LANES, sharing)
        )
        return [at(sc.minimum(tile.index // sharing, width - 1), onward + share)]

    fetched = {
        stage.target.symbol: ahead(_uncast(stage.values[0].args[1]))
        for stage in (nest.reductions if product.is_in_panels else ())
    }
    heights = sorted({height, *range(2, height, 2)})
    schedule.tensorize(Tensorized(instruction, step, rows, vectors, heights, fetched))
    return schedule


def choose(product: Product, target: Target, usual: bool) -> Choice:
    """All the variants sum in one order, so a row's result does not depend on the rows beside it."""
    (instruction,), choice, rows = target.matrix_instructions, Choice(), volume(product.tall)
    shape = _tile_shape(product, target, instruction)
    is_narrow = any(factor.op == "cast" for factor in product.factors(1))
    schedule = partial(tiled, product, instruction)
    if usual:
        most = min(_MOST_VECTORS, target.registers * target.register_lanes // LANES // 2)
        width = min(sc.ceil_div(volume(product.wide), LANES).hi, K("ONE", most))
        choice.offer(rows <= 1, partial(schedule, (1, width), "product of one row", False))
        if product.is_in_panels:
            choice.offer(
                rows <= _FEW_ROWS, partial(schedule, shape, "product of a few rows", False)
            )
    return choice.otherwise(partial(schedule, shape, "product", is_narrow and bool(K("WIDEN", 1))))
