"""What the passes of one run share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from graphopt.ir.dtypes import DType
from graphopt.ir.graph import Graph
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.tensor import Array, Tensor
from graphopt.passes.unrolling import UnrollingBudget

TargetOption = Literal["all", "cuda", "cpu", "onnx"]
_GROWTH_FLOOR_BYTES = 16 << 10
_GROWTH_SHARE = 0.005
_RESIDENT_BYTES = 192 << 20


@dataclass(frozen=True)
class Pass:
    """`run` returns the very graph that it was given if it has nothing to change."""

    name: str
    summary: str
    run: Callable[[Graph, Context], Graph]


class ConstantPool:
    """One value per (type, shape, bytes). A weight is read only if another looks like it."""

    def __init__(self) -> None:
        self._first: dict[object, Value | None] = {}
        self._canonical: dict[Value, Value] = {}

    def intern(self, value: Value) -> Value:
        if value not in self._canonical:
            self._canonical[value] = self._find(value, 0)
        return self._canonical[value]

    def _find(self, value: Value, depth: int) -> Value:
        """Walk down ever more telling keys, pushing along the value that was alone under one."""
        assert value.tensor is not None
        tensor = value.tensor
        key: tuple[object, ...] = (tensor.dtype, tensor.shape)
        key += (tensor.sample,) if depth > 0 else ()
        key += (tensor.digest,) if depth > 1 else ()
        first = self._first.setdefault(key, value)
        if first is not None:
            if first == value or depth == 2:
                return first
            self._first[key] = None
            self._find(first, depth + 1)
        return self._find(value, depth + 1)


class Context:
    def __init__(self, model: Model, target: TargetOption, keep: Sequence[str] = ()) -> None:
        self.model, self.target, self._keep = model, target, keep
        self.pool = ConstantPool()
        self.log: list[tuple[str, Node]] = []  # each rewrite of the pass in hand, and its node
        self.results: dict[Node, Sequence[Value]] = {}  # what took such a node's place, if known
        self.not_attention: dict[Node, str] = {}  # why, for each Softmax between two products
        self.unfoldable: set[object] = set()
        self.constant_uses: Counter[Value] = Counter()
        graphs = model.graph.all_graphs()
        weights = sum(n.tensor.nbytes for g in graphs for n in g.nodes if n.tensor is not None)
        self.growth_left = _GROWTH_FLOOR_BYTES + int(weights * _GROWTH_SHARE)
        self._resident_left = _RESIDENT_BYTES
        self.unrolling = UnrollingBudget(model.graph)

    def begin(self, graph: Graph) -> None:
        """Start a pass. Nested graphs share constants, so their uses are counted across all."""
        self.log, self.results = [], {}
        self.constant_uses = Counter()
        for inner in graph.all_graphs():
            for node in inner.nodes:
                if node.tensor is not None:
                    self.constant_uses[node.out] += inner.use_count(node.out)

    def untouchable(self, graph: Graph) -> set[Node]:
        """The nodes that must stay as they are, though joining them to others would pay."""
        return {n for n in graph.nodes if n.origin.matches(self._keep)}

    def derived(
        self, dtype: DType, shape: tuple[int, ...], recipe: Callable[[], Array], name: str = ""
    ) -> Value:
        """A constant made from others. Once memory is spent, it is computed when it is written."""
        tensor = Tensor(dtype, shape, lambda: recipe().astype(dtype.numpy, copy=False))
        if tensor.nbytes <= max(self._resident_left, 1 << 12):
            self._resident_left -= tensor.nbytes
            tensor = Tensor(dtype, shape, tensor.read())
        return constant(tensor, name)
