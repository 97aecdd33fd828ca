"""The partitioner. A policy claims groups of nodes, and each group becomes a call of a function.

Policies run one after another, and a later one may take an earlier one's calls into its own
functions. Where a session has no kernel for a function, onnxruntime inlines it and finds those.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.kernel import Kernel, call_of, cut_out
from graphopt.ir.composites import RELAYOUT, inverse
from graphopt.ir.graph import Graph
from graphopt.ir.model import Device
from graphopt.ir.node import Node, Origin, Value
from graphopt.partition.groups import Grouping
from graphopt.partition.members import is_shape_arithmetic
from graphopt.partition.reasons import FOR_THE_CPU, MAX_RANK, Reason

Step = Callable[[Node, "Partition"], Sequence[Node]]  # the group to claim around a node, if any


class Policy(abc.ABC):
    """What one device, or all of them together, should have kernels for."""

    device: Device

    @abc.abstractmethod
    def left_to_runtime(self, graph: Graph) -> Mapping[Node, Reason]:
        """The nodes that onnxruntime deals with better there. `--fuse always` overrules it."""

    @abc.abstractmethod
    def choose(self, partition: Partition) -> None:
        """Claim the groups that pay."""

    def explains(self, node: Node) -> bool:
        """Whether its reasons for leaving a node out tell more than an earlier policy's."""
        return True

    def function(
        self, nodes: Sequence[Node], results: Sequence[Value]
    ) -> tuple[Sequence[Node], Sequence[Value]]:
        """The body for a group, which may take and give its tensors in other layouts."""
        return nodes, results


@dataclass
class Partitioner:
    """It collects the kernels and the refusals of every graph and policy of one model."""

    always: bool = False
    keep: Sequence[str] = ()
    kernels: dict[str, Kernel] = field(default_factory=dict)  # by name
    refusals: dict[tuple[Node, ...], object] = field(default_factory=dict)  # each with its reason
    by_origin: dict[tuple[Device, str, Origin], object] = field(default_factory=dict)  # the same
    _planned: dict[str, Kernel | Refusal] = field(default_factory=dict)  # by key
    _left: dict[tuple[Policy, Graph], Mapping[Node, Reason]] = field(default_factory=dict)

    def run(self, graph: Graph, policy: Policy, around: Kernel | None = None) -> Graph:
        """On one of the model's graphs, or on the body of the kernel `around` it."""
        partition = Partition(self, graph, policy, around)
        policy.choose(partition)
        return partition.rebuilt()

    def reason_of(self, device: Device, node: Node) -> object:
        """Why that device's plan, or else the shared one, left the node out. It may be a copy."""
        own, shared = (
            self.by_origin.get((d, node.op.name, node.origin)) for d in (device, Device.ALL)
        )
        return own or (None if device is Device.GPU and shared in FOR_THE_CPU else shared)

    def planned(self, kernel: Kernel) -> Kernel:
        """Or else refused. Equal layers have equal keys, so each is planned once."""
        if kernel.key not in self._planned:
            try:
                _ = kernel.usual
                self._planned[kernel.key] = kernel
            except Refusal as refusal:
                self._planned[kernel.key] = refusal
        if isinstance(found := self._planned[kernel.key], Refusal):
            raise Refusal(found.reason)
        return found

    def screen(self, node: Node, graph: Graph, policy: Policy) -> None:
        """Refuse a node that no kernel of this policy may hold, whatever its neighbours."""
        if node.origin.matches(self.keep):
            raise Refusal(Reason.KEPT)
        if (policy, graph) not in self._left:
            self._left[policy, graph] = {} if self.always else policy.left_to_runtime(graph)
        if reason := self._left[policy, graph].get(node):
            raise Refusal(reason)
        results = (value for value in node.outputs if value.slot not in node.omitted)
        for value in (value for value in (*node.operands, *results) if value.present):
            if value.shape is None or len(value.shape) > MAX_RANK:
                raise Refusal(Reason.UNKNOWN_RANK)
            if not value.dtype.is_plain:
                raise Refusal(Reason.EXOTIC_TYPE)


