"""The room that weights take in a file: packed or plain, once or several times, used or not."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import onnx
from onnx import AttributeProto

from graphopt.diff.changes import Change
from graphopt.diff.outline import Outline
from graphopt.io.validity import graphs_of, nodes_in
from graphopt.ir import dtypes

SMALL_BYTES = 256  # exporters repeat axes and scalars freely, so copies of those do not count
_NOTABLE_SHARE = 0.1
_NOTABLE_BYTES = 1024


def large_bytes(model: onnx.ModelProto) -> int:
    """Of the initializers and the Constant nodes that are not small."""
    bodies = (model.graph.node, *(function.node for function in model.functions))
    nodes = [node for body in bodies for node in nodes_in(body)]
    graphs = (model.graph, *(graph for node in nodes for graph in graphs_of(node)))
    sizes = [_bytes(tensor) for graph in graphs for tensor in graph.initializer]
    sizes += [_bytes(tensor) for graph in graphs for tensor in graph.sparse_initializer]
    sizes += _constant_bytes(node for node in nodes if node.op_type == "Constant")
    return sum(size for size in sizes if size > SMALL_BYTES)


def _constant_bytes(constants: Iterable[onnx.NodeProto]) -> Iterator[int]:
    for value in (attribute for node in constants for attribute in node.attribute):
        if value.type == AttributeProto.TENSOR:
            yield _bytes(value.t)
        elif value.type == AttributeProto.SPARSE_TENSOR:
            yield _bytes(value.sparse_tensor)
        else:
            yield 4 * len(value.floats) + 8 * len(value.ints) + sum(map(len, value.strings))


def _bytes(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> int:
    if isinstance(tensor, onnx.SparseTensorProto):
        return _bytes(tensor.values) + _bytes(tensor.indices)
    dtype = dtypes.from_code(tensor.data_type)
    return dtype.bytes_of(math.prod(tensor.dims)) + sum(map(len, tensor.string_data))


def storage_changes(old: Outline, new: Outline) -> Iterator[Change]:
    """Growth or shrinkage beyond that of the weights themselves."""
    if old.stored_bytes is None or new.stored_bytes is None:
        return
    growth = new.stored_bytes - old.stored_bytes
    own = new.weight_bytes - old.weight_bytes  # which takes less room where it is packed
    packed = own * old.stored_bytes / max(old.weight_bytes, 1)
    unexplained = max(min(0, own, packed) - growth, growth - max(0, own, packed))
    if unexplained > max(_NOTABLE_SHARE * min(old.stored_bytes, new.stored_bytes), _NOTABLE_BYTES):
        sizes = f"{old.stored_bytes:,} -> {new.stored_bytes:,} bytes"
        yield Change("storage", "changed", f"weights as stored: {sizes}")
