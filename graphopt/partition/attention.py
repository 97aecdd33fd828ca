"""The group of nodes around a block of attention, which grows while that stays one quick nest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from graphopt.fusion.decompose import CPU_DECOMPOSITIONS
from graphopt.fusion.decompose.attending import is_attention
from graphopt.fusion.kernel import Kernel
from graphopt.fusion.plan.attention import AttentionNest
from graphopt.ir import scalar as sc
from graphopt.ir.attention import OPERATORS, blocks_in
from graphopt.ir.graph import Graph
from graphopt.ir.model import Opened, members
from graphopt.ir.node import Node, Value
from graphopt.partition.members import (
    MOST_STEPS,
    is_fusable,
    normalises,
    readers,
)
from graphopt.partition.partitioner import Partition


class AttentionGroup(NamedTuple):
    """An attention operator, or the nodes from one product to another; and what they multiply."""

    nodes: Sequence[Node]
    operands: Sequence[Value]


def _chain(value: Value, graph: Graph) -> Iterator[Node]:
    """The nodes that each alone read the one before."""
    for _ in range(MOST_STEPS):
        if len(found := readers([value], graph)) != 1 or value in graph.output_set:
            return
        (node,) = found
        yield node
        if node.output_count > 1:
            return
        value = node.out


def groups_in(graph: Graph) -> dict[Node, AttentionGroup]:
    """By their first nodes. Those of a block may be in fusions by now."""
    found = {n: AttentionGroup([n], n.operands[:3]) for n in graph.nodes if n.kind in OPERATORS}
    if any(node.kind == "Softmax" for node in members(graph)):
        opened = Opened(graph)
        for block in blocks_in(opened.graph):
            first, *_, last = nodes = [opened.owner[node] for node in block.nodes]
            if first.kind == last.kind == "MatMul":
                operands = [*first.operands, last.operand(1)]
                found[first] = AttentionGroup(list(dict.fromkeys(nodes)), operands)
    return found


def screened(core: AttentionGroup, partition: Partition) -> AttentionGroup:
    for each in core.nodes:
        partition.screen(each)
    return core._replace(nodes=partition.closed(core.nodes))


def with_surroundings(
    block: AttentionGroup, partition: Partition, is_quick: Callable[[Kernel], bool]
) -> Sequence[Node]:
    """With the layouts, rotary embeddings and caches around it."""
    graph, (group, operands) = partition.graph, block
    mixing = next(n for n in reversed(group) if n.kind in CPU_DECOMPOSITIONS)
    pending = [value.node for value in operands if value.present]
    for _ in range(2 * MOST_STEPS):
        own = [
            n
            for n in pending
            if n not in group and is_fusable(n) and readers(n.outputs, graph) <= {*group}
        ]
        if not own:
            break
        pending = [each for each in pending if each is not own[0]]
        if larger := partition.grown(group, own[0], is_quick):
            group = larger
            pending += [value.node for value in own[0].operands if value.present]
    for reader in _chain(mixing.out, graph):
        if not is_fusable(reader) or not (larger := partition.grown(group, reader, is_quick)):
            break
        group = larger
    return group


def is_one_nest(kernel: Kernel) -> bool:
    """Whether it is one nest of attention, which writes the results in whole vectors."""
    plan = kernel.usual
    found = [AttentionNest(nest) for nest in plan.nests if any(map(is_attention, nest.stages))]
    if len(found) != 1 or any(map(normalises, members(kernel.body))):
        return False
    stores, last = found[0].epilogue, found[0].wide[-1]
    is_direct = all(store.target.symbol in plan.program.outputs for store in stores)
    return is_direct and all(sc.coefficient_of(store.offset, last) is sc.ONE for store in stores)
