"""The GPU's plan: what the shared one leaves for the CPU's sake, and attention with a cache.

A GPU inlines the CPU's functions, so this runs inside each of those too. No kernel crosses their
borders, and so the CPU's own are as they would be without it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from graphopt.fusion.decompose import DECOMPOSITIONS
from graphopt.fusion.decompose.attending import is_attention
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.kernel import Kernel
from graphopt.fusion.plan.attention import AttentionNest
from graphopt.ir import scalar as sc
from graphopt.ir.attention import OPERATORS
from graphopt.ir.composites import CONV_BIAS, FILTERS, UNPACK, composite, with_own_bias
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, Device, members
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import dims
from graphopt.partition import attention, protected
from graphopt.partition.merging import MergingPolicy
from graphopt.partition.partitioner import Partition, Partitioner
from graphopt.partition.placement import Placement
from graphopt.partition.reasons import MAX_FUSED_NODES, Reason

_ATTENTION_BIAS = 5  # MultiHeadAttention's operand


class GpuPolicy(MergingPolicy):
    device = Device.GPU

    def left_to_runtime(self, graph: Graph) -> Mapping[Node, Reason]:
        return (
            Placement(graph).refusals()
            | protected.quantised(graph)
            | protected.rounding_probes(graph)
        )

    def choose(self, partition: Partition) -> None:
        partition.claim_each(partial(_attention_with_cache, attention.groups_in(partition.graph)))
        super().choose(partition)

    def explains(self, node: Node) -> bool:
        return node.kind == CONV_BIAS or _is_depthwise(node)

    def can_hold(self, node: Node) -> bool:
        if isinstance(node, Call):
            return node.device is Device.ALL
        return node.kind in DECOMPOSITIONS or node.kind == CONV_BIAS or _is_depthwise(node)

    def review(self, nodes: Sequence[Node], kernel: Kernel) -> None:
        if len(members(kernel.body)) > MAX_FUSED_NODES:
            raise Refusal(Reason.TOO_MANY_NODES)

    def pays_alone(self, node: Node) -> bool:
        return _is_depthwise(node)


def fuse_for_gpu(graph: Graph, partitioner: Partitioner) -> Graph:
    policy = GpuPolicy()

    def fused(graph: Graph, around: Kernel | None = None) -> Graph:
        apart = _with_biases_apart(graph)
        result = partitioner.run(apart, policy, around)
        return graph if result is apart else result.transform(_rejoined)

    def inside(_: Node, node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Call) or node.device is not Device.CPU:
            return None
        kernel = partitioner.kernels[node.op.name]
        function = fused(node.function, kernel.replaces or kernel)
        return None if function is node.function else node.with_function(function).outputs

    return fused(graph.transform(inside))


def _is_depthwise(node: Node) -> bool:
    """With one channel in all, it is a plain filter, for which cuDNN has good kernels."""
    if node.kind != "Conv" or node.attribute("group", 1) == 1:
        return False
    return (node.operand(1).shape or ())[1:2] == (sc.ONE,) and _has_plain_weights(node)


def _has_plain_weights(convolution: Node) -> bool:
    """onnxruntime finds its quantised operators by the nodes that make their weights."""
    weights = (value.node for value in convolution.operands[1:] if value.present)
    return all(node.is_leaf or node.kind in (UNPACK, FILTERS, "Cast") for node in weights)


def _with_biases_apart(graph: Graph) -> Graph:
    """cuDNN adds a bias in a pass of its own. Without a library, onnxruntime folds it back."""

    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if node.kind != "Conv" or not node.operand(2).present or _is_depthwise(node):
            return None
        is_float = node.out.dtype.computed_as is FLOAT32 and node.operand(0).shape is not None
        if not is_float or not _has_plain_weights(node):
            return None
        bare = node.with_operands(node.operands[:2])
        bare.origin, bare.known_types = replace(node.origin, outputs=()), node.types
        operands, shape = (bare.out, node.operand(2)), (-1, *[1] * (len(dims(node)) - 2))
        return composite(
            CONV_BIAS, node.op.version, *operands, origin=node.origin, shape=shape
        ).outputs

    return graph.transform(visit)


def _rejoined(_: Node, node: Node) -> Sequence[Value] | None:
    if node.kind != CONV_BIAS:
        return None
    convolution = with_own_bias(node.operand(0).node, node.operand(1))
    convolution.origin = node.origin
    return convolution.outputs


def _stays_on_device(kernel: Kernel) -> bool:
    """A size among its results would have to be copied back to the host."""
    gives_sizes = any(value.type.values is not None for value in kernel.body.outputs)
    return not gives_sizes and attention.is_one_nest(kernel)


def _attention_with_cache(
    groups: Mapping[Node, attention.AttentionGroup], node: Node, partition: Partition
) -> Sequence[Node]:
    """An operator without a bias stays: onnxruntime has kernels for it that store no scores."""
    if node.kind in OPERATORS and not (
        node.op.name == "MultiHeadAttention" and node.operand(_ATTENTION_BIAS).present
    ):
        return []
    if node not in groups:
        return []
    block = attention.screened(groups[node], partition)
    if not _stays_on_device(partition.kernel(block.nodes)):
        return []
    nodes = attention.with_surroundings(block, partition, _stays_on_device)
    plan = partition.kernel(nodes).usual
    (nest,) = (AttentionNest(n) for n in plan.nests if any(map(is_attention, n.stages)))
    extends_cache = any(store.target.symbol in plan.program.outputs for store in nest.caches)
    return nodes if extends_cache else []
