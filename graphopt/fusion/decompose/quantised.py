"""Products by weights of 8 or 4 bits, as dot products of pairs of 16-bit integers.

The depth goes in groups of 32, and each element of a group's first half is paired with the one 16
further on. Both halves are then whole vectors, and a pair of weights is one shift and one mask.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.pointwise import converted
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Formula,
    Index,
    Program,
    Refusal,
    load,
)
from graphopt.fusion.decompose.registry import CPU_DECOMPOSITIONS, Site
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from graphopt.ir.quantisation import BLOCKWISE, DEQUANTISE, GROUP, QUANTISE, Blocks
from graphopt.ir.scalar import Expr

rule = CPU_DECOMPOSITIONS.on
_HALF = GROUP // 2
_LARGEST = 32767  # times 255, times a block of 256, still fits an int32
_TINY = 1e-33  # `_LARGEST` over it is finite
_BOTH_HALVES = 0x10001
_SIGN_BITS = -0x7F7F7F80  # of four bytes


def _word(program: Program, byte: Callable[[int, int], Expr]) -> Expr:
    """Four bytes in one load: for each half of a group, a byte and the next."""
    first, *others = (byte(half, later) for half in (0, 1) for later in (0, 1))
    if first.op != "load" or first.args[1] % 4 is not sc.ZERO:
        raise Refusal("its weight is not packed")
    buffer, offset, guard = first.args
    if others != [load(buffer, offset + later, guard) for later in (1, 2, 3)]:
        raise Refusal("its weight is not packed")
    words = Buffer(sc.symbol(f"{buffer.name}_words", INT32), program.sizes[buffer] // 4)
    return load(program.words.setdefault(buffer, words).symbol, offset // 4, guard)


def _pair_in(word: Expr, field: Expr, bits: int, zero: Expr) -> Expr:
    mask = sc.const(((1 << bits) - 1) * _BOTH_HALVES, INT32)
    return sc.call("pair_in", word, field * bits, mask, zero * _BOTH_HALVES)


def _halves(rows: Formula, blocks: Expr, groups: int) -> tuple[Formula, Formula]:
    """Of each group of [..., depth], as [..., blocks, groups, 16]. Zeros fill the last block."""

    def half(start: int) -> Formula:
        def element(index: Index, guard: Expr) -> Expr:
            *row, block, group, place = index
            at = (block * groups + group) * GROUP + place + start
            within = at < rows.shape[-1]
            return sc.where(within, sc.cast(rows.at((*row, at), guard & within), FLOAT32), 0)

        shape = (*rows.shape[:-1], blocks, sc.const(groups), sc.const(_HALF))
        return Formula(rows.program, FLOAT32, shape, element)

    return half(0), half(_HALF)


def _quantised(rows: Formula, blocks: Blocks) -> tuple[Formula, Formula]:
    """The pairs, and each block's scale. An element errs by 2^-16 of its block's largest."""
    program, rank = rows.program, len(rows.shape)
    low, high = _halves(rows, sc.const(blocks.count), blocks.size // GROUP)
    sizes = program.pointwise(
        lambda a, b: sc.maximum(*(sc.call("abs", x) for x in (a, b))), low, high
    )
    peaks = sizes.reduce(reducers.MAX, [rank, rank + 1]).map(lambda peak: sc.maximum(peak, _TINY))

    def paired(a: Expr, b: Expr, peak: Expr) -> Expr:
        return sc.call("pair_of", a * (_LARGEST / peak), b * (_LARGEST / peak))

    pairs = program.pointwise(paired, low, high, peaks, dtype=INT32).stored("pairs")
    return pairs, peaks.map(lambda peak: peak / _LARGEST).stored("scales")


@rule(BLOCKWISE)
def _blockwise(site: Site) -> Formula:
    if (blocks := Blocks.of(site.node)) is None or site[0].dtype.computed_as is not FLOAT32:
        raise Refusal("kernels take 4 or 8 bits, in blocks of 32 to 256 with integer zero points")
    program, bits, width = site.program, blocks.bits, sc.const(blocks.width)
    program.require(sc.eq(site[0].shape[-1], blocks.depth), "the matrices of a product do not fit")
    pairs, row_scales = _quantised(site[0], blocks)
    count, groups, fields = sc.const(blocks.count), blocks.size // GROUP, _HALF // bits
    weight = site[1].view((width, count, *map(sc.const, (groups, 2, bits, 2))))
    scales = site[2].view((width, count))
    zeros = (given := site.optional(3)) and given.view((width, sc.const(blocks.zero_bytes)))

    def zero_of(column: Expr, block: Expr, guard: Expr) -> Expr:
        if zeros is None:
            return sc.const(1 << bits - 1, INT32)
        byte = sc.cast(zeros.at((column, block * bits // 8), guard), INT32)
        shifted = sc.call("shift_right", byte, sc.cast(block * bits % 8, INT32))
        return byte if bits == 8 else sc.call("bit_and", shifted, sc.const(15, INT32))

    def term(index: Index, guard: Expr) -> Expr:
        *row, column, block, group, step, field = index
        word = _word(
            program,
            lambda h, b: weight.at((column, block, group, sc.const(h), step, sc.const(b)), guard),
        )
        left = pairs.at((*row, block, group, step * fields + field), guard)
        right = _pair_in(word, field, bits, zero_of(column, block, guard))
        row_scale = row_scales.at((*row, block, sc.ZERO, sc.ZERO), guard)
        scale = row_scale * scales.at((column, block), guard)
        return sc.cast(sc.call("pair_product", left, right), FLOAT32) * scale

    depth, rank = (count, *map(sc.const, (groups, bits, fields))), len(site.shape)
    terms = Formula(program, site[0].dtype, (*site.shape, *depth), term)
    result = terms.reduce(reducers.MMA, range(rank, rank + len(depth))).view(site.shape)
    return result if (bias := site.optional(5)) is None else program.pointwise(sc.add, result, bias)


def _exact_product(
    rows: Formula, weight: Formula, row_zero: Formula | None, zeros: Formula | None
) -> Formula:
    """Of bytes. It is exact, since one less its zero point fits 16 bits."""
    program = rows.program
    if len(weight.shape) != 2 or weight.shape[0] % GROUP is not sc.ZERO:
        raise Refusal(f"its weight is not a matrix whose depth {GROUP} divides")
    if row_zero is not None and sc.product(row_zero.shape) is not sc.ONE:
        raise Refusal("each row has a zero point of its own")
    depth, width = weight.shape
    program.require(sc.eq(rows.shape[-1], depth), "the matrices of a product do not fit")

    def paired(a: Expr, b: Expr) -> Expr:
        zero = 0 if row_zero is None else sc.cast(row_zero.view(()).at((), sc.TRUE), FLOAT32)
        return sc.call("pair_of", a - zero, b - zero)

    halves = _halves(rows, depth // GROUP, 1)
    pairs = program.pointwise(paired, *halves, dtype=INT32).stored("pairs")

    def term(index: Index, guard: Expr) -> Expr:
        *row, column, group, step, field = index
        start = group * GROUP + step * 2
        word = _word(program, lambda h, b: weight.at((start + h * _HALF + b, column), guard))
        zero = sc.const(0, INT32)
        if zeros is not None:
            zero = sc.cast(zeros.broadcast((width,)).at((column,), guard), INT32)
        if weight.dtype is INT8:  # 128 more makes it unsigned
            word, zero = sc.call("bit_xor", word, sc.const(_SIGN_BITS, INT32)), zero + 128
        left = pairs.at((*row, group, sc.ZERO, step * 2 + field), guard)
        return sc.call("pair_product", left, _pair_in(word, field, 8, zero))

    steps, shape = (depth // GROUP, sc.const(8), sc.const(2)), (*rows.shape[:-1], width)
    terms = Formula(program, INT32, (*shape, *steps), term)
    return terms.reduce(reducers.MMA, range(len(shape), len(terms.shape))).view(shape)


@rule("MatMulInteger")
def _integer_product(site: Site) -> Formula:
    return _exact_product(site[0], site[1], site.optional(2), site.optional(3))


def product_of_bytes(site: Site, oriented: Callable[[Formula], Formula]) -> Formula:
    """Of two dequantised operands, by the integers behind them."""
    rows, weight = (replace(site, node=value.node) for value in site.node.operands[:2])
    sums = _exact_product(rows[0], oriented(weight[0]), rows.optional(2), weight.optional(2))

    def scaled(total: Expr, row_scale: Expr, column_scale: Expr) -> Expr:
        return sc.cast(total, FLOAT32) * (row_scale * column_scale)

    return site.program.pointwise(scaled, sums, rows[1].view(()), weight[1], dtype=FLOAT32)


def _scale_and_zero(site: Site, integers: DType) -> list[Formula]:
    """Of a QuantizeLinear or its inverse, as floats that broadcast to the first operand."""
    node, rank = site.node, len(site[0].shape)
    types = {node.operand(0).dtype, node.operand(1).dtype, node.out.dtype}
    if types != {FLOAT32, integers} or node.attribute("block_size") or node.attribute("precision"):
        raise Refusal("kernels convert between float32 and integers, by tensor or by axis")
    scale, zero = site[1], site.optional(2) or site.program.full(FLOAT32, (), sc.const(0, FLOAT32))

    def along_axis(numbers: Formula) -> Formula:
        floats, count = converted(numbers, FLOAT32), sc.product(numbers.shape)
        if count is sc.ONE:
            return floats.view(())
        return floats.view((count, *[sc.ONE] * (~node.attribute("axis", 1) % max(rank, 1))))

    return [along_axis(scale), along_axis(zero)]


@rule(QUANTISE)
def _quantise(site: Site) -> Formula:
    if (dtype := site.node.out.dtype) not in (INT8, UINT8):
        raise Refusal("kernels quantise to bytes only")

    def quantised(x: Expr, scale: Expr, zero: Expr) -> Expr:
        low, high = dtype.limits
        steps = sc.call("round", x / scale) + zero
        # A NaN becomes the lowest, as in onnxruntime.
        return sc.cast(sc.where(steps > low, sc.where(steps < high, steps, high), low), dtype)

    return site.program.pointwise(quantised, site[0], *_scale_and_zero(site, dtype), dtype=dtype)


@rule(DEQUANTISE)
def _dequantise(site: Site) -> Formula:
    if (dtype := site[0].dtype) not in (INT8, UINT8):
        raise Refusal("kernels dequantise bytes only")
    operands = converted(site[0], FLOAT32), *_scale_and_zero(site, dtype)
    return site.program.pointwise(lambda x, scale, zero: (x - zero) * scale, *operands)
