"""Which weights are packed. That is for all their readers or none, so each is stored once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.decompose.words import Word
from graphopt.fusion.kernel import cut_out
from graphopt.ir import operators as ops
from graphopt.ir.composites import FILTERS, composite
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import with_typed_bodies
from graphopt.ir.model import Call, Model
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import known
from graphopt.ir.packing import FIRST_OPSET, PANEL, Arithmetic, Packed, Panelling, stored_weight
from graphopt.ir.quantisation import DEQUANTISE, Blocks, NarrowProducts, multiplies_bytes
from graphopt.ir.tensor import Tensor
from graphopt.partition.cpu.panels import (
    MATRIX_PRODUCTS,
    companions,
    has_panels,
    panelling_of,
    words_of,
)
from graphopt.partition.partitioner import Partitioner, Policy
from graphopt.partition.protected import is_free
from graphopt.partition.reasons import Reason

_LEAST_WEIGHTS = 1 << 12  # below this, a product's time is onnxruntime's own for any node
_MOST_PADDING, _FREE_PADDING_BYTES = 1.125, 1 << 16
_LEAST_PEAK, _MOST_PEAK = 1e-10, 1e7  # of a column whose bfloat16 terms neither vanish nor overflow
_MOST_BYTES = 1 << 30  # that onnxruntime folds into one constant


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
    def __init__(
        self,
        model: Model,
        partitioner: Partitioner,
        policy: Policy,
        narrow: NarrowProducts,
    ) -> None:
        self._partitioner, self._policy = partitioner, policy
        self._narrow = narrow
        self._opset = model.opsets.get("", 1)
        self._decided: dict[Value, Packed | Refusal] = {}
        self._companions: dict[tuple[Value, Panelling], Packed] = {}
        self._readings: dict[Value, list[_Reading]] = {}
        self._shown: set[Value] = set()  # as the results of a graph
        for graph in with_typed_bodies(model.graph).all_graphs():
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
            raise Refusal(found.reason)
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
        nodes, value = [packed.unpacking(self._opset)], node.operand(slot)
        if value in self._narrow.filters:
            nodes = self._from_bytes(value)
        if value.tensor is None:  # the weight's transpose
            nodes.append(value.node.with_operands([nodes[0].out]))
        found = {slot: nodes}
        for other, key in companions(node).items():
            found[other] = [self._unpacking_of(*key)]
        return found

    def _unpacking_of(self, companion: Value, panelling: Panelling) -> Node:
        if (key := (companion, panelling)) not in self._companions:
            self._companions[key] = Packed.of(*key, self._opset)
        return self._companions[key].unpacking(self._opset)

    def _from_bytes(self, weight: Value) -> list[Node]:
        codes, *by_block = self._narrow.filters[weight]
        width, count, size = known(codes.tensor).shape
        nodes = [
            self._unpacking_of(codes, words_of(Blocks(count * size, width, 8, size), Word.QUAD))
        ]
        nodes += [self._unpacking_of(v, Panelling.by_first_axis((width, count))) for v in by_block]
        shape = known(weight.tensor).shape
        return [*nodes, composite(FILTERS, self._opset, *(node.out for node in nodes), shape=shape)]

    def _pack(self, weight: Value) -> Packed:
        if (tensor := weight.tensor) is None or not tensor.size:
            raise Refusal(Reason.NOT_A_WEIGHT)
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
            raise Refusal(Reason.SHARED_WEIGHT)
        (panelling,) = forms
        padding = panelling.panels * PANEL / panelling.width
        if tensor.size * padding * FLOAT32.size > _MOST_BYTES:
            raise Refusal(Reason.HUGE_WEIGHT)
        if not self._partitioner.always:
            is_small = tensor.size < _LEAST_WEIGHTS or panelling.width < PANEL
            if is_small and any(each.kind in MATRIX_PRODUCTS for each in products.values()):
                raise Refusal(Reason.SMALL_WEIGHT)
            if padding > _MOST_PADDING and tensor.nbytes * (padding - 1) > _FREE_PADDING_BYTES:
                raise Refusal(Reason.GROWING_WEIGHT)
        for reading in readings:
            self._screen(reading)
        arithmetic = Arithmetic.BFLOAT16 if weight in self._narrow.bfloat16 else Arithmetic.FLOAT32
        if arithmetic is Arithmetic.FLOAT32 and _can_be_split(tensor, panelling):
            arithmetic = Arithmetic.SPLIT
        packed = Packed.of(weight, panelling, self._opset, arithmetic)
        for node, slot, graph in readings:
            nodes = with_unpacking(node, node.operands, self._unpacked(node, slot, packed))
            used = [nodes[-1].outputs[v.slot] for v in node.outputs if graph.use_count(v)]
            self._partitioner.planned(cut_out(nodes, used, self._policy.device)[0])
        return packed

    def _screen(self, reading: _Reading) -> None:
        graph = reading.graph
        self._partitioner.screen(reading.node, graph, self._policy)
        if (node := reading.product) is None:
            return
        if stored_weight(left := node.operand(0)).tensor is not None:
            raise Refusal(Reason.CONSTANT)
        if node.kind not in MATRIX_PRODUCTS:
            return
        if not left.shape or (left.shape[-1].static or 1) < 1:
            raise Refusal(Reason.NOT_A_MATRIX)
        is_plain = self._partitioner.always or left.node.is_leaf or left.kind in ops.VIEWS
        if not is_plain and is_free(left.node, graph):
            raise Refusal(Reason.FOLDED_OPERAND)


def _can_be_split(weight: Tensor, panelling: Panelling) -> bool:
    """Whole numbers may be counting or selecting, which must stay exact."""
    if not weight.dtype.is_float or len(weight.shape) != 2:
        return False
    values = weight.array().reshape(panelling.shape)
    within = tuple(axis for axis in range(values.ndim) if axis != panelling.axis)
    peaks = np.maximum(values.max(within), -values.min(within)).astype(np.float64)
    is_ordinary = np.all((peaks < _MOST_PEAK) & ((peaks > _LEAST_PEAK) | (peaks == 0)))
    return bool(is_ordinary and np.any(peaks % 1))


def with_unpacking(
    node: Node, operands: Sequence[Value], before: Mapping[int, Sequence[Node]]
) -> list[Node]:
    """The node on these operands, after the nodes whose last result replaces some of them."""
    given = [before[slot][-1].out if slot in before else v for slot, v in enumerate(operands)]
    copy = node.with_operands(given)
    copy.known_types = node.types
    return [*(each for nodes in before.values() for each in nodes), copy]


def _looks_up(reading: _Reading) -> bool:
    """Whether the weight is only a table of embeddings to the node."""
    node, slot, _ = reading
    if isinstance(node, Call):
        table = node.function.inputs[slot]
        return all(n.kind == "Gather" and n.operand(0) == table for n in node.function.users[table])
    return node.kind == "Gather" and slot == 0
