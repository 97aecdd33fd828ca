"""Merging memory-bound neighbours greedily, while that saves bytes and launches."""

from __future__ import annotations

import abc
from collections.abc import Container, Iterator, Sequence

from graphopt.fusion import cost
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.kernel import Kernel
from graphopt.ir.model import Call
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import is_random
from graphopt.partition.groups import Group
from graphopt.partition.members import is_shape_arithmetic
from graphopt.partition.partitioner import Partition, Policy
from graphopt.partition.placement import Placement
from graphopt.partition.protected import is_free
from graphopt.partition.reasons import MAX_FUSED_NODES, MAX_NESTS, MAX_NODE_TENSORS, Reason

_SIBLINGS = 4


class MergingPolicy(Policy):
    def choose(self, partition: Partition) -> None:
        _Merging(partition, self).run()

    @abc.abstractmethod
    def can_hold(self, node: Node) -> bool: ...

    @abc.abstractmethod
    def review(self, nodes: Sequence[Node], kernel: Kernel) -> None:
        """Refuse a kernel that would be slow on this policy's devices, whatever it saves."""

    def pays_alone(self, node: Node) -> bool:
        """Whether onnxruntime's own kernel for the node is slower than a pass over memory."""
        return False


class _Merging:
    def __init__(self, partition: Partition, policy: MergingPolicy) -> None:
        self.partition, self.policy, self.graph = partition, policy, partition.graph
        self.constant: set[Node] = set()
        self.alone: dict[Node, float] = {}  # what each fusable node costs in onnxruntime
        self.kernels: dict[Group, Kernel] = {}
        self.last_readers: dict[Value, list[Node]] = {}
        self.refused: dict[tuple[Group, Group], object] = {}

    def run(self) -> None:
        for node in self.graph.nodes:
            is_fixed = all(v.node in self.constant or not v.present for v in node.operands)
            if node.tensor is not None or (node.operands and is_fixed and not is_random(node)):
                self.constant.add(node)
            if self.policy.can_hold(node) and node not in self.partition.claimed:
                self._admit(node)
        # Two groups that did not pay as a pair may now, having grown.
        for node in self.alone:
            self._grow(node, (value.node for value in node.operands))
        for (a, b), reason in self.refused.items():
            if a in self.kernels and b in self.kernels:
                self.partition.refuse(reason, a.nodes[-1], b.nodes[0])
        self._claim()

    def _admit(self, node: Node) -> None:
        try:
            self._screen(node)
            kernel = self._reviewed([node])
        except Refusal as refusal:
            self.partition.refuse(refusal.reason, node)
            return
        self.kernels[self.partition.of[node]] = kernel
        self.alone[node] = cost.NODE if is_free(node, self.graph) else kernel.cost
        self._grow(node, self._neighbours(node))

    def _screen(self, node: Node) -> None:
        if node in self.constant:
            raise Refusal(Reason.CONSTANT)
        if is_shape_arithmetic(node):
            raise Refusal(Reason.SHAPE_ARITHMETIC)
        if sum(value.present for value in (*node.operands, *node.outputs)) > MAX_NODE_TENSORS:
            raise Refusal(Reason.TOO_MANY_TENSORS)
        self.partition.screen(node)

    def _reviewed(self, nodes: Sequence[Node]) -> Kernel:
        kernel = self.partition.kernel(nodes)
        if not self.partition.always:
            self.policy.review(nodes, kernel)
        return kernel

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
            other, own = pair = (self.partition.of.get(neighbour), self.partition.of[node])
            if other is None or other is own or other not in self.kernels or pair in self.refused:
                continue
            try:
                kernel = self._merged_kernel(other, own)
            except Refusal as refusal:
                self.refused[other, own] = refusal.reason
                continue
            del self.kernels[other], self.kernels[own]
            self.kernels[self.partition.merge(other.nodes + own.nodes)] = kernel

    def _cost(self, group: Group) -> float:
        return min(self.kernels[group].cost, sum(self.alone[node] for node in group.nodes))

    def _merged_kernel(self, a: Group, b: Group) -> Kernel:
        nodes = self.partition.in_order(a.nodes + b.nodes)
        if len(nodes) > MAX_FUSED_NODES:
            raise Refusal(Reason.TOO_MANY_NODES)
        if self.partition.between(nodes):
            raise Refusal(Reason.CYCLE)
        merged = self._reviewed(nodes)
        if (launches := len(merged.usual.nests)) > MAX_NESTS:
            raise Refusal(Reason.TOO_MANY_NESTS)
        if self.partition.always:
            return merged
        apart = self.kernels[a], self.kernels[b]
        stored = [len(kernel.body.outputs) for kernel in (merged, *apart)]
        if launches >= sum(len(each.usual.nests) for each in apart) and stored[0] >= sum(
            stored[1:]
        ):
            raise Refusal(Reason.NOTHING_SAVED)
        # Two views are free either way, and go together until something real joins them.
        only_free = all(self.alone[node] == cost.NODE for node in nodes)
        if merged.cost >= self._cost(a) + self._cost(b) and not (only_free and stored[0] == 1):
            raise Refusal(Reason.DEARER_TOGETHER)
        return merged

    def _pays(self, group: Group) -> bool:
        working = [node for node in group.nodes if self.alone[node] > cost.NODE]
        if any(map(self.policy.pays_alone, working)):
            return True
        if all(isinstance(node, Call) for node in group.nodes):  # an earlier policy kept them apart
            return False
        if self.partition.always:
            return bool(working) or len(group.nodes) > 1
        # One operator and one view are not worth a kernel; a third node is.
        enough = len(working) > 1 or (bool(working) and len(group.nodes) > 2)
        return enough and self.kernels[group].cost < sum(self.alone[n] for n in group.nodes)

    def _reason_to_stay(
        self, group: Group, placement: Placement, on_device: Container[Value]
    ) -> Reason | None:
        if not self._pays(group):
            return Reason.NO_GAIN
        lands = not self.partition.always and placement.moves_to_host(group.nodes, on_device)
        return Reason.LANDS_ON_HOST if lands else None

    def _claim(self) -> None:
        placement, on_device = Placement(self.graph), set[Value]()  # all that follows a kernel
        for group in self.partition.all():
            if group in self.kernels:
                if (reason := self._reason_to_stay(group, placement, on_device)) is None:
                    self.partition.claim(group.nodes)
                elif len(group.nodes) > 1:
                    self.partition.refuse(reason, group.nodes[0], group.nodes[-1])
            for node in group.nodes:
                if node in self.partition.claimed or not on_device.isdisjoint(node.operands):
                    on_device.update(node.outputs)
