"""The IR as a listing: a line per node, with its types, hashes and provenance."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import onnx

from graphopt.ir.dtypes import from_code
from graphopt.ir.graph import Graph
from graphopt.ir.hashing import node_hashes
from graphopt.ir.infer.control import typed_bodies
from graphopt.ir.model import Call
from graphopt.ir.node import ABSENT, Node, Value, upstream
from graphopt.ir.scalar import Expr
from graphopt.ir.tensor import Tensor
from graphopt.ir.types import Type, input_label, input_number

_SHOWN_ELEMENTS = 8
_LONG_LIST = 16
_LONG_FORMULA = 28


def quoted(name: str) -> str:
    """A name from a model, on one line of plain ASCII."""
    return name if re.fullmatch(r"[\w./:-]+", name, re.ASCII) else json.dumps(name)


def printable(text: str) -> str:
    """Text that may hold such names, without the characters that would steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def declared(
    proto: onnx.TypeProto,
    spell: Callable[[str], str] = quoted,
    comma: str = ", ",
    dim_names: bool = True,
) -> str:
    """A type as a file states it. Snapshots store this, so a change here is a new format."""
    kind = proto.WhichOneof("value")
    if kind is None:
        return "?"
    inner, label = getattr(proto, kind), kind.removesuffix("_type")
    style = spell, comma, dim_names
    if label in ("sequence", "optional"):
        return f"{label}({declared(inner.elem_type, *style)})"
    if label == "map":
        return f"map({from_code(inner.key_type)}{comma}{declared(inner.value_type, *style)})"
    if label == "opaque":
        return f"opaque({spell(inner.domain)}{comma}{spell(inner.name)})"

    def size(dim: onnx.TensorShapeProto.Dimension) -> str:
        if dim.HasField("dim_value"):
            return str(dim.dim_value)
        return spell(dim.dim_param) if dim.dim_param and dim_names else "?"

    dims = comma.join(map(size, inner.shape.dim)) if inner.HasField("shape") else "*"
    return f"{'sparse_' * (label != 'tensor')}{from_code(inner.elem_type)}[{dims}]"


def _dim(size: Expr) -> str:
    text, symbols = str(size), filter(input_label, size.free)
    safe = {s.name: f"{quoted(input_label(s))}#{input_number(s)}" for s in symbols}
    odd = sorted((name for name in safe if safe[name] != name), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, odd)), lambda m: safe[m[0]], text) if odd else text


