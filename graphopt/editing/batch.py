"""`--dynamic`: freeing a batch that was fixed at export.

The batch is followed through the main graph, and each size that has it built in is computed
instead. A batch of 1 leaves no trace in a shape, so where a Reshape puts it is a guess, which
verify/batches.py puts to the test.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx

from graphopt.errors import InputError
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Origin, Value, constant
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Type, input_dim, input_number

_ELEMENTWISE = ops.BROADCASTING | ops.COMPARISONS | {"Where"}
_SIZES_OPERAND = {"Reshape": 1, "Expand": 1, "Resize": 3}
_INITIAL_STATES = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}


class BatchPlace(NamedTuple):
    """The axis of `size` that has the batch in it. Merged with others, it is [outer, batch, ..]."""

    axis: int
    size: int
    outer: int = 1


@dataclass(frozen=True)
class Freed:
    """`places` and `counterparts` go by the values of the fixed model, in its order."""

    fixed: Model
    model: Model
    batch: int
    places: Mapping[Value, BatchPlace]
    counterparts: Mapping[Value, Value]


def obstacle(node: Node, why: str) -> InputError:
    return InputError(f"the batch cannot be freed: {node} {why}")


def with_free_batch(model: Model, axes: Mapping[str, Mapping[int, str]]) -> Freed:
    """`axes` gives the dim's new name by input and axis. The input "" stands for all of them."""
    label, starts = _starts(model, axes)
    graph, batch = model.graph, next(iter(starts.values())).size
    numbers = (input_number(d) or 0 for v in graph.inputs for d in v.shape or () if not d.is_const)
    symbol = input_dim(label, max(numbers, default=0) + 1)

    def freed(value: Value) -> Type:
        if value not in starts:
            return value.type
        shape, axis = known(value.shape), starts[value].axis
        return Type(value.dtype, (*shape[:axis], symbol, *shape[axis + 1 :]))

    inputs = replace(graph, outputs=()).retyped([*map(freed, graph.inputs)], []).inputs
    follower = _Follower(model, symbol, batch, starts, dict(zip(graph.inputs, inputs, strict=True)))
    outputs = graph.transform(follower.visit, equivalent=False).outputs
    shell = onnx.GraphProto()
    shell.CopyFrom(graph.shell)
    ends = zip((*shell.input, *shell.output), (*graph.inputs, *graph.outputs), strict=True)
    for info, value in ends:
        dims = info.type.tensor_type.shape.dim
        if (place := follower.places.get(value)) and place.axis < len(dims):
            factor = place.size // batch
            dims[place.axis].dim_param = label if factor == 1 else f"{factor}*{label}"
    graph = replace(graph, inputs=inputs, outputs=outputs, shell=shell)
    free = replace(model, graph=graph, has_new_inputs=True)
    return Freed(model, free, batch, follower.places, follower.counterparts)


def _starts(
    model: Model, axes: Mapping[str, Mapping[int, str]]
) -> tuple[str, dict[Value, BatchPlace]]:
    fed = {value.name: value for value in model.graph.inputs if value.name not in model.defaults}
    if unknown := axes.keys() - {"", *fed}:
        raise InputError(f"there is no input {min(unknown)!r}; the inputs are: {', '.join(fed)}")
    labels = {label for own in axes.values() for label in own.values()}
    if len(labels) != 1 or not all(labels) or any(len(own) != 1 for own in axes.values()):
        raise InputError("--dynamic frees one batch: give one axis of each input, under one name")
    starts = {}
    for name, value in fed.items():
        for axis in axes.get(name, axes.get("", {}) if value.shape else {}):
            shape = value.shape or ()
            if not 0 <= axis < len(shape):
                raise InputError(f"the input {name!r} is {value.type}, which has no axis {axis}")
            if not (size := shape[axis].static):
                raise InputError(f"axis {axis} of the input {name!r} has no fixed size to free")
            starts[value] = BatchPlace(axis, size)
    if len({place.size for place in starts.values()}) != 1:
        sizes = ", ".join(f"{value.name} has {place.size}" for value, place in starts.items())
        raise InputError(f"--dynamic needs inputs with one batch size: {sizes or 'there are none'}")
    return labels.pop(), starts


