"""The CPU's plan, which is coarser than the GPU's: it takes in products and attention too.

Each becomes a function around nodes and fusions of the plan for all devices. Where it has no
kernel, onnxruntime inlines it, folds the unpacking of its weights, and is back at that plan.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.cpu.takeover import growth
from graphopt.cpu.takeover.regions import Regions
from graphopt.cpu.takeover.weights import PRODUCTS, Weights
from graphopt.cpu.targets import targets
from graphopt.fusion.decompose import CPU_DECOMPOSITIONS
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.segment.segmenter import Segmenter
from graphopt.ir.graph import Graph
from graphopt.ir.model import Model
from graphopt.ir.node import Node


class Takeover:
    """It runs on each graph of a model. Only with `nested` are weights packed in those inside."""

    def __init__(self, model: Model, segmenter: Segmenter, nested: bool) -> None:
        self._segmenter, self._weights = segmenter, Weights(model, segmenter, nested)

    def run(self, graph: Graph) -> Graph:
        if not any(target.matrix_instructions for target in targets()):
            return graph
        regions = Regions(graph, self._segmenter, self._weights)
        steps = (self._packed_product, growth.attention, self._alone)
        for step, node in ((step, node) for step in steps for node in graph.nodes):
            if not node.is_leaf and not regions.holds(node):
                try:
                    regions.add(step(node, regions))
                except Refusal as refusal:
                    self._segmenter.refusals[node,] = str(refusal)
        return regions.rebuilt()

    def _packed_product(self, node: Node, regions: Regions) -> Sequence[Node]:
        if node.kind not in PRODUCTS:
            return []
        self._weights.packed_for(node.operand(1))
        return growth.with_epilogue([node], regions)

    def _alone(self, node: Node, regions: Regions) -> Sequence[Node]:
        """A reader of a packed table, or one of onnxruntime's own fused operators."""
        if self._weights.unpacking(node):
            return [node]
        if node.kind in growth.ATTENTION:  # whose scores would go through memory here
            return []
        if node.kind not in CPU_DECOMPOSITIONS or (
            node.kind in PRODUCTS and not self._segmenter.always
        ):
            return []
        regions.screen(node)
        regions.kernel([node])
        return growth.with_epilogue([node], regions) if node.kind in PRODUCTS else [node]
