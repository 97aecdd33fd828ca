"""Node kinds of graphopt's own, each of which is spelled out as a few of ONNX's operators.

That one rule gives a kind its type, its decomposition and its lowering.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphopt.ir.node import NOWHERE, Node, Op, Origin, Value, constant
from graphopt.ir.operators import known, operator

RELAYOUT = "Relayout"  # moves an image's channels to the last axis, or back to the second
UNPACK = "Unpack"  # gives back a weight that is stored in panels
# In a file, the doc string by which each of the operators is known again.
NOTES = {RELAYOUT: "moves an image's channels", UNPACK: "unpacks a weight"}
LAYOUTS = (RELAYOUT, UNPACK)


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


def spelled_out(node: Node) -> list[Node]:
    """The operators that a composite stands for. The last gives its result."""
    steps: list[Node] = []
    note = Origin(doc=NOTES[node.kind])

    def then(name: str, *numbers: Sequence[int], **attributes: Any) -> None:
        operands = [steps[-1].out if steps else node.operand(0)]
        operands += [constant(np.array(each, np.int64)) for each in numbers]
        op = operator(name, "", node.op.version)
        steps.append(Node(op, operands, attributes, origin=note))

    then("Transpose", perm=node.attribute("perm"))
    if node.kind == UNPACK:
        if padded := node.attribute("padded"):
            then("Reshape", padded)
            then("Slice", [0], [node.attribute("width")], [node.attribute("axis")])
        if steps[-1].out.type.static_shape != node.attribute("shape"):
            then("Reshape", node.attribute("shape"))
        if node.operand(0).dtype.code != node.attribute("to"):
            then("Cast", to=node.attribute("to"))
    steps[-1].origin = replace(note, outputs=node.origin.outputs)
    return steps
