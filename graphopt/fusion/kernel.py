"""A kernel: a group of nodes cut out of its graph, and planned for any sizes that it may meet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from graphopt.fusion.cost import plan_cost
from graphopt.fusion.decompose import CPU_DECOMPOSITIONS, SHAPE_OPERANDS, decompose, reducers
from graphopt.fusion.decompose.primitives import Program, Refusal
from graphopt.fusion.decompose.skipping import Axes
from graphopt.fusion.plan.grouping import plan_nests
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.schedule.choice import Tuning
from graphopt.io.lowering import graph_of
from graphopt.ir import dtypes
from graphopt.ir import scalar as sc
from graphopt.ir.composites import UNPACK
from graphopt.ir.dtypes import DType
from graphopt.ir.graph import Graph
from graphopt.ir.hashing import digest, graph_hashes
from graphopt.ir.model import CALL_DOMAIN, Call, Device, flattened, members
from graphopt.ir.node import DeviceData, Node, Origin, Value, constant
from graphopt.ir.operators import VIEWS, is_random, known, with_defaults
from graphopt.ir.packing import Arithmetic
from graphopt.ir.quantisation import CONVERSIONS
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Type, likely
from graphopt.version import generator_digest

_NAMED_OPERATORS = 4
_UNTUNED = Tuning()


@dataclass(frozen=True)
class Plan:
    """The loop nests for when each dim in `assumed` has the size given there."""

    program: Program
    nests: Sequence[Nest]
    assumed: Mapping[Expr, Expr] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> dict[Expr, Expr]:
        """Of the program's buffers, and of those that planning has added."""
        targets = (stage.target for nest in self.nests for stage in nest.stages)
        return {each.symbol: each.size for each in targets} | self.program.sizes

    @property
    def condition(self) -> Expr:
        return sc.and_(*(sc.eq(dim, size) for dim, size in self.assumed.items()))


