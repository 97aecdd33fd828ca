"""Growing a region, node by node, and from attention for as long as its kernel stays quick."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from graphopt.cpu.attention import AttentionNest
from graphopt.cpu.takeover.members import is_fusable, is_shape_arithmetic, normalises, readers
from graphopt.cpu.takeover.regions import Regions
from graphopt.fusion.decompose import CPU_DECOMPOSITIONS
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.kernel import Kernel
from graphopt.fusion.plan.attention import is_attention
from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, members
from graphopt.ir.node import Node, Value

ATTENTION = {  # the operands that are queries, keys, values or caches
    "Attention": (0, 1, 2),
    "com.microsoft::GroupQueryAttention": (0, 1, 2),
    "com.microsoft::MultiHeadAttention": (0, 1, 2),
}
MOST_STEPS = 12  # in nodes, of which a fusion is one: after a product, before it, or between two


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


def tried(
    region: Sequence[Node], node: Node, regions: Regions, is_quick: Callable[[Kernel], bool]
) -> list[Node] | None:
    try:
        regions.screen(node)
        larger = regions.closed([*region, node])
        return larger if is_quick(regions.kernel(larger)) else None
    except Refusal:
        return None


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


def _core(node: Node, graph: Graph) -> tuple[list[Node], list[Value]]:
    """An attention operator, or the nodes from this product to another; and what they multiply."""
    if node.kind in ATTENTION:
        return [node], [node.operand(slot) for slot in ATTENTION[node.kind]]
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
        return [], []
    return [node, *between], [*node.operands, ends[0].operand(1)]


def attention(node: Node, regions: Regions) -> Sequence[Node]:
    """The attention that starts at this node, with the layouts and rotary embeddings around it."""
    graph = regions.graph
    core, operands = _core(node, graph)
    if not core:
        return []
    for each in core:
        regions.screen(each)
    region = regions.closed(core)
    if not _is_quick_attention(regions.kernel(region)):
        if not regions.segmenter.always or node.kind not in CPU_DECOMPOSITIONS:
            raise Refusal("its attention does not fit the CPU's tiles")
        return region
    mixing = next(n for n in reversed(region) if n.kind in CPU_DECOMPOSITIONS)
    pending = [value.node for value in operands if value.present]
    for _ in range(2 * MOST_STEPS):
        own = [
            n
            for n in pending
            if n not in region and is_fusable(n) and readers(n.outputs, graph) <= {*region}
        ]
        if not own:
            break
        pending = [each for each in pending if each is not own[0]]
        if larger := tried(region, own[0], regions, _is_quick_attention):
            region, pending = (
                larger,
                pending + [value.node for value in own[0].operands if value.present],
            )
    for reader in _chain(mixing.out, graph):
        if not is_fusable(reader) or not (
            larger := tried(region, reader, regions, _is_quick_attention)
        ):
            break
        region = larger
    return region


def _is_quick_attention(kernel: Kernel) -> bool:
    """Whether it is one nest of attention, which writes the results in whole vectors."""
    plan = kernel.usual
    found = [AttentionNest(nest) for nest in plan.nests if any(map(is_attention, nest.stages))]
    if len(found) != 1 or any(map(normalises, members(kernel.body))):
        return False
    stores, last = found[0].epilogue, found[0].wide[-1]
    is_direct = all(store.target.symbol in plan.program.outputs for store in stores)
    return is_direct and all(sc.coefficient_of(store.offset, last) is sc.ONE for store in stores)
