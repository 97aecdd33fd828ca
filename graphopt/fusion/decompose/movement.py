"""The operators that move elements, as index maps."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from graphopt.fusion.decompose.primitives import Formula, Index, Program, Refusal, check, linear
from graphopt.fusion.decompose.registry import DECOMPOSITIONS, Site
from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import DType
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape

rule = DECOMPOSITIONS.on
_MAX_PIECES = 8  # a kernel computes each piece of a Concat at every point


def _with(index: Index, axis: int, value: Expr) -> Index:
    return (*index[:axis], value, *index[axis + 1 :])


def table(program: Program, dtype: DType, shape: Shape, items: Shape) -> Formula:
    """A few numbers that the host knows."""

    def element(index: Index, guard: Expr) -> Expr:
        result = sc.cast(items[0], dtype)
        for place, item in enumerate(items[1:], 1):
            result = sc.where(linear(index, shape) < place, result, sc.cast(item, dtype))
        return result

    return Formula(program, dtype, shape, element)


@rule(*ops.VIEWS)
def _view(site: Site) -> Formula:
    if site.node.kind == "Squeeze":
        for axis in ops.int_argument(site.node, "axes", 1) or ():
            site.program.require(sc.eq(site[0].shape[axis], 1), "a squeezed dim is not 1")
    return site[0].view(site.shape)


@rule("Expand")
def _expand(site: Site) -> Formula:
    sizes = known(site.node.operand(1).type.values)
    for size, result in zip(sizes[::-1], site.shape[::-1], strict=False):
        site.program.step(size, result)
    return site[0].broadcast(site.shape)


@rule("Transpose")
def _transpose(site: Site) -> Formula:
    order = ops.permutation(site.node)
    return site[0].moved(site.shape, lambda i: (i[order.index(axis)] for axis in range(len(order))))


@rule("Tile")
def _tile(site: Site) -> Formula:
    return site[0].moved(site.shape, lambda index: map(Expr.__mod__, index, site[0].shape))


@rule("DepthToSpace", "SpaceToDepth")
def _pixel_shuffle(site: Site) -> Formula:
    """Each block of pixels in one image is as many channels of the other."""
    block, spreads = site.node.attribute("blocksize"), site.node.kind == "DepthToSpace"
    deep, wide = (site[0].shape, site.shape) if spreads else (site.shape, site[0].shape)
    fits = sc.eq(deep[1], wide[1] * block**2), *(sc.eq(wide[a], deep[a] * block) for a in (2, 3))
    site.program.require(sc.and_(*fits), "an image is not made of whole blocks")
    is_channel_major = site.node.attribute("mode") == b"CRD"

    def in_deep(index: Index) -> Index:
        number, channel, y, x = index
        place = y % block * block + x % block
        merged = channel * block**2 + place if is_channel_major else place * wide[1] + channel
        return number, merged, y // block, x // block

    def in_wide(index: Index) -> Index:
        number, merged, y, x = index
        place, channel = merged // wide[1], merged % wide[1]
        if is_channel_major:
            place, channel = merged % block**2, merged // block**2
        return number, channel, y * block + place // block, x * block + place % block

    return site[0].moved(site.shape, in_deep if spreads else in_wide)


@rule("Slice")
def _slice(site: Site) -> Formula:
    runs = ops.slice_runs(site.node)
    # A load must depend on an axis that may be empty, or it would be hoisted out of its loop.
    steps = [run.step if run.length.hi > 1 else 1 for run in runs]
    if max(map(abs, steps), default=0) > 1 << 24:
        raise Refusal("a Slice's step is too long for 32-bit indices")
    return site[0].moved(
        site.shape, lambda i: (run.start + i[axis] * steps[axis] for axis, run in enumerate(runs))
    )


@rule("Split")
def _split(site: Site) -> Sequence[Formula]:
    x, axis, sizes = site[0], ops.axis_of(site.node), ops.split_sizes(site.node)
    fits = sc.and_(sc.eq(sc.add_all(sizes), x.shape[axis]), *(size >= 0 for size in sizes))
    if ops.argument(site.node, "split", 1) is None and site.node.op.version < 18:
        fits &= sc.eq(sizes[0], sizes[-1])
    site.program.require(fits, "the pieces of a Split do not make up its input")

    def piece(shape: Shape, start: Expr) -> Formula:
        return x.moved(shape, lambda index: _with(index, axis, index[axis] + start))

    starts = accumulate(sizes, initial=sc.ZERO)
    return [
        piece(known(v.shape), start) for v, start in zip(site.node.outputs, starts, strict=False)
    ]


@rule("Concat")
def _concat(site: Site) -> Formula:
    parts, axis = site.operands, ops.axis_of(site.node)
    if len(parts) > _MAX_PIECES:
        raise Refusal(f"a Concat has more than {_MAX_PIECES} operands")
    for part in parts:
        agree = sc.and_(*map(sc.eq, _with(part.shape, axis, site.shape[axis]), site.shape))
        empty = sc.eq(part.shape[axis], 0)
        site.program.require(agree | empty, "the operands of a Concat differ in shape")
    starts = list(accumulate((part.shape[axis] for part in parts), initial=sc.ZERO))

    def element(index: Index, guard: Expr) -> Expr:
        at, result = index[axis], None
        for part, start, end in zip(parts, starts, starts[1:], strict=False):
            value = part.at(_with(index, axis, at - start), guard & (at >= start) & (at < end))
            result = value if result is None else sc.where(at < start, result, value)
        return known(result)

    return Formula(site.program, parts[0].dtype, site.shape, element)


@rule("Pad")
def _pad(site: Site) -> Formula:
    x, pads, mode = site[0], ops.paddings(site.node), site.node.attribute("mode", b"constant")
    for size, (before, after) in zip(x.shape, pads, strict=True):
        fits = size + before + after >= 0
        if mode != b"constant" and (before, after) != (sc.ZERO, sc.ZERO):
            if min(before.lo, after.lo) < 0:
                raise Refusal("a Pad both crops and repeats")
            fits = size > (sc.maximum(before, after) if mode == b"reflect" else 0)
            fits |= sc.eq(before + after, 0)
        site.program.require(fits, "a Pad reaches past its input")
    zero = site.program.full(x.dtype, (), sc.const(site.node.attribute("value", 0), x.dtype))
    fill = (site.optional(2) or zero).view(())

    def inside(at: Expr, size: Expr) -> Expr:
        if mode == b"reflect":
            return sc.minimum(sc.maximum(at, -at), (size - 1) * 2 - at)
        return sc.clamp(at, 0, size - 1) if mode == b"edge" else at % size

    def element(index: Index, guard: Expr) -> Expr:
        shifted = [
            (i - pad[0], size, pad) for i, size, pad in zip(index, x.shape, pads, strict=True)
        ]
        if mode != b"constant":
            plain = (sc.ZERO, sc.ZERO)
            return x.at(tuple(i if pad == plain else inside(i, n) for i, n, pad in shifted), guard)
        within = sc.and_(*((i >= 0) & (i < size) for i, size, _ in shifted))
        value = x.at(tuple(i for i, _, _ in shifted), guard & within)
        return sc.where(within, value, fill.at((), sc.TRUE))

    return Formula(site.program, x.dtype, site.shape, element)


def _looked_up(site: Site, axis: int, chosen: Expr, index: Index, guard: Expr) -> Expr:
    """The data at `index`, with a tensor's element on one axis. Out of range, nothing is read."""
    size = site[0].shape[axis]
    if chosen.is_const:
        fixed = sc.const(int(chosen))
        valid, unused = (fixed >= -size) & (fixed < size), sc.eq(sc.product(site[1].shape), 0)
        site.program.require(valid | unused, "a Gather index is out of range")
        if unused is not sc.FALSE:  # the load may be hoisted out of a loop that has no trips
            guard &= valid
        return site[0].at(_with(index, axis, fixed + size if fixed.lo < 0 else fixed), guard)
    wide, limit = sc.cast(chosen, dtypes.INT64), sc.cast(size, dtypes.INT64)
    valid = check((wide >= -limit) & (wide < limit), guard)
    return site[0].at(_with(index, axis, sc.wrap_index(wide, size)), guard & valid)


