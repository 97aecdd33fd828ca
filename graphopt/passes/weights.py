"""Folding what follows a convolution or a matrix product into its weights.

These are the only rewrites that change rounding: a scale is applied before the sum, not after.
"""

from __future__ import annotations

import math

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import dims, known, uniform
from graphopt.ir.tensor import Array
from graphopt.ir.types import broadcast_shapes, static
from graphopt.passes.context import Pass
from graphopt.passes.reshape_targets import viewed
from graphopt.passes.rewriter import Replacement, Rewriter, Rules, either_way, need

RULES = Rules()
rule = RULES.on
_LINEAR = ("Conv", "ConvTranspose", "Gemm")
_SMALL_COPY_BYTES = 4096
_MAX_MOVES = 8
_MAX_FACTOR = 2.0**32  # beyond it, as for a mask's -3e38, a weight may leave float's range


def _wide(value: Value) -> Array:
    return known(value.tensor).array().astype(np.float64)


def _scaled(weight: Value, factor: Array, rw: Rewriter, grouped: tuple[int, ...] = ()) -> Value:
    """`weight * factor`, with the weight seen in the shape `grouped`."""
    tensor = known(weight.tensor)
    magnitudes = np.abs(factor[factor != 0])
    need(tensor.dtype.is_float and tensor.size)
    need(((magnitudes > 1 / _MAX_FACTOR) & (magnitudes < _MAX_FACTOR)).all())
    need(rw.uses(weight) == 1 or tensor.nbytes <= _SMALL_COPY_BYTES)
    wide = factor.astype(tensor.dtype.computed_as.numpy)

    def product() -> Array:
        array = tensor.array().reshape(grouped or tensor.shape).astype(wide.dtype, copy=False)
        return np.asarray(array * wide)

    if tensor.dtype is dtypes.FLOAT16:  # its range is narrow enough to matter
        largest = float(np.abs(product()).max(initial=0))
        need(2**-8 <= largest <= tensor.dtype.largest)
    return rw.context.derived(tensor.dtype, tensor.shape, product, weight.name)


def _channels(linear: Node) -> int:
    shape = known(linear.out.shape)
    need(len(shape) == 2 or linear.kind != "Gemm")  # from opset 29, it may have any rank
    return known(shape[1].static)


