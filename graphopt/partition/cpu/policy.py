"""The CPU's plan, which is coarser than the shared one: with products, convolutions and attention.

Where a function has no kernel, onnxruntime folds the unpacking of its weights, cancels its changes
of layout, and is back at the shared plan.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from graphopt.cpu.products import FEW_ROWS
from graphopt.cpu.targets import targets
from graphopt.fusion.decompose import CPU_DECOMPOSITIONS
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.ir import scalar as sc
from graphopt.ir.attention import OPERATORS
from graphopt.ir.caches import caches
from graphopt.ir.composites import inverse, to_channels_last
from graphopt.ir.graph import Graph
from graphopt.ir.model import Device, Model
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import known
from graphopt.ir.quantisation import BLOCKWISE, CONVERSIONS, NarrowProducts, multiplies_bytes
from graphopt.partition import attention, protected
from graphopt.partition.cpu import products
from graphopt.partition.cpu.images import Layouts
from graphopt.partition.cpu.panels import IMAGE_OPERATORS, MATRIX_PRODUCTS
from graphopt.partition.cpu.weights import Weights, with_unpacking
from graphopt.partition.cpu.worth import losing_convolutions
from graphopt.partition.members import normalises
from graphopt.partition.partitioner import Partition, Partitioner, Policy
from graphopt.partition.reasons import Reason


class CpuPolicy(Policy):
    """For all the graphs of a model."""

    device = Device.CPU

    def __init__(self, model: Model, partitioner: Partitioner, narrow: NarrowProducts) -> None:
        self._weights = Weights(model, partitioner, self, narrow)
        self._layouts = Layouts(self._weights)
        self._opset, self._is_decoder = model.opsets.get("", 1), bool(caches(model.graph))

    def left_to_runtime(self, graph: Graph) -> Mapping[Node, Reason]:
        """What onnxruntime would fuse into a product is no loss, since the product comes along."""
        losing = dict.fromkeys(losing_convolutions(graph), Reason.LOSING_REGION)
        return losing | protected.rounding_probes(graph)

    def choose(self, partition: Partition) -> None:
        if not any(target.instructions for target in targets()):
            return
        partition.claim_each(self._layouts.decide)
        partition.claim_each(self._layouts.around_convolution)
        partition.claim_each(self._layouts.between_convolutions)
        partition.claim_each(self._packed_product)
        partition.claim_each(partial(_attention, attention.groups_in(partition.graph)))
        partition.claim_each(self._alone)

    def function(
        self, nodes: Sequence[Node], results: Sequence[Value]
    ) -> tuple[Sequence[Node], Sequence[Value]]:
        """The nodes, between those that undo the CPU's layouts."""
        body: list[Node] = []
        moved: dict[Value, Value] = {}
        for node in nodes:
            for value in node.operands:
                if self._layouts.arrives_channels_last(value, node) and value not in moved:
                    outside = to_channels_last(value, self._opset)
                    body.append(inverse(outside, outside.out))
                    moved[value] = body[-1].out
            before = self._weights.unpacking(node)
            if multiplies_bytes(node) and node.operand(1).node in nodes:
                before = {0: [node.operand(0).node]}  # each product of these rows repeats it
            body += with_unpacking(node, [moved.get(v, v) for v in node.operands], before)
            moved.update(zip(node.outputs, body[-1].outputs, strict=True))
        for value in results:
            if value in self._layouts.channels_last:
                body.append(to_channels_last(moved[value], self._opset))
                moved[value] = body[-1].out
        return body, [moved[value] for value in results]

    def _packed_product(self, node: Node, partition: Partition) -> Sequence[Node]:
        if node.kind not in MATRIX_PRODUCTS:
            return []
        if multiplies_bytes(node):
            weight = node.operand(1).node
            self._weights.packed_for(weight.operand(0))
            return products.with_epilogue([weight, node], partition)
        self._weights.packed_for(node.operand(1))
        group = products.with_epilogue([node], partition)
        # A prologue saves a node's overhead, or a pass where the rows are to be quantised.
        rows = sc.product(known(node.operand(0).shape)[:-1])
        pays = node.kind == BLOCKWISE or self._is_decoder or rows.hi <= FEW_ROWS
        if pays and normalises(node.operand(0).node):
            return products.with_prologue(group, node.operand(0), partition)
        return group

    def _alone(self, node: Node, partition: Partition) -> Sequence[Node]:
        """A reader of a packed table, or one of onnxruntime's own fused operators."""
        if self._weights.unpacking(node):
            return [node]
        # The scores of attention would go through memory here, and an image across the vectors.
        if node.kind in OPERATORS or node.kind in IMAGE_OPERATORS:
            return []
        if node.kind in CONVERSIONS:  # onnxruntime finds its quantised operators by them
            return []
        is_product = node.kind in MATRIX_PRODUCTS
        if node.kind not in CPU_DECOMPOSITIONS or (is_product and not partition.always):
            return []
        partition.screen(node)
        partition.kernel([node])
        return products.with_epilogue([node], partition) if is_product else [node]


def _attention(
    groups: Mapping[Node, attention.AttentionGroup], node: Node, partition: Partition
) -> Sequence[Node]:
    if node not in groups:
        return []
    block = attention.screened(groups[node], partition)
    if attention.is_one_nest(partition.kernel(block.nodes)):
        return attention.with_surroundings(block, partition, attention.is_one_nest)
    if partition.always and node.kind in CPU_DECOMPOSITIONS:
        return block.nodes
    raise Refusal(Reason.UNTILED_ATTENTION)
