"""Writing nodes in another opset.

Most versions of an operator only allow more types or add an attribute, so a node is held against
the other version's schema. Adapters cover the changes of meaning, which no schema shows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx

from graphopt.editing.opset.definitions import definition
from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir.attributes import from_attribute
from graphopt.ir.dtypes import DType
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import typed_bodies
from graphopt.ir.making import Maker
from graphopt.ir.model import Model
from graphopt.ir.node import ABSENT, Node, Origin, Value, constant
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.types import Type

Adapter: TypeAlias = "Callable[[Node, Respeller], Sequence[Value]]"

_ADAPTERS_OPSET = 18  # the spelling in which adapters make their nodes
_NEGATIVE_AXES, _SEQUENCES = 11, 11  # opsets
# From this opset on, these attributes are the operands after the first.
_OPERANDS: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(ops.REDUCTIONS, (18, ("axes",))),
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, ("axes",))),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "TopK": (10, ("k",)),
    "Upsample": (9, ("scales",)),
}
# The opsets in which an attribute can have this value.
_CHOICES = {
    ("Pad", b"wrap"): range(19, 2**31),
    ("Resize", b"half_pixel_symmetric"): range(19, 2**31),
    ("Resize", b"tf_half_pixel_for_nn"): range(13),
    **{(kind, b"max"): range(18, 2**31) for kind in ("ScatterElements", "ScatterND")},
    **{(kind, b"min"): range(18, 2**31) for kind in ("ScatterElements", "ScatterND")},
}
# These matter only to types that are as new as they are, or they leave the result open.
_DISPENSABLE = frozenset({"round_mode", "saturate", "sorted", "stash_type"})
# These give the same in a wider type, once the result is cast back.
_WIDENING = ops.COMPARISONS | {"Add", "Div", "Mul", "Sub", "IsInf", "Max", "Min", "Relu", "TopK"}
_WIDENING |= {"MaxPool", "Pad", "ReduceMax", "ReduceMin"}
_WIDE_TYPES = (dtypes.INT32, dtypes.INT64, dtypes.FLOAT32, dtypes.FLOAT64)


class Inexpressible(Exception):
    """The other opset cannot say what a node does. The text goes on from the node's name."""