class Kernel:
    """`body` has dims of its own, d0, d1, ... `likely` is each in terms of the model's dims.

    With `row_axes`, it skips dead rows. One with a `precondition` on its dims finds the live rows.
    That has its usual plan alone, and gives an empty result at any other sizes. One that is
    paired does with less than its function, which is the body of the kernel that it `replaces`: the
    parts of a mask for the whole, or a packed weight. A library registers all of those or none.
    """

    def __init__(
        self,
        body: Graph,
        sizes: Mapping[Expr, Expr],
        device: Device,
        tuning: Tuning = _UNTUNED,
        *,
        row_axes: Sequence[Axes] = (),
        precondition: Expr | None = None,
        replaces: Kernel | None = None,
    ) -> None:
        self.body, self.likely, self.device, self.tuning = body, sizes, device, tuning
        self.row_axes, self.precondition, self.replaces = tuple(row_axes), precondition, replaces
        self.is_paired = replaces is not None
        self.expected = _expected(sizes, by_formula=device is not Device.ALL)
        hashes = graph_hashes(body)
        self.structure = hashes.dag
        self.is_random = any(map(is_random, body.nodes))
        shape = (hashes.shape, _wiring(body)) if self.is_random else hashes.shape
        self.key: str = digest(
            shape,
            device.value,
            str((self.expected, precondition)),
            self.row_axes,
            replaces and replaces.key,
            tuning,
            generator_digest(),
        )[:16]

    @cached_property
    def operators(self) -> list[str]:
        return [node.op.name for node in members(self.body)]

    @cached_property
    def name(self) -> str:
        """A product comes first in it, even after a long prologue."""
        nodes = sorted(members(self.body), key=lambda node: node.kind not in CPU_DECOMPOSITIONS)
        telling = dict.fromkeys(node.op.name for node in nodes if node.op.name not in VIEWS)
        stem = "".join(list(telling or self.operators)[:_NAMED_OPERATORS])
        stem = (stem or "StandIn") if self.precondition is None else "LiveRows"
        return f"{self.device.value}{stem}_{self.key}"

    @property
    def has_products(self) -> bool:
        sums = (reducers.MMA, *reducers.ATTENTIONS)
        return any(stage.reducer in sums for stage in self.general.program.stages)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """The loosest that all its packed weights of floats allow."""
        weights = (n for n in self.body.nodes if n.kind == UNPACK and n.out.dtype.is_float)
        allowed = {Arithmetic(node.attribute("arithmetic")) for node in weights}
        return next((each for each in Arithmetic if each in allowed), Arithmetic.FLOAT32)

    @property
    def factor_type(self) -> DType:
        """That of its products' operands, or float32 if they differ."""
        products = (node for node in members(self.body) if node.kind in CPU_DECOMPOSITIONS)
        types = {node.out.dtype for node in products}
        return dtypes.FLOAT16 if types == {dtypes.FLOAT16} else dtypes.FLOAT32

    @property
    def applies(self) -> Expr:
        """The sizes at which it computes its body."""
        if self.precondition is None:
            return sc.TRUE
        return sc.and_(self.precondition, self.usual.condition, *self.general.program.requirements)

    @cached_property
    def cost(self) -> float:
        return plan_cost(self.usual.program, self.usual.nests)

    @cached_property
    def general(self) -> Plan:
        """Right for all sizes, among them operands that turn out to be broadcast."""
        program = decompose(self.body, self.device, self.row_axes)
        return Plan(program, plan_nests(program))

    @cached_property
    def usual(self) -> Plan:
        """For the sizes at which no dynamic dim is broadcast: simpler indices, longer runs."""
        assumed, plan = dict(self.expected), self.general
        program = plan.program
        try:
            while assumed or program.stretched:
                if assumed:
                    types = [_substituted(value.type, assumed) for value in self.body.inputs]
                    program = decompose(self.body.retyped(types, []), self.device, self.row_axes)
                if not (more := _equated(program.stretched)):
                    break
                assumed = {dim: sc.substitute(size, more) for dim, size in assumed.items()} | more
        except (Refusal, ZeroDivisionError):
            return plan  # the guesses contradict the operators
        return Plan(program, plan_nests(program), assumed) if assumed else plan

    @cached_property
    def bindable(self) -> dict[int, int]:
        """The caches with room to spare, each of which a user may bind to the output that extends
        it. Both go by their numbers."""
        body = flattened(self.body)
        for node in (node for node in body.nodes if node.op.name == "GroupQueryAttention"):
            pasts, presents = node.operands[3:5], node.outputs[1:3]
            is_direct = all(v in body.inputs and body.use_count(v) == 1 for v in pasts)
            if is_direct and [body.outputs.count(v) for v in presents if v not in body.users] == [
                1,
                1,
            ]:
                return dict(
                    zip(
                        map(body.inputs.index, pasts),
                        map(body.outputs.index, presents),
                        strict=True,
                    )
                )
        return {}

    @cached_property
    def in_place(self) -> Plan:
        """The usual plan for caches that are so bound. It stores only the new tokens."""
        assumed = self.usual.assumed
        body = self.body.retyped([_substituted(v.type, assumed) for v in self.body.inputs], [])
        program = decompose(body, self.device, self.row_axes, self.bindable.values())
        return Plan(program, plan_nests(program), assumed)


def _expected(sizes: Mapping[Expr, Expr], by_formula: bool) -> dict[Expr, Expr]:
    """The dims that are likely to equal an earlier one, a constant, or a formula of the others."""
    first_alike: dict[Expr, Expr] = {}
    guesses = {d: s if s.is_const else first_alike.setdefault(s, d) for d, s in sizes.items()}
    plain = {size: dim for size, dim in first_alike.items() if sc.is_dim(size)}
    for dim, size in sizes.items() if by_formula else ():
        if size.free <= plain.keys():
            guesses[dim] = sc.substitute(size, plain)
    return {dim: size for dim, size in guesses.items() if size is not dim}


def _wiring(body: Graph) -> list[list[int]]:
    """Who reads whom. A Merkle hash cannot tell one draw that is read twice from two draws."""
    numbers = {node: number for number, node in enumerate(flattened(body).operators())}
    return [[numbers.get(value.node, -1) for value in node.operands] for node in numbers]