def _absorb(linear: Node, scale: Array | None, shift: Array, rw: Rewriter) -> Value:
    """`linear * scale + shift`, by channel, as one node."""
    x, weight, bias = (linear.operand(i) for i in range(3))
    shape, count = known(weight.tensor).shape, _channels(linear)
    need(count and linear.out.dtype.is_float)
    start = _wide(bias) * linear.attribute("beta", 1.0) if bias.present else np.full(count, -0.0)
    need(linear.attribute("beta", 1.0) != 0 and start.size in (1, count))
    need(start.ndim < 2 or start.shape[0] == 1)
    if scale is not None:
        if linear.kind == "ConvTranspose":  # [in, out / group, ...]
            groups = linear.attribute("group", 1)
            grouped = (groups, shape[0] // groups, shape[1], -1)
            weight = _scaled(weight, scale.reshape(groups, 1, -1, 1), rw, grouped)
        elif linear.kind == "Conv" or linear.attribute("transB"):
            weight = _scaled(weight, scale.reshape(-1, 1), rw, (count, -1))
        else:
            weight = _scaled(weight, scale, rw)
    offset = start.reshape(-1) * (1 if scale is None else scale) + shift
    with np.errstate(over="ignore"):
        need(np.isfinite(offset.astype(linear.out.dtype.numpy)).all())
    name = bias.name or f"{weight.name}_bias"
    bias = rw.context.derived(linear.out.dtype, (count,), lambda: offset, name)
    return rw.like(linear, x, weight, bias, **({"beta": 1.0} if linear.kind == "Gemm" else {}))


@rule("BatchNormalization", "BatchNorm(Conv(x, W, b)) = Conv(x, W * s, (b - mean) * s + shift)")
def _batch_norm(node: Node, rw: Rewriter) -> Replacement:
    need(node.output_count == 1 and not node.attribute("training_mode"))
    linear = rw.sole(node.operand(0), *_LINEAR)
    gain, shift, mean, variance = map(_wide, node.operands[1:])
    need(all(part.shape == (_channels(linear),) for part in (gain, shift, mean, variance)))
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return _absorb(linear, scale, shift - mean * scale, rw)


def _by_channel(value: Value, linear: Node) -> Array:
    """A constant that varies along the channels only."""
    rank, shape = known(linear.out.type.rank), known(value.tensor).shape
    count, padded = _channels(linear), (1,) * (rank - len(shape)) + shape
    need(len(shape) <= rank and padded[1] == math.prod(shape) and padded[1] in (1, count))
    return np.broadcast_to(_wide(value).reshape(-1), count)


@rule("Add Sub Mul Div", "Conv(x, W, b) * s + t = Conv(x, W * s, b * s + t), by channel")
def _affine(node: Node, rw: Rewriter) -> Replacement:
    for x, other in either_way(node)[: 2 if node.kind in ("Add", "Mul") else 1]:
        if x.kind in _LINEAR and other.tensor is not None:
            linear = rw.sole(x, *_LINEAR)
            factor = _by_channel(other, linear)
            if node.kind in ("Add", "Sub"):
                return _absorb(linear, None, factor if node.kind == "Add" else -factor, rw)
            need(factor.all())
            scale = factor if node.kind == "Mul" else 1 / factor
            return _absorb(linear, scale, np.full(factor.shape, -0.0), rw)
    return None


def _scaled_product(value: Value, factor: float, rw: Rewriter, moves: int = 0) -> Value:
    """`value * factor`, where `value` is a product by a weight, perhaps with a bias and moved."""
    node = rw.sole(value, "MatMul", "Add", "Transpose", *ops.VIEWS)
    need(moves < _MAX_MOVES)
    operands = list(node.operands)
    if node.kind == "MatMul" and operands[1].tensor is not None:
        operands[1] = _scaled(operands[1], np.array(factor), rw)
    else:
        inner = int(node.kind == "Add" and operands[0].tensor is not None)
        need(node.kind != "Add" or operands[1 - inner].tensor is not None)
        operands[inner] = _scaled_product(operands[inner], factor, rw, moves + 1)
        if node.kind == "Add":
            operands[1 - inner] = _scaled(operands[1 - inner], np.array(factor), rw)
    return node.with_operands(operands).out


@rule("Mul Div", "Transpose(x @ W + b) * s = Transpose(x @ (W * s) + b * s), for a scalar s")
def _scaled_matmul(node: Node, rw: Rewriter) -> Replacement:
    for x, other in either_way(node)[: 2 if node.kind == "Mul" else 1]:
        if other.item and node.out.shape == known(x.shape):
            return _scaled_product(x, other.item if node.kind == "Mul" else 1 / other.item, rw)
    return None


@rule("Conv", "Conv(Pad(x, zeros)) = Conv(x, pads)")
def _padded_conv(node: Node, rw: Rewriter) -> Replacement:
    pad = node.operand(0).node
    need(pad.kind == "Pad" and pad.attribute("mode", b"constant") == b"constant")
    need(node.attribute("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID"))
    need((uniform(pad.operand(2)) if pad.operand(2).present else pad.attribute("value", 0)) == 0)
    before, after = (known(static(side)) for side in zip(*ops.paddings(pad), strict=True))
    need(min(before + after) >= 0 and not any(before[:2] + after[:2]))
    added = before[2:] + after[2:]
    pads = tuple(
        a + b for a, b in zip(added, node.attribute("pads") or [0] * len(added), strict=True)
    )
    return rw.like(node, pad.operand(0), *node.operands[1:], pads=pads, auto_pad=b"NOTSET")


@rule("Add", "a @ b + c = Gemm(a, b, c), for matrices and a c that does not widen the product")
def _gemm(node: Node, rw: Rewriter) -> Replacement:
    need(node.out.dtype in (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.FLOAT16))
    for product, bias in either_way(node):
        if product.kind == "MatMul" and rw.uses(product) == 1:
            need(len(dims(product.node)) == len(dims(product.node, 1)) == 2)
            need(broadcast_shapes([known(product.shape), known(bias.shape)]) == product.shape)
            need(dims(product.node)[1].lo > 0)  # onnxruntime's Gemm mishandles an empty sum
            return rw.make("Gemm", *product.node.operands, bias)
    return None


@rule("Reshape", "Reshape(Gemm(Flatten(x), W, b)) = x @ W + b")
def _batched_gemm(node: Node, rw: Rewriter) -> Replacement:
    gemm = rw.sole(node.operand(0), "Gemm")
    flat, weight, bias = (gemm.operand(i) for i in range(3))
    need(len(dims(gemm, 1)) == 2)
    need(flat.kind in ops.VIEWS and not gemm.attribute("transA") and not gemm.attribute("transB"))
    need(gemm.attribute("alpha", 1.0) == gemm.attribute("beta", 1.0) == 1)
    shape, (depth, width) = known(node.out.shape), dims(gemm, 1)
    need(len(shape) > 2 and shape[-1] is width and width.lo > 0 and len(dims(gemm)) == 2)
    x = viewed(rw, flat.node.operand(0), (*shape[:-1], depth))
    need(not bias.present or bias.shape in ((width,), (sc.ONE, width)))
    product = rw.make("MatMul", x, weight)
    return rw.make("Add", product, bias) if bias.present else product


PASS = Pass("fold-weights", "fold BatchNorm, biases, scales and Pad into Conv and Gemm", RULES.run)