class Respeller(Maker):
    """As a Maker, it makes nodes of opset `version`, whichever that is."""

    def __init__(self, model: Model, version: int, adapters: Mapping[str, Adapter]) -> None:
        super().__init__(replace(model, opsets={"": _ADAPTERS_OPSET}))
        self.version, self._adapters = version, adapters
        self.at: Node | None = None  # the model's node that is being converted

    def __call__(self, kind: str, *operands: Value | float, **attributes: Any) -> Value:
        made = super().__call__(kind, *operands, **attributes).node
        made.origin = Origin(sources=known(self.at).origin.names)
        return self.converted(made)[0]

    def graph(self, graph: Graph) -> Graph:
        def visit(_: Node, node: Node) -> Sequence[Value]:
            node = self.at = self._with_bodies_converted(node)
            results = self.converted(node)
            for old, new in zip(node.outputs, results, strict=True):
                if new.present and new not in node.operands and new.node.output_count == 1:
                    new.node.origin = replace(node.origin, outputs=(old.name,))
            return results

        return graph.transform(visit, equivalent=False)

    def _with_bodies_converted(self, node: Node) -> Node:
        bodies = {name: self.graph(body) for name, body in typed_bodies(node).items()}
        return node.with_bodies(bodies, node.captured) if bodies else node

    def converted(self, node: Node) -> Sequence[Value]:
        if node.kind == "TensorList" and self.version < _SEQUENCES:
            raise Inexpressible("makes a sequence")
        if node.op.domain or not ops.is_understood(node):
            return node.outputs
        own, other = (ops.schema(node.kind, "", v) for v in (node.op.version, self.version))
        if other and other.since_version == known(own).since_version:
            return self._made(node, node.kind, node.operands, node.attributes)
        try:
            return (
                self._adapters[node.kind](node, self)
                if node.kind in self._adapters
                else self.fit(node)
            )
        except NotKnown:
            refusal = Inexpressible("has a rank or an argument that is known only as it runs")
        except Inexpressible as error:
            refusal = error
        at = self.at
        with suppress(Inexpressible):
            if wider := self._wider_type(node):
                return self._widened(node, wider)
            if body := definition(node):
                return self._inlined(node, body)
        self.at = at
        raise refusal

    def _wider_type(self, node: Node) -> DType | None:
        """One that holds every number of a type which the new opset's operator does not take."""
        own = node.operand(0).dtype
        if node.kind not in _WIDENING or not own.is_plain or self.takes(node.kind, own):
            return None
        exact = (
            each for each in _WIDE_TYPES if each.bits > own.bits and each.is_float >= own.is_float
        )
        return next((each for each in exact if self.takes(node.kind, each)), None)

    def _widened(self, node: Node, wider: DType) -> Sequence[Value]:
        own = node.operand(0).dtype
        wide = node.with_operands(
            [self.cast(v, wider) if v.dtype is own else v for v in node.operands]
        )
        wide.origin = Origin(sources=node.origin.names)
        pairs = zip(self.converted(wide), node.outputs, strict=True)
        return [self.cast(new, old.dtype) for new, old in pairs]

    def _inlined(self, node: Node, body: Graph) -> Sequence[Value]:
        given = dict(zip(body.inputs, (v for v in node.operands if v.present), strict=True))

        def visit(old: Node, new: Node) -> Sequence[Value]:
            if old.is_leaf:
                return [given.get(old.out, old.out)]
            new.origin = Origin(sources=node.origin.names)
            return self.converted(self._with_bodies_converted(new))

        results = iter(body.transform(visit, equivalent=False).outputs)
        return [ABSENT if i in node.omitted else next(results) for i in range(node.output_count)]

    def spread(self, listed: Value, axes: Sequence[int], others: Value) -> Value:
        """`others`, which has a number for each axis, with those of `axes` taken from `listed`."""
        (rank,) = known(others.type.static_shape)
        order = {ops.wrap(axis, rank): rank + place for place, axis in enumerate(axes)}
        places = integers(*(order.get(axis, axis) for axis in range(rank)))
        return self("Gather", self("Concat", others, listed, axis=0), places)

    def crosses(self, node: Node, version: int) -> bool:
        """Whether just one of the node's opset and the new one is older than this."""
        return (node.op.version < version) != (self.version < version)

    def takes(self, kind: str, dtype: DType) -> bool:
        found = ops.schema(kind, "", self.version)
        return found is not None and _allows(found.inputs[0], Type(dtype))

    def fit(
        self, node: Node, operands: Sequence[Value] | None = None, kind: str = "", **changes: Any
    ) -> Sequence[Value]:
        """The node in the new opset, with these changes. An attribute that is None is dropped."""
        kind, inputs = kind or node.kind, list(node.inputs if operands is None else operands)
        target = ops.schema(kind, "", self.version)
        if target is None:
            raise Inexpressible("is newer than that")
        attributes = {k: v for k, v in {**node.attributes, **changes}.items() if v is not None}
        since, names = _OPERANDS.get(kind, (0, ()))
        if self.version >= since > node.op.version:
            inputs[1:] = [_as_operand(attributes.pop(name, None), node) for name in names]
        elif self.version < since <= node.op.version:
            for index, name in enumerate(names[: len(inputs) - 1], 1):
                if inputs[index].present:
                    attributes[name] = _as_attribute(inputs[index], name, target)
                inputs[index] = ABSENT
        while not node.bodies and inputs and not inputs[-1].present:
            inputs.pop()
        attributes = self._known_attributes(node, attributes, target)
        _check_ends(node, inputs, target)
        return self._made(node, kind, [*inputs, *node.captured], attributes)

    def _known_attributes(
        self, node: Node, attributes: Mapping[str, Any], target: onnx.defs.OpSchema
    ) -> dict[str, Any]:
        own, kept = known(ops.schema(node.kind, "", node.op.version)).attributes, {}
        for name, value in attributes.items():
            if name in target.attributes:
                kept[name] = value
            elif name in own and value == from_attribute(own[name].default_value):
                continue
            elif name not in _DISPENSABLE and not (name == "dilations" and set(value) == {1}):
                raise Inexpressible(f"needs its attribute {name!r}")
            opsets = _CHOICES.get((node.kind, value)) if isinstance(value, bytes) else None
            if opsets and self.version not in opsets:
                raise Inexpressible(f"needs its {name} {value.decode()!r}")
        if self.version < _NEGATIVE_AXES:
            kept |= {key: _from_front(node, kept[key]) for key in ("axis", "axes") if key in kept}
        return kept

    def _made(
        self, like: Node, kind: str, operands: Sequence[Value], attributes: Mapping[str, Any]
    ) -> Sequence[Value]:
        op, count = ops.operator(kind, "", self.version), like.output_count
        return Node(
            op, operands, attributes, count, like.origin, bodies=like.bodies, omitted=like.omitted
        ).outputs


