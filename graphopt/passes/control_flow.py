"""Branches and loops whose course is known."""

from __future__ import annotations

from dataclasses import replace

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import declared_rank, result_types, typed_bodies
from graphopt.ir.infer.schemas import is_refused
from graphopt.ir.node import Node, Value, tensor_list
from graphopt.ir.types import Type
from graphopt.passes.context import Pass
from graphopt.passes.lists import sole_int
from graphopt.passes.rewriter import Replacement, Rewriter, Rules, need
from graphopt.passes.unrolling import copies

RULES = Rules()
rule = RULES.on
MAX_TRIPS = 32
MAX_UNROLLED_NODES = 1024
_SEQUENCES = 11  # an opset
# Where onnx's inference faults one of these, onnxruntime's kernel is sure to fail too.
_STRICT = ops.BROADCASTING | ops.COMPARISONS | ops.REDUCTIONS | ops.VIEWS
_STRICT |= {"Concat", "ConstantOfShape", "Expand", "Gather", "Gemm", "MatMul"}
_STRICT |= {"Split", "Tile", "Where"}


def _has_no_optionals(body: Graph) -> bool:
    """onnxruntime wraps and unwraps those silently, but only at a nested graph's boundary."""
    ends = (*body.shell.input, *body.shell.output)
    return not any(info.type.HasField("optional_type") for info in ends)


@rule("If", "If(true, a, b) = a")
def _inline(node: Node, rw: Rewriter) -> Replacement:
    branch = node.bodies["then_branch" if sole_int(node.operand(0)) else "else_branch"]
    need(_has_no_optionals(branch))
    return branch.apply([], node.captured)


@rule("Loop", "Loop(3, f, x) = f(f(f(x)))")
def _unroll(node: Node, rw: Rewriter) -> Replacement:
    body, (limit, condition, *states) = node.bodies["body"], node.inputs
    need(_has_no_optionals(body))
    trips = sole_int(limit)
    need(trips <= MAX_TRIPS and copies(node, trips) <= MAX_UNROLLED_NODES)
    need(rw.context.unrolling.covers(node, trips))
    need(ops.is_pure(node))  # copies would share one draw
    going = condition if condition.present else rw.literal(True, dtypes.BOOL)
    collected = []
    for trip in range(trips):
        if not sole_int(going):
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
    rw.context.unrolling.spend(node, trips)
    return [*states, *(rw.stack(column, 0) for column in zip(*collected, strict=True))]


def _must_fail(node: Node) -> bool:
    if (divisor := ops.integer_divisor(node)) is not None and not divisor.all():
        return True
    shapes = (value.shape or () for value in node.operands)
    return node.kind in _STRICT and all(sc.ZERO not in s for s in shapes) and is_refused(node)


@rule("If Loop", "a graph that cannot succeed is an error that only a run reports")
def _doomed(node: Node, rw: Rewriter) -> Replacement:
    """Once its sizes or divisors are constants, onnxruntime refuses it, whether it runs or not."""
    need(rw.opset >= _SEQUENCES)
    typed = typed_bodies(node)
    doomed = {name: body for name, body in typed.items() if any(map(_must_fail, body.nodes))}
    need(doomed and all(map(_has_no_optionals, doomed.values())))

    def failure(slot: int, type: Type) -> Value:
        """One for each output, as their ranks may differ. The Cast is for types no list holds."""
        need(type.dtype is not dtypes.UNKNOWN)
        item = rw.make("SequenceAt", tensor_list([], dtypes.FLOAT32), rw.literal(slot))
        item = rw.make("Cast", item, to=type.dtype.code)
        return tensor_list([item], type.dtype) if type.is_sequence else item

    for name, body in doomed.items():
        failures = (failure(*each) for each in enumerate(result_types(body)))
        typed[name] = replace(body, outputs=tuple(failures))
    return node.with_bodies(typed, node.captured).outputs


PASS = Pass("control-flow", "inline an If on a constant; unroll a short counted Loop", RULES.run)
