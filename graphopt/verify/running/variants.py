"""Versions of a model that are as right as it is, but round otherwise."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import onnx

from graphopt.io.lowering import graph_of, lower
from graphopt.io.runtime import RuntimeFailure, Session
from graphopt.ir import operators as ops
from graphopt.ir.composites import FILTERS, UNPACK
from graphopt.ir.dtypes import FLOAT32, FLOAT64, DType
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import typed_bodies
from graphopt.ir.making import Maker
from graphopt.ir.model import Call, Model
from graphopt.ir.node import ABSENT, DeviceData, Node, Op, Value
from graphopt.ir.packing import Arithmetic, stored_weight
from graphopt.ir.quantisation import BLOCKWISE, quantises
from graphopt.ir.types import Type

SALT = "graphopt.salt"
# About one unit in the last place of the narrow types. Sums leave the others with several.
_SHAKE = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-20, "float64": 2**-49}
_ROW_SHAKE = 2**-14  # of a row's largest element: two steps of a quantised product's kernel
_BYTE_ROW_SHAKE = 2**-7  # one step, where it rounds to bytes
# Of the rows of a product by a weight, which some CPUs multiply as bfloat16 terms.
_TERM_SHAKE = {Arithmetic.SPLIT.value: 2**-17, Arithmetic.BFLOAT16.value: 2**-8}
_EXACT = frozenset(
    """Abs Ceil Floor Identity Max Min Neg ReduceMax ReduceMin Relu Round Sign
    ThresholdedRelu""".split()
)
_SUMMING = (ops.REDUCTIONS - _EXACT) | frozenset(
    """Attention AveragePool BatchNormalization Conv ConvTranspose CumSum DFT Einsum Gemm
    GlobalAveragePool GlobalLpPool GroupNormalization GRU InstanceNormalization LayerNormalization
    LogSoftmax LpNormalization LpPool LRN LSTM MatMul MeanVarianceNormalization Resize
    RMSNormalization RNN RotaryEmbedding Softmax STFT""".split()
)
_ROUNDING = ((ops.UNARY | ops.BROADCASTING) - _EXACT) | _SUMMING
# The error in these does not shrink with the result, as in 1 + erf(x).
_ABSOLUTE_ERROR = frozenset(
    """Acos Celu Cos Elu Erf Gelu HardSigmoid HardSwish Log LogSoftmax Mish Selu Sigmoid Sin
    Softplus Swish Tanh""".split()
)
_DROPS_NAN = frozenset("GlobalMaxPool ReduceLogSumExp ReduceMax ReduceMin".split())
_EQUAL_FLOATS, _SCALE_BY_CHANNEL = 11, 21  # opsets


def inlined(graph: Graph, kept: Collection[str] = ()) -> Graph:
    """The graph with each fusion's own nodes in its place, but for the kernels that are kept."""

    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if node.bodies:
            bodies = {name: inlined(body, kept) for name, body in node.bodies.items()}
            return node.with_bodies(bodies, node.captured).outputs
        if isinstance(node, Call) and node.op.name not in kept:
            return inlined(node.function, kept).apply(node.operands)
        return None

    return graph.transform(visit)


def _is_float(value: Value) -> bool:
    return value.dtype.is_float and not value.type.is_sequence


def _rounds(node: Node) -> bool:
    return node.kind in _ROUNDING or not (ops.is_understood(node) or node.bodies)


def _term_shake(node: Node) -> float:
    if node.kind not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return 0
    weight = stored_weight(node.operand(1))
    if weight.kind == UNPACK:
        return _TERM_SHAKE.get(weight.node.attribute("arithmetic"), 0)
    may_split = weight.tensor is not None and weight.dtype is FLOAT32 and "Conv" not in node.kind
    return _TERM_SHAKE[Arithmetic.SPLIT.value] * may_split


def on_data(graph: Graph) -> set[Node]:
    """The nodes that compute with inputs or weights. Arithmetic on sizes must stay as it is."""
    found = {value.node for value in (*graph.inputs, *graph.captures)}
    for node in graph.nodes:
        is_weight = node.tensor is not None and node.tensor.size > 1 and _is_float(node.out)
        reads_data = any(operand.node in found for operand in node.operands)
        if is_weight or (reads_data and node.kind not in ("Shape", "Size")):
            found.add(node)
    return found


