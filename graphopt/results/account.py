"""The account of a model: for each device, what runs in our kernels, and what does not and why.

`optimize`, `inspect`, the report and their JSON all show this one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from graphopt.fusion.decompose import CPU_DECOMPOSITIONS, DECOMPOSITIONS
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.attention import OPERATORS
from graphopt.ir.composites import NOTES
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, Device, Opened
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.quantisation import BLOCKWISE
from graphopt.ir.scalar import Expr
from graphopt.partition.reasons import OVERRULED, Reason

DEVICE_NAMES = {Device.CPU: "cpu", Device.GPU: "cuda"}
ReasonOf = Callable[[Device, Node], object]  # that the partitioner recorded, if any
_NOMINAL_SIZE = 128  # of each dynamic dim
_TERMS_PER_ELEMENT = {Device.CPU: 16, Device.GPU: 64}  # multiply-adds in the time to move one
_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", BLOCKWISE)


def _nominal(sizes: Iterable[Expr]) -> float:
    with suppress(ZeroDivisionError):
        each = (sc.evaluate(size, dict.fromkeys(size.free, _NOMINAL_SIZE)) for size in sizes)
        return max(math.prod(map(float, each)), 0)
    return 0


def _is_layout(node: Node) -> bool:
    """One of a device's own, as planned or as a file spells it out."""
    return node.kind in NOTES or node.origin.doc in NOTES.values()


def _terms(node: Node) -> float:
    """Of each element of its result."""
    if node.kind in OPERATORS:
        return 2 * _nominal(known(node.operand(1).shape)[-2:-1])
    if node.kind in ("Conv", "ConvTranspose"):
        return _nominal(known(node.operand(1).shape)[1:])
    return _nominal(known(node.operand(0).shape)[-1:]) if node.kind in _PRODUCTS else 0


def _work(node: Node, device: Device) -> float:
    """In the time to move one element."""
    is_free = node.is_leaf or node.kind in ops.VIEWS or node.bodies or _is_layout(node)
    with suppress(NotKnown):
        if not is_free and node.out.type.values is None:
            return _nominal(known(node.out.shape)) * (1 + _terms(node) / _TERMS_PER_ELEMENT[device])
    return 0


def _as_served(graph: Graph, device: Device) -> Graph:
    """With the other device's functions inlined."""

    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if node.bodies:
            bodies = {name: _as_served(body, device) for name, body in node.bodies.items()}
            return node.with_bodies(bodies, node.captured).outputs
        if isinstance(node, Call) and node.device not in (Device.ALL, device):
            return _as_served(node.function, device).apply(node.operands)
        return None

    return graph.transform(visit, equivalent=False)


def _nodes_and_work(graph: Graph, device: Device) -> Iterator[tuple[Node, float]]:
    for each in _as_served(graph, device).all_graphs():
        work = dict.fromkeys(each.nodes, 0.0)
        for inner, owner in Opened(each).owner.items():
            work[owner] += _work(inner, device)
        running = (n for n in work if not (n.is_leaf or n.kind == "Identity" or _is_layout(n)))
        yield from ((node, work[node]) for node in running)


def _why_left(node: Node, device: Device, reason_of: ReasonOf | None) -> object:
    if node.out.type.values is not None:
        return Reason.SHAPE_ARITHMETIC
    if node.kind not in DECOMPOSITIONS and node.kind not in CPU_DECOMPOSITIONS:
        return Reason.NO_RULE
    if device is Device.GPU and node.kind not in DECOMPOSITIONS:
        return Reason.GPU_LIBRARY
    return reason_of and (reason_of(device, node) or Reason.NO_GAIN)


def _of_device(graph: Graph, device: Device, reason_of: ReasonOf | None) -> dict[str, Any]:
    found = list(_nodes_and_work(graph, device))
    total = math.fsum(work for _, work in found) or 1
    calls = [(node, work) for node, work in found if isinstance(node, Call)]
    counts, shares = Counter[tuple[str, object]](), dict[tuple[str, object], float]()
    for node, work in found:
        if not isinstance(node, Call):
            counts[key := (node.op.name, _why_left(node, device, reason_of))] += 1
            shares[key] = shares.get(key, 0) + work / total
    return {
        "calls": len(calls),
        "kernels": len({node.op.name for node, _ in calls}),
        "share": round(math.fsum(work for _, work in calls) / total, 4),
        "left": [
            {
                "operator": operator,
                "count": counts[operator, reason],
                "share": round(share, 4),
                "reason": reason and str(reason),
                "flag": "--fuse always" if reason in OVERRULED else None,
            }
            for (operator, reason), share in sorted(shares.items(), key=lambda each: -each[1])
        ],
    }


def account_of(
    graph: Graph, devices: Iterable[Device], reason_of: ReasonOf | None = None
) -> dict[str, dict[str, Any]]:
    """By device. A `share` is an estimate of the time; a file does not keep most reasons."""
    own = (device for device in devices if device in DEVICE_NAMES)
    return {DEVICE_NAMES[device]: _of_device(graph, device, reason_of) for device in own}
