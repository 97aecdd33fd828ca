"""The forms of quantised products, and where a model's result hangs on the last bit."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, field

import numpy as np

from graphopt.ir.composites import FILTERS
from graphopt.ir.dtypes import FLOAT32, INT8, UINT8
from graphopt.ir.node import Node, Value
from graphopt.ir.packing import PANEL
from graphopt.ir.tensor import Array, Tensor

_DYNAMIC = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"})
BYTE_ROWS = 4  # the accuracy_level at which a MatMulNBits may round its rows to bytes
BYTE_CODES = 128  # a kernel does so if the weight's codes are below this
BLOCKWISE = "com.microsoft::MatMulNBits"
_BLOCK_ATTRIBUTES = ("K", "N", "bits", "block_size")
_KNOWN_ATTRIBUTES = {*_BLOCK_ATTRIBUTES, "accuracy_level"}
QUANTISE, DEQUANTISE = CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
GROUP = 32  # elements along the depth, which a kernel takes together


@dataclass(frozen=True)
class Blocks:
    """A matrix in which each `size` elements of a column share a scale."""

    depth: int
    width: int
    bits: int
    size: int

    @property
    def count(self) -> int:
        return math.ceil(self.depth / self.size)

    @property
    def zero_bytes(self) -> int:
        """Of a column."""
        return math.ceil(self.count * self.bits / 8)

    def group(self, elements: int) -> int:
        """How much of the depth is packed together, into words of that many elements."""
        return min(self.size, PANEL * elements)

    @property
    def attributes(self) -> dict[str, int]:
        return dict(zip(_BLOCK_ATTRIBUTES, astuple(self), strict=True))

    @staticmethod
    def of(node: Node) -> Blocks | None:
        """Of a MatMulNBits, if it has a form that kernels take."""
        given = [node.attribute(name, 4 * (name == "bits")) for name in _BLOCK_ATTRIBUTES]
        if not all(isinstance(number, int) and number > 0 for number in given):
            return None
        blocks = Blocks(*given)
        if blocks.bits not in (4, 8) or blocks.size not in (32, 64, 128, 256):
            return None
        if node.operand(4).present or not node.attributes.keys() <= _KNOWN_ATTRIBUTES:
            return None
        weight_bytes = blocks.count * blocks.size * blocks.bits // 8
        for slot, size in ((1, weight_bytes), (2, blocks.count), (3, blocks.zero_bytes)):
            if (value := node.operand(slot)).present or slot < 3:
                fits = math.prod(value.type.static_shape or (0,)) == size * blocks.width
                if not fits or (value.dtype is UINT8) == (slot == 2):
                    return None
        return blocks


@dataclass(frozen=True)
class NarrowProducts:
    """The float32 weights whose products may round their rows, as `--precision` has decided.

    Each of the `filters` is made of codes, scales and zero points, which a kernel takes instead.
    """

    bfloat16: Collection[Value] = ()
    filters: Mapping[Value, Sequence[Value]] = field(default_factory=dict)


def filters_of(codes: Tensor, scales: Tensor, zeros: Tensor, shape: Sequence[int]) -> Tensor:
    """A Conv's weight, from blocks that go along its channels."""

    def weight() -> Array:
        width, depth, *taps = shape
        values = (codes.array().astype(np.float32) - zeros.array()) * scales.array()
        return np.ascontiguousarray(np.moveaxis(values.reshape(width, *taps, depth), -1, 1))

    return Tensor(FLOAT32, tuple(shape), weight)


def _is_of_bytes(value: Value, axis: int | None = None) -> bool:
    """Whether it is dequantised from bytes by one scale, or else by one for each along `axis`."""
    node = value.node
    if node.kind != DEQUANTISE or node.attribute("block_size"):
        return False
    if node.operand(0).dtype not in (INT8, UINT8) or value.dtype is not FLOAT32:
        return False
    sizes = node.operand(1).type.static_shape
    return sizes in ((), (1,)) or (sizes is not None and node.attribute("axis", 1) % 2 == axis)


def multiplies_bytes(node: Node) -> bool:
    """Whether it is a product of dequantised operands, whose scales can wait for the sums."""
    if node.kind not in ("Gemm", "MatMul") or node.attribute("transA"):
        return False
    rows, weight = node.operands[:2]
    columns = 0 if node.attribute("transB") else 1
    return weight.type.rank == 2 and _is_of_bytes(rows) and _is_of_bytes(weight, columns)


def _quantises_dynamically(node: Node) -> bool:
    if node.op.name == "MatMulNBits":
        return bool(node.attribute("accuracy_level") == BYTE_ROWS)
    inner = (inner for body in node.bodies.values() for inner in body.nodes)
    return (
        node.op.name in _DYNAMIC or node.kind == FILTERS or any(map(_quantises_dynamically, inner))
    )


def quantises(node: Node) -> bool:
    """Whether it rounds a computed value to a few bits; com.microsoft's forms count too."""
    return node.op.name == QUANTISE or _quantises_dynamically(node)
