"""The adapter for Resize and Upsample, which changed in opsets 9, 10, 11, 13 and 18."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphopt.editing.opset.respelling import Inexpressible, Respeller, elements
from graphopt.ir import operators as ops
from graphopt.ir.node import ABSENT, Node, Value, constant
from graphopt.ir.operators import dims, known


def resize(node: Node, to: Respeller) -> Sequence[Value]:
    if node.op.version >= 11:
        return _newer_resize(node, to)
    x, mode = node.operand(0), node.attribute("mode", b"nearest")
    listed = node.attribute("scales")
    scales = constant(np.array(listed, np.float32)) if listed else node.operand(1)
    numbers = elements(scales)
    grows = node.kind == "Upsample" or (numbers is not None and min(numbers) >= 1)
    if to.version < 10 and not grows:
        raise Inexpressible("shrinks")
    if to.version < 10:
        return to.fit(node, kind="Upsample")
    if to.version == 10:
        return to.fit(node, [x, scales], "Resize", scales=None)

    def resized(image: Value, by: Value, rounding: bytes) -> Value:
        placing = {"coordinate_transformation_mode": b"asymmetric", "nearest_mode": rounding}
        return to("Resize", image, ABSENT, by, mode=mode.removeprefix(b"bi"), **placing)

    # The nearest pixel was the next one along an axis that shrinks, and otherwise the last.
    if grows or mode != b"nearest":
        return [resized(x, scales, b"floor")]
    if numbers is not None and max(numbers) <= 1:
        return [resized(x, scales, b"ceil")]
    return [resized(resized(x, to("Min", scales, 1), b"ceil"), to("Max", scales, 1), b"floor")]


def _newer_resize(node: Node, to: Respeller) -> Sequence[Value]:
    """Opset 11 wants an empty tensor where later ones want no operand."""
    x, *rest = map(node.operand, range(4))
    roi, scales, sizes = (ABSENT if v.type.static_shape == (0,) else v for v in rest)
    axes = node.attribute("axes") if to.version < 18 else None
    if axes and roi.present:
        raise Inexpressible("crops only some axes")
    if axes and scales.present:
        scales = to.spread(scales, axes, constant(np.ones(len(dims(node)), np.float32)))
    elif axes:
        sizes = to.spread(sizes, axes, to("Shape", x))
    if to.version < 11:
        return _older_resize(node, scales if scales.present else _scales_to_result(node), to)
    if to.version < 13:
        roi, scales = (v if v.present else constant(np.zeros(0, np.float32)) for v in (roi, scales))
    return to.fit(node, [x, roi, scales, sizes], axes=None if axes else node.attribute("axes"))


def _scales_to_result(node: Node) -> Value:
    """Only whole factors are sure to give the same sizes."""
    pairs = list(zip(dims(node), known(node.out.shape), strict=True))
    factors = [1 if after is before else known((after // before).static) for before, after in pairs]
    if any(before * n is not after for (before, after), n in zip(pairs, factors, strict=True)):
        raise Inexpressible("is given sizes that are no whole multiples")
    return constant(np.array(factors, np.float32))


def _older_resize(node: Node, scales: Value, to: Respeller) -> Sequence[Value]:
    mode, numbers = node.attribute("mode", b"nearest"), known(elements(scales))
    roundings = {b"floor" if number > 1 else b"ceil" for number in numbers if number != 1}
    rounds_alike = mode == b"nearest" and roundings <= {node.attribute("nearest_mode")}
    is_asymmetric = node.attribute("coordinate_transformation_mode") == b"asymmetric"
    if not is_asymmetric or not (rounds_alike or mode == b"linear") or node.attribute("antialias"):
        raise Inexpressible("places its pixels as only opset 11 and later can")
    older = Node(ops.operator("Resize", "", 10), [node.operand(0), scales], {"mode": mode})
    older.origin = node.origin
    return to.converted(older)
