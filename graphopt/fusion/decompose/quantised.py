"""Products by weights of 8 or 4 bits, as dot products of words of integers.

A weight's bytes are packed so that a word of them is one load, and at most a shift and a mask.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.pointwise import converted
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Formula,
    Index,
    Program,
    Refusal,
    linear,
    load,
)
from graphopt.fusion.decompose.registry import CPU_DECOMPOSITIONS, Site
from graphopt.fusion.decompose.words import Word
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from graphopt.ir.quantisation import BLOCKWISE, DEQUANTISE, GROUP, QUANTISE, Blocks
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape, shape_of

rule = CPU_DECOMPOSITIONS.on
_HALF = GROUP // 2
_LARGEST = {Word.PAIR: 32767, Word.QUAD: 127}  # times 255, times a block of 256, fits an int32
_TINY = 1e-33  # either over it is finite
_EACH_ELEMENT = {Word.PAIR: 0x10001, Word.QUAD: 0x1010101}
_SIGN_BITS = -0x7F7F7F80  # of four bytes


def _word(program: Program, byte: Callable[[int], Expr]) -> Expr:
    """Four bytes in one load."""
    first, *others = map(byte, range(4))
    if first.op != "load" or first.offset % 4 is not sc.ZERO:
        raise Refusal("its weight is not packed")
    buffer, offset, guard = first.args
    if others != [load(buffer, offset + later, guard) for later in (1, 2, 3)]:
        raise Refusal("its weight is not packed")
    words = Buffer(sc.symbol(f"{buffer.name}_words", INT32), program.sizes[buffer] // 4)
    return load(program.words.setdefault(buffer, words).symbol, offset // 4, guard)


def _field_of(loaded: Expr, word: Word, field: Expr, bits: int, zero: Expr) -> Expr:
    if bits * word.elements == 32:
        return loaded
    mask = sc.const(((1 << bits) - 1) * _EACH_ELEMENT[word], INT32)
    return sc.call("field_of", loaded, field * bits, mask, zero * _EACH_ELEMENT[word])


def _parts(rows: Formula, blocks: Expr, groups: int, group: int, word: Word) -> list[Formula]:
    """Of each group of [..., depth], as [..., blocks, groups, places]. Zeros end the last block."""
    places = group // word.elements

    def part(start: int) -> Formula:
        def element(index: Index, guard: Expr) -> Expr:
            *row, block, number, place = index
            at = (block * groups + number) * group + place + start
            within = at < rows.shape[-1]
            return sc.where(within, sc.cast(rows.at((*row, at), guard & within), FLOAT32), 0)

        shape = (*rows.shape[:-1], blocks, sc.const(groups), sc.const(places))
        return Formula(rows.program, FLOAT32, shape, element)

    return [part(start) for start in range(0, group, places)]


class _Rows(NamedTuple):
    """Rows as `words`, and for each block its scale, and a word's share of its integers' sum."""

    words: Formula
    scales: Formula
    shares: Formula


def _quantised(rows: Formula, blocks: Blocks, word: Word) -> _Rows:
    """An element errs by half a step, and a block's largest is `_LARGEST` steps."""
    program, axes, largest = rows.program, [len(rows.shape), len(rows.shape) + 1], _LARGEST[word]
    group = blocks.group(word.elements)
    parts = _parts(rows, sc.const(blocks.count), blocks.size // group, group, word)
    sizes = program.pointwise(
        lambda *xs: reduce(sc.maximum, (sc.call("abs", x) for x in xs)), *parts
    )
    peaks = sizes.reduce(reducers.MAX, axes).map(lambda peak: sc.maximum(peak, _TINY))
    steps = [program.pointwise(lambda x, peak: x * (largest / peak), part, peaks) for part in parts]
    packing = partial(sc.call, "pair_of" if word is Word.PAIR else "quad_of")
    words = program.pointwise(packing, *steps, dtype=INT32).stored("words")
    integers = program.pointwise(
        lambda *xs: reduce(sc.add, (sc.call("round", x) for x in xs)), *steps
    )
    shares = integers.reduce(reducers.SUM, axes).map(
        lambda total: total * word.elements / blocks.size
    )
    scales = peaks.map(lambda peak: peak / largest)
    return _Rows(words, scales.stored("scales"), shares.stored("shares"))


class BlockWeight(NamedTuple):
    """Its `codes` are packed for this `word`."""

    blocks: Blocks
    word: Word
    codes: Formula
    scales: Formula
    zeros: Formula | None


@rule(BLOCKWISE)
def _blockwise(site: Site) -> Formula:
    """How the weight is packed says which words it is for."""
    if (blocks := Blocks.of(site.node)) is None or site[0].dtype.computed_as is not FLOAT32:
        raise Refusal("kernels take 4 or 8 bits, in blocks of 32 to 256 with integer zero points")
    site.program.require(
        sc.eq(site[0].shape[-1], blocks.depth), "the matrices of a product do not fit"
    )
    try:
        _words_of(site[1], blocks, Word.QUAD).at((sc.ZERO,) * 4, sc.TRUE)
        word = Word.QUAD
    except Refusal:
        word = Word.PAIR
    weight = BlockWeight(blocks, word, site[1], site[2], site.optional(3))
    result = blockwise_product(site[0], weight, site.shape)
    bias = site.optional(5)
    return result if bias is None else site.program.pointwise(sc.add, result, bias)


def _words_of(codes: Formula, blocks: Blocks, word: Word) -> Formula:
    """As [width, blocks, groups, steps]."""
    group, own_bytes = blocks.group(word.elements), 4 // word.elements
    outer, steps = (blocks.width, blocks.count, blocks.size // group), group * blocks.bits // 32
    weight = codes.view(shape_of((*outer, word.elements, steps, own_bytes)))

    def element(index: Index, guard: Expr) -> Expr:
        def byte(number: int) -> Expr:
            part, later = shape_of(divmod(number, own_bytes))
            return weight.at((*index[:3], part, index[3], later), guard)

        return _word(codes.program, byte)

    return Formula(codes.program, INT32, shape_of((*outer, steps)), element)


def _zero_point(weight: BlockWeight, column: Expr, block: Expr, guard: Expr) -> Expr:
    blocks, bits = weight.blocks, weight.blocks.bits
    if weight.zeros is None:
        return sc.const(1 << bits - 1, INT32)
    zeros = weight.zeros.view(shape_of((blocks.width, blocks.zero_bytes)))
    byte = sc.cast(zeros.at((column, block * bits // 8), guard), INT32)
    shifted = sc.call("shift_right", byte, sc.cast(block * bits % 8, INT32))
    return byte if bits == 8 else sc.call("bit_and", shifted, sc.const(15, INT32))


def blockwise_product(
    left: Formula,
    weight: BlockWeight,
    shape: Shape,
    taps: Shape = (),
    row_under: Callable[[Index, Index], Index] = lambda row, tap: row,
) -> Formula:
    """For a convolution, each of the `taps` meets another row of `left`, with its own blocks.

    A pair has room to take its zero point off. For bytes, that comes off each block's sum.
    """
    blocks, word = weight.blocks, weight.word
    of_row = replace(blocks, depth=blocks.depth // int(sc.product(taps)))
    rows, words = _quantised(left, of_row, word), _words_of(weight.codes, blocks, word)
    scales = weight.scales.view(shape_of((blocks.width, blocks.count)))
    by_block = (*taps, sc.const(of_row.count))
    fields, rank = 32 // word.elements // blocks.bits, len(shape)

    def term(index: Index, guard: Expr) -> Expr:
        (*result, column), (*tap, own, group, step, field) = index[:rank], index[rank:]
        row, block = row_under((*result,), (*tap,)), linear((*tap, own), by_block)
        of_block, zero = (*row, own, sc.ZERO, sc.ZERO), _zero_point(weight, column, block, guard)
        numbers = rows.words.at((*row, own, group, step * fields + field), guard)
        loaded = words.at((column, block, group, step), guard)
        right = _field_of(loaded, word, field, blocks.bits, zero if word is Word.PAIR else zero * 0)
        product = sc.cast(sc.call(word.product, numbers, right), FLOAT32)
        if word is Word.QUAD:
            product -= sc.cast(zero, FLOAT32) * rows.shares.at(of_block, guard)
        return product * (rows.scales.at(of_block, guard) * scales.at((column, block), guard))

    depth = (*by_block, *words.shape[2:], sc.const(fields))
    terms = Formula(left.program, left.dtype, (*shape, *depth), term)
    return terms.reduce(reducers.MMA, range(rank, rank + len(depth))).view(shape)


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

    halves = _parts(rows, depth // GROUP, 1, GROUP, Word.PAIR)
    pairs = program.pointwise(paired, *halves, dtype=INT32).stored("pairs")

    def term(index: Index, guard: Expr) -> Expr:
        *row, column, group, step, field = index
        start = group * GROUP + step * 2
        word = _word(program, lambda n: weight.at((start + n // 2 * _HALF + n % 2, column), guard))
        zero = sc.const(0, INT32)
        if zeros is not None:
            zero = sc.cast(zeros.broadcast((width,)).at((column,), guard), INT32)
        if weight.dtype is INT8:  # 128 more makes it unsigned
            word, zero = sc.call("bit_xor", word, sc.const(_SIGN_BITS, INT32)), zero + 128
        left = pairs.at((*row, group, sc.ZERO, step * 2 + field), guard)
        return sc.call("pair_product", left, _field_of(word, Word.PAIR, field, 8, zero))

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
