"""What graphopt knows of ONNX's operators, and their arguments in every opset's spelling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import onnx

from graphopt.ir import scalar as sc
from graphopt.ir.attributes import from_attribute
from graphopt.ir.node import Node, Op, Value
from graphopt.ir.scalar import Expr
from graphopt.ir.tensor import Array
from graphopt.ir.types import Shape, shape_of

T = TypeVar("T")

OLDEST_OPSET = 7  # before it, broadcasting meant something else
NEWEST_OPSET = 29  # an operator that changed after it is carried through untouched
_MAX_SCANNED_ELEMENTS = 1 << 16


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNARY = _names("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor
    Gelu HardSigmoid HardSwish Identity LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
""")
BROADCASTING = _names("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub Sum
    GeGLU SwiGLU Xor
""")
COMPARISONS = _names("Equal Greater GreaterOrEqual Less LessOrEqual")
REDUCTIONS = _names("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
""")
VIEWS = _names("Flatten Identity Reshape Squeeze Unsqueeze")  # the same elements in the same order
RANDOM = _names("""
    Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
""")


@cache
def schema(name: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    known = onnx.defs.has(name, version, domain)
    return onnx.defs.get_schema(name, version, domain) if known else None


@cache
def required_attributes(name: str, domain: str, version: int) -> frozenset[str]:
    attributes = known(schema(name, domain, version)).attributes
    return frozenset(key for key, attribute in attributes.items() if attribute.required)


@cache
def attribute_types(name: str, domain: str, version: int) -> dict[str, Any]:
    attributes = known(schema(name, domain, version)).attributes
    return {key: attribute.type for key, attribute in attributes.items()}


@cache
def _numeric_defaults(name: str, domain: str, version: int) -> dict[str, Any]:
    defaults = known(schema(name, domain, version)).attributes.items()
    kinds = (onnx.AttributeProto.FLOAT, onnx.AttributeProto.INTS)
    return {
        k: from_attribute(a.default_value) for k, a in defaults if a.default_value.type in kinds
    }


def with_defaults(node: Node) -> Node:
    """The node with its default floats and lists written out.

    A default of 0.01 is a float32's, even among doubles. And inside a function, onnx does not
    supply the defaults of an operator that is itself defined by one, nor onnxruntime those of its
    own operators: it crashes on a SimplifiedLayerNormalization without a `stash_type`.
    """
    if is_understood(node):
        defaults = _numeric_defaults(node.op.name, node.op.domain, node.op.version)
    else:
        defaults = {"stash_type": 1} if node.kind == "::SimplifiedLayerNormalization" else {}
    if defaults.keys() <= node.attributes.keys():
        return node
    attributes = {**defaults, **node.attributes}
    return Node(
        node.op, node.operands, attributes, node.output_count, node.origin, omitted=node.omitted
    )


@cache
def operator(name: str, domain: str, version: int) -> Op:
    standard = not domain and OLDEST_OPSET <= version <= onnx.defs.onnx_opset_version()
    found = schema(name, domain, version) if standard else None
    understood = found is not None and found.since_version <= NEWEST_OPSET
    return Op(name, domain, version, name if understood else f"{domain}::{name}")


def is_understood(node: Node) -> bool:
    return "::" not in node.kind


def is_random(node: Node) -> bool:
    if node.kind == "Dropout":
        return node.operand(2).present and node.operand(2).ints != (0,)
    return node.kind in RANDOM or node.calls_random


def is_pure(node: Node) -> bool:
    """Whether the outputs are sure to depend on the operands alone."""
    inner = (inner for body in node.bodies.values() for inner in body.nodes)
    return is_understood(node) and not is_random(node) and all(map(is_pure, inner))


def integer_divisor(node: Node) -> Array | None:
    """The constant by which an integer Div or Mod divides."""
    tensor = node.operand(1).tensor if node.kind in ("Div", "Mod") else None
    return tensor.array() if tensor is not None and tensor.dtype.is_integer else None


def uniform(value: Value) -> sc.Number | None:
    """The number that every element of `value` is, to the bit."""
    while value.kind == "Expand" or value.kind in VIEWS:
        value = value.node.operand(0)
    tensor = value.tensor
    if value.kind == "ConstantOfShape" and (tensor := value.node.attribute("value")) is None:
        return 0.0
    if tensor is None or not tensor.dtype.is_plain or not 0 < tensor.size <= _MAX_SCANNED_ELEMENTS:
        return None
    if tensor.read() != tensor.elements(0, 1) * tensor.size:
        return None
    first = tensor.array().flat[0]
    return float(first) if tensor.dtype.is_float else int(first)


class NotKnown(Exception):
    """A rank or an argument that a rule needs is known only at run time."""


def known(value: T | None) -> T:
    if value is None:
        raise NotKnown
    return value


def wrap(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise NotKnown  # an invalid node: leave it for onnxruntime to report
    return axis % rank


def dims(node: Node, index: int = 0) -> Shape:
    return known(node.operand(index).shape)


def axis_of(node: Node, default: int = 0) -> int:
    return wrap(node.attribute("axis", default), len(dims(node)))


def argument(node: Node, name: str, index: int) -> Shape | None:
    """A list that is an attribute in old opsets and an operand in new ones; None if not given."""
    if name in node.attributes:
        return shape_of(node.attribute(name))
    operand = node.operand(index)
    if not operand.present:
        return None
    return shape_of(known(operand.ints)) if operand.type.values is None else operand.type.values


def int_argument(node: Node, name: str, index: int) -> tuple[int, ...] | None:
    given = argument(node, name, index)
    return None if given is None else tuple(known(item.static) for item in given)


def reduced_axes(node: Node) -> tuple[int, ...]:
    rank = len(dims(node))
    if axes := int_argument(node, "axes", 1):
        return tuple(sorted({wrap(axis, rank) for axis in axes}))
    return () if node.attribute("noop_with_empty_axes", 0) else tuple(range(rank))


def softmax_axes(node: Node) -> tuple[int, ...]:
    if node.op.version >= 13:
        return (axis_of(node, -1),)
    return tuple(range(axis_of(node, 1), len(dims(node))))


def einsum_labels(node: Node) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes and of the result's. An ellipsis's are digits."""
    given, arrow, result = node.attribute("equation").decode().replace(" ", "").partition("->")
    if len(texts := given.split(",")) != len(node.operands):
        raise NotKnown

    def spelled(text: str, count: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *map(str, reversed(range(count if dots else 0))), *after]

    ranks = [len(dims(node, index)) for index in range(len(texts))]
    terms = [spelled(text, rank - len(text) + 3) for text, rank in zip(texts, ranks, strict=True)]
    labels = [label for term in terms for label in term]
    once = sorted(label for label in labels if label.isalpha() and labels.count(label) == 1)
    count = len({label for label in labels if label.isdigit()})
    kept = spelled(result if arrow else "..." + "".join(once), count)
    if list(map(len, terms)) != ranks or "." in labels or not {*kept} <= {*labels}:
        raise NotKnown
    if len({*kept}) < len(kept):
        raise NotKnown
    return terms, kept


def permutation(node: Node) -> tuple[int, ...]:
    order = tuple(node.attribute("perm") or reversed(range(len(dims(node)))))
    if sorted(order) != list(range(node.operand(0).type.rank or len(order))):
        raise NotKnown
    return order


class Stretch(NamedTuple):
    """The positions `start, start + step, ...` along one axis."""

    start: Expr
    step: int
    length: Expr


def slice_bounds(node: Node) -> dict[int, tuple[Expr, Expr, int]]:
    """(start, end, step) by axis, as the node gives them."""
    starts, ends = known(argument(node, "starts", 1)), known(argument(node, "ends", 2))
    axes = int_argument(node, "axes", 3) or range(len(starts))
    steps = int_argument(node, "steps", 4) or (1,) * len(starts)
    wrapped = [wrap(axis, len(dims(node))) for axis in axes]
    if len({len(starts), len(ends), len(set(wrapped)), len(steps)}) > 1 or 0 in steps:
        raise NotKnown
    return dict(zip(wrapped, zip(starts, ends, steps, strict=True), strict=True))


def slice_runs(node: Node) -> tuple[Stretch, ...]:
    runs = [Stretch(sc.ZERO, 1, size) for size in dims(node)]
    for axis, (start, end, step) in slice_bounds(node).items():
        size = runs[axis].length
        if end.static in (2**31 - 1, 2**63 - 1):  # onnxruntime reads these as "to the far end"
            if step < 0:
                raise NotKnown  # and onnx does not
            end = size
        start, end = (sc.where(bound < 0, bound + size, bound) for bound in (start, end))
        if step > 0:
            start, end = sc.clamp(start, 0, size), sc.clamp(end, 0, size)
        else:
            start, end = sc.clamp(start, 0, size - 1), sc.clamp(end, -1, size - 1)
        span = sc.maximum(end - start if step > 0 else start - end, 0)
        runs[axis] = Stretch(start, step, sc.ceil_div(span, abs(step)))
    return tuple(runs)


def split_sizes(node: Node) -> Shape:
    if sizes := argument(node, "split", 1):
        return sizes
    size, parts = dims(node)[axis_of(node)], node.output_count
    each = sc.ceil_div(size, parts)
    return (*[each] * (parts - 1), size - each * (parts - 1))


def paddings(node: Node) -> Sequence[tuple[Expr, Expr]]:
    """(before, after) for every axis."""
    rank, pads = len(dims(node)), known(argument(node, "pads", 1))
    axes = [wrap(axis, rank) for axis in int_argument(node, "axes", 3) or range(rank)]
    if len(pads) != 2 * len(axes):
        raise NotKnown
    given = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    return [given.get(axis, (sc.ZERO, sc.ZERO)) for axis in range(rank)]
