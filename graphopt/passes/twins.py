"""A weight stored twice, once transposed, as exports of tied embeddings are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Origin, Value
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


def _share(graph: Graph, context: Context) -> Graph:
    """onnxruntime folds the Transpose when it loads the model, so runs take no longer."""
    tables: dict[object, Value] = {}
    factors: list[tuple[Node, Tensor]] = []
    for node in graph.nodes:
        tensor = node.tensor
        if tensor is None or len(tensor.shape) != 2 or not tensor.dtype.is_float:
            continue
        kinds = {reader.kind for reader in graph.users.get(node.out, ())}
        if _MIN_BYTES <= tensor.nbytes <= _MAX_BYTES and "Gather" in kinds:
            tables[tensor.dtype, tensor.shape[::-1], _corner(tensor, True)] = node.out
        elif kinds == {"MatMul"}:
            factors.append((node, tensor))
    twins: dict[Node, Sequence[Value]] = {}
    shapes = {table.type.static_shape for table in tables.values()}
    for node, tensor in factors:
        if tensor.shape[::-1] in shapes:
            table = tables.get((tensor.dtype, tensor.shape, _corner(tensor, False)))
            if table is not None and table.tensor and _is_transpose(table.tensor, tensor):
                origin = Origin(outputs=(node.out.name,))
                op = context.model.operator("Transpose")
                twins[node] = Node(op, [table], {"perm": (1, 0)}, origin=origin).outputs
                context.log.append(("a transposed copy of W = Transpose(W)", node))
    return graph.transform(lambda old, _: twins.get(old)) if twins else graph


PASS = Pass("share-weights", "keep one of a weight and its transposed twin", _share)
