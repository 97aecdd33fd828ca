"""Immutable nodes with lazy types, and the values that they produce."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from onnx import TypeProto

from graphopt.ir import dtypes
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import DType
from graphopt.ir.tensor import Array, Tensor
from graphopt.ir.types import MAX_TRACKED_ELEMENTS, Shape, Type, shape_of, static

if TYPE_CHECKING:
    from graphopt.ir.graph import Graph


@dataclass(frozen=True, slots=True)
class Op:
    """An operator at the version of its domain that the model imports.

    Rules go by `kind`: the plain name of a standard operator whose meaning graphopt knows, and
    otherwise a qualified name that matches no rule.
    """

    name: str
    domain: str
    version: int
    kind: str


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a node came from. No hash includes it."""

    name: str = ""
    outputs: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()  # the original nodes that a rewritten one stands for
    doc: str = ""  # TorchScript's exporter leaves its stack trace here
    metadata: tuple[tuple[str, str], ...] = ()  # and torch.export's here

    @property
    def names(self) -> tuple[str, ...]:
        return self.sources or ((self.name,) if self.name else self.outputs[:1])

    def matches(self, globs: Iterable[str]) -> bool:
        return any(fnmatchcase(name, glob) for glob in globs for name in self.names)

    @property
    def location(self) -> str:
        """The line of the exporter's stack trace that made the node."""
        trace = dict(self.metadata).get("pkg.torch.onnx.stack_trace", "")
        frames = [line.strip() for line in trace.splitlines() if line.lstrip().startswith("File ")]
        return frames[-1] if frames else self.doc.partition("\n")[0]


NOWHERE = Origin()


class Value(NamedTuple):
    node: Node
    slot: int = 0

    @property
    def type(self) -> Type:
        return self.node.types[self.slot]

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape | None:
        return self.type.shape

    @property
    def kind(self) -> str:
        return self.node.kind

    @property
    def present(self) -> bool:
        return self is not ABSENT

    @property
    def tensor(self) -> Tensor | None:
        """The value itself, if it is a constant."""
        return self.node.tensor

    @property
    def ints(self) -> tuple[int, ...] | None:
        """The elements of an integer tensor, if they are the same on every run."""
        if (values := self.type.values) is not None:
            return static(values)
        if self.tensor is not None and self.dtype.is_integer and len(self.tensor.shape) == 1:
            return tuple(self.tensor.array().tolist())
        return None

    @property
    def item(self) -> sc.Number | None:
        """The element of a constant that has exactly one."""
        return self.node.value if isinstance(self.node, Scalar) else None

    @property
    def name(self) -> str:
        names = self.node.origin.outputs
        return names[self.slot] if self.slot < len(names) else ""


_NOTHING: Mapping[Any, Any] = MappingProxyType({})
_NO_SLOTS: frozenset[int] = frozenset()


