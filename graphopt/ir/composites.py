"""Node kinds of graphopt's own, each of which is spelled out as a few of ONNX's operators.

That one rule gives a kind its type, its decomposition and its lowering.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.node import NOWHERE, Node, Op, Origin, Value, constant
from graphopt.ir.operators import known, operator

RELAYOUT = "Relayout"  # moves an image's channels to the last axis, or back to the second
UNPACK = "Unpack"  # gives back a weight that is stored in panels
CONV_BIAS = "ConvBias"  # adds one number to each channel, in the place of the Conv before it
FILTERS = "Filters"  # gives a Conv's weight from bytes, their scales and their zero points
# In a file, the doc string by which each of the operators is known again.
NOTES = {
    RELAYOUT: "moves an image's channels",
    UNPACK: "unpacks a weight",
    CONV_BIAS: "adds a Conv's bias",
    FILTERS: "dequantises a Conv's weight",
}
LAYOUTS = (RELAYOUT, UNPACK, FILTERS)


def composite(
    kind: str, opset: int, *operands: Value, origin: Origin = NOWHERE, **attributes: Any
) -> Node:
    return Node(Op(kind, "graphopt", opset, kind), operands, attributes, origin=origin)


def to_channels_last(image: Value, opset: int) -> Node:
    return composite(RELAYOUT, opset, image, perm=(0, *range(2, known(image.type.rank)), 1))


def inverse(relayout: Node, image: Value, name: str = "") -> Node:
    """The opposite change of layout, of this image. onnxruntime cancels such pairs."""
    perm = tuple(np.argsort(relayout.attribute("perm")).tolist())
    return composite(RELAYOUT, relayout.op.version, image, origin=Origin("", (name,)), perm=perm)


def with_own_bias(convolution: Node, bias: Value) -> Node:
    return convolution.with_operands([*convolution.operands[:2], bias])


def operands_of_filters(weight: Value) -> tuple[Value, Value, Value] | None:
    """The codes, scales and zero points, if the weight ends such a composite's operators."""
    step = weight.node
    for kind in ("Transpose", "Reshape"):
        if step.kind != kind or step.origin.doc != NOTES[FILTERS]:
            return None
        step = step.operand(0).node
    if step.kind != "Mul" or step.operand(0).kind != "Sub":
        return None
    codes, zeros = (cast.node.operand(0) for cast in step.operand(0).node.operands)
    return codes, step.operand(1), zeros


def spelled_out(node: Node) -> list[Node]:
    """The operators that a composite stands for. The last gives its result."""
    steps: list[Node] = []
    note = Origin(doc=NOTES[node.kind])

    def then(name: str, *operands: Value | Sequence[int], **attributes: Any) -> Value:
        given = [v if isinstance(v, Value) else constant(np.array(v, np.int64)) for v in operands]
        steps.append(Node(operator(name, "", node.op.version), given, attributes, origin=note))
        return steps[-1].out

    value = node.operand(0)
    if node.kind == CONV_BIAS:
        then("Add", value, then("Reshape", node.operand(1), node.attribute("shape")))
    elif node.kind == FILTERS:
        width, depth, *taps = node.attribute("shape")
        codes, zeros = (then("Cast", node.operand(slot), to=FLOAT32.code) for slot in (0, 2))
        value = then("Mul", then("Sub", codes, zeros), node.operand(1))
        value = then("Reshape", value, (width, *taps, depth))
        then("Transpose", value, perm=(0, len(taps) + 1, *range(1, len(taps) + 1)))
    else:
        value = then("Transpose", value, perm=node.attribute("perm"))
    if node.kind == UNPACK:
        if padded := node.attribute("padded"):
            value = then("Reshape", value, padded)
            value = then("Slice", value, [0], [node.attribute("width")], [node.attribute("axis")])
        if value.type.static_shape != node.attribute("shape"):
            value = then("Reshape", value, node.attribute("shape"))
        if value.dtype.code != node.attribute("to"):
            then("Cast", value, to=node.attribute("to"))
    steps[-1].origin = replace(note, outputs=node.origin.outputs)
    return steps
