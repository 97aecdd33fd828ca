"""fp16: products, attention and tables, and whatever only passes their results on.

All else stays float32: masks, positions, counts, divisors, and the statistics of a norm. The Casts
between the two end up inside the fusions, which compute in float32 anyway.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial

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
from graphopt.precision.ranges import MASK_SLOTS, PRODUCTS, Ranges, is_integer_cast, peak
from graphopt.precision.weights import LEAST_WEIGHTS, in_16_bits

Peaks = Callable[[Collection[Value]], Mapping[Value, float]]  # as `measured_peaks` gives them

_WIDE_RANGE = frozenset({"Exp", "Expm1", "Log", "Pow", "Reciprocal"})
_FOLLOWERS = (ops.UNARY | ops.BROADCASTING | ops.VIEWS) - _WIDE_RANGE | frozenset(
    """AveragePool BatchNormalization Clip Concat Expand Gather GlobalAveragePool
    GroupNormalization InstanceNormalization LayerNormalization MaxPool Pad Resize RMSNormalization
    RotaryEmbedding Slice Softmax Split Tile Transpose Where""".split()
)
_HEADROOM = 4  # for inputs beyond those that were measured
_LEAST_NORMAL = 2.0**-14
_MASK_FLOOR = -FLOAT16.largest / 2  # a score can be added to it
_UNMEASURED = "the inputs do not reach it, so its values were not measured"
_UNBOUNDED = "its values may leave float16's range at other sizes, or where a divisor is 0"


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
    return node.kind in PRODUCTS


def _takes_float16(node: Node) -> bool:
    if (schema := ops.schema(node.op.name, node.op.domain, node.op.version)) is None:
        return node.kind in MASK_SLOTS
    return "tensor(float16)" in schema.outputs[0].types and not node.attribute("training_mode")


def _fits_float16(weight: Value) -> bool:
    if weight.tensor is None or weight.dtype is not FLOAT32:
        return False
    return _LEAST_NORMAL * _HEADROOM <= peak(weight.tensor) <= FLOAT16.largest


class Halves(Conversion):
    ladder = ("fp16",)

    def __init__(self, model: Model, keep: Sequence[str], peaks_of: Peaks) -> None:
        self._model, self._make = model, Maker(model)
        self._constant = cache(_half_weight)
        nodes = dict.fromkeys(n for graph in model.graph.all_graphs() for n in self._reached(graph))
        touched = (v for node in nodes for v in (*node.operands, *node.outputs))
        probed = {
            value
            for value in touched
            if value.dtype is FLOAT32
            and not value.type.is_sequence
            and stored_weight(value).tensor is None
            and value.slot not in value.node.omitted
        }
        casts = (node.out for node in model.graph.operators() if is_integer_cast(node))
        self._peaks = peaks_of(probed.union(casts))
        self._ranges = Ranges(model.graph, self._peaks)
        self.candidates = [each for node in nodes if (each := self._candidate(node, keep))]

    @staticmethod
    def _reached(graph: Graph) -> list[Node]:
        """The nodes that are float16 if nothing is kept wider."""
        found: dict[Node, None] = {}
        for node in graph.nodes:
            follows = node.kind in _FOLLOWERS | PRODUCTS and any(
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
        if self._peaks.keys().isdisjoint(node.outputs) and stored_weight(node.out).tensor is None:
            return named((), _UNMEASURED) if _starts(node) else None
        operands = [node.operands[i] for i in _floats(node) if i != MASK_SLOTS.get(node.kind)]
        if any(value.item and abs(value.item) < _LEAST_NORMAL for value in operands):
            return None
        if node in self._ranges.dividing:
            return None
        if not self._ranges.unbounded.isdisjoint(
            (*(node.operands[i] for i in _floats(node)), node.out)
        ):
            return named((), _UNBOUNDED) if _starts(node) else None
        if node.kind not in MASK_SLOTS and not self._ranges.masks.isdisjoint(operands):
            return None
        largest = max(self._peaks.get(value, 0) for value in (*operands, *node.outputs))
        if largest * _HEADROOM > FLOAT16.largest:
            return named((), f"its values reach {largest:.2g}, too near the end of float16")
        return named(["fp16"])

    def applied(self, chosen: Assignment) -> Graph:
        return self._converted(chosen, is_real=True)

    def simulated(self, chosen: Assignment) -> Graph:
        """On a CPU, onnxruntime would not round between one float16 node and the next."""
        return self._converted(chosen, is_real=False)

    def _converted(self, chosen: Assignment, is_real: bool) -> Graph:
        allowed = {candidate.node for candidate in chosen}
        refused = (each for each in self.candidates if not each.precisions)
        overflowing = {
            each.node for each in refused if each.limit not in (KEPT_BY_USER, _UNMEASURED)
        }

        def rewrite(graph: Graph) -> Graph:
            halving = _Halving(self._make, self._constant, is_real)

            def visit(old: Node, node: Node) -> Sequence[Value] | None:
                if old in allowed and (_starts(old) or halving.makes_any(node.operands)):
                    return halving.narrowed(node)
                if old in overflowing and _starts(old):
                    return halving.with_rounded_weights(node)
                is_measured = old.kind in ("Shape", "Size") and halving.makes_any(node.operands)
                return (
                    node.with_operands([halving.of(node.operand(0))]).outputs
                    if is_measured
                    else None
                )

            return graph.transform(visit)

        return everywhere(self._model.graph, rewrite)


def _half_weight(weight: Value, is_real: bool) -> Value:
    tensor = known(weight.tensor)
    half = Tensor(FLOAT16, tensor.shape, lambda: tensor.array().astype(np.float16))
    return constant(half, weight.name) if is_real else in_16_bits(weight, FLOAT16)


class _Halving:
    """For one graph. Each result keeps its type by a Cast, which goes if only halves read it.

    Unless it `is_real`, a half is a float32 that has been rounded.
    """

    def __init__(
        self, make: Maker, weight_of: Callable[[Value, bool], Value], is_real: bool
    ) -> None:
        self._make, self._weight_of, self._is_real = make, weight_of, is_real
        self._made: dict[Value, Value] = {}  # by its Cast
        self.of, self._floored = cache(self._half), cache(self._with_floor)

    def makes_any(self, values: Sequence[Value]) -> bool:
        return any(value in self._made for value in values)

    def _half(self, value: Value) -> Value:
        if value in self._made:
            return self._made[value]
        if (weight := stored_weight(value)).tensor is not None:
            half = self._weight_of(weight, self._is_real)
            return half if weight == value else value.node.with_operands([half]).out
        half = self._make.cast(value, FLOAT16)
        return half if self._is_real else self._make.cast(half, FLOAT32)

    def _with_floor(self, mask: Value) -> Value:
        return self._make("Where", self._make("Less", mask, _MASK_FLOOR), _MASK_FLOOR, mask)

    def narrowed(self, node: Node) -> Sequence[Value]:
        operands = list(node.operands)
        for slot in _floats(node):
            is_mask = slot == MASK_SLOTS.get(node.kind)
            operands[slot] = self.of(self._floored(operands[slot]) if is_mask else operands[slot])
        results = list(node.with_operands(operands).outputs)
        # The statistics that a norm may also give have a type of their own.
        for slot, type in enumerate(node.types[:1] if "Norm" in node.kind else node.types):
            if type.dtype is FLOAT32 and slot not in node.omitted:
                half = results[slot] if self._is_real else self.of(results[slot])
                results[slot] = self._make.cast(half, FLOAT32)
                self._made[results[slot]] = half
        return results

    def with_rounded_weights(self, node: Node) -> Sequence[Value]:
        weights = filter(_fits_float16, node.operands)
        rounded = {weight: self._weight_of(weight, False) for weight in weights}
        return node.with_operands([rounded.get(value, value) for value in node.operands]).outputs
