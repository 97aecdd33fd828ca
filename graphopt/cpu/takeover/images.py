"""Which images have their channels last: those that convolutions make, and all that can follow."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from graphopt.cpu.takeover import products
from graphopt.cpu.takeover.members import is_fusable
from graphopt.cpu.takeover.panels import CONVOLUTIONS, IMAGE_OPERATORS, has_panels
from graphopt.cpu.takeover.regions import Regions
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.plan.strides import is_straight
from graphopt.fusion.segment.cost import is_scalar_on_cpu
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import known


def _images_made_by(node: Node, rank: int | None) -> list[Value]:
    """With one channel, the two layouts are the same."""
    shaped = (value for value in node.outputs if value.type.rank == rank)
    return [value for value in shaped if value.shape and value.shape[1].lo > 1]


def choose_layout(node: Node, regions: Regions) -> Sequence[Node]:
    """For each node in turn, before any region is made."""
    given = [value for value in node.operands if value in regions.turned]
    if node.kind in CONVOLUTIONS:
        _start(node, regions)
    elif given and (is_fusable(node) or node.kind in IMAGE_OPERATORS):
        _follow(node, given[0], regions)
    return []


def _start(convolution: Node, regions: Regions) -> None:
    regions.screen(convolution)
    if has_panels(convolution):
        regions.weights.packed_for(convolution.operand(1))
    elif convolution.operand(0) not in regions.turned and not regions.segmenter.always:
        raise Refusal("it has too few channels for a kernel to beat onnxruntime")
    regions.kernel([convolution])
    regions.turned.update(_images_made_by(convolution, convolution.out.type.rank))
    regions.in_layout.add(convolution)


def _follow(node: Node, image: Value, regions: Regions) -> None:
    """Its results are images too, or else it is the region's edge, as a Transpose may be.

    A residual from outside the region may have to be turned for it.
    """
    regions.screen(node)
    images = _images_made_by(node, image.type.rank)
    alike = (v for v in node.operands if v.type.rank == image.type.rank and v not in regions.turned)
    residuals = [(node, v) for v in alike if v.tensor is None and known(v.shape)[1].lo > 1]
    for results, entering in ((images, []), ([], []), (images, residuals)):
        regions.turned.update(results)
        regions.entering.update(entering)
        with suppress(Refusal):
            plan = regions.kernel([node]).usual
            if all(map(is_straight, plan.nests)) and not is_scalar_on_cpu(plan):
                regions.in_layout.add(node)
                return
        regions.turned.difference_update(results)
        regions.entering.difference_update(entering)


def around_convolution(node: Node, regions: Regions) -> Sequence[Node]:
    if node.kind not in CONVOLUTIONS or node not in regions.in_layout:
        return []
    region = products.with_prologue(
        products.with_epilogue([node], regions), node.operand(0), regions
    )
    source = node.operand(0).node
    for value in source.operands if source in region else ():
        if value.kind == "Resize":
            region = products.with_prologue(region, value, regions)
    return region


def between_convolutions(node: Node, regions: Regions) -> Sequence[Node]:
    return products.with_epilogue([node], regions) if node in regions.in_layout else []
