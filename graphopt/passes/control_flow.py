"""Branches and loops whose course is known."""

from __future__ import annotations

from graphopt.ir import dtypes
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import declared_rank
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import is_pure, known
from graphopt.passes.context import Pass
from graphopt.passes.rewriter import Replacement, Rewriter, Rules, need

RULES = Rules()
rule = RULES.on
MAX_TRIPS = 32
MAX_UNROLLED_NODES = 1024


def _truth(condition: Value) -> bool:
    elements = known(condition.ints)
    need(len(elements) == 1)
    return bool(elements[0])


def _has_no_optionals(body: Graph) -> bool:
    """onnxruntime wraps and unwraps those silently, but only at a nested graph's boundary."""
    ends = (*body.shell.input, *body.shell.output)
    return not any(info.type.HasField("optional_type") for info in ends)


@rule("If", "If(true, a, b) = a")
def _inline(node: Node, rw: Rewriter) -> Replacement:
    branch = node.bodies["then_branch" if _truth(node.operand(0)) else "else_branch"]
    need(_has_no_optionals(branch))
    return branch.apply([], node.captured)


@rule("Loop", "Loop(3, f, x) = f(f(f(x)))")
def _unroll(node: Node, rw: Rewriter) -> Replacement:
    body, (limit, condition, *states) = node.bodies["body"], node.inputs
    need(_has_no_optionals(body))
    trips = known(limit.ints)[0]
    need(trips <= MAX_TRIPS and trips * sum(1 for _ in body.operators()) <= MAX_UNROLLED_NODES)
    need(is_pure(node) and len(body.inputs) == len(node.inputs))  # copies would share one draw
    going = condition if condition.present else rw.literal(True, dtypes.BOOL)
    collected = []
    for trip in range(trips):
        if not _truth(going):
            # The standard ignores the body's condition if the loop is given none; onnxruntime
            # obeys it. Such a loop stays as it is.
            need(condition.present)
            break
        counter = rw.literal([trip] if declared_rank(body, 0) else trip)
        first = rw.literal([True] if declared_rank(body, 1) else True, dtypes.BOOL)
        flag = going if trip else first
        going, *results = body.apply([counter, flag, *states], node.captured)
        states, scanned = results[: len(states)], results[len(states) :]
        collected.append(scanned)
    need(collected or len(states) == node.output_count)
    return [*states, *(rw.stack(column, 0) for column in zip(*collected, strict=True))]


PASS = Pass("control-flow", "inline an If on a constant; unroll a short counted Loop", RULES.run)
