"""Fixing a model's input shapes: `--input-shape` and `--dim`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from graphopt.errors import InputError
from graphopt.ir.model import Model
from graphopt.ir.scalar.expr import MAX_DIM
from graphopt.ir.types import Shape, Type, input_label, shape_of


def with_fixed_shapes(
    model: Model, shapes: Mapping[str, Sequence[int]], dims: Mapping[str, int]
) -> Model:
    """The name "" stands for a model's only input."""
    if not shapes and not dims:
        return model
    graph = model.graph
    given = _by_input(model, shapes)
    labels = {input_label(d) for value in graph.inputs for d in value.shape or () if d.free} - {""}
    if unknown := dims.keys() - labels:
        known = ", ".join(sorted(labels)) or "none"
        raise InputError(f"no input has a dim named {min(unknown)!r}; the named dims are: {known}")
    for size in (*dims.values(), *(size for shape in given.values() for size in shape)):
        if not 0 <= size <= MAX_DIM:
            raise InputError(f"{size} cannot be the size of a dim")

    def fixed(name: str, type: Type) -> Type:
        shape = type.shape and tuple(
            shape_of([dims[input_label(d)]])[0] if d.free and input_label(d) in dims else d
            for d in type.shape
        )
        return replace(type, shape=_overlaid(name, shape, given[name]) if name in given else shape)

    for value in graph.inputs:
        default, shape = model.defaults.get(value.name), fixed(value.name, value.type).shape
        if default is not None:
            _overlaid(value.name, shape, default.shape)
    graph = graph.retyped([fixed(value.name, value.type) for value in graph.inputs], [])
    shell = onnx.GraphProto()
    shell.CopyFrom(graph.shell)
    for info, value in zip(
        (*shell.input, *shell.output), (*graph.inputs, *graph.outputs), strict=True
    ):
        if value.shape is not None and info.type.HasField("tensor_type"):
            _declare(info.type.tensor_type.shape, value.shape)
    return replace(model, graph=replace(graph, shell=shell))


def _by_input(model: Model, shapes: Mapping[str, Sequence[int]]) -> dict[str, Sequence[int]]:
    names = [value.name for value in model.graph.inputs if not value.type.is_sequence]
    fed = [name for name in names if name not in model.defaults]
    if "" in shapes and len(fed) != 1:
        raise InputError(f"say which input the shape is for, as NAME:1,2,3: {', '.join(fed)}")
    given = {name or fed[0]: shape for name, shape in shapes.items()}
    if unknown := given.keys() - names:
        raise InputError(f"there is no input {min(unknown)!r}; the inputs are: {', '.join(names)}")
    return given


def _overlaid(name: str, declared: Shape | None, sizes: Sequence[int]) -> Shape:
    shape = shape_of(sizes)
    if declared is not None:
        pairs = zip(declared, shape, strict=False)
        if len(declared) != len(shape) or any(
            old.is_const and old is not new for old, new in pairs
        ):
            said = ", ".join(str(d) if d.is_const else input_label(d) or "?" for d in declared)
            raise InputError(f"the input {name!r} is [{said}], which cannot be {list(sizes)}")
    return shape


def _declare(proto: onnx.TensorShapeProto, shape: Shape) -> None:
    if len(proto.dim) != len(shape):
        proto.CopyFrom(onnx.TensorShapeProto(dim=[{} for _ in shape]))
    for dim, size in zip(proto.dim, shape, strict=True):
        if size.is_const:
            dim.dim_value = int(size)
