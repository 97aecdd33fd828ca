"""The CPU's plan, which is coarser than the GPU's: with products, convolutions and attention.

Each becomes a function around nodes and fusions of the plan for all devices. Where it has no
kernel, onnxruntime inlines it, folds the unpacking of its weights, and is back at that plan.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.cpu.products import FEW_ROWS
from graphopt.cpu.takeover import growth, images, products
from graphopt.cpu.takeover.members import normalises
from graphopt.cpu.takeover.panels import IMAGE_OPERATORS, MATRIX_PRODUCTS
from graphopt.cpu.takeover.regions import Regions
from graphopt.cpu.takeover.weights import Weights
from graphopt.cpu.targets import targets
from graphopt.fusion.decompose import CPU_DECOMPOSITIONS
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.segment.segmenter import Segmenter
from graphopt.ir import scalar as sc
from graphopt.ir.caches import caches
from graphopt.ir.graph import Graph
from graphopt.ir.model import Model
from graphopt.ir.node import Node
from graphopt.ir.operators import known
from graphopt.ir.quantisation import BLOCKWISE, CONVERSIONS, multiplies_bytes


class Takeover:
    """It runs on each graph of a model. Only with `nested` are weights packed in those inside."""

    def __init__(self, model: Model, segmenter: Segmenter, nested: bool) -> None:
        self._segmenter, self._weights = segmenter, Weights(model, segmenter, nested)
        self._is_decoder = bool(caches(model.graph))

    def run(self, graph: Graph) -> Graph:
        if not any(target.matrix_instructions for target in targets()):
            return graph
        regions = Regions(graph, self._segmenter, self._weights)
        steps = (
            images.choose_layout,
            images.around_convolution,
            images.between_convolutions,
            self._packed_product,
            growth.attention,
            self._alone,
        )
        for step, node in ((step, node) for step in steps for node in graph.nodes):
            if not node.is_leaf and not regions.holds(node):
                try:
                    regions.add(step(node, regions))
                except Refusal as refusal:
                    self._segmenter.refusals[node,] = str(refusal)
        return regions.rebuilt()

    def _packed_product(self, node: Node, regions: Regions) -> Sequence[Node]:
        if node.kind not in MATRIX_PRODUCTS:
            return []
        if multiplies_bytes(node):
            weight = node.operand(1).node
            self._weights.packed_for(weight.operand(0))
            return products.with_epilogue([weight, node], regions)
        self._weights.packed_for(node.operand(1))
        region = products.with_epilogue([node], regions)
        # A prologue saves a node's overhead, or a pass where the rows are to be quantised.
        rows = sc.product(known(node.operand(0).shape)[:-1])
        pays = node.kind == BLOCKWISE or self._is_decoder or rows.hi <= FEW_ROWS
        if pays and normalises(node.operand(0).node):
            return products.with_prologue(region, node.operand(0), regions)
        return region

    def _alone(self, node: Node, regions: Regions) -> Sequence[Node]:
        """A reader of a packed table, or one of onnxruntime's own fused operators."""
        if self._weights.unpacking(node):
            return [node]
        # The scores of attention would go through memory here, and an image across the vectors.
        if node.kind in growth.ATTENTION or node.kind in IMAGE_OPERATORS:
            return []
        if node.kind in CONVERSIONS:  # onnxruntime finds its quantised operators by them
            return []
        is_product = node.kind in MATRIX_PRODUCTS
        if node.kind not in CPU_DECOMPOSITIONS or (is_product and not self._segmenter.always):
            return []
        regions.screen(node)
        regions.kernel([node])
        return products.with_epilogue([node], regions) if is_product else [node]