class Partition(Grouping):
    """Of one graph, under one policy."""

    def __init__(
        self, partitioner: Partitioner, graph: Graph, policy: Policy, around: Kernel | None
    ) -> None:
        super().__init__(graph)
        self.policy, self.always, self._partitioner = policy, partitioner.always, partitioner
        self._cut_out = partial(cut_out, device=policy.device, around=around)
        self.claimed: set[Node] = set()

    def screen(self, node: Node) -> None:
        if node in self.claimed:
            raise Refusal(Reason.TAKEN)
        self._partitioner.screen(node, self.graph, self.policy)

    def refuse(self, reason: object, *nodes: Node) -> None:
        if any(map(self.policy.explains, nodes)):
            self._partitioner.refusals[nodes] = reason
        for node in nodes:
            key = self.policy.device, node.op.name, node.origin
            if len(nodes) == 1 or key not in self._partitioner.by_origin:
                self._partitioner.by_origin[key] = reason

    def kernel(self, nodes: Sequence[Node]) -> Kernel:
        kernel, _ = self._cut_out(*self.policy.function(nodes, self.results(nodes)))
        return self._partitioner.planned(kernel)

    def closed(self, nodes: Collection[Node]) -> list[Node]:
        """In order, with the shape arithmetic that leads from one of them to another."""
        between = self.between(nodes)
        if not all(is_shape_arithmetic(node) and node not in self.claimed for node in between):
            raise Refusal(Reason.CYCLE)
        return self.in_order({*nodes, *between})

    def grown(
        self, nodes: Sequence[Node], node: Node, is_quick: Callable[[Kernel], bool]
    ) -> list[Node] | None:
        """With one more node, if their kernel is still quick."""
        try:
            self.screen(node)
            larger = self.closed([*nodes, node])
            return larger if is_quick(self.kernel(larger)) else None
        except Refusal:
            return None

    def claim(self, nodes: Sequence[Node]) -> None:
        self.merge(nodes)
        self.claimed.update(nodes)

    def claim_each(self, step: Step) -> None:
        for node in self.graph.nodes:
            if not node.is_leaf and node not in self.claimed:
                try:
                    if nodes := step(node, self):
                        self.claim(nodes)
                except Refusal as refusal:
                    self.refuse(refusal.reason, node)

    def rebuilt(self) -> Graph:
        if not self.claimed:
            return self.graph
        moved: dict[Value, Value] = {}
        for group in self.all():
            if group.nodes[0] in self.claimed:
                moved |= self._called(group.nodes, moved)
                continue
            for node in group.nodes:
                if any(value in moved for value in node.operands):
                    operands = [moved.get(value, value) for value in node.operands]
                    copy = node.with_operands(operands, equivalent=True)
                    moved.update(zip(node.outputs, copy.outputs, strict=True))
        return replace(self.graph, outputs=tuple(moved.get(v, v) for v in self.graph.outputs))

    def _called(self, nodes: Sequence[Node], moved: Mapping[Value, Value]) -> dict[Value, Value]:
        """What stands for each result. One that leaves in another layout is changed back."""

        def passed(operand: Value) -> Value:
            if operand.kind != RELAYOUT or operand.node in self.of:
                return moved.get(operand, operand)
            image = moved.get(operand.node.operand(0), operand.node.operand(0))
            is_undone = image.kind == RELAYOUT
            return image.node.operand(0) if is_undone else operand.node.with_operands([image]).out

        results = self.results(nodes)
        body, outputs = self.policy.function(nodes, results)
        kernel, operands = self._cut_out(body, outputs)
        self._partitioner.kernels[kernel.name] = self._partitioner.planned(kernel)
        for node in filter(self.policy.explains, nodes):
            self._partitioner.refusals.pop((node,), None)
        call = call_of(kernel, nodes, list(map(passed, operands)), outputs)
        return {
            old: inverse(output.node, new, old.name).out if output.kind == RELAYOUT else new
            for old, output, new in zip(results, outputs, call.outputs, strict=True)
        }