@rule("Gather")
def _gather(site: Site) -> Formula:
    axis = ops.axis_of(site.node)
    end = axis + len(site[1].shape)

    def element(index: Index, guard: Expr) -> Expr:
        chosen = site[1].at(index[axis:end], guard)
        return _looked_up(site, axis, chosen, (*index[:axis], sc.ZERO, *index[end:]), guard)

    return Formula(site.program, site[0].dtype, site.shape, element)


@rule("GatherElements")
def _gather_elements(site: Site) -> Formula:
    axis = ops.axis_of(site.node)
    if len(site.shape) != len(site[0].shape):
        raise Refusal("the indices of a GatherElements differ in rank from its data")
    fits = map(Expr.__le__, _with(site.shape, axis, sc.ZERO), site[0].shape)
    site.program.require(sc.and_(*fits), "the indices of a GatherElements outgrow its data")

    def element(index: Index, guard: Expr) -> Expr:
        return _looked_up(site, axis, site[1].at(index, guard), index, guard)

    return Formula(site.program, site[0].dtype, site.shape, element)


@rule("Range")
def _range(site: Site) -> Formula:
    dtype = site.node.out.dtype
    start, _, delta = (sc.cast(known(v.type.values)[0], dtype) for v in site.node.operands)
    return Formula(
        site.program, dtype, site.shape, lambda i, _: start + sc.cast(i[0], dtype) * delta
    )


@rule("ConstantOfShape")
def _constant_of_shape(site: Site) -> Formula:
    fill, dtype = site.node.attribute("value"), site.node.out.dtype
    number = 0 if fill is None else fill.array().astype(dtype.computed_as.numpy).item()
    return site.program.full(dtype, site.shape, sc.const(number, dtype))


@rule("Trilu")
def _trilu(site: Site) -> Formula:
    x, shift = site[0], site.optional(1)

    def element(index: Index, guard: Expr) -> Expr:
        diagonal = sc.cast(index[-1] - index[-2], dtypes.INT64)
        limit = 0 if shift is None else shift.view(()).at((), sc.TRUE)
        kept = diagonal >= limit if site.node.attribute("upper", 1) else diagonal <= limit
        return sc.where(kept, x.at(index, guard), 0)

    return Formula(site.program, x.dtype, x.shape, element)
