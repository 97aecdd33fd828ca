"""What the passes count on in a model, checked as it is imported.

onnx's own checker will not do: it refuses unsorted nodes, newer opsets and onnxruntime's operators.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TypeAlias

import onnx
from onnx import AttributeProto

from graphopt.errors import InputError
from graphopt.ir.graph import Graph
from graphopt.ir.node import Op, Value
from graphopt.ir.operators import attribute_types, known, required_attributes, schema

MAX_NESTING = 64  # of graphs and function calls together
MAX_NODES = 2_000_000

FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name, overload
Attributes: TypeAlias = Mapping[str, AttributeProto]


def check_text(*names: str | bytes) -> None:
    """Protobuf hands over as bytes any string that is not UTF-8."""
    for name in names:
        if isinstance(name, bytes):
            raise InputError(f"the model is damaged: {name!r} is not UTF-8")


def as_text(text: str | bytes) -> str:
    """For a string that no caller goes by. onnxruntime takes one in any encoding."""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def check_distinct(names: Iterable[str]) -> None:
    seen: set[str] = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"the value {name!r} is defined twice")
        seen.add(name)


def check_size(nodes: int, depth: int) -> None:
    if nodes > MAX_NODES:
        raise InputError(f"the model has more than {MAX_NODES:,} nodes, with its functions inlined")
    if depth > MAX_NESTING:
        raise InputError(f"graphs and function calls nest more than {MAX_NESTING} deep")


def check_expansion(
    graph: onnx.GraphProto, functions: Mapping[FunctionKey, onnx.FunctionProto]
) -> None:
    """Count the nodes before any is inlined: forty small functions can make a trillion."""
    sizes: dict[FunctionKey, int] = {}

    def size(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        check_size(len(nodes), depth)
        total = len(nodes)
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in functions and key not in sizes:
                sizes[key] = size(functions[key].node, depth + 1)
            total += sizes.get(key, 0) + sum(size(g.node, depth + 1) for g in graphs_of(node))
        check_size(total, depth)
        return total

    size(graph.node, 0)


def graphs_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute[:] if attribute.HasField("g"))


def nodes_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their nested graphs."""
    for node in nodes:
        yield node
        for graph in graphs_of(node):
            yield from nodes_in(graph.node)


@cache
def _optional_inputs(op: Op) -> frozenset[int]:
    formals = enumerate(known(schema(op.name, op.domain, op.version)).inputs)
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    return frozenset(index for index, formal in formals if formal.option == optional)


def check_form(
    op: Op, operands: Sequence[Value], outputs: int, given: Attributes, label: str
) -> None:
    """A node whose operator is understood has the operands and attributes of its schema."""
    signature = op.name, op.domain, op.version
    found = known(schema(*signature))
    if not found.min_input <= len(operands) <= found.max_input:
        raise InputError(f"{label} cannot take {len(operands)} inputs in opset {op.version}")
    if not found.min_output <= outputs <= found.max_output:
        raise InputError(f"{label} cannot have {outputs} outputs in opset {op.version}")
    for index, operand in enumerate(operands):
        if not operand.present and index not in _optional_inputs(op):
            raise InputError(f"{label} lacks its input {index}, which is not optional")
    if missing := required_attributes(*signature).difference(given):
        raise InputError(f"{label} lacks the attribute {min(missing)!r}")
    expected = attribute_types(*signature)
    for key, attribute in given.items():
        if key not in expected and attribute.type == AttributeProto.GRAPH:
            raise InputError(f"{label} cannot have the graph {key!r}")
        if int(expected.get(key, attribute.type)) != attribute.type:
            kind = expected[key].name
            raise InputError(f"the attribute {key!r} of {label} is not of the type {kind}")
    if op.name == "Loop" and outputs < len(operands) - 2:
        raise InputError(f"{label} carries {len(operands) - 2} values, but has {outputs} outputs")
    if op.name == "Scan" and not 0 < given["num_scan_inputs"].i <= len(operands):
        raise InputError(f"{label} cannot scan {given['num_scan_inputs'].i} of its inputs")


def check_bodies(
    op: Op, inputs: int, outputs: int, bodies: Mapping[str, Graph], label: str
) -> None:
    """The graphs of such a node take and give as many values as it has for them."""
    if op.name == "If":
        inputs = 0
    elif op.name == "Loop":
        outputs += 1  # the condition
    elif op.name == "Scan" and op.version < 9:
        inputs -= 1  # the lengths
    for name, body in bodies.items():
        if (len(body.inputs), len(body.outputs)) != (inputs, outputs):
            raise InputError(
                f"the {name} of {label} has {len(body.inputs)} inputs and {len(body.outputs)} "
                f"outputs, not {inputs} and {outputs}"
            )
