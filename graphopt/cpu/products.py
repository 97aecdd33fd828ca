"""The CPU's scheduler for matrix products.

A task takes a block of rows against one panel of columns. It goes through the depth a slice at a
time, so that the panel's slice stays in the cache while each tile of rows meets it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from graphopt.cpu.operands import Product
from graphopt.cpu.targets import LANES, Target
from graphopt.fusion.decompose.primitives import extents, linear, load, volume
from graphopt.fusion.decompose.words import Word
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.plan.strides import runs
from graphopt.fusion.schedule.choice import Choice
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.staging import Layout, Memory, Order
from graphopt.fusion.schedule.tensorizing import UNROLLED_STEPS, Instruction, Tensorized
from graphopt.ir import scalar as sc
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr

_MOST_VECTORS = 4  # of a tile
_NARROW_VECTORS = 2
_MOST_TILE_ROWS = 8  # more rows than the first-level cache has ways would evict one another
_BLOCK_ROWS = 144
_BLOCK_ROWS_OF_BLOCKS = 256  # such instructions are so quick that staging a panel weighs more
_LEAST_BLOCK_ROWS = 48
_SMALL_WEIGHTS, _SMALL_BLOCK_ROWS = 1 << 13, 24
_MANY_ROWS = 256  # from which a last tile that is too tall wastes nothing to speak of
_SLICE = 384
FEW_ROWS = 12  # up to which widening a panel first would cost more than it saves
_ENOUGH_TASKS = 16
_NEAR_BYTES = 1024  # that a few rows fetch ahead
_UNPACKING_REGISTERS = 4  # for the words, the mask and the zero point


@dataclass(frozen=True)
class Tiling:
    """A tile has `vectors`, and the last of the `heights` in rows, but for a matrix's last tile."""

    name: str
    instruction: Instruction
    heights: tuple[int, ...]
    vectors: int
    block_rows: int = _BLOCK_ROWS
    least_tasks: int = _ENOUGH_TASKS
    stages_panel: bool = False  # whether each slice is first copied, and widened
    fetches_results: bool = False


