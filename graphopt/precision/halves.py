"""fp16: products, attention and tables, and whatever only passes their results on.

All else stays float32: masks, positions, and the statistics of a norm. The Casts between the two
end up inside the fusions, which compute in float32 anyway.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from graphopt.ir import operators as ops
from graphopt.ir.dtypes import FLOAT16, FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.making import Maker
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.operators import known
from graphopt.ir.packing import stored_weight
from graphopt.ir.tensor import Tensor
from graphopt.precision.choices import KEPT_BY_USER, Assignment, Candidate, Conversion, everywhere
from graphopt.precision.weights import LEAST_WEIGHTS, in_16_bits

Peaks = Callable[[Sequence[Value]], Sequence[float]]  # the largest finite magnitude of each value

_MASK_SLOTS = {
    "Attention": 3,
    "com.microsoft::GroupQueryAttention": 10,
    "com.microsoft::MultiHeadAttention": 5,
}
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", *_MASK_SLOTS})
_WIDE_RANGE = frozenset({"Exp", "Expm1", "Log", "Pow", "Reciprocal"})
_FOLLOWERS = (ops.UNARY | ops.BROADCASTING | ops.VIEWS) - _WIDE_RANGE | frozenset(
    """AveragePool BatchNormalization Clip Concat Expand Gather GlobalAveragePool
    GroupNormalization InstanceNormalization LayerNormalization MaxPool Pad Resize RMSNormalization
    RotaryEmbedding Slice Softmax Split Tile Transpose Where""".split()
)
_BOUNDING = frozenset({"Clip", "Exp", "Min", "Sigmoid", "Softmax", "Tanh", *_PRODUCTS})
_HEADROOM = 4  # for inputs beyond those that were measured
_LEAST_NORMAL = 2.0**-14
_MASK_FLOOR = -FLOAT16.largest / 2  # a score can be added to it


def _floats(node: Node) -> list[int]:
    """The slots of the operands that share the result's type."""
    operands = node.operands[:1] if node.kind == "Resize" else node.operands
    return [i for i, v in enumerate(operands) if v.dtype is FLOAT32 and not v.type.is_sequence]


def _weight_of(node: Node) -> Tensor | None:
    tensors = (stored_weight(node.operands[slot]).tensor for slot in _floats(node))
    return next((each for each in tensors if each and each.size >= LEAST_WEIGHTS), None)


def _starts(node: Node) -> bool:
    """Whether it gains from float16 whatever its operands are."""
    if node.kind in ("Einsum", "Gather", "MatMul"):  # rotary angles are a product too
        return _weight_of(node) is not None
    return node.kind in _PRODUCTS


def _takes_float16(node: Node) -> bool:
    if (schema := ops.schema(node.op.name, node.op.domain, node.op.version)) is None:
        return node.kind in _MASK_SLOTS
    return "tensor(float16)" in schema.outputs[0].types


def _peak(tensor: Tensor) -> float:
    sizes = np.abs(tensor.array())
    return float(sizes.max(where=sizes < np.inf, initial=0))


def _masks(graph: Graph) -> set[Value]:
    """What may be as large as a huge constant, although the measured inputs hid nothing."""
    found: set[Value] = set()
    for node in graph.nodes:
        if node.tensor is not None:
            is_huge = node.out.dtype is FLOAT32 and _peak(node.tensor) > FLOAT16.largest
            found.update(node.outputs * is_huge)
        elif node.kind not in _BOUNDING and not found.isdisjoint(node.operands):
            found.update(value for value in node.outputs if value.dtype is FLOAT32)
    return found


