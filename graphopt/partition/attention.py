"""Finding attention among the nodes, and growing its group while that stays one quick nest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from graphopt.fusion.decompose import CPU_DECOMPOSITIONS
from graphopt.fusion.kernel import Kernel
from graphopt.fusion.plan.attention import AttentionNest, is_attention
from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, members
from graphopt.ir.node import Node, Value
from graphopt.partition.members import (
    MOST_STEPS,
    is_fusable,
    is_shape_arithmetic,
    normalises,
    readers,
)
from graphopt.partition.partitioner import Partition

OPERATORS = ("Attention", "com.microsoft::GroupQueryAttention", "com.microsoft::MultiHeadAttention")


class Block(NamedTuple):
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


def _made_from(operand: Value, node: Node) -> Sequence[Value]:
    """Not all of a fusion's results: the first layer's may also give the later ones their mask."""
    if not isinstance(node, Call):
        return node.outputs
    body = node.function
    reached = {body.inputs[node.operands.index(operand)].node}
    for inner in body.nodes:
        if any(value.node in reached for value in inner.operands):
            reached.add(inner)
    return [value for value in node.outputs if body.outputs[value.slot].node in reached]


def _core(node: Node, graph: Graph) -> Block | None:
    if node.kind in OPERATORS:
        return Block([node], node.operands[:3])
    between: list[Node] = []
    pending = [node.out] if node.kind == "MatMul" else []
    while pending and len(between) <= MOST_STEPS:
        scores = pending.pop()
        for step in (n for n in graph.users.get(scores, ()) if not is_shape_arithmetic(n)):
            between += [] if step in between else [step]
            pending += _made_from(scores, step) if is_fusable(step) else []
    ends = [step for step in between if not is_fusable(step)]
    inner = (
        n
        for step in between
        for n in (members(step.function) if isinstance(step, Call) else [step])
    )
    if (
        pending
        or [end.kind for end in ends] != ["MatMul"]
        or all(n.kind != "Softmax" for n in inner)
    ):
        return None
    return Block([node, *between], [*node.operands, ends[0].operand(1)])


def starting_at(node: Node, partition: Partition) -> Block | None:
    if (core := _core(node, partition.graph)) is None:
        return None
    for each in core.nodes:
        partition.screen(each)
    return Block(partition.closed(core.nodes), core.operands)


def with_surroundings(
    block: Block, partition: Partition, is_quick: Callable[[Kernel], bool]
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
