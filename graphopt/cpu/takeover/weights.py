"""Which weights are packed. That is for all their readers or none, so each is stored once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from graphopt.cpu.takeover.panels import (
    MATRIX_PRODUCTS,
    NOT_A_WEIGHT,
    companions,
    has_panels,
    panelling_of,
)
from graphopt.cpu.takeover.worth import WOULD_LOSE, losing_convolutions
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.segment.protected import (
    BLOCKED_LAYOUT,
    CONV_EPILOGUE,
    QUANTISED,
    QUANTISED_EPILOGUE,
    is_free,
    left_to_runtime,
)
from graphopt.fusion.segment.segmenter import MAX_RANK, Segmenter
from graphopt.ir import operators as ops
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, Model
from graphopt.ir.node import Node, Value
from graphopt.ir.packing import FIRST_OPSET, PANEL, Packed, Panelling, stored_weight
from graphopt.ir.quantisation import DEQUANTISE, multiplies_bytes

_LEAST_WEIGHTS = 1 << 12  # below this, a product's time is onnxruntime's own for any node
_MOST_PADDING, _FREE_PADDING_BYTES = 1.125, 1 << 16
_MOST_BYTES = 1 << 30  # that onnxruntime folds into one constant
# By a kernel that has the product too.
_OUTDONE = (BLOCKED_LAYOUT, CONV_EPILOGUE, QUANTISED, QUANTISED_EPILOGUE)


class _Reading(NamedTuple):
    """A node that has a weight, or its transpose, as the operand `slot`."""

    node: Node
    slot: int
    graph: Graph

    @property
    def product(self) -> Node | None:
        """That multiplies by the weight: this node, or the one for which it dequantises."""
        node = self.node
        if node.kind == DEQUANTISE and self.slot == 0:
            reader = self.graph.only_reader(node.out)
            is_weight = reader and multiplies_bytes(reader) and reader.operand(0) != node.out
            return reader if is_weight else None
        return node if self.slot == 1 and has_panels(node) else None


class Weights:
    def __init__(self, model: Model, segmenter: Segmenter, nested: bool) -> None:
        self.model, self._segmenter, self._nested = model, segmenter, nested
        self._opset = model.opsets.get("", 1)
        self._decided: dict[Value, Packed | Refusal] = {}
        self._companions: dict[tuple[Value, Panelling], Packed] = {}
        self._protected: dict[Graph, dict[Node, str]] = {}
        self._readings: dict[Value, list[_Reading]] = {}
        self._shown: set[Value] = set()  # as the results of a graph
        for graph in model.graph.all_graphs():
            self._shown.update(map(stored_weight, graph.outputs))
            for node in graph.nodes:
                for slot, value in enumerate(
                    node.operands if stored_weight(node.out) == node.out else ()
                ):
                    if (weight := stored_weight(value)).tensor is not None:
                        self._readings.setdefault(weight, []).append(_Reading(node, slot, graph))

    def packed_for(self, operand: Value) -> Packed:
        """The weight behind an operand, or a refusal."""
        if (weight := stored_weight(operand)) not in self._decided:
            try:
                self._decided[weight] = self._pack(weight)
            except Refusal as refusal:
                self._decided[weight] = refusal
        if isinstance(found := self._decided[weight], Refusal):
            raise Refusal(str(found))
        return found

    def unpacking(self, node: Node) -> dict[int, list[Node]]:
        """For each operand that is packed, the nodes that give it back."""
        found: dict[int, list[Node]] = {}
        for slot, value in enumerate(node.operands if stored_weight(node.out) == node.out else ()):
            if any(each.product for each in self._readings.get(stored_weight(value), ())):
                with suppress(Refusal):
                    found |= self._unpacked(node, slot, self.packed_for(value))
        return found

    def _unpacked(self, node: Node, slot: int, packed: Packed) -> dict[int, list[Node]]:
        nodes, value = packed.unpacking(self.model), node.operand(slot)
        turn = [] if value.tensor is not None else [value.node.with_operands([nodes[-1].out])]
        found = {slot: nodes + turn}
        for other, key in companions(node).items():
            if key not in self._companions:
                self._companions[key] = Packed.of(*key, self._opset)
            found[other] = self._companions[key].unpacking(self.model)
        return found

    def _pack(self, weight: Value) -> Packed:
        if (tensor := weight.tensor) is None or not tensor.size:
            raise Refusal(NOT_A_WEIGHT)
        readings = self._readings.get(weight, [])
        products = {each: each.product for each in readings if each.product}
        forms = {
            panelling_of(product, tensor, node.operand(slot) != weight)
            for (node, slot, _), product in products.items()
        }
        if self._opset < FIRST_OPSET:
            raise Refusal(f"before opset {FIRST_OPSET}, a function cannot unpack a weight")
        is_known = all(each in products or _looks_up(each) for each in readings)
        if weight in self._shown or len(forms) != 1 or not is_known:
            raise Refusal("its weight is needed in another layout too")
        (panelling,) = forms
        padding = panelling.panels * PANEL / panelling.width
        if tensor.size * padding * FLOAT32.size > _MOST_BYTES:
            raise Refusal("onnxruntime could not unpack a weight this large ahead of time")
        if not self._segmenter.always:
            is_small = tensor.size < _LEAST_WEIGHTS or panelling.width < PANEL
            if is_small and any(each.kind in MATRIX_PRODUCTS for each in products.values()):
                raise Refusal("it is too small for a kernel to beat onnxruntime")
            if padding > _MOST_PADDING and tensor.nbytes * (padding - 1) > _FREE_PADDING_BYTES:
                raise Refusal("its weight would grow by being packed")
        for reading in readings:
            self._screen(reading)
        packed = Packed.of(weight, panelling, self._opset)
        for node, slot, graph in readings:
            nodes = with_unpacking(node, node.operands, self._unpacked(node, slot, packed))
            used = [nodes[-1].outputs[v.slot] for v in node.outputs if graph.use_count(v)]
            self._segmenter.estimate(nodes, used)
        return packed

    def _screen(self, reading: _Reading) -> None:
        graph = reading.graph
        if graph is not self.model.graph and not self._nested:
            raise Refusal(
                "in a nested graph, its weight would take twice the memory with no kernel"
            )
        screen(reading.node, self._segmenter, self.protected(graph))
        if (node := reading.product) is None:
            return
        if stored_weight(left := node.operand(0)).tensor is not None:
            raise Refusal("it does not depend on any input")
        if node.kind not in MATRIX_PRODUCTS:
            return
        if not left.shape or (left.shape[-1].static or 1) < 1:
            raise Refusal("its first operand is no matrix")
        is_plain = self._segmenter.always or left.node.is_leaf or left.kind in ops.VIEWS
        if not is_plain and is_free(left.node, graph):
            raise Refusal(f"onnxruntime folds the {left.kind} before it into the product")

    def protected(self, graph: Graph) -> dict[Node, str]:
        if graph not in self._protected:
            reasons = {} if self._segmenter.always else left_to_runtime(graph, True)
            self._protected[graph] = {n: why for n, why in reasons.items() if why not in _OUTDONE}
            losing = () if self._segmenter.always else losing_convolutions(graph, reasons)
            self._protected[graph] |= dict.fromkeys(losing, WOULD_LOSE)
        return self._protected[graph]


def with_unpacking(
    node: Node, operands: Sequence[Value], before: Mapping[int, Sequence[Node]]
) -> list[Node]:
    """The node on these operands, after the nodes whose last result replaces some of them."""
    given = [before[slot][-1].out if slot in before else v for slot, v in enumerate(operands)]
    copy = node.with_operands(given)
    copy.known_types = node.types
    return [*(each for nodes in before.values() for each in nodes), copy]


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
