"""The segmenter: it merges neighbours greedily while that saves bytes and launches."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

from graphopt.fusion.decompose import DECOMPOSITIONS
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.kernel import Kernel, call_of, cut_out
from graphopt.fusion.segment import cost
from graphopt.fusion.segment.groups import Group, Grouping
from graphopt.fusion.segment.placement import LANDS_ON_HOST, Placement
from graphopt.fusion.segment.protected import is_free, left_to_runtime
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import is_random

MAX_FUSED_NODES = 48
MAX_RANK = 12
_MAX_NESTS = 4
_MAX_NODE_TENSORS = 64  # planning a node takes time quadratic in these
_SIBLINGS = 4
_NO_GAIN = "by the cost model, one kernel would not beat onnxruntime"


@dataclass(frozen=True)
class Estimate:
    kernel: Kernel
    cost: float
    launches: int


@dataclass
class Segmenter:
    """It runs on each graph of a model, and collects the kernels and the refusals of them all."""

    always: bool = False
    for_cpu: bool = True
    keep: Sequence[str] = ()
    kernels: dict[str, Kernel] = field(default_factory=dict)  # by name
    refusals: dict[tuple[Node, ...], str] = field(default_factory=dict)
    _estimates: dict[str, Estimate | Refusal] = field(default_factory=dict)

    def estimate(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> Estimate:
        """Equal layers have equal keys, so each is planned once."""
        kernel, _ = cut_out(nodes, outputs)
        if kernel.key not in self._estimates:
            try:
                plan = kernel.usual
                self._estimates[kernel.key] = Estimate(
                    kernel, cost.plan_cost(plan), len(plan.nests)
                )
            except Refusal as refusal:
                self._estimates[kernel.key] = refusal
        found = self._estimates[kernel.key]
        if isinstance(found, Refusal):
            raise Refusal(str(found))
        return found

    def run(self, graph: Graph) -> Graph:
        return _Segmentation(self, graph).result()


class _Segmentation:
    def __init__(self, segmenter: Segmenter, graph: Graph) -> None:
        self.segmenter, self.graph, self.grouping = segmenter, graph, Grouping(graph)
        self.protected: dict[Node, str] = {}
        self.placement = Placement(graph)
        if not segmenter.always:
            self.protected = self.placement.refusals() | left_to_runtime(graph, segmenter.for_cpu)
        self.constant: set[Node] = set()
        self.alone: dict[Node, float] = {}  # what each fusable node costs in onnxruntime
        self.estimates: dict[Group, Estimate] = {}
        self.last_readers: dict[Value, list[Node]] = {}
        self.refused: dict[tuple[Group, Group], str] = {}

    def result(self) -> Graph:
        for node in self.graph.nodes:
            if node.tensor is not None:
                self.constant.add(node)
            elif not node.is_leaf:
                self._admit(node)
        # Two groups that did not pay as a pair may now, having grown.
        for node in self.alone:
            self._grow(node, (value.node for value in node.operands))
        for (a, b), reason in self.refused.items():
            if a in self.estimates and b in self.estimates:
                self.segmenter.refusals[a.nodes[-1], b.nodes[0]] = reason
        return self._rebuilt()

    def _admit(self, node: Node) -> None:
        group = self.grouping.add(node)
        is_fixed = all(v.node in self.constant or not v.present for v in node.operands)
        if node.operands and is_fixed and not is_random(node):
            self.constant.add(node)
        if node.kind not in DECOMPOSITIONS:
            return
        try:
            self._screen(node)
            estimate = self.segmenter.estimate([node], self.grouping.outputs([node]))
            by_lane = node.kind == "GatherElements" or cost.is_scalar_on_cpu(estimate.kernel.usual)
            if by_lane and self.segmenter.for_cpu and not self.segmenter.always:
                raise Refusal("a CPU kernel would do it lane by lane, slower than onnxruntime")
        except Refusal as refusal:
            self.segmenter.refusals[node,] = str(refusal)
            return
        self.estimates[group] = estimate
        self.alone[node] = cost.NODE if is_free(node, self.graph) else estimate.cost
        self._grow(node, self._neighbours(node))

    def _screen(self, node: Node) -> None:
        values = [value for value in (*node.operands, *node.outputs) if value.present]
        if node.origin.matches(self.segmenter.keep):
            raise Refusal("--keep names it")
        if node in self.constant:
            raise Refusal("it does not depend on any input")
        if node.out.type.values is not None:
            raise Refusal("it is shape arithmetic")
        if len(values) > _MAX_NODE_TENSORS:
            raise Refusal(f"it has more than {_MAX_NODE_TENSORS} operands and results")
        if node in self.protected:
            raise Refusal(self.protected[node])
        for value in values:
            if value.shape is None or len(value.shape) > MAX_RANK:
                raise Refusal(f"a rank is unknown, or above {MAX_RANK}")
            if not value.dtype.is_plain:
                raise Refusal(f"kernels do not compute with {value.dtype}")

    def _neighbours(self, node: Node) -> Iterator[Node]:
        """The node's producers, and then the latest other readers of its operands."""
        yield from (value.node for value in node.operands)
        for value in node.operands:
            if value.present and value.tensor is None:
                earlier = self.last_readers.setdefault(value, [])
                yield from earlier[-_SIBLINGS:]
                earlier.append(node)

    def _grow(self, node: Node, neighbours: Iterator[Node]) -> None:
        for neighbour in neighbours:
            pair = (self.grouping.of.get(neighbour), self.grouping.of[node])
            other, own = pair
            if other is None or other is own or other not in self.estimates or pair in self.refused:
                continue
            try:
                estimate = self._merged_estimate(other, own)
            except Refusal as refusal:
                self.refused[other, own] = str(refusal)
                continue
            del self.estimates[other], self.estimates[own]
            self.estimates[self.grouping.merge(other, own)] = estimate

    def _cost(self, group: Group) -> float:
        return min(self.estimates[group].cost, sum(self.alone[node] for node in group.nodes))

    def _merged_estimate(self, a: Group, b: Group) -> Estimate:
        nodes = self.grouping.together(a, b)
        if len(nodes) > MAX_FUSED_NODES:
            raise Refusal(f"a fusion holds at most {MAX_FUSED_NODES} nodes")
        if self.grouping.has_detour(a, b):
            raise Refusal(
                "one reaches the other through a node outside, so they would form a cycle"
            )
        merged = self.segmenter.estimate(nodes, self.grouping.outputs(nodes))
        if merged.launches > _MAX_NESTS:
            raise Refusal(f"a fusion makes at most {_MAX_NESTS} passes over memory")
        if self.segmenter.always:
            return merged
        if (
            self.segmenter.for_cpu
            and merged.kernel.is_random
            and cost.wastes_draws(merged.kernel.usual)
        ):
            raise Refusal("a CPU kernel would draw its random numbers out of order, or many times")
        apart = self.estimates[a], self.estimates[b]
        stored = [len(estimate.kernel.body.outputs) for estimate in (merged, *apart)]
        if merged.launches >= sum(e.launches for e in apart) and stored[0] >= sum(stored[1:]):
            raise Refusal("it would save neither a launch nor a tensor")
        # Two views are free either way, and go together until something real joins them.
        only_free = all(self.alone[node] == cost.NODE for node in nodes)
        if merged.cost >= self._cost(a) + self._cost(b) and not (only_free and stored[0] == 1):
            raise Refusal("it would move or recompute more than it saves")
        return merged

    def _pays(self, group: Group) -> bool:
        if group not in self.estimates:
            return False
        working = [node for node in group.nodes if self.alone[node] > cost.NODE]
        if self.segmenter.always:
            return bool(working) or len(group.nodes) > 1
        # One operator and one view are not worth a kernel; a third node is.
        enough = len(working) > 1 or (bool(working) and len(group.nodes) > 2)
        return enough and self.estimates[group].cost < sum(self.alone[n] for n in group.nodes)

    def _reason_to_stay(self, group: Group, moved: Container[Value]) -> str | None:
        if not self._pays(group):
            return _NO_GAIN
        lands = self.placement.moves_to_host(group.nodes, moved)
        return LANDS_ON_HOST if lands and not self.segmenter.always else None

    def _rebuilt(self) -> Graph:
        moved: dict[Value, Value] = {}
        for group in self.grouping.all():
            reason = self._reason_to_stay(group, moved)
            if reason is None:
                outputs = self.grouping.outputs(group.nodes)
                kernel, operands = cut_out(group.nodes, outputs)
                self.segmenter.kernels[kernel.name] = self.estimates[group].kernel
                call = call_of(kernel, group.nodes, [moved.get(v, v) for v in operands], outputs)
                moved.update(zip(outputs, call.outputs, strict=True))
                continue
            if len(group.nodes) > 1:
                self.segmenter.refusals[group.nodes[0], group.nodes[-1]] = reason
            for node in group.nodes:
                if any(value in moved for value in node.operands):
                    new = node.with_operands(
                        [moved.get(v, v) for v in node.operands], equivalent=True
                    )
                    moved.update(zip(node.outputs, new.outputs, strict=True))
        if not moved:
            return self.graph
        return replace(self.graph, outputs=tuple(moved.get(v, v) for v in self.graph.outputs))
