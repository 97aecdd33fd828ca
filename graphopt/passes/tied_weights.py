"""A weight stored twice, once transposed, as exports of tied embeddings are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from graphopt.ir.graph import Graph
from graphopt.ir.node import DeviceData, Node, Origin, Value
from graphopt.ir.operators import is_understood, known
from graphopt.ir.tensor import Tensor
from graphopt.passes.context import Context, Pass

_MIN_BYTES = 1 << 20
_MAX_BYTES = 1 << 30
_PROBES = 8
_BAND_BYTES = 32 << 20


def _corner(tensor: Tensor, transposed: bool) -> bytes:
    """Some elements along the first row, or the first column, from the far end."""
    rows, columns = tensor.shape
    count, stride = (rows, columns) if transposed else (columns, 1)
    return b"".join(tensor.elements(i * stride, 1) for i in range(max(count - _PROBES, 0), count))


def _is_transpose(a: Tensor, b: Tensor) -> bool:
    """Compared a band at a time, so that only one of the two is in memory."""
    bits = np.dtype(f"u{a.dtype.size}")
    whole, (rows, columns) = b.array().view(bits), a.shape
    step = max(1, _BAND_BYTES // (columns * a.dtype.size))
    for row in range(0, rows, step):
        band = a.elements(row * columns, min(step, rows - row) * columns)
        if not np.array_equal(
            np.frombuffer(band, bits).reshape(-1, columns), whole[:, row : row + step].T
        ):
            return False
    return True


def _readers(graph: Graph) -> Iterator[tuple[Value, str]]:
    """Each use of a constant and its operator, but none inside an operator that is not known."""
    for node in graph.nodes:
        yield from ((value, node.kind) for value in node.operands if value.tensor is not None)
        for body in node.bodies.values() if is_understood(node) else ():
            yield from _readers(body)


def _replaced(graph: Graph, twin: Value, value: Value) -> Graph:
    """The graph with a value of its own in place of a constant. Nested graphs capture that."""

    def visit(old: Node, new: Node) -> Sequence[Value] | None:
        if old is twin.node:
            return [value]
        if not new.bodies or not is_understood(new):
            return None
        inner = DeviceData(twin.type, twin.name).out
        bodies = {name: _replaced(body, twin, inner) for name, body in new.bodies.items()}
        if bodies == new.bodies:
            return None
        bodies = {k: replace(body, captures=(*body.captures, inner)) for k, body in bodies.items()}
        return new.with_bodies(bodies, (*new.captured, value)).outputs

    return graph.transform(visit)


def _share(graph: Graph, context: Context) -> Graph:
    """onnxruntime folds the Transpose when it loads the model, so runs take no longer.

    It has to be in the main graph. In a nested one, onnxruntime never frees what it folded.
    """
    if graph.shell is not context.model.graph.shell:
        return graph
    kinds: dict[Value, set[str]] = {}
    for value, kind in _readers(graph):
        if value.dtype.is_float and value.type.rank == 2:
            kinds.setdefault(value, set()).add(kind)
    tables: dict[object, Value] = {}
    for value in kinds:
        tensor = known(value.tensor)
        if _MIN_BYTES <= tensor.nbytes <= _MAX_BYTES and "Gather" in kinds[value]:
            tables[tensor.dtype, tensor.shape[::-1], _corner(tensor, True)] = value
    shapes = {table.type.static_shape for table in tables.values()}
    for twin in kinds:
        tensor = known(twin.tensor)
        if kinds[twin] == {"MatMul"} and tensor.shape[::-1] in shapes:
            table = tables.get((tensor.dtype, tensor.shape, _corner(tensor, False)))
            if table is not None and _is_transpose(known(table.tensor), tensor):
                op, origin = context.model.operator("Transpose"), Origin(outputs=(twin.name,))
                moved = Node(op, [table], {"perm": (1, 0)}, origin=origin)
                graph = _replaced(graph, twin, moved.out)
                context.log.append(("a transposed copy of W = Transpose(W)", twin.node))
    return graph


PASS = Pass("share-weights", "keep one of a weight and its transposed twin", _share)
