"""The layout in which each kind of product wants its weights."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from graphopt.fusion.decompose.images import MOST_DOTTED_CHANNELS, uses_winograd
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.decompose.words import Word
from graphopt.ir.dtypes import FLOAT16, FLOAT32
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.packing import PANEL, Panelling
from graphopt.ir.quantisation import (
    BLOCKWISE,
    BYTE_CODES,
    BYTE_ROWS,
    DEQUANTISE,
    GROUP,
    Blocks,
    multiplies_bytes,
)
from graphopt.ir.tensor import Tensor
from graphopt.partition.reasons import Reason

MATRIX_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", BLOCKWISE)
CONVOLUTIONS = ("Conv", "ConvTranspose")
IMAGE_OPERATORS = (*CONVOLUTIONS, "AveragePool", "MaxPool", "Resize")


def has_panels(node: Node) -> bool:
    """Whether its second operand is worth packing, if that is a weight."""
    if node.kind not in CONVOLUTIONS:
        return node.kind in MATRIX_PRODUCTS
    channels = (node.out.shape or ())[1:2]
    return any(size.lo > MOST_DOTTED_CHANNELS for size in channels)


def panelling_of(node: Node, weight: Tensor, is_transposed: bool) -> Panelling:
    """For the second operand, which is the `weight`, dequantised or transposed or neither."""
    if node.kind in ("Gemm", "MatMul"):
        is_depth_last = is_transposed != bool(node.attribute("transB"))
        return (_integers if multiplies_bytes(node) else _matrix)(weight, is_depth_last)
    if is_transposed:
        raise Refusal(Reason.NOT_A_WEIGHT)
    if node.kind in CONVOLUTIONS:
        return _filters(node, weight)
    return _blocks(node, weight) if node.kind == BLOCKWISE else _integers(weight, False)


def _need_floats(weight: Tensor) -> None:
    if weight.dtype not in (FLOAT32, FLOAT16):
        raise Refusal(f"the CPU's kernels have no tile for products of {weight.dtype}")


def _matrix(weight: Tensor, is_depth_last: bool) -> Panelling:
    if len(weight.shape) != 2:
        raise Refusal(Reason.NOT_A_WEIGHT)
    _need_floats(weight)
    return (
        Panelling.by_first_axis(weight.shape)
        if is_depth_last
        else Panelling(weight.shape, 1, (1, 0))
    )


def _filters(node: Node, weight: Tensor) -> Panelling:
    _need_floats(weight)
    shape, groups = weight.shape, node.attribute("group", 1)
    if len(shape) not in (3, 4):
        raise Refusal("kernels convolve in one or two dimensions")
    if node.kind == "Conv":
        if groups not in (1, shape[0] * shape[1]) and shape[0] % (groups * PANEL):
            raise Refusal("its groups do not fill whole panels")
        with suppress(NotKnown):
            if uses_winograd(node) and not np.any(weight.array() % 1):
                raise Refusal("its weights are whole numbers, whose sums may have to be exact")
        return Panelling(shape, 0, (0, *range(2, len(shape)), 1))
    strides = node.attribute("strides") or (1,) * (len(shape) - 2)
    by_phase = [n for taps, s in zip(shape[2:], strides, strict=False) for n in (taps // s, s)]
    if math.prod(by_phase) != math.prod(shape[2:]):
        raise Refusal("the phases of its stride do not have the same number of taps")
    rank = 2 + len(by_phase)
    return Panelling((*shape[:2], *by_phase), 1, (*range(3, rank, 2), 1, *range(2, rank, 2), 0))


def _integers(weight: Tensor, is_depth_last: bool) -> Panelling:
    if len(weight.shape) != 2 or weight.shape[is_depth_last] % GROUP:
        raise Refusal(f"its weight is not a matrix whose depth {GROUP} divides")
    if is_depth_last:
        width, depth = weight.shape
        return Panelling((width, depth // GROUP, 2, 8, 2), 0, (0, 1, 3, 2, 4), within=2)
    depth, width = weight.shape
    return Panelling((depth // GROUP, 2, 8, 2, width), 4, (4, 0, 2, 1, 3), within=2)


def _blocks(node: Node, weight: Tensor) -> Panelling:
    if (blocks := Blocks.of(node)) is None:
        raise Refusal("kernels take 4 or 8 bits, in blocks of 32 to 256 with integer zero points")
    return words_of(blocks, Word.QUAD if _takes_bytes(node, blocks, weight) else Word.PAIR)


def words_of(blocks: Blocks, word: Word) -> Panelling:
    elements = word.elements
    group, own_bytes = blocks.group(elements), 4 // elements
    steps = group * blocks.bits // 32
    shape = (blocks.width, blocks.count * blocks.size // group, elements, steps, own_bytes)
    return Panelling(shape, 0, (0, 1, 3, 2, 4), within=2)


def _takes_bytes(node: Node, blocks: Blocks, weight: Tensor) -> bool:
    is_small = blocks.bits == 4 or weight.array().max() < BYTE_CODES
    return bool(node.attribute("accuracy_level") == BYTE_ROWS and is_small)


def companions(node: Node) -> dict[int, tuple[Value, Panelling]]:
    """The scales and zero points, by slot, which a tile reads in panels as it does the weight."""
    slots = {BLOCKWISE: (2, 3), "MatMulInteger": (3,), DEQUANTISE: (2,)}.get(node.kind, ())
    found = {}
    for slot in (slot for slot in slots if node.operand(slot).present):
        if (tensor := node.operand(slot).tensor) is None:
            raise Refusal("its scales or zero points are not constant")
        sizes = known(node.out.shape)
        width = int(sizes[node.attribute("axis", -1) % len(sizes)])
        if tensor.size % width == 0:
            shape = (width, tensor.size // width)
            found[slot] = node.operand(slot), Panelling.by_first_axis(shape)
    return found
