"""What is compared of a model: a few facts, and one flat graph. A snapshot holds the same.

Nested graphs are spliced in, so that one alignment reaches inside them: their nodes read outer
values directly, and the owner reads a `@graph` step, which reads the parameters and the results.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from graphopt.diff import words
from graphopt.ir.attributes import from_attribute
from graphopt.ir.hashing import Hashes, digest, merkle_hashes
from graphopt.ir.node import DeviceData, Node, Op, Value, upstream
from graphopt.ir.operators import operator, schema
from graphopt.ir.tensor import Tensor
from graphopt.ir.types import Type

# No word for a model's own operator or attribute starts with `@`.
INPUT, OUTPUT, GRAPH, PARAMETER = "@input", "@output", "@graph", "@parameter"
NAME, SCOPE, RESULTS = "@name", "@in", "@results"
STANDARD_DOMAIN = "ai.onnx"


class Constant(DeviceData):
    """It is known by its word alone. One from a snapshot has no tensor."""

    def __init__(self, word: str, name: str = "", tensor: Tensor | None = None) -> None:
        super().__init__(Type(), name, tensor)
        self.word = word
        self.dtype, _, rest = word.partition("[")
        self.dims, _, self.content = rest.partition("]")

    @property
    def type(self) -> str:
        return f"{self.dtype}[{self.dims}]"

    @property
    def shape(self) -> list[int]:
        return [int(size) for size in self.dims.split(",") if size]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@cache
def _op(name: str) -> Op:
    return Op(name, "", 0, name)


@cache
def _defaults(name: str, opset: str) -> Mapping[str, str]:
    version = int(opset)
    found = schema(name, "", version) if operator(name, "", version).kind == name else None
    given = {key: each.default_value for key, each in found.attributes.items()} if found else {}
    return {
        key: words.attribute(tuple(proto.strings) or from_attribute(proto))
        for key, proto in given.items()
        if proto.type
    }


class Step(Node):
    """A node whose operator and attributes are words. An attribute at its default is left out.

    `name` and `inside` say where it is, and are never compared.
    """

    def __init__(
        self,
        operator: str,
        operands: Sequence[Value],
        attributes: Mapping[str, str],
        opset: str,
        name: str,
        inside: str = "",
        original: Node | None = None,
    ) -> None:
        self.defaults = _defaults(operator, opset)
        given = {k: word for k, word in sorted(attributes.items()) if self.defaults.get(k) != word}
        super().__init__(_op(operator), operands, given)
        self.name, self.inside, self.original = name, inside, original

    @property
    def is_operator(self) -> bool:
        return not self.kind.startswith("@")

    @property
    def is_attention(self) -> bool:
        """The standard operator, or one of the many in onnxruntime's own domain."""
        return self.kind.endswith("Attention")

    @property
    def is_port(self) -> bool:
        return self.kind in (INPUT, OUTPUT)

    @property
    def sources(self) -> list[Step]:
        return [value.node for value in self.operands if isinstance(value.node, Step)]


Fusion = tuple[Step, ...]
Facts = dict[str, dict[str, str]]  # by section, then by name
SECTIONS = ("version", "opset", "input", "output", "metadata", "function")


@dataclass(eq=False)
class Outline:
    facts: Facts
    ports: Sequence[Step]  # the inputs and then the outputs, in order
    fused: Mapping[Step, object]  # what the steps of each fusion have in common
    weight_bytes: int  # each distinct weight once, and unpacked
    # A snapshot of format 1 does not record these two: they are None and empty.
    stored_bytes: int | None
    launched: Mapping[str, Mapping[Step, object]]  # as `fused`, for each device's own kernels

    @cached_property
    def nodes(self) -> list[Node]:
        """In an order that the structure alone decides, operands first."""
        return list(upstream(self.ports, lambda _: True))

    @cached_property
    def steps(self) -> list[Step]:
        return [node for node in self.nodes if isinstance(node, Step)]

    @cached_property
    def hashes(self) -> Mapping[Node, Hashes]:
        """The diff's key: inputs count by name, and weights by their bytes."""
        leaves: dict[Node, Hashes] = {
            node: Hashes(digest(node.word), digest(node.dtype, len(node.shape)))
            for node in self.nodes
            if isinstance(node, Constant)
        }
        return merkle_hashes(self.nodes, leaves)

    @cached_property
    def _copies(self) -> Counter[str]:
        return Counter(self.hashes[step].shape for step in self.steps)

    def has_twin(self, step: Node) -> bool:
        """Whether another step computes the same from the same inputs."""
        return self._copies[self.hashes[step].shape] > 1

    def _grouped(self, keys: Mapping[Step, object]) -> list[Fusion]:
        members: dict[object, list[Step]] = {}
        for step in self.steps:
            if step in keys:
                members.setdefault(keys[step], []).append(step)
        return [tuple(steps) for steps in members.values()]

    @cached_property
    def fusions(self) -> list[Fusion]:
        return self._grouped(self.fused)

    @cached_property
    def device_kernels(self) -> dict[str, list[Fusion]]:
        """By device. Empty if they are not recorded."""
        return {device: self._grouped(keys) for device, keys in self.launched.items()}

    @cached_property
    def operators(self) -> Counter[str]:
        """Those inside fusions and nested graphs too."""
        return Counter(step.kind for step in self.steps if step.is_operator)

    @property
    def node_count(self) -> int:
        """As `optimize` counts: a fusion is one node."""
        return self.operators.total() - sum(len(fusion) - 1 for fusion in self.fusions)
