"""Growing a group around a product or a convolution, for as long as its kernel stays quick."""

from __future__ import annotations

from collections.abc import Container, Sequence

from graphopt.cpu.operands import Product
from graphopt.fusion.kernel import Kernel
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.plan.strides import is_straight
from graphopt.ir.model import Call
from graphopt.ir.node import Node, Value
from graphopt.ir.quantisation import CONVERSIONS, DEQUANTISE, QUANTISE
from graphopt.ir.scalar import Expr
from graphopt.partition.members import MOST_STEPS, ROTARY, is_fusable, readers
from graphopt.partition.partitioner import Partition


def _other_passes(kernel: Kernel) -> list[Expr]:
    """The points of each nest that is no product."""
    plan = kernel.usual
    return [nest.points for nest in plan.nests if not Product.of(nest, plan.program.sizes)]


def _is_all_epilogue(kernel: Kernel) -> bool:
    """Whether the products go straight from their accumulators to the results, in whole vectors."""
    program = kernel.usual.program

    def is_direct(nest: Nest) -> bool:
        is_final = all(stage.target.symbol in program.outputs for stage in nest.stores)
        if (product := Product.of(nest, program.sizes)) is None:
            return not is_final or is_straight(nest)
        wide = (each for each in product.nest.accesses if product.wide[-1] in each.offset.free)
        is_vectorised = all(product.is_along_lanes(access.offset) for access in wide)
        return is_final and is_vectorised and (product.is_in_panels or product.repeat is not None)

    return all(map(is_direct, kernel.usual.nests))


def with_epilogue(core: Sequence[Node], partition: Partition) -> Sequence[Node]:
    """The product and its readers, up to a fusion. Attention's own operands are left to it."""
    graph, passes = partition.graph, _other_passes(partition.kernel(core))
    group, best, seen = core, core, set(core)

    def can_follow(node: Node) -> bool:
        if node.kind in CONVERSIONS and core[0].kind != DEQUANTISE:
            return False
        if node.kind == DEQUANTISE:  # another product, or a convolution, needs it as its own
            return all(map(is_fusable, readers(node.outputs, graph)))
        return (is_fusable(node) and node.kind not in ROTARY) or node.kind == QUANTISE

    def is_quick(kernel: Kernel) -> bool:
        is_free = _other_passes(kernel) == passes and _is_all_epilogue(kernel)
        return is_free or partition.always

    for _ in range(MOST_STEPS):
        waiting = readers(partition.results(group), graph) - seen
        if not waiting or not all(map(can_follow, waiting)):
            break
        seen.add(node := partition.in_order(waiting)[0])
        if (larger := partition.grown(group, node, is_quick)) is None:
            break
        group = larger
        if all(readers([value], graph).isdisjoint(group) for value in partition.results(group)):
            best = group
            if isinstance(node, Call):
                break
    return best


def with_prologue(
    group: Sequence[Node], operand: Value, partition: Partition, in_layout: Container[Node] = ()
) -> Sequence[Node]:
    """With the node that makes an operand, unless others read that too."""
    graph = partition.graph
    if operand in graph.output_set or not readers([operand], graph) <= {*group}:
        return group
    if not is_fusable(operand.node) and operand.node not in in_layout:
        return group
    return partition.grown(group, operand.node, lambda _: True) or group