def _constant(tensor: Tensor) -> str:
    if tensor.size > _SHOWN_ELEMENTS or not tensor.dtype.is_plain:
        return f"{tensor.dtype}{list(tensor.shape)}"
    array = tensor.array()
    # The fewest digits that tell a float from its neighbours: 1e-05, not 9.999999747378752e-06.
    return str((array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist())


def _attribute(value: Any) -> str:
    if isinstance(value, Tensor):
        return _constant(value)
    if isinstance(value, onnx.AttributeProto) and value.type == value.STRINGS:
        value = tuple(value.strings)
    if isinstance(value, tuple):
        shown = value[:_SHOWN_ELEMENTS] if len(value) > _LONG_LIST else value
        rest = [f"and {len(value) - len(shown):,} more"] * (shown is not value)
        return f"[{', '.join([*map(_attribute, shown), *rest])}]"
    return json.dumps(
        value.decode(errors="replace") if isinstance(value, bytes) else value, default=str
    )


def _is_inline(node: Node) -> bool:
    return node.tensor is not None and node.tensor.size <= _SHOWN_ELEMENTS


class Line(NamedTuple):
    code: str
    hashes: str = ""
    note: str = ""


def rendered(lines: Iterable[Line], hashes: bool) -> list[str]:
    """A Merkle hash changes all the way downstream of an edit, so a diff is better without."""
    notes = ((line.code, f"{line.hashes * hashes} {line.note}".strip()) for line in lines)
    return [f"{code}  # {note}" if note else code for code, note in notes]


def listing(graph: Graph, hashes: bool = True) -> str:
    return "\n".join(rendered(Lister().lines(graph), hashes)) + "\n"


class _Dims:
    """Spells dims. Unknown sizes and long formulas get numbers, which last from step to step."""

    def __init__(self) -> None:
        self._unknown: dict[Hashable, int] = {}  # by where each first shows
        self._formulas: dict[str, int] = {}
        self._numbers: dict[str, int] = {}
        self._spelled: dict[Expr, str] = {}

    def type(self, type: Type, place: Hashable) -> str:
        if type.is_sequence or type.shape is None:
            return str(type)
        for axis, size in enumerate(type.shape):
            if size not in self._spelled:
                self._spelled[size] = self._spell(size, (place, axis))
        return f"{type.dtype}[{', '.join(self._spelled[size] for size in type.shape)}]"

    def _spell(self, size: Expr, place: Hashable) -> str:
        def numbered(symbol: re.Match[str]) -> str:
            if symbol[0] not in self._numbers:
                key = (place, symbol.start())
                self._numbers[symbol[0]] = self._unknown.setdefault(key, len(self._unknown))
            return f"?{self._numbers[symbol[0]]}"

        text = re.sub(r"\?\d{9}", numbered, _dim(size))
        is_long = bool(size.args) and len(text) > _LONG_FORMULA
        return f"${self._formulas.setdefault(text, len(self._formulas))}" if is_long else text

    def finish(self) -> list[Line]:
        """End a listing, and define the formulas that it used."""
        used, self._numbers, self._spelled = set(self._spelled.values()), {}, {}
        return [Line(f"dim ${n} = {text}") for text, n in self._formulas.items() if f"${n}" in used]


class Lister:
    """Lists one version of a graph after another. What lasts keeps its name and its place."""

    def __init__(self, dims: _Dims | None = None) -> None:
        self.names: dict[Value, str] = {}  # in the latest listing, nested graphs included
        self._taken = Counter[str]()
        self._holders: dict[Hashable, list[str]] = {}  # the last listing's names, last first
        self._places: dict[str, int] = {}
        self._nested: dict[tuple[str, str], Lister] = {}
        self._dims = dims or _Dims()

    def lines(self, graph: Graph) -> list[Line]:
        lines = list(self._lines(graph))
        lines[len(graph.inputs) : len(graph.inputs)] = self._dims.finish()
        return lines

    def _name_values(self, graph: Graph) -> None:
        earlier, self._holders, self.names = self._holders, {}, {ABSENT: "_"}
        used: set[str] = set()
        parameters = [value.node for value in (*graph.inputs, *graph.captures)]
        for node in dict.fromkeys([*parameters, *graph.nodes]):
            if node.tensor is not None and _is_inline(node):
                self.names[node.out] = _constant(node.tensor)
                continue
            made_of = (
                node.tensor.digest if node.tensor else tuple(map(self.names.get, node.operands))
            )
            for value in node.outputs:
                # Names may be missing, or repeat after unrolling: operands tell which is which.
                maker, slot = node.function.outputs[value.slot] if isinstance(node, Call) else value
                key = value.name or (maker.op.name, maker.origin.names, slot)
                keys = ((key, made_of), key)
                name = next((n for k in keys for n in _drained(earlier, k) if n not in used), None)
                self.names[value] = name = name or self._fresh(value.name or maker.op.name.lower())
                used.add(name)
                for each in keys:
                    self._holders.setdefault(each, []).append(name)
        for names in self._holders.values():
            names.reverse()

    def _fresh(self, name: str) -> str:
        wanted = quoted(name)
        self._taken[wanted] += 1
        return f"%{wanted}" + (f"~{self._taken[wanted]}" if self._taken[wanted] > 1 else "")

    def _in_order(self, graph: Graph) -> list[Node]:
        """As last time, with each new node just ahead of its first reader."""
        places = {
            node: max((self._places.get(self.names[v], -1) for v in node.outputs), default=-1)
            for node in graph.nodes
        }
        placed = sorted((node for node in places if places[node] >= 0), key=places.__getitem__)
        order: dict[Node, None] = {}
        for node in upstream([*placed, *graph.nodes], lambda n: not n.is_leaf or places[n] >= 0):
            order |= dict.fromkeys([*(v.node for v in node.operands if v.present), node])
        nodes = list(order | dict.fromkeys(graph.nodes))
        self._places = {self.names[v]: i for i, node in enumerate(nodes) for v in node.outputs}
        return nodes

    def _lines(self, graph: Graph) -> Iterator[Line]:
        self._name_values(graph)
        hashes, name = node_hashes(graph), self.names.__getitem__

        def declared(value: Value) -> str:
            return f"{name(value)}: {self._dims.type(value.type, (self, name(value)))}"

        for role, values in (("input", graph.inputs), ("capture", graph.captures)):
            yield from (Line(f"{role} {declared(value)}") for value in values)
        for node in self._in_order(graph):
            if node.tensor is not None and not _is_inline(node):
                yield Line(f"weight {declared(node.out)}", note=node.tensor.digest.hex()[:8])
            elif not node.is_leaf:
                given = (f"{quoted(k)}={_attribute(v)}" for k, v in node.attributes.items())
                call = f"{quoted(node.op.name)}({', '.join([*map(name, node.operands), *given])})"
                origin = filter(None, (*node.origin.names, node.origin.location))
                yield Line(
                    f"{', '.join(map(declared, node.outputs))} = {call}",
                    f"{hashes[node].shape[:8]} {hashes[node].dag[:8]}",
                    " ".join(map(quoted, origin)),
                )
                yield from self._bodies(node)
        yield Line(f"return {', '.join(map(name, graph.outputs))}")

    def _bodies(self, node: Node) -> Iterator[Line]:
        for label, body in typed_bodies(node).items():
            inner = self._nested.setdefault((self.names[node.out], label), Lister(self._dims))
            yield Line(f"  {quoted(label)}:")
            yield from (line._replace(code=f"    {line.code}") for line in inner._lines(body))
            self.names.update({v: name for v, name in inner.names.items() if v not in self.names})


def _drained(stacks: dict[Hashable, list[str]], key: Hashable) -> Iterator[str]:
    while stacks.get(key):
        yield stacks[key].pop()