class _Follower:
    """Rebuilds each node for any batch, and notes where the batch is in its outputs."""

    def __init__(
        self,
        model: Model,
        symbol: Expr,
        batch: int,
        starts: Mapping[Value, BatchPlace],
        inputs: Mapping[Value, Value],
    ) -> None:
        self._model, self._symbol, self._batch, self._inputs = model, symbol, batch, inputs
        self.places, self.counterparts = dict(starts), dict(inputs)
        self._origin = Origin()
        self._fed = set(inputs.values())  # and all that is computed from their elements

    def visit(self, old: Node, new: Node) -> Sequence[Value] | None:
        if old.out in self._inputs:
            return [self._inputs[old.out]]
        batched = [value for value in old.operands if value in self.places]
        self._origin = Origin(sources=old.origin.names)
        try:
            if old.kind in ("Reshape", "Flatten") and old.operand(0) in batched:
                self.places[old.out] = self._place_in_view(old)
                new = self._sized(old, new)
            elif old.kind in _SIZES_OPERAND and old.operand(0) in batched:
                self.places[old.out] = self._aligned(old.operand(0), old.out)
                new = self._sized(old, new)
            elif old.kind not in ("Shape", "Size"):
                new = self._with_operands_spread(old, new, batched[0]) if batched else new
                self._place_outputs(old, new, batched)
        except NotKnown:
            raise obstacle(old, "has sizes that cannot be inferred") from None
        if old.kind not in ("Shape", "Size") and not self._fed.isdisjoint(new.operands):
            self._fed.update(new.outputs)
        self.counterparts.update(zip(old.outputs, new.outputs, strict=True))
        return new.outputs

    def _place_in_view(self, view: Node) -> BatchPlace:
        """As many elements come before the batch as did in the operand."""
        source, result = self.places[view.operand(0)], known(view.out.shape)
        before = sc.product(ops.dims(view)[: source.axis]) * source.outer
        options = []
        for axis, size in enumerate(result):
            passed = sc.product(result[:axis])
            outer = sc.ONE if before is passed else before // passed
            fits = outer.static and size.static and outer * passed is before
            if fits and int(size) % (int(outer) * self._batch) == 0:
                options.append(BatchPlace(axis, int(size), int(outer)))
        if not options:
            raise obstacle(view, "splits it, or merges it with a size that is not fixed")

        def doubt(place: BatchPlace) -> tuple[bool, ...]:
            is_alone = place.size == self._batch
            holds_features = place.axis == len(result) - 1
            return not is_alone, holds_features, place.outer > 1, place.axis != source.axis

        return min(options, key=doubt)

    def _aligned(self, operand: Value, result: Value) -> BatchPlace:
        """Where broadcasting puts an operand's batch."""
        place, shape = self.places[operand], known(result.shape)
        axis = place.axis + len(shape) - len(known(operand.shape))
        if shape[axis].static not in (None, place.size):
            raise obstacle(result.node, f"stretches it to a fixed size of {shape[axis]}")
        return place._replace(axis=axis)

    def _place_outputs(self, old: Node, new: Node, batched: Sequence[Value]) -> None:
        used = (value for value in old.outputs if self._model.graph.use_count(value))
        for before, after in ((value, new.outputs[value.slot]) for value in used):
            if after.type.values is not None and not batched:  # it is made of sizes
                continue
            axes = [i for i, size in enumerate(after.shape or ()) if self._symbol in size.free]
            if len(axes) > 1:
                raise obstacle(old, "sets its samples against each other")
            if axes:
                self.places[before] = self._place_on(old, after, axes[0], batched)
            elif batched:
                # Inference may have lost track of it. If so, it is likely to be where it was.
                place = self.places[batched[0]]
                sizes = (after.shape or ())[place.axis : place.axis + 1]
                is_lost = after.shape is None or any(map(_is_unknown, sizes))
                if not is_lost:
                    raise obstacle(old, "takes the batch's axis away")
                self.places[before] = place

    def _place_on(self, old: Node, after: Value, axis: int, batched: Sequence[Value]) -> BatchPlace:
        size = known(after.shape)[axis]
        one, two, many = (sc.substitute(size, {self._symbol: sc.const(n)}) for n in (1, 2, 97))
        if not one.is_const:
            one, two, many = (_unbroadcast(each) for each in (one, two, many))
        if not one.static or (two.static, many.static) != (2 * int(one), 97 * int(one)):
            raise obstacle(old, "gives a size that does not grow with the batch")
        fixed = int(one) * self._batch
        alike = (self.places[value] for value in batched if self.places[value].size == fixed)
        return BatchPlace(axis, fixed, next((place.outer for place in alike), 1))

    def _with_operands_spread(self, old: Node, new: Node, batched: Value) -> Node:
        """Operands such as a class token are the same for each sample, and sized for the batch."""
        place, operands = self.places[batched], list(new.operands)
        for index, value in enumerate(old.operands):
            if value in self.places or not value.shape or batched.shape is None:
                continue
            if old.kind in _ELEMENTWISE:
                axis = place.axis + len(value.shape) - len(batched.shape)
                if axis >= 0 and value.shape[axis].static not in (None, 1):
                    self._aligned(batched, old.out)
                    operands[index] = self._first_sample(old, operands[index], axis, place)
                continue
            if old.kind == "Concat" and ops.axis_of(old) != place.axis:
                axis = place.axis
            elif index in _INITIAL_STATES.get(old.kind, ()):
                axis = 0 if old.attribute("layout") else 1
            else:
                continue
            one = self._first_sample(old, operands[index], axis, place)
            ones = _literal([1] * len(value.shape))
            sizes = self._with_batch(ones, len(value.shape), axis, batched, self._batch)
            operands[index] = self._make("Expand", one, sizes)
        return new if tuple(operands) == new.operands else new.with_operands(operands)

    def _first_sample(self, user: Node, value: Value, axis: int, place: BatchPlace) -> Value:
        if place.size != self._batch:
            raise obstacle(user, f"has an operand that is sized for a batch of {self._batch}")
        if place.size > 1 and value in self._fed:
            raise obstacle(user, "reads an input whose batch is still fixed: free that one too")
        return value if place.size == 1 else self._make("Gather", value, _literal([0]), axis=axis)

    def _sized(self, old: Node, new: Node) -> Node:
        """The node, with the batch's size as it runs in place of the one that it was given."""
        place, data = self.places[old.out], old.operand(0)
        index = _SIZES_OPERAND.get(old.kind)
        if index is None or not old.operand(index).present or old.operand(index).ints == ():
            return new
        sizes = new.operand(index)
        (count,) = known(sizes.type.static_shape)
        axes = [ops.wrap(a, len(ops.dims(old))) for a in old.attribute("axes", ())]
        axes = axes or [*range(len(known(old.out.shape)))][-count:]
        if place.axis not in axes:
            return new
        operands = list(new.operands)
        if old.kind == "Reshape" and 0 in (sizes.ints or ()) and old.out.type.static_shape:
            sizes = _literal(old.out.type.static_shape)  # a 0 may copy the batch to another axis
        operands[index] = self._with_batch(sizes, count, axes.index(place.axis), data, place.size)
        return new.with_operands(operands)

    def _with_batch(self, sizes: Value, count: int, index: int, like: Value, size: int) -> Value:
        """Some sizes, of which one grows from `size` as the batch in `like` does."""
        place = self.places[like]
        shape = self._make("Shape", self.counterparts[like])
        batch = self._make("Gather", shape, _literal([place.axis]))
        if place.size != self._batch:
            batch = self._make("Div", batch, _literal([place.size // self._batch]))
        is_batch = np.arange(count) == index
        others = self._make("Mul", sizes, _literal(~is_batch))
        grown = self._make("Mul", batch, _literal(is_batch * (size // self._batch)))
        return self._make("Add", others, grown)

    def _make(self, op: str, *operands: Value, **attributes: int) -> Value:
        return Node(self._model.operator(op), operands, attributes, origin=self._origin).out


def _literal(numbers: Sequence[int] | np.ndarray) -> Value:
    return constant(np.array(numbers, np.int64))


def _is_unknown(size: Expr) -> bool:
    return any(input_number(symbol) is None for symbol in size.free)


def _unbroadcast(size: Expr) -> Expr:
    """Of sizes that broadcast together, the one that is known."""
    if size.op != "broadcast":
        return size
    return next((member for member in size.args if member.is_const), size)
