"""Rounding a weight to fewer bits, and rows as the kernels round them."""

from __future__ import annotations

import numpy as np

from graphopt.ir.dtypes import BFLOAT16, FLOAT32, DType
from graphopt.ir.making import Maker
from graphopt.ir.node import Value, constant
from graphopt.ir.quantisation import GROUP, Blocks
from graphopt.ir.tensor import Array

_BLOCK_SIZES = {8: (128, 64, GROUP), 4: (GROUP,)}
_MOST_PADDING = 1 / 32  # of a column
# Where a block's largest weight falls, among the 4-bit steps. Past 8, it is clipped.
_INT4_REACHES = (7.0, 7.6, 8.2, 8.8)
_LEAST_ROW = 0.1  # of the median; an emptier row is probably unused
_UNEVEN = 1.05  # about the factor by which even rows would cut the squared error
_BAND_ELEMENTS = 1 << 16  # that are worked on together, in the cache


def blocks_for(depth: int, width: int, bits: int) -> Blocks:
    fitting = (size for size in _BLOCK_SIZES[bits] if -depth % size <= depth * _MOST_PADDING)
    return Blocks(depth, width, bits, next(fitting, GROUP))


def rounded(values: Array, dtype: DType) -> Array:
    """To the numbers that the type holds, but in their own type."""
    return values.astype(dtype.numpy).astype(values.dtype)


def row_sizes(columns: Array) -> Array | None:
    """For [width, depth]: how large each row is beside the largest, if the rows differ much.

    Training gives small weights to large activations. In a block with large weights, they would
    lose most of their digits.
    """
    sizes = np.sqrt(np.einsum("ij,ij->j", columns, columns, dtype=np.float64))
    sizes += np.median(sizes) * _LEAST_ROW
    if not sizes.all() or np.mean(sizes**2) * np.mean(sizes**-2) < _UNEVEN:
        return None
    return np.asarray(sizes / sizes.max(), np.float32)


def _steps(blocks: Array, scales: Array) -> Array:
    inverse = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-37)
    return np.asarray(np.rint(blocks * inverse))


def _int4_scales(blocks: Array) -> Array:
    """The best of a few, each refitted by least squares. The largest weight gets the sign of -8."""
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
    best, most = np.zeros_like(extreme), np.zeros_like(extreme)
    for reach in _INT4_REACHES:
        steps = np.clip(_steps(blocks, extreme / -reach), -8, 7)
        along, squares = (np.einsum("ij,ij->i", steps, x)[:, None] for x in (blocks, steps))
        scale = along / np.maximum(squares, 1)
        explained = scale * along
        best, most = np.where(explained > most, scale, best), np.maximum(explained, most)
    return best


def _with_zero_points(blocks: Array, largest: int) -> tuple[Array, Array]:
    """The scales and zero points that spread each block over the codes from 0 to `largest`."""
    low, high = blocks.min(1, keepdims=True, initial=0), blocks.max(1, keepdims=True, initial=0)
    # With four bits to a scale, float16 holds each weight, where that is stored whole.
    fractions, exponents = np.frexp((high - low) / largest)
    scales = np.ldexp(np.ceil(fractions * 16) / 16, exponents)
    return scales, np.clip(_steps(-low, scales), 0, largest)


def quantised(columns: Array, blocks: Blocks, bits: int) -> tuple[Array, Array, Array | None]:
    """The bytes, scales and zero points of a MatMulNBits, from [width, depth].

    The scales fit in 16 bits. Codes of fewer `bits` than the blocks hold need the zero points.
    """
    padded = np.pad(columns, [(0, 0), (0, -blocks.depth % blocks.size)]).reshape(-1, blocks.size)
    codes, scales = np.empty(padded.shape, np.uint8), np.empty((len(padded), 1), columns.dtype)
    zeros, largest = np.full(scales.shape, 1 << bits - 1, np.uint8), (1 << bits) - 1
    band = _BAND_ELEMENTS // blocks.size
    for rows in (slice(start, start + band) for start in range(0, len(padded), band)):
        values = padded[rows].astype(np.float32)
        if bits < blocks.bits:
            scales[rows], zeros[rows] = _with_zero_points(values, largest)
        elif bits == 4:
            scales[rows] = rounded(_int4_scales(values), BFLOAT16)
        else:
            scales[rows] = rounded(np.abs(values).max(1, keepdims=True) / 126.75, BFLOAT16)
        steps = _steps(values, scales[rows].astype(np.float32))
        codes[rows] = np.clip(steps + zeros[rows], 0, largest)
    if bits == 4:
        codes = np.asarray(codes[:, ::2] | codes[:, 1::2] << 4, np.uint8)
    by_block = blocks.width, blocks.count
    own_zeros = zeros.reshape(by_block) if bits < blocks.bits else None
    return codes.reshape(*by_block, -1), scales.reshape(by_block), own_zeros


def quantised_filters(weight: Array) -> list[Array]:
    """A Conv's codes, scales and zero points. Each tap has its own blocks of the channels."""
    width, channels = weight.shape[:2]
    size = next(size for size in _BLOCK_SIZES[8] if channels % size == 0)
    columns = np.moveaxis(weight, 1, -1).reshape(width, -1)
    codes, *by_block = quantised(columns, Blocks(columns.shape[1], width, 8, size), 7)
    return [codes, *(np.reshape(each, (width, -1, 1)) for each in by_block if each is not None)]


def in_bytes(rows: Value, depth: int, block_size: int, make: Maker) -> Value:
    """Each block of a row is rounded to 127ths of its largest element."""
    padded, padding = make.reshape(make.cast(rows, FLOAT32), -1, depth), -depth % block_size
    if padding:
        zeros = make("Mul", make.peak(padded, [1]), constant(np.zeros(padding, np.float32)))
        padded = make("Concat", padded, zeros, axis=1)
    blocks = make.reshape(padded, -1, block_size)
    steps = make("Add", make("Div", make.peak(blocks, [1]), 127), 1e-35)
    nearest = make("Mul", make("Floor", make("Add", make("Div", blocks, steps), 0.5)), steps)
    if padding:
        by_row = make.reshape(nearest, -1, depth + padding)
        nearest = make("Gather", by_row, make.integers(range(depth)), axis=1)
    return make.cast(make("Reshape", nearest, make("Shape", rows)), rows.dtype)
