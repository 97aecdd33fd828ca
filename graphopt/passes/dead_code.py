"""Dead code that reachability alone does not remove: unused outputs and captures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx

from graphopt.ir.graph import Graph
from graphopt.ir.node import ABSENT, Node, Value
from graphopt.passes.context import Pass
from graphopt.passes.rewriter import Replacement, Rewriter, Rules, need

RULES = Rules()
rule = RULES.on


@rule("Dropout LayerNormalization", "an optional output that nothing reads is not computed")
def _optional_outputs(node: Node, rw: Rewriter) -> Replacement:
    need(node.output_count > 1 and not any(map(rw.uses, node.outputs[1:])))
    return rw.like(node, *node.operands)


def _keeping(body: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    shell = onnx.GraphProto(
        name=body.shell.name,
        input=[body.shell.input[i] for i in inputs],
        output=[body.shell.output[i] for i in outputs],
    )
    kept_inputs = tuple(body.inputs[i] for i in inputs)
    return Graph(kept_inputs, tuple(body.outputs[i] for i in outputs), shell, body.captures)


def _narrowed(
    node: Node, operands: Sequence[Value], bodies: dict[str, Graph], live: Sequence[int]
) -> Sequence[Value]:
    need(0 < len(live) < node.output_count)
    origin = replace(node.origin, outputs=tuple(node.outputs[slot].name for slot in live))
    new = Node(node.op, [*operands, *node.captured], {}, len(live), origin, bodies=bodies)
    results = dict(zip(live, new.outputs, strict=True))
    return [results.get(slot, ABSENT) for slot in range(node.output_count)]


@rule("If", "neither branch computes an output that nothing reads")
def _branch_outputs(node: Node, rw: Rewriter) -> Replacement:
    live = [value.slot for value in node.outputs if rw.uses(value)]
    bodies = {name: _keeping(body, [], live) for name, body in node.bodies.items()}
    return _narrowed(node, node.inputs, bodies, live)


@rule("Loop", "a loop does not carry or collect what nothing reads")
def _loop_outputs(node: Node, rw: Rewriter) -> Replacement:
    body, carried = node.bodies["body"], len(node.inputs) - 2
    live = {value.slot for value in node.outputs if rw.uses(value)}
    live |= {0} if rw.opset < 11 else set()  # such a Loop must carry something
    while True:  # a carried value is needed if a needed one is computed from it
        reached = set(_keeping(body, [], [0, *(slot + 1 for slot in live)]).nodes)
        needed = {slot for slot in range(carried) if body.inputs[slot + 2].node in reached}
        if needed <= live:
            break
        live |= needed
    inputs = [0, 1, *(slot + 2 for slot in sorted(live) if slot < carried)]
    narrow = _keeping(body, inputs, [0, *(slot + 1 for slot in sorted(live))])
    return _narrowed(node, [node.inputs[i] for i in inputs], {"body": narrow}, sorted(live))


@rule("If Loop Scan SequenceMap", "a nested graph captures what it reads, once")
def _captures(node: Node, rw: Rewriter) -> Replacement:
    first: dict[Value, int] = {}
    for index, outer in enumerate(node.captured):
        if any(body.use_count(body.captures[index]) for body in node.bodies.values()):
            first.setdefault(outer, index)
    need(len(first) < len(node.captured))

    def narrowed(body: Graph) -> Graph:
        pairs = zip(body.captures, node.captured, strict=True)
        merged = {inner: body.captures[first[outer]] for inner, outer in pairs if outer in first}
        captures = tuple(body.captures[index] for index in first.values())
        return replace(body.substitute(merged), captures=captures)

    bodies = {name: narrowed(body) for name, body in node.bodies.items()}
    return node.with_bodies(bodies, list(first)).outputs


PASS = Pass("dead-code", "drop outputs, loop state and captures that nothing reads", RULES.run)