def integers(*numbers: int) -> Value:
    return constant(np.array(numbers, np.int64))


def elements(value: Value) -> list[Any] | None:
    """Those of a constant, which an exporter may have cast, or computed from sizes."""
    if value.ints is not None:
        return list(value.ints)
    if value.kind in ("Cast", "CastLike") and (inner := elements(value.node.operand(0))):
        return list(np.array(inner).astype(value.dtype.numpy).tolist())
    return None if value.tensor is None else list(value.tensor.array().ravel().tolist())


def _as_operand(attribute: Any, node: Node) -> Value:
    """A lone float has the type of the data."""
    if attribute is None:
        return ABSENT
    if not isinstance(attribute, float):
        numbers = np.atleast_1d(attribute)
        return constant(numbers.astype(np.float32 if node.kind == "Upsample" else np.int64))
    if (dtype := node.operand(0).dtype) is dtypes.UNKNOWN:
        raise NotKnown
    with np.errstate(over="ignore"):  # a bound beyond float16 is infinite
        return constant(np.array(attribute).astype(dtype.numpy))


def _as_attribute(operand: Value, name: str, target: onnx.defs.OpSchema) -> Any:
    numbers, kinds = known(elements(operand)), onnx.defs.OpSchema.AttrType
    match target.attributes[name].type:
        case kinds.FLOAT:
            return float(numbers[0])
        case kinds.INT:
            return numbers[0]
    return tuple(numbers)


def _from_front(node: Node, axes: int | tuple[int, ...]) -> int | tuple[int, ...]:
    if isinstance(axes, tuple):
        return tuple(axis if axis >= 0 else axis + _rank(node) for axis in axes)
    return axes if axes >= 0 else axes + _rank(node)


def _rank(node: Node) -> int:
    return known((node.out if node.kind in ("OneHot", "Unsqueeze") else node.operand(0)).type.rank)


def _check_ends(node: Node, inputs: Sequence[Value], target: onnx.defs.OpSchema) -> None:
    if not target.min_input <= len(inputs) <= target.max_input:
        raise Inexpressible(f"has {len(inputs)} inputs")
    if node.output_count > target.max_output:
        raise Inexpressible(f"has {node.output_count} outputs")
    for values, formals in ((inputs, target.inputs), (node.outputs, target.outputs)):
        for index, value in enumerate(values):
            if not _allows(formals[min(index, len(formals) - 1)], value.type):
                raise Inexpressible(f"works on {value.type}")


def _allows(formal: onnx.defs.OpSchema.FormalParameter, type: Type) -> bool:
    if type.dtype is dtypes.UNKNOWN:
        return True
    tensor = f"tensor({onnx.TensorProto.DataType.Name(type.dtype.code).lower()})"
    return (f"seq({tensor})" if type.is_sequence else tensor) in formal.types
