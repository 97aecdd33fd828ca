"""Which weights are packed. That is for all their readers or none, so each is stored once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.segment.protected import is_free, left_to_runtime
from graphopt.fusion.segment.segmenter import MAX_RANK, Segmenter
from graphopt.ir import operators as ops
from graphopt.ir.dtypes import FLOAT16, FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, Model
from graphopt.ir.node import Node, Value
from graphopt.ir.packing import FIRST_OPSET, PANEL, Packed

PRODUCTS = ("Gemm", "MatMul")
_LEAST_WEIGHTS = 1 << 12  # below this, a product's time is onnxruntime's own for any node
_MOST_PADDING, _FREE_PADDING_BYTES = 1.125, 1 << 16
_MOST_BYTES = 1 << 30  # that onnxruntime folds into one constant


class _Reading(NamedTuple):
    """A node that has a weight, or its transpose, as the operand `slot`."""

    node: Node
    slot: int
    graph: Graph


def _stored(value: Value) -> Value:
    is_turned = (
        value.kind == "Transpose" and value.type.rank == 2 and ops.permutation(value.node) == (1, 0)
    )
    return value.node.operand(0) if is_turned else value


class Weights:
    def __init__(self, model: Model, segmenter: Segmenter, nested: bool) -> None:
        self._model, self._segmenter, self._nested = model, segmenter, nested
        self._decided: dict[Value, tuple[Packed, bool] | Refusal] = {}
        self._protected: dict[Graph, dict[Node, str]] = {}
        self._readings: dict[Value, list[_Reading]] = {}
        self._shown: set[Value] = set()  # as the results of a graph
        for graph in model.graph.all_graphs():
            self._shown.update(map(_stored, graph.outputs))
            for node in graph.nodes:
                for slot, value in enumerate(
                    node.operands if _stored(node.out) == node.out else ()
                ):
                    if (weight := _stored(value)).tensor is not None:
                        self._readings.setdefault(weight, []).append(_Reading(node, slot, graph))

    def packed_for(self, operand: Value) -> tuple[Packed, bool]:
        """The weight behind an operand, and whether its depth is its last axis; or a refusal."""
        if (weight := _stored(operand)) not in self._decided:
            try:
                self._decided[weight] = self._pack(weight)
            except Refusal as refusal:
                self._decided[weight] = refusal
        if isinstance(found := self._decided[weight], Refusal):
            raise Refusal(str(found))
        return found

    def unpacking(self, node: Node) -> dict[int, list[Node]]:
        """For each operand that is packed, the nodes that give it back."""
        return dict(self._unpackings(node))

    def _unpackings(self, node: Node) -> Iterator[tuple[int, list[Node]]]:
        for slot, value in enumerate(node.operands if _stored(node.out) == node.out else ()):
            if _stored(value) in self._readings and value.type.rank == 2:
                try:
                    packed, transposed = self.packed_for(value)
                except Refusal:
                    continue
                nodes = packed.unpacking(transposed, self._model)
                turn = (
                    [] if value.tensor is not None else [value.node.with_operands([nodes[-1].out])]
                )
                yield slot, nodes + turn

    def _pack(self, weight: Value) -> tuple[Packed, bool]:
        tensor, opset = weight.tensor, self._model.opsets.get("", 1)
        if tensor is None or len(tensor.shape) != 2 or not tensor.size:
            raise Refusal("onnxruntime is as quick if the second operand is not a constant matrix")
        if tensor.dtype not in (FLOAT32, FLOAT16):
            raise Refusal(f"the CPU's kernels have no tile for products of {tensor.dtype}")
        if opset < FIRST_OPSET:
            raise Refusal(f"before opset {FIRST_OPSET}, a function cannot unpack a weight")
        readings = self._readings.get(weight, [])
        products = [each for each in readings if each.node.kind in PRODUCTS and each.slot == 1]
        forms = {(n.operand(1) != weight) != bool(n.attribute("transB")) for n, _, _ in products}
        is_known = all(each in products or _looks_up(each) for each in readings)
        if weight in self._shown or len(forms) != 1 or not is_known:
            raise Refusal("its weight is needed in another layout too")
        (transposed,) = forms
        width = tensor.shape[0 if transposed else 1]
        padding = math.ceil(width / PANEL) * PANEL / width
        if tensor.size * padding * FLOAT32.size > _MOST_BYTES:
            raise Refusal("onnxruntime could not unpack a weight this large ahead of time")
        if not self._segmenter.always:
            if tensor.size < _LEAST_WEIGHTS or width < PANEL:
                raise Refusal("it is too small for a kernel to beat onnxruntime")
            if padding > _MOST_PADDING and tensor.nbytes * (padding - 1) > _FREE_PADDING_BYTES:
                raise Refusal("its weight would grow by being packed")
        for reading in readings:
            self._screen(reading, is_product=reading in products)
        return Packed.of(weight, transposed, opset), transposed

    def _screen(self, reading: _Reading, is_product: bool) -> None:
        node, _, graph = reading
        if graph is not self._model.graph and not self._nested:
            raise Refusal(
                "in a nested graph, its weight would take twice the memory with no kernel"
            )
        screen(node, self._segmenter, self.protected(graph))
        left = node.operand(0)
        if is_product and _stored(left).tensor is not None:
            raise Refusal("it does not depend on any input")
        if is_product and (not left.shape or (left.shape[-1].static or 1) < 1):
            raise Refusal("its first operand is no matrix")
        if (
            is_product
            and not (self._segmenter.always or left.node.is_leaf or left.kind in ops.VIEWS)
            and is_free(left.node, graph)
        ):
            raise Refusal(f"onnxruntime folds the {left.kind} before it into the product")
        self._segmenter.estimate(
            [node], [value for value in node.outputs if graph.use_count(value)]
        )

    def protected(self, graph: Graph) -> dict[Node, str]:
        if graph not in self._protected:
            self._protected[graph] = {} if self._segmenter.always else left_to_runtime(graph, True)
        return self._protected[graph]


def screen(node: Node, segmenter: Segmenter, protected: dict[Node, str]) -> None:
    if node.origin.matches(segmenter.keep):
        raise Refusal("--keep names it")
    if node in protected:
        raise Refusal(protected[node])
    results = (value for value in node.outputs if value.slot not in node.omitted)
    for value in (value for value in (*node.operands, *results) if value.present):
        if value.shape is None or len(value.shape) > MAX_RANK or not value.dtype.is_plain:
            raise Refusal(f"a type or a rank is unknown, or a rank is above {MAX_RANK}")


def _looks_up(reading: _Reading) -> bool:
    """Whether the weight is only a table of embeddings to the node."""
    node, slot, _ = reading
    if isinstance(node, Call):
        table = node.function.inputs[slot]
        return all(n.kind == "Gather" and n.operand(0) == table for n in node.function.users[table])
    return node.kind == "Gather" and slot == 0