def _substituted(type: Type, sizes: Mapping[Expr, Expr]) -> Type:
    rewrite = sc.Rewrite(sizes)
    values = type.values and tuple(map(rewrite, type.values))
    return replace(type, shape=tuple(map(rewrite, known(type.shape))), values=values)


def _equated(stretched: Sequence[tuple[Expr, Expr]]) -> dict[Expr, Expr]:
    """Replacements for dims that take the first of these broadcasts away, where one can be."""
    for size, result in stretched:
        members = {
            m for side in (size, result) for m in (side.args if side.op == "broadcast" else (side,))
        }
        chosen = min(members, key=lambda member: (sc.is_dim(member), member.rank))
        if found := {
            m: chosen for m in sorted(members - chosen.free, key=sc.by_rank) if sc.is_dim(m)
        }:
            return found
    return {}


def is_on_host(value: Value) -> bool:
    """Shape values reach a kernel as numbers, without a copy to the device."""
    return value.type.values is not None and value.dtype is not dtypes.BOOL and value.tensor is None


def call_of(
    kernel: Kernel, nodes: Sequence[Node], operands: Sequence[Value], outputs: Sequence[Value]
) -> Call:
    """The node that takes the place of those that the kernel was cut from."""
    sources = dict.fromkeys(name for node in nodes for name in node.origin.names)
    origin = Origin(nodes[-1].origin.name, tuple(value.name for value in outputs), tuple(sources))
    call = Call(kernel.name, kernel.body, operands, origin)
    call.known_types = tuple(value.type for value in outputs)
    return call


def cut_out(
    nodes: Sequence[Node], outputs: Sequence[Value], device: Device, around: Kernel | None = None
) -> tuple[Kernel, list[Value]]:
    """The kernel for some nodes, given in order, and the values that it takes.

    They are nodes of the model, or of the body of the kernel `around` them.
    """
    dims: dict[Expr, Expr] = {}
    inner: dict[Value, Value] = {}
    parameters: dict[Value, Value] = {}

    def own(size: Expr) -> Expr:
        if size.lo < 0 and not size.is_const:
            raise Refusal("a computed size may be negative")
        return size if size.is_const else dims.setdefault(size, sc.dim(f"d{len(dims)}"))

    def operand(value: Value, node: Node, gives_shape: bool) -> Value:
        if value in inner or not value.present:
            return inner.get(value, value)
        # Layers that differ only in the scales of their quantisation are to share a kernel.
        is_literal = value.item is not None and node.kind not in CONVERSIONS
        if is_literal or (gives_shape and value.tensor is not None):
            return value
        if value not in parameters:
            numbers = tuple(map(own, known(value.type.values))) if is_on_host(value) else None
            type = Type(value.dtype, tuple(map(own, known(value.shape))), numbers)
            parameters[value] = DeviceData(type, f"x{len(parameters)}").out
        return parameters[value]

    for node in nodes:
        is_arithmetic = node.out.type.values is not None
        on_host = range(len(node.operands)) if is_arithmetic else SHAPE_OPERANDS.get(node.kind, ())
        operands = [operand(value, node, i in on_host) for i, value in enumerate(node.operands)]
        copy = (node if node.op.domain == CALL_DOMAIN else with_defaults(node)).with_operands(
            operands
        )
        inner.update(zip(node.outputs, copy.outputs, strict=True))
    body = graph_of(parameters.values(), [inner.get(value, value) for value in outputs])
    outer = sc.Rewrite(around.likely if around else {})
    sizes = {dim: outer(likely(size)) for size, dim in dims.items()}
    return Kernel(body, sizes, device), list(parameters)


def stand_in(value: Value) -> Value:
    """What a paired kernel gives in the place of a tensor that only functions' bodies read."""
    return constant(np.zeros((1,) * known(value.type.rank), value.dtype.numpy))


def unread(value: Value) -> Value:
    """A paired kernel's input for such a stand-in."""
    return DeviceData(Type(value.dtype, stand_in(value).shape)).out
