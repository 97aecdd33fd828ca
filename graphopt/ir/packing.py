"""Weights as the CPU's kernels read them.

A weight is cut into panels of 16 columns, padded with zeros, and stored in 16 bits if that loses
nothing. One layout serves every instruction set.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.ir.composites import UNPACK, composite
from graphopt.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.operators import known, permutation
from graphopt.ir.tensor import Array, Tensor

PANEL = 16
FIRST_OPSET = 10  # in which Slice takes its bounds as operands
OPSET_WITH_BFLOAT16 = 13
_PROBED_ELEMENTS = 1 << 12


class Arithmetic(enum.Enum):
    """How a kernel may multiply floats by a weight, on a CPU that gains by it."""

    FLOAT32 = "float32"
    SPLIT = "split"  # into bfloat16 terms, which keeps about 17 bits
    BFLOAT16 = "bfloat16"


def stored_weight(value: Value) -> Value:
    """The matrix that an operand is the transpose of, as a tied embedding is; or else itself."""
    is_transpose = value.kind == "Transpose" and value.type.rank == 2
    return value.node.operand(0) if is_transpose and permutation(value.node) == (1, 0) else value


def _is_exact(values: Array, dtype: DType) -> bool:
    bits = values.view(np.uint32)
    if dtype is BFLOAT16:
        return not np.any(bits & 0xFFFF)
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(np.float16).astype(np.float32).view(np.uint32), bits)


def narrowest_type(tensor: Tensor, opset: int) -> DType:
    """Many float32 weights were 16-bit numbers before they were exported."""
    if tensor.dtype is not FLOAT32:
        return tensor.dtype
    candidates = [BFLOAT16, FLOAT16] if opset >= OPSET_WITH_BFLOAT16 else [FLOAT16]
    for chunk in tensor.chunks():
        values = np.frombuffer(chunk, np.float32)
        candidates = [each for each in candidates if _is_exact(values[:_PROBED_ELEMENTS], each)]
        # Checking one type spares checking the other, unless the first fails further on.
        if not candidates or not _is_exact(values, candidates[0]):
            break
    else:
        return candidates[0]
    rest = (each for each in candidates[1:] if _is_exact(tensor.array(), each))
    return next(rest, FLOAT32)


def converted(array: Array, dtype: DType) -> Array:
    """By their bits where bfloat16 takes part, which keeps those of a NaN."""
    if dtype is BFLOAT16 and array.dtype == np.float32:
        return (array.view(np.uint32) >> 16).astype(np.uint16).view(dtype.numpy)
    if dtype is FLOAT32 and array.dtype == BFLOAT16.numpy:
        return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(dtype.numpy, copy=False)


@dataclass(frozen=True)
class Panelling:
    """A weight, seen as `shape`, has its columns along `axis`. It is stored in this `order`.

    There `axis` counts the panels, and a panel's columns come before the last `within` axes.
    """

    shape: tuple[int, ...]
    axis: int
    order: tuple[int, ...]
    within: int = 0

    @staticmethod
    def by_first_axis(shape: Sequence[int]) -> Panelling:
        return Panelling(tuple(shape), 0, tuple(range(len(shape))))

    @property
    def width(self) -> int:
        return self.shape[self.axis]

    @property
    def panels(self) -> int:
        return math.ceil(self.width / PANEL)

    def with_columns(self, *sizes: int) -> tuple[int, ...]:
        return *self.shape[: self.axis], *sizes, *self.shape[self.axis + 1 :]

    @property
    def permutation(self) -> tuple[int, ...]:
        """Of the axes, once the columns are split into panels and lanes."""
        moved = [axis + (axis > self.axis) for axis in self.order]
        moved.insert(len(moved) - self.within, self.axis + 1)
        return tuple(moved)


@dataclass(frozen=True)
class Packed:
    """`panels` is the constant that is stored in the place of `weight`."""

    panels: Value
    weight: Tensor
    panelling: Panelling
    arithmetic: Arithmetic

    @staticmethod
    def of(
        weight: Value, panelling: Panelling, opset: int, arithmetic: Arithmetic = Arithmetic.FLOAT32
    ) -> Packed:
        tensor, split = known(weight.tensor), panelling.with_columns(panelling.panels, PANEL)
        stored = narrowest_type(tensor, opset)

        def panels() -> Array:
            bits = converted(tensor.array(), stored).view(f"u{stored.size}")
            bits, padding = bits.reshape(panelling.shape), [(0, 0)] * len(panelling.shape)
            if panelling.width % PANEL:
                padding[panelling.axis] = (0, -panelling.width % PANEL)
                bits = np.pad(bits, padding)
            cut = bits.reshape(split).transpose(panelling.permutation)
            return np.ascontiguousarray(cut).view(stored.numpy)

        made = Tensor(stored, tuple(split[axis] for axis in panelling.permutation), panels)
        return Packed(constant(made, weight.name), tensor, panelling, arithmetic)

    def unpacking(self, opset: int) -> Node:
        """It gives the weight back. onnxruntime folds it, if it ever meets it."""
        panelling = self.panelling
        attributes: dict[str, Any] = {
            "perm": tuple(np.argsort(panelling.permutation).tolist()),
            "shape": self.weight.shape,
            "arithmetic": self.arithmetic.value,
            "to": self.weight.dtype.code,
        }
        if panelling.width % PANEL:
            padded = panelling.with_columns(panelling.panels * PANEL)
            attributes |= {"padded": padded, "axis": panelling.axis, "width": panelling.width}
        return composite(UNPACK, opset, self.panels, **attributes)
