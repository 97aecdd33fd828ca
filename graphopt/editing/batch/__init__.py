"""`--dynamic`: freeing a batch that was fixed at export.

The batch is followed through the graph, and each size that has it built in is computed
instead. A batch of 1 leaves no trace in a shape, so where a Reshape puts it is a guess, which
verify/batches.py puts to the test.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx

from graphopt.editing.batch.following import Follower
from graphopt.editing.batch.places import ADDED, BatchMaker, BatchPlace, Followed
from graphopt.errors import InputError
from graphopt.ir import scalar as sc
from graphopt.ir.model import Model
from graphopt.ir.node import Value
from graphopt.ir.operators import known
from graphopt.ir.types import Type, input_dim, input_number


@dataclass(frozen=True)
class Freed:
    """`places` and `counterparts` go by the values of the fixed model."""

    fixed: Model
    model: Model
    batch: int
    places: Mapping[Value, BatchPlace]
    counterparts: Mapping[Value, Value]


def with_free_batch(
    model: Model, axes: Mapping[str, Mapping[int, str]], keeps_apart: bool
) -> Freed:
    """`axes` gives the dim's new name by input and axis. The input "" stands for all of them.

    `keeps_apart` chooses between two guesses at a Reshape that has no axis for a batch of 1: that
    the batch is merged with another axis, or that it needs one of its own.
    """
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
    to = BatchMaker(model, batch)
    follower = Follower(to, symbol, graph.inputs, keeps_apart)
    follower.graph(graph, list(map(Followed, inputs, map(starts.get, graph.inputs))))
    followed, axis = follower.followed, next(iter(starts.values())).axis
    for value in graph.outputs:  # the batch goes where the input has it, if there is room
        if followed[value].place == ADDED and (value.shape or ())[axis : axis + 1] == (sc.ONE,):
            to.at = value.node
            followed[value] = to.merged(followed[value].value, axis)
    shell = onnx.GraphProto()
    shell.CopyFrom(graph.shell)
    ends = zip((*shell.input, *shell.output), (*graph.inputs, *graph.outputs), strict=True)
    for info, value in ends:
        if (place := followed[value].place) and info.type.tensor_type.HasField("shape"):
            factor = place.size // batch
            _declare(info, place, label if factor == 1 else f"{factor}*{label}")
    outputs = tuple(followed[value].value for value in graph.outputs)
    graph = replace(graph, inputs=inputs, outputs=outputs, shell=shell)
    places = {old: new.place for old, new in followed.items() if new.place}
    counterparts = {old: new.value for old, new in followed.items()}
    return Freed(model, replace(model, graph=graph, is_edited=True), batch, places, counterparts)


def _declare(info: onnx.ValueInfoProto, place: BatchPlace, name: str) -> None:
    dims = info.type.tensor_type.shape.dim
    if place.is_added:
        dims.insert(0, onnx.TensorShapeProto.Dimension())
    if place.axis < len(dims):
        dims[place.axis].dim_param = name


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
