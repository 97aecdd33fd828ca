"""ONNX operators in terms of the primitives."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from graphopt.fusion.decompose import (
    attending,
    attention,
    images,
    movement,
    pointwise,
    products,
    quantised,
    random,
    reductions,
    sliding,
)
from graphopt.fusion.decompose.primitives import Formula, Program, Refusal
from graphopt.fusion.decompose.registry import (
    CPU_DECOMPOSITIONS,
    DECOMPOSITIONS,
    GPU_DECOMPOSITIONS,
    SHAPE_OPERANDS,
    Site,
)
from graphopt.fusion.decompose.skipping import Axes, live_elements
from graphopt.ir import scalar as sc
from graphopt.ir.attention import blocks_in
from graphopt.ir.graph import Graph
from graphopt.ir.model import Device, flattened
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import VIEWS, NotKnown, known

__all__ = [
    "CPU_DECOMPOSITIONS",
    "DECOMPOSITIONS",
    "SHAPE_OPERANDS",
    "attention",
    "decompose",
    "images",
    "movement",
    "pointwise",
    "products",
    "quantised",
    "random",
    "reductions",
    "sliding",
]

_TYPED_CONSTANTS = 9  # the opset from which a Constant node holds any type


def decompose(
    body: Graph, device: Device, row_axes: Sequence[Axes] = (), in_place: Collection[int] = ()
) -> Program:
    """The program of a fusion. Its inputs are x0, x1, ... and its outputs y0, y1, ...

    With `row_axes` for each output, it skips the rows that its last input does not mark. The
    outputs `in_place` are caches that share their memory with the inputs that they extend.
    """
    body = flattened(body)
    caches = {body.outputs[index]: f"y{index}" for index in in_place}
    rules = dict[Node, Callable[[Site], Formula]]()
    for block in blocks_in(body):
        with suppress(attending.Untiled):
            weights = attending.shown_weights(block, body)
            if weights is None or (device is Device.CPU and not row_axes):
                name = f"y{body.outputs.index(weights)}" if weights else ""
                rules |= attending.rules_for(block, name)
    if rules:
        with suppress(attending.Untiled):
            return _program(Program(caches), body, device, row_axes, rules)
    return _program(Program(caches), body, device, row_axes, {})


def _program(
    program: Program,
    body: Graph,
    device: Device,
    row_axes: Sequence[Axes],
    own_rules: Mapping[Node, Callable[[Site], Formula]],
) -> Program:
    tensors = dict[Value, Formula]()
    rules = ChainMap(
        GPU_DECOMPOSITIONS if device is Device.GPU else {}, DECOMPOSITIONS, CPU_DECOMPOSITIONS
    )
    given = [(*known(value.shape), *(value.type.values or ())) for value in body.inputs]
    sizes = frozenset[sc.Expr]().union(*(size.free for dims in given for size in dims))

    def tensor(value: Value) -> Formula:
        if value not in tensors:
            dtype, shape, on_host = value.dtype, known(value.shape), value.type.values
            if value.item is not None:
                tensors[value] = program.full(dtype, shape, sc.const(value.item, dtype))
            elif on_host is not None:
                if not all(size.free <= sizes for size in on_host):
                    raise NotKnown
                tensors[value] = movement.table(program, dtype, shape, on_host)
            else:
                tensors[value] = program.input(f"x{body.inputs.index(value)}", dtype, shape)
        return tensors[value]

    for node in body.nodes:
        if node.is_leaf or node.out.type.values is not None:  # the host knows shape arithmetic
            continue
        if node.op.version < _TYPED_CONSTANTS and not all(
            value.tensor is None or value.dtype.is_float for value in node.operands
        ):
            raise Refusal(f"before opset {_TYPED_CONSTANTS}, a function's constants are floats")
        if node not in own_rules and node.kind not in rules:
            raise Refusal(f"kernels do not hold any {node.op.name}")
        try:
            made = (own_rules.get(node) or rules[node.kind])(Site(node, program, tensor))
            results = [made] if isinstance(made, Formula) else made
            for value, result in zip(node.outputs, results, strict=False):
                if value.slot in node.omitted:
                    continue
                if not all(size.free <= sizes for size in known(value.shape)):
                    raise NotKnown
                tensors[value] = result.view(known(value.shape))
                if result.dtype is not value.dtype:
                    raise Refusal(f"{node.op.name} mixes types")
        except NotKnown:
            raise Refusal(f"the shape of {node.op.name} depends on data") from None
    for index, value in enumerate(body.outputs):
        if sc.symbol(f"y{index}", value.dtype) in program.outputs:  # its operator has stored it
            continue
        shape = known(value.shape)
        while (
            value.kind in VIEWS and value.type.values is None
        ):  # the same elements in the same order, with simpler indices
            value = value.node.operand(0)
        live = live_elements(tensor(body.inputs[-1]), shape, row_axes[index]) if row_axes else None
        program.output(f"y{index}", tensor(value), live and live.view(tensor(value).shape))
    return program