class Node:
    """An operator applied to operands.

    A node that owns nested graphs takes the values that they capture as its last operands, so
    that each graph is closed and no pass needs to look outside the one in hand.
    """

    tensor: Tensor | None = None
    calls_random = False  # of a call: whether its function holds a random operator
    declared: Mapping[int, TypeProto] = _NOTHING  # of an operator that is not understood

    def __init__(
        self,
        op: Op,
        operands: Sequence[Value] = (),
        attributes: Mapping[str, Any] | None = None,
        outputs: int = 1,
        origin: Origin = NOWHERE,
        *,
        types: Sequence[Type] | None = None,
        bodies: Mapping[str, Graph] | None = None,
        omitted: Collection[int] = (),
    ) -> None:
        self.op, self.kind, self.origin = op, op.kind, origin
        self.operands = tuple(operands)
        # Most nodes have none of these, and an empty container each would double a graph's memory.
        self.attributes: Mapping[str, Any] = attributes or _NOTHING
        self.bodies: Mapping[str, Graph] = bodies or _NOTHING
        self.omitted = frozenset(omitted) or _NO_SLOTS  # optional outputs that are not asked for
        self.output_count = outputs
        self.known_types = None if types is None else tuple(types)
        self.memo: dict[str, Any] = {}  # facts about the operator and attributes alone

    @property
    def types(self) -> tuple[Type, ...]:
        if self.known_types is None:
            from graphopt.ir.infer import infer  # its rules are written in terms of nodes

            for node in upstream([self], lambda node: node.known_types is None):
                node.known_types = infer(node)
        assert self.known_types is not None
        return self.known_types

    @property
    def outputs(self) -> tuple[Value, ...]:
        if self.output_count == 1:
            return (Value(self, 0),)
        return tuple(Value(self, slot) for slot in range(self.output_count))

    @property
    def out(self) -> Value:
        return Value(self, 0)

    @property
    def is_leaf(self) -> bool:
        return isinstance(self, DeviceData)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The operands that ONNX lists: those before the captured ones."""
        for body in self.bodies.values():
            return self.operands[: len(self.operands) - len(body.captures)]
        return self.operands

    @property
    def captured(self) -> tuple[Value, ...]:
        return self.operands[len(self.inputs) :]

    def operand(self, index: int) -> Value:
        return self.operands[index] if index < len(self.operands) else ABSENT

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def with_operands(self, operands: Sequence[Value], equivalent: bool = False) -> Node:
        """This node on other operands. Equivalent ones that tell it nothing new keep its types."""
        node = object.__new__(type(self))
        node.__dict__.update(self.__dict__, operands=tuple(operands), known_types=None)
        if equivalent and self.known_types is not None:
            pairs = zip(self.operands, operands, strict=True)
            if all(a is b or (a.type == b.type and a.tensor is b.tensor) for a, b in pairs):
                node.known_types = self.known_types
        return node

    def with_bodies(self, bodies: Mapping[str, Graph], captured: Sequence[Value]) -> Node:
        node = self.with_operands((*self.inputs, *captured))
        node.bodies, node.memo = bodies, {}
        return node

    def __repr__(self) -> str:
        return f"{self.op.name} {', '.join(map(repr, self.origin.names))}".strip()


def _builtin(name: str) -> Op:
    return Op(name, "graphopt", 1, name)


class DeviceData(Node):
    """An input or a weight. A kernel binds it as a parameter, and its bytes are never copied."""

    OP = _builtin("DeviceData")

    def __init__(self, type: Type, name: str = "", tensor: Tensor | None = None) -> None:
        super().__init__(self.OP, origin=Origin(outputs=(name,)), types=(type,))
        self.tensor = tensor


class Scalar(DeviceData):
    """A constant with one element. A kernel holds it as a literal."""

    OP = _builtin("Scalar")

    @cached_property
    def value(self) -> sc.Number:
        assert self.tensor is not None
        element = self.tensor.array().reshape(())
        number: sc.Number = float(element) if self.tensor.dtype.is_float else element.item()
        return number


def constant(data: Tensor | Array, name: str = "") -> Value:
    tensor = data if isinstance(data, Tensor) else Tensor.of(data)
    dtype, values = tensor.dtype, None
    if dtype in (dtypes.INT64, dtypes.INT32, dtypes.BOOL) and tensor.size <= MAX_TRACKED_ELEMENTS:
        as_type = dtypes.BOOL if dtype is dtypes.BOOL else dtypes.INDEX
        values = tuple(sc.const(item, as_type) for item in tensor.array().ravel().tolist())
    kind = Scalar if tensor.size == 1 and dtype.is_plain else DeviceData
    return kind(Type(dtype, shape_of(tensor.shape), values), name, tensor).out


TENSOR_LIST = _builtin("TensorList")
ABSENT = Value(Node(_builtin("Absent"), types=(Type(),)))


def tensor_list(items: Sequence[Value], dtype: DType, origin: Origin = NOWHERE) -> Value:
    """A sequence whose elements are known."""
    return Node(TENSOR_LIST, items, {"dtype": dtype.code}, origin=origin).out


def upstream(roots: Sequence[Node], wanted: Callable[[Node], bool]) -> Iterator[Node]:
    """The wanted nodes that `roots` reach through wanted nodes, operands first."""
    seen = {ABSENT.node}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen and wanted(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend([(value.node, False) for value in reversed(node.operands)])
