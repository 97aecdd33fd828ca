"""What onnxruntime does well by itself. A custom op would hide these patterns from it."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.quantisation import DEQUANTISE, QUANTISE
from graphopt.partition.reasons import Reason

_ACTIVATIONS = frozenset({"Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"})
_GEMM_ACTIVATIONS = _ACTIVATIONS - {"Clip"} | {"Elu", "Selu", "Softplus", "Softsign"}
_POOLS = frozenset({"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"})
_KEEP_BLOCKED = (
    _ACTIVATIONS
    | _POOLS
    | {*("Add", "BatchNormalization", "Concat", "HardSwish", "Mul", "Resize", "Sum", "Upsample")}
)
_MOST_QUANTISED_NODES = 3  # an operator, a bias and an activation


def _variables(node: Node) -> list[Value]:
    return [value for value in node.operands if value.present and value.tensor is None]


def _between_conversions(end: Node) -> list[Node]:
    """The nodes from a DequantizeLinear to this QuantizeLinear, if they are few."""
    chain = [end]
    for _ in range(_MOST_QUANTISED_NODES + 1):
        sources = [value.node for value in _variables(chain[-1])]
        deeper = [source for source in sources if source.kind != DEQUANTISE]
        if not deeper:
            return chain[1:] if sources else []
        chain.append(deeper[0])
    return []


def _chain(node: Node, graph: Graph, *steps: Collection[str]) -> Iterator[Node]:
    """Optional steps after a node, each the only reader of the one before."""
    for kinds in steps:
        reader = graph.only_reader(node.out)
        if reader is not None and reader.kind in kinds:
            yield (node := reader)


def _makes_image(node: Node) -> bool:
    return node.out.dtype is dtypes.FLOAT32 and node.out.type.rank == 4


def conv_epilogues(graph: Graph) -> dict[Node, Reason]:
    """On the CPU."""
    found: list[Node] = []
    for node in graph.nodes:
        if node.kind == "Conv" and node.out.dtype is dtypes.FLOAT32:
            found += _chain(node, graph, ["Add"] if _makes_image(node) else [], _ACTIVATIONS)
    return dict.fromkeys(found, Reason.CONV_EPILOGUE)


def blocked_layout(graph: Graph) -> dict[Node, Reason]:
    """On the CPU."""
    blocked: set[Node] = set()
    for node in graph.nodes:
        sources = [value.node for value in _variables(node)]
        follows = node.kind in _KEEP_BLOCKED and sources and blocked.issuperset(sources)
        if (node.kind == "Conv" or follows) and _makes_image(node):
            blocked.add(node)
    return {node: Reason.BLOCKED_LAYOUT for node in blocked if node.kind != "Conv"}


def quantised(graph: Graph) -> dict[Node, Reason]:
    reasons: dict[Node, Reason] = {}
    for node in graph.nodes:
        if node.kind in ("MatMulInteger", "ConvInteger"):
            epilogue = _chain(node, graph, ["Cast"], ["Mul"], ["Add"])
            reasons |= dict.fromkeys(epilogue, Reason.QUANTISED_EPILOGUE)
        elif node.kind == "Mul" and any(v.kind == "DynamicQuantizeLinear" for v in node.operands):
            reasons[node] = Reason.QUANTISED
        elif node.kind == QUANTISE:
            reasons |= dict.fromkeys(_between_conversions(node), Reason.QUANTISED)
    return reasons


def rounding_probes(graph: Graph) -> dict[Node, Reason]:
    found: list[Node] = []
    for node in graph.nodes:
        if node.kind == "Sub" and node.out.dtype is dtypes.FLOAT16:
            total, term = node.operands
            if total.kind == "Add" and term in total.node.operands:
                found += [node, total.node]
    return dict.fromkeys(found, Reason.ROUNDING)


def is_free(node: Node, graph: Graph) -> bool:
    """Whether the node costs onnxruntime no pass over memory: a view, or part of a product."""
    if node.kind in ops.VIEWS:
        return True
    reader = graph.only_reader(node.out)
    before_product = reader is not None and reader.kind == "MatMul"
    source = next(iter(_variables(node)), None)
    after = source.kind if source is not None and graph.use_count(source) == 1 else ""
    if node.kind in ("Mul", "Div") and node.operand(1).item is not None:
        # At the end of an elementwise chain, such as a GELU, it is as free in that kernel.
        return after == "MatMul" or (before_product and after not in ops.UNARY | ops.BROADCASTING)
    if node.kind == "Transpose" and before_product:
        order = ops.permutation(node)
        return order == (*range(len(order) - 2), len(order) - 1, len(order) - 2)
    return after == "Gemm" and node.kind in _GEMM_ACTIVATIONS