class Halves(Conversion):
    ladder = ("fp16",)

    def __init__(self, model: Model, keep: Sequence[str], peaks_of: Peaks) -> None:
        self._model, self._make = model, Maker(model)
        self._constants: dict[tuple[Value, bool], Value] = {}
        reached = {graph: list(self._reached(graph)) for graph in model.graph.all_graphs()}
        touched = (v for node in reached[model.graph] for v in (*node.operands, *node.outputs))
        probed = [
            value
            for value in dict.fromkeys(touched)
            if value.dtype is FLOAT32
            and stored_weight(value).tensor is None
            and value.slot not in value.node.omitted
        ]
        self._peaks = dict(zip(probed, peaks_of(probed), strict=True))
        self._masks = set[Value]().union(*map(_masks, reached))
        nodes = (node for own in reached.values() for node in own)
        self.candidates = [each for node in nodes if (each := self._candidate(node, keep))]

    @staticmethod
    def _reached(graph: Graph) -> list[Node]:
        """The nodes that are float16 if nothing is kept wider."""
        found: dict[Node, None] = {}
        for node in graph.nodes:
            follows = node.kind in _FOLLOWERS | _PRODUCTS and any(
                v.node in found for v in node.operands
            )
            is_float = not node.is_leaf and node.out.dtype is FLOAT32
            if is_float and (follows or _starts(node)) and _takes_float16(node):
                found[node] = None
        return list(found)

    def _candidate(self, node: Node, keep: Sequence[str]) -> Candidate | None:
        """None for a node that stays float32 as a matter of course."""
        weight = _weight_of(node)
        named = partial(
            Candidate, (*node.origin.names, node.kind)[0], node, weight.shape if weight else ()
        )
        if node.origin.matches(keep):
            return named((), KEPT_BY_USER)
        operands = [node.operands[i] for i in _floats(node) if i != _MASK_SLOTS.get(node.kind)]
        if any(value.item and abs(value.item) < _LEAST_NORMAL for value in operands):
            return None
        if node.kind not in _MASK_SLOTS and not self._masks.isdisjoint(operands):
            return None
        peak = max(self._peaks.get(value, 0) for value in (*operands, *node.outputs))
        if peak * _HEADROOM > FLOAT16.largest:
            return named((), f"its values reach {peak:.2g}, too near the end of float16")
        return named(["fp16"])

    def applied(self, chosen: Assignment) -> Graph:
        return everywhere(self._model.graph, partial(self._converted, chosen, is_real=True))

    def simulated(self, chosen: Assignment) -> Graph:
        """On a CPU, onnxruntime would not round between one float16 node and the next."""
        return everywhere(self._model.graph, partial(self._converted, chosen, is_real=False))

    def _constant(self, weight: Value, is_real: bool) -> Value:
        tensor = known(weight.tensor)
        if (weight, is_real) not in self._constants:
            half = Tensor(FLOAT16, tensor.shape, lambda: tensor.array().astype(np.float16))
            made = constant(half, weight.name) if is_real else in_16_bits(weight, FLOAT16)
            self._constants[weight, is_real] = made
        return self._constants[weight, is_real]

    def _converted(self, chosen: Assignment, graph: Graph, is_real: bool) -> Graph:
        """Each result keeps its type by a Cast, and `halves` has what that is a Cast of."""
        make, allowed = self._make, {candidate.node for candidate in chosen}
        overflowing = {
            c.node for c in self.candidates if not c.precisions and c.limit != KEPT_BY_USER
        }
        halves: dict[Value, Value] = {}
        narrow: set[Node] = set()

        def halved(value: Value) -> Value:
            if value not in halves:
                if (weight := stored_weight(value)).tensor is not None:
                    made = self._constant(weight, is_real)
                    halves[value] = (
                        made if weight == value else value.node.with_operands([made]).out
                    )
                else:
                    made = make.cast(value, FLOAT16)
                    halves[value] = made if is_real else make.cast(made, FLOAT32)
            return halves[value]

        def floored(mask: Value) -> Value:
            key = mask, make.opset
            if key not in floors:
                floors[key] = make("Where", make("Less", mask, _MASK_FLOOR), _MASK_FLOOR, mask)
            return floors[key]

        floors: dict[object, Value] = {}

        def visit(old: Node, node: Node) -> Sequence[Value] | None:
            operands = list(node.operands)
            if old.kind in ("Shape", "Size") and old.operand(0).node in narrow:
                return node.with_operands([halves[node.operand(0)]], equivalent=False).outputs
            if old in overflowing and _starts(old):
                weights = (v for v in operands if v.tensor and v.dtype is FLOAT32)
                swapped = {v: self._constant(v, is_real=False) for v in weights}
                return node.with_operands([swapped.get(v, v) for v in operands]).outputs
            if old not in allowed or not (
                _starts(old) or any(v.node in narrow for v in old.operands)
            ):
                return None
            narrow.add(old)
            for slot in _floats(old):
                is_mask = slot == _MASK_SLOTS.get(old.kind)
                operands[slot] = halved(floored(operands[slot]) if is_mask else operands[slot])
            results = []
            for before, value in zip(
                old.outputs, node.with_operands(operands).outputs, strict=True
            ):
                if before.dtype is FLOAT32 and value.slot not in old.omitted:
                    half = value if is_real else halved(value)
                    value = make.cast(half, FLOAT32)
                    halves[value] = half
                results.append(value)
            return results

        return graph.transform(visit)
