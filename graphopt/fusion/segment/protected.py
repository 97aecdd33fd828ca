"""What onnxruntime does well by itself. A custom op would hide these patterns from it."""

from __future__ import annotations

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.quantisation import DEQUANTISE, QUANTISE

_ACTIVATIONS = frozenset({"Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"})
_GEMM_ACTIVATIONS = _ACTIVATIONS - {"Clip"} | {"Elu", "Selu", "Softplus", "Softsign"}
_POOLS = frozenset({"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"})
_KEEP_BLOCKED = (
    _ACTIVATIONS
    | _POOLS
    | {*("Add", "BatchNormalization", "Concat", "HardSwish", "Mul", "Resize", "Sum", "Upsample")}
)
_MOST_QUANTISED_NODES = 3  # an operator, a bias and an activation

CONV_EPILOGUE = "onnxruntime fuses it into the Conv before it"
BLOCKED_LAYOUT = "onnxruntime keeps it in the blocked layout of the Convs around it"
QUANTISED_EPILOGUE = "onnxruntime fuses it into the integer product before it"
QUANTISED = "onnxruntime fuses it into a quantised operator"
ROUNDING = "(a + b) - a measures the provider's rounding, and a kernel would round less"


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


def left_to_runtime(graph: Graph, for_cpu: bool) -> dict[Node, str]:
    """The nodes that no fusion may take, and why."""
    reasons: dict[Node, str] = {}
    blocked: set[Node] = set()

    def follow(node: Node | None, reason: str, *steps: frozenset[str] | set[str]) -> None:
        """Protect a chain of optional steps, each the only reader of the one before."""
        for kinds in steps:
            reader = node and graph.only_reader(node.out)
            if reader is not None and reader.kind in kinds:
                node, reasons[reader] = reader, reason

    for node in graph.nodes:
        sources = [value.node for value in _variables(node)]
        is_image = not node.is_leaf and node.out.dtype is dtypes.FLOAT32 and node.out.type.rank == 4
        if for_cpu and is_image and node.kind == "Conv":
            blocked.add(node)
        elif is_image and node.kind in _KEEP_BLOCKED and sources and blocked.issuperset(sources):
            blocked.add(node)
            reasons.setdefault(node, BLOCKED_LAYOUT)
        if node.kind == "Conv" and node.out.dtype is dtypes.FLOAT32:
            follow(node, CONV_EPILOGUE, {"Add"} if is_image else set(), _ACTIVATIONS)
        elif node.kind in ("MatMulInteger", "ConvInteger"):
            follow(node, QUANTISED_EPILOGUE, {"Cast"}, {"Mul"}, {"Add"})
        elif node.kind == "Mul" and any(v.kind == "DynamicQuantizeLinear" for v in node.operands):
            reasons[node] = QUANTISED
        elif node.kind == "Sub" and node.out.dtype is dtypes.FLOAT16:
            total, term = node.operands
            if total.kind == "Add" and term in total.node.operands:
                reasons[node] = reasons[total.node] = ROUNDING
        elif node.kind == QUANTISE:
            reasons |= dict.fromkeys(_between_conversions(node), QUANTISED)
    return reasons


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