def tiling_for(
    product: Product, target: Target, reserved: int = 0, instruction: Instruction | None = None
) -> Tiling:
    """The tile that fills the registers best, and wastes least of the last panel."""
    instruction = instruction or known(target.instruction_for(product.term.word))
    parts = LANES // target.register_lanes
    room = (target.registers - instruction.spare_registers - reserved) // parts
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

    most = 1 if product.is_depthwise else min(_MOST_VECTORS, room // 2)
    vectors = max(range(1, most + 1), key=worth)
    rows = height(vectors)
    if total and total <= _NARROW_VECTORS and not product.is_depthwise:
        # One tile takes the whole width, and leaves out the registers that hold only padding.
        used = math.ceil(int(volume(product.wide)) / target.register_lanes)
        if used < total * parts:
            free = target.registers - instruction.spare_registers - reserved
            vectors, rows = total, min(free // used - 1, _MOST_TILE_ROWS)
    heights = (*range(2, rows, 2), rows)
    return Tiling("product", instruction, heights, vectors, stages_panel=not product.is_in_panels)


def _is_small(product: Product) -> bool:
    """Whether the whole right factor stays near at hand, so that the results are what moves."""
    return volume((*product.wide, *product.nest.columns)).hi <= _SMALL_WEIGHTS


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


def _sliced(domain: Domain, nest: Nest) -> tuple[list[Axis], list[Axis]]:
    """The leaves of the depth: those that number the slices, and those within one."""
    *outer, cut = (domain.merge(domain.axes(run), "depth") for run in runs(nest, nest.columns))
    inner, room = list[Axis](), _SLICE
    while outer and cut.extent.hi <= room:
        inner, room, cut = [cut, *inner], room // cut.extent.hi, outer.pop()
    size = int(_evenly(cut.extent, room)) if cut.extent.is_const else room
    if not inner:
        size = math.ceil(size / LANES) * LANES
    slices, step = domain.split(cut, min(size, cut.extent.hi), "slice step")
    return [*outer, slices], [step, *inner]


def _tall(domain: Domain, product: Product) -> Axis:
    """The rows whose left factors differ."""
    distinct = domain.axes(product.tall)
    if (repeat := product.repeat) is not None:
        distinct[-1], copies = domain.split(distinct[-1], repeat[1], "distinct copy")
        domain.bind(Binding.REPEAT, copies)
    return domain.merge(distinct, "tall")


def tiled(product: Product, tiling: Tiling) -> Schedule:
    nest = product.nest
    domain = Domain((*nest.rows, nest.piece), nest.columns)
    (pieces,) = domain.axes([nest.piece])
    wide = domain.merge(domain.axes(product.wide), "wide")
    panels, columns = domain.split(wide, tiling.vectors * LANES, "panel column")
    tiles, rows = domain.split(_tall(domain, product), tiling.heights[-1], "tiles row")
    block_tiles = _block_tiles(tiles.extent, panels.extent * volume(product.batch), tiling)
    blocks, tile = domain.split(tiles, block_tiles, "block tile")
    slices, steps = _sliced(domain, nest)
    # With a single slice, each tile's epilogue follows at once and hides behind the next tile.
    is_single = all(axis.extent is sc.ONE for axis in (*slices, pieces))
    passes = (tile, *slices, pieces) if is_single else (*slices, pieces, tile)
    domain.reorder(blocks, panels, *passes, *steps, rows, columns)
    domain.bind(Binding.GRID, *domain.axes(product.batch), blocks, panels)

    along_depth = domain.clone()
    vectors, lane = domain.split(columns, LANES, "vector lane")
    domain.bind(Binding.VECTOR, lane)
    across = domain.clone()

    scaled = () if product.term.scale is None else domain.express(product.term.scale).free
    depth = tuple(itertools.takewhile(lambda axis: axis.index not in scaled, steps[::-1]))[::-1]
    ahead = []
    if product.is_in_panels and volume(nest.columns).is_const and not _is_small(product):
        ahead = _ahead(product, tiling, domain, tile, steps, (vectors, lane))
    if tiling.block_rows > FEW_ROWS and not tiling.instruction.block:
        depth, ahead = _in_rounds(domain, depth, ahead)
    if is_single and tiling.fetches_results:
        ahead += _results_ahead(product, domain, rows, vectors, lane)

    schedule = Schedule(tiling.name, nest, domain)
    if tiling.stages_panel:
        layout, loops = Layout((*steps, columns)), across
        if _is_turned(product, steps):
            along_depth.reorder(*steps)
            along_depth.bind(Binding.VECTOR, along_depth.split(steps[0], LANES, "vector lane")[1])
            layout, loops = replace(layout, order=Order.TURNED), along_depth
        if product.terms is not sc.ZERO:  # side by side, they share their work
            (terms,) = across.axes([product.terms])
            across.reorder(terms, lane)
            across.bind(Binding.UNROLLED, terms)
        at = None if is_single else pieces
        schedule.stage(product.term.right, "panel", at, Memory.SHARED, layout, loops)
    width = min(wide.extent.hi, tiling.vectors * LANES)
    tensorized = Tensorized(tiling.instruction, depth, rows, vectors, tiling.heights, ahead, width)
    schedule.tensorize(tensorized)
    return schedule


def _results_ahead(product: Product, domain: Domain, rows: Axis, *across: Axis) -> list[Expr]:
    """The lines that a tile's epilogue reads and writes, too far apart for the CPU to guess."""
    (vectors, lane), everywhere = across, {*product.wide, *product.tall}
    loads = (each.args for each in product.nest.expressions() if each.op == "load")
    rare = {buffer for buffer, _, guard in loads if guard.op == "load"}
    hints = []
    for access in product.nest.accesses:
        if access.buffer in rare or not everywhere <= access.offset.free:
            continue
        offset = sc.substitute(domain.express(access.offset), {lane.index: sc.ZERO})
        if sc.coefficient_of(offset, rows.index) is not None:
            for place in itertools.product(range(int(rows.extent)), range(int(vectors.extent))):
                at = dict(zip((rows.index, vectors.index), map(sc.const, place), strict=True))
                at.pop(sc.ZERO, None)
                hints.append(load(access.buffer, sc.substitute(offset, at)))
    return hints


def _in_rounds(
    domain: Domain, depth: tuple[Axis, ...], ahead: Sequence[Expr]
) -> tuple[tuple[Axis, ...], list[Expr]]:
    """Rounds of a few unrolled steps, with one hint to each, if every slice has whole ones."""
    place = len(depth) - 1 - (len(depth) > 1 and depth[-1].extent.hi == UNROLLED_STEPS // 2)
    step, size = depth[place], UNROLLED_STEPS // (len(depth) - place)
    if step.extent % size is not sc.ZERO or step.extent.hi <= UNROLLED_STEPS:
        return depth, list(ahead)
    trial = domain.clone()
    if trial.split(step, size)[1].index in trial.bounds(reduction=True).free:
        return depth, list(ahead)
    rounds, turn = domain.split(step, size, "round turn")
    once = [sc.substitute(hint, {step.index: rounds.index * size}) for hint in ahead]
    return (*depth[:place], rounds, turn, *depth[place + 1 :]), once


def _is_turned(product: Product, steps: Sequence[Axis]) -> bool:
    """Whether the right factor is best read in vectors along the depth."""
    weight, (depth, *others) = product.weight, product.nest.columns
    is_along_depth = weight is not None and sc.coefficient_of(weight.offset, depth) is sc.ONE
    return is_along_depth and not others and steps[0].extent % LANES is sc.ZERO


def _ahead(
    product: Product,
    tiling: Tiling,
    domain: Domain,
    tile: Axis,
    steps: Sequence[Axis],
    across: Sequence[Axis],
) -> list[Expr]:
    """What each step asks the cache for.

    A few rows fetch a little way down each vector's stream. Many rows fetch the next slice, each
    tile a share of it, at a pace that memory can keep.
    """
    buffer, offset, _ = known(product.weight).args
    stream = volume(product.steps) * LANES  # from one vector of the panel to the next
    position = domain.express(linear(product.steps, extents(product.steps)))
    corner = dict.fromkeys((axis.index for axis in across), sc.ZERO)
    panel = sc.substitute(domain.express(offset), corner) - position * LANES
    if tiling.block_rows <= FEW_ROWS:
        near = panel + position * LANES + _NEAR_BYTES // buffer.dtype.size
        return [load(buffer, near + stream * vector) for vector in range(tiling.vectors)]
    next_panel = panel + stream * tiling.vectors
    start = sc.substitute(position, dict.fromkeys((axis.index for axis in steps), sc.ZERO))
    length = volume(axis.index for axis in steps if axis.index in position.free)
    sharing = sc.named("sharing", sc.maximum(tile.extent // tiling.vectors, 1))
    pace = sc.named("pace", sc.ceil_div(LANES, sharing))
    following = (start + length) * LANES
    onward = sc.where(following < stream, panel + following, next_panel)
    vector = sc.minimum(tile.index // sharing, tiling.vectors - 1)
    share = tile.index % sharing * length + position - start
    return [load(buffer, onward + stream * vector + share * pace)]


def _least_rows(product: Product) -> int:
    """Unless there are none. An image of unknown size is taken to be large."""
    sizes = extents(product.tall)
    has_taps = len(product.nest.columns) > 1 and product.term.word is Word.FLOAT
    if has_taps and not volume(product.tall[1:]).is_const:
        return _MANY_ROWS
    return math.prod(size.lo for size in sizes if size.is_const)


def _one_row(product: Product, target: Target, tiling: Tiling, reserved: int) -> Tiling:
    held = (target.registers - 2 * reserved) * target.register_lanes // LANES
    vectors = min(sc.ceil_div(volume(product.wide), LANES).hi, _MOST_VECTORS, held // 2)
    return replace(tiling, name="product of one row", heights=(1,), vectors=vectors, block_rows=1)


def suits(product: Product, instruction: Instruction) -> bool:
    """A block's rows must be evenly spaced, and each must have its steps in one run of memory."""
    if instruction.block is None:
        return True
    term, nest = product.term, product.nest
    if term.left.op != "load" or product.repeat is not None or term.live.free & {*nest.columns}:
        return False
    depth = tuple(a for a in nest.columns if term.scale is None or a not in term.scale.free)
    offset, steps = term.left.offset, linear(depth, extents(depth))
    stride = sc.coefficient_of(offset, product.tall[-1]) if product.tall else None
    if stride is None or volume(depth) % instruction.block.steps is not sc.ZERO:
        return False
    rest = offset - steps - stride * linear(product.tall, extents(product.tall))
    return rest.free.isdisjoint((*depth, *product.tall))


def by(instruction: Instruction, product: Product, target: Target) -> Schedule:
    """For many rows, by an instruction that takes only some products."""
    tiling = tiling_for(product, target, instruction=instruction)
    if block := instruction.block:
        tiling = replace(
            tiling, heights=(block.rows,), vectors=block.vectors, block_rows=_BLOCK_ROWS_OF_BLOCKS
        )
    stages_panel = not product.is_in_panels or product.term.right is not product.weight
    return tiled(
        product, replace(tiling, name=f"product by {instruction.name}", stages_panel=stages_panel)
    )


def choose(product: Product, target: Target, usual: bool) -> Choice:
    """All the variants sum in one order, so a row's result does not depend on those beside it."""
    choice, rows, tiling = Choice(), volume(product.tall), tiling_for(product, target)
    schedule, least = partial(tiled, product), _least_rows(product) if usual else _MANY_ROWS
    reserved = _UNPACKING_REGISTERS * (product.term.right.op == "field_of")
    is_widened = product.is_in_panels and product.term.right is not product.weight
    if least == 1 and product.repeat is None and not product.is_depthwise:
        choice.offer(rows <= 1, partial(schedule, _one_row(product, target, tiling, reserved)))
    if least <= FEW_ROWS and is_widened:
        few = replace(tiling_for(product, target, reserved), name="product of a few rows")
        choice.offer(rows <= FEW_ROWS, partial(schedule, replace(few, block_rows=FEW_ROWS)))
    tiling = replace(tiling, stages_panel=tiling.stages_panel or is_widened, fetches_results=usual)
    if _is_small(product) and not tiling.stages_panel:
        tiling = replace(tiling, block_rows=_SMALL_BLOCK_ROWS)
    if least >= _MANY_ROWS:
        tiling = replace(tiling, heights=tiling.heights[-1:])
    return choice.otherwise(partial(schedule, tiling))
