"""The policy for the kernels that all devices share: memory-bound operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphopt.fusion import cost
from graphopt.fusion.decompose import DECOMPOSITIONS
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.kernel import Kernel
from graphopt.ir.graph import Graph
from graphopt.ir.model import Device
from graphopt.ir.node import Node
from graphopt.partition import protected
from graphopt.partition.merging import MergingPolicy
from graphopt.partition.placement import Placement
from graphopt.partition.reasons import Reason


class SharedPolicy(MergingPolicy):
    """It leaves alone whatever either device would rather have in onnxruntime."""

    device = Device.ALL

    def __init__(self, for_cpu: bool = True) -> None:
        self._for_cpu = for_cpu

    def left_to_runtime(self, graph: Graph) -> Mapping[Node, Reason]:
        return {
            **Placement(graph).refusals(),
            **(protected.blocked_layout(graph) if self._for_cpu else {}),
            **protected.conv_epilogues(graph),
            **protected.quantised(graph),
            **protected.rounding_probes(graph),
        }

    def can_hold(self, node: Node) -> bool:
        return node.kind in DECOMPOSITIONS

    def review(self, nodes: Sequence[Node], kernel: Kernel) -> None:
        if not self._for_cpu:
            return
        if len(nodes) > 1:
            if kernel.is_random and cost.wastes_draws(kernel.usual.nests):
                raise Refusal(Reason.WASTED_DRAWS)
        elif nodes[0].kind == "GatherElements" or cost.is_scalar_on_cpu(kernel.usual.nests):
            raise Refusal(Reason.BY_LANE)