def shaken(model: Model) -> Model:
    """Each rounded result is moved by a few units in its last place, as the input SALT decides.

    Equal values move alike. Whole numbers stay, and with them masks, counts and infinities.
    """
    make = Maker(model)

    def noise(x: Value, salt: Value, amplitude: float) -> Value:
        size = make.at_most(make("Abs", x), 2.0**60)
        fraction = make("Sub", size, make("Floor", size))
        return make("Mul", make("Sin", make("Mul", fraction, make.cast(salt, x.dtype))), amplitude)

    def shake(value: Value, salt: Value, least: float = 0) -> Value:
        wide, node = value.dtype.computed_as, value.node
        x = make.cast(value, wide)
        x = make("Mul", x, make("Add", noise(x, salt, max(_SHAKE[value.dtype.name], least)), 1))
        if node.kind in _ABSOLUTE_ERROR:
            # onnxruntime's Gelu has float32's constants in any type.
            amplitude = _SHAKE["float32" if node.kind == "Gelu" else wide.name] / 2
            x = make("Add", x, noise(make.cast(node.operand(0), wide), salt, amplitude))
        return make.cast(x, value.dtype)

    def shake_rows(product: Node, salt: Value) -> Value:
        value = product.operand(0)
        is_conv = product.kind == "Conv"
        amplitude = _BYTE_ROW_SHAKE if is_conv or quantises(product) else _ROW_SHAKE
        x = make.cast(value, FLOAT32)
        peak = make("Add", make.peak(x, [1 if is_conv else -1]), 2.0**-100)
        moves = make("Mul", noise(make("Div", x, peak), salt, amplitude), peak)
        return make.cast(make("Add", x, moves), value.dtype)

    def rebuilt(graph: Graph, salt: Value) -> Graph:
        computed = on_data(graph)

        def nested(body: Graph) -> Graph:
            own = DeviceData(salt.type, SALT).out
            return replace(rebuilt(body, own), captures=(*body.captures, own))

        def visit(old: Node, node: Node) -> Sequence[Value] | None:
            if node.bodies:
                bodies = {name: nested(body) for name, body in typed_bodies(node).items()}
                return node.with_bodies(bodies, (*node.captured, salt)).outputs
            if old not in computed or not _rounds(old):
                return None
            # Moving the terms of a sum stands for the cancellation within it.
            first, least = old.operand(0), _term_shake(old)
            if old.kind in _SUMMING and _is_float(first) and (least or not _rounds(first.node)):
                node = node.with_operands([shake(node.operand(0), salt, least), *node.operands[1:]])
            if old.kind == BLOCKWISE or old.operand(1).kind == FILTERS:
                node = node.with_operands([shake_rows(node, salt), *node.operands[1:]])
            return [
                shake(new, salt) if _is_float(new) and new.slot not in old.omitted else new
                for new in node.outputs
            ]

        return graph.transform(visit)

    salt = DeviceData(Type(FLOAT32, ()), SALT).out
    graph, shell = rebuilt(inlined(model.graph), salt), onnx.GraphProto()
    shell.CopyFrom(graph.shell)
    shell.input.append(onnx.helper.make_tensor_value_info(SALT, FLOAT32.code, []))
    return replace(model, graph=replace(graph, inputs=(*graph.inputs, salt), shell=shell))


@cache
def _loads(model: bytes) -> bool:
    try:
        Session(model, threads=1)
    except RuntimeFailure:
        return False
    return True


def _has_kernel(node: Node, model: Model) -> bool:
    fed = [DeviceData(Type(v.dtype)).out if v.present else ABSENT for v in node.operands]
    alone = Node(node.op, fed, node.attributes, node.output_count, omitted=node.omitted)
    results = [value for value in alone.outputs if value.slot not in node.omitted]
    graph = graph_of([value for value in fed if value.present], results)
    shell = onnx.ModelProto(ir_version=model.shell.ir_version)
    lowered = lower(replace(model, graph=graph, shell=shell, defaults={}))
    return _loads(lowered.whole().SerializeToString())


def _standardised(
    x: Value, axes: Sequence[int], epsilon: float, make: Maker
) -> tuple[Value, Value]:
    """x less its mean, and its deviation."""
    centred = make("Sub", x, make.mean(x, axes))
    variance = make.mean(make("Mul", centred, centred), axes)
    return centred, make("Sqrt", make("Add", variance, epsilon))


