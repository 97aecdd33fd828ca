"""Which images have their channels last: those that convolutions make, and all that can follow."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from graphopt.fusion.cost import is_scalar_on_cpu
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.plan.strides import is_straight
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import known
from graphopt.partition.cpu.panels import CONVOLUTIONS, IMAGE_OPERATORS, has_panels
from graphopt.partition.cpu.products import with_epilogue, with_prologue
from graphopt.partition.cpu.weights import Weights
from graphopt.partition.members import is_fusable
from graphopt.partition.partitioner import Partition
from graphopt.partition.reasons import Reason


def _images_made_by(node: Node, rank: int | None) -> list[Value]:
    """With one channel, the two layouts are the same."""
    shaped = (value for value in node.outputs if value.type.rank == rank)
    return [value for value in shaped if value.shape and value.shape[1].lo > 1]


class Layouts:
    """The images in `channels_last` pass from one function to the next in that layout."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.channels_last: set[Value] = set()
        self._entering: set[tuple[Node, Value]] = set()  # images that change for one reader
        self._in_layout: set[Node] = set()  # the nodes that read or make any of those

    def arrives_channels_last(self, image: Value, reader: Node) -> bool:
        return image in self.channels_last or (reader, image) in self._entering

    def decide(self, node: Node, partition: Partition) -> Sequence[Node]:
        """For each node in turn, before any is claimed."""
        given = [value for value in node.operands if value in self.channels_last]
        if node.kind in CONVOLUTIONS:
            self._start(node, partition)
        elif given and (is_fusable(node) or node.kind in IMAGE_OPERATORS):
            self._follow(node, given[0], partition)
        return []

    def _start(self, convolution: Node, partition: Partition) -> None:
        partition.screen(convolution)
        if has_panels(convolution):
            self._weights.packed_for(convolution.operand(1))
        elif convolution.operand(0) not in self.channels_last and not partition.always:
            raise Refusal(Reason.FEW_CHANNELS)
        partition.kernel([convolution])
        self.channels_last.update(_images_made_by(convolution, convolution.out.type.rank))
        self._in_layout.add(convolution)

    def _follow(self, node: Node, image: Value, partition: Partition) -> None:
        """Its results are images too, or else it is the region's edge, as a Transpose may be.

        A residual from outside the region may have to change its layout for it.
        """
        partition.screen(node)
        images = _images_made_by(node, image.type.rank)
        alike = (v for v in node.operands if v.type.rank == image.type.rank and v.tensor is None)
        outside = (v for v in alike if v not in self.channels_last)
        residuals = [(node, value) for value in outside if known(value.shape)[1].lo > 1]
        for results, entering in ((images, []), ([], []), (images, residuals)):
            self.channels_last.update(results)
            self._entering.update(entering)
            with suppress(Refusal):
                plan = partition.kernel([node]).usual
                if all(map(is_straight, plan.nests)) and not is_scalar_on_cpu(plan.nests):
                    self._in_layout.add(node)
                    return
            self.channels_last.difference_update(results)
            self._entering.difference_update(entering)

    def around_convolution(self, node: Node, partition: Partition) -> Sequence[Node]:
        if node.kind not in CONVOLUTIONS or node not in self._in_layout:
            return []
        group, image = with_epilogue([node], partition), node.operand(0)
        group = with_prologue(group, image, partition, self._in_layout)
        for value in image.node.operands if image.node in group else ():
            if value.kind == "Resize":
                group = with_prologue(group, value, partition, self._in_layout)
        return group

    def between_convolutions(self, node: Node, partition: Partition) -> Sequence[Node]:
        return with_epilogue([node], partition) if node in self._in_layout else []