def _by_means(node: Node, make: Maker) -> Value | None:
    """The long sums that onnxruntime has in float32 only."""
    x = node.operand(0)
    if (rank := x.type.rank) is None:
        return None
    if node.kind == "MeanVarianceNormalization":
        axes = node.attribute("axes", (0, 2, 3)) or range(rank)
        centred, deviation = _standardised(x, axes, 0, make)
        return make("Div", centred, make("Add", deviation, node.attribute("epsilon", 1e-9)))
    if node.kind == "GlobalAveragePool" and rank > 2:
        return make.mean(x, range(2, rank))
    if node.kind not in ("GroupNormalization", "InstanceNormalization"):
        return None
    groups = make.reshape(x, 0, node.attribute("num_groups", 0), -1)
    normal = make("Div", *_standardised(groups, [2], node.attribute("epsilon", 1e-5), make))
    if make.opset >= _SCALE_BY_CHANNEL:
        normal = make.reshape(make("Reshape", normal, make("Shape", x)), 0, 0, -1)
    scale, bias = (make.reshape(value, -1, 1) for value in node.operands[1:])
    return make("Reshape", make("Add", make("Mul", normal, scale), bias), make("Shape", x))


def _exact_product(node: Node, make: Maker) -> Value:
    """Without VNNI, onnxruntime's sums of two products of bytes saturate at 16 bits."""

    def centred(slot: int) -> Value:
        value, zero = make.cast(node.operand(slot), FLOAT64), node.operand(slot + 2)
        return make("Sub", value, make.cast(zero, FLOAT64)) if zero.present else value

    return make.cast(make("MatMul", centred(0), centred(1)), node.out.dtype)


def _keeping_nan(node: Node, make: Maker) -> Value:
    """As the standard has it. onnxruntime's maximum drops a NaN or not, by where it lies."""
    x, finder = node.operand(0), node.kind if node.kind == "GlobalMaxPool" else "ReduceMax"
    marks = make.cast(make("Not", make("Equal", x, x)), FLOAT32)
    found = make(finder, marks, *node.operands[1:], **node.attributes)
    return make("Where", make("Greater", found, 0), np.nan, node.out)


def widened(model: Model) -> Model:
    """In float64, but for the operators that onnxruntime lacks in it. A Cast still rounds."""
    make, has_kernel = Maker(model), dict[tuple[Op, tuple[DType, ...]], bool]()

    def computed_in(dtype: DType, node: Node) -> Sequence[Value] | None:
        wide = node.with_operands(
            [make.cast(v, dtype) if _is_float(v) else v for v in node.operands]
        )
        if (spelled_out := _by_means(wide, make)) is not None:
            return [spelled_out]
        key = node.op, tuple(value.dtype for value in wide.operands)
        if key not in has_kernel:
            has_kernel[key] = _has_kernel(wide, model)
        if not has_kernel[key]:
            return None
        keeps_nan = node.kind in _DROPS_NAN and make.opset >= _EQUAL_FLOATS and _is_float(node.out)
        return [_keeping_nan(wide, make)] if keeps_nan else wide.outputs

    def narrowed(values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        pairs = zip(values, like, strict=True)
        return [make.cast(new, old.dtype) if _is_float(old) else new for new, old in pairs]

    def rebuilt(graph: Graph) -> Graph:
        computed = on_data(graph)

        def visit(old: Node, node: Node) -> Sequence[Value] | None:
            if old.is_leaf:
                return None
            if old.kind == "MatMulInteger":
                return [_exact_product(node, make)]
            pairs = zip(old.operands, node.operands, strict=True)
            is_fed_wide = any(a.dtype is not b.dtype for a, b in pairs)
            pays = is_fed_wide or old.kind in _ROUNDING or old.kind in _DROPS_NAN
            is_fixed = old.bodies or old.kind == "CastLike" or not ops.is_pure(old)
            has_lists = any(v.type.is_sequence for v in (*old.operands, *old.outputs))
            if old in computed and pays and not is_fixed and not has_lists:
                for dtype in (FLOAT64, FLOAT32):
                    if (results := computed_in(dtype, node)) is not None:
                        return results
            node = node.with_operands(narrowed(node.operands, old.operands))
            if old.bodies:
                bodies = {name: rebuilt(body) for name, body in typed_bodies(old).items()}
                node = node.with_bodies(bodies, node.captured)
            return node.outputs

        wide = graph.transform(visit, equivalent=False)
        return replace(wide, outputs=tuple(narrowed(wide.outputs, graph.outputs)))

    return replace(model, graph=rebuilt(inlined(model.graph)))
