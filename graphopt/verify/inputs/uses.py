"""What a graph does with the values of each input, which says what values it expects."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.composites import FILTERS, UNPACK
from graphopt.ir.graph import Graph
from graphopt.ir.infer.control import typed_bodies
from graphopt.ir.node import Node, Value, upstream
from graphopt.ir.operators import NotKnown, dims, known
from graphopt.ir.quantisation import BLOCKWISE, BYTE_CODES, BYTE_ROWS
from graphopt.ir.scalar import Expr

# The operands whose elements reach the result as they are.
_MOVED = {
    **dict.fromkeys(
        [*ops.VIEWS, *"Cast CastLike Expand Gather GatherElements GatherND Pad".split()], slice(1)
    ),
    **dict.fromkeys("ReduceMax ReduceMin Slice Split Tile Transpose".split(), slice(1)),
    UNPACK: slice(1),
    "Concat": slice(None),
    "Where": slice(1, None),
}
# The operands whose values decide the size of the result.
_SIZED_BY = {
    **dict.fromkeys("ConstantOfShape NonMaxSuppression NonZero Range Unique".split(), slice(None)),
    **dict.fromkeys("Compress Expand OneHot Pad Reshape Split Tile TopK".split(), slice(1, 2)),
    **dict.fromkeys("Resize Slice Upsample".split(), slice(1, None)),
    "Loop": slice(None),
}
_CONTRIB = "com.microsoft::"
_GROUPED_ATTENTION = f"{_CONTRIB}GroupQueryAttention"
# By operator, the place of one of its operands.
_MASKS = {
    "Attention": 3,
    f"{_CONTRIB}Attention": 3,
    f"{_CONTRIB}EmbedLayerNormalization": 7,
    f"{_CONTRIB}MultiHeadAttention": 4,
}
_BIASES = {"Attention": 3, f"{_CONTRIB}Attention": 5, f"{_CONTRIB}MultiHeadAttention": 5}
_WITHIN_ONE = {
    **dict.fromkeys("Acos Asin Atanh Bernoulli Log Reciprocal Sqrt".split(), 0),
    "BatchNormalization": 4,
    "Div": 1,
    "Mod": 1,
}
# By operator: the place of some indices, and that of the table whose rows they pick.
_ROWS = {
    "RotaryEmbedding": [(3, 1)],
    f"{_CONTRIB}EmbedLayerNormalization": [(0, 2), (1, 4), (8, 3)],
    f"{_CONTRIB}GatherBlockQuantized": [(1, 0)],
    f"{_CONTRIB}RotaryEmbedding": [(1, 2)],
}
_HUGE = 1e3
_MAX_SETTINGS = 8


@dataclass
class Use:
    """Of one input. A size may turn out to be unknown, and then says nothing."""

    bounds: list[tuple[Expr, Expr]] = field(default_factory=list)  # of an index, the end excluded
    lengths: list[Expr] = field(default_factory=list)  # the sizes that it counts a part of
    landmarks: list[float | str] = field(default_factory=list)  # what it is compared with
    is_mask: bool = False  # zeros and ones
    is_bias: bool = False  # added to the scores of a softmax
    is_positive: bool = False  # a divisor, or under a root or a logarithm
    steers: bool = False  # its values decide some tensor's size
    is_setting: bool = False  # a few floats that steer, such as a speed or a threshold

    @property
    def is_understood(self) -> bool:
        return bool(self.bounds or self.lengths or self.is_mask)


class _Copy(NamedTuple):
    """An input's elements plus an offset, which is None once they are subtracted from 1."""

    input: Value
    offset: int | None = 0


def uses_of(graph: Graph) -> dict[Value, Use]:
    uses = {value: Use(is_mask=value.dtype is dtypes.BOOL) for value in graph.inputs}
    _follow(graph, {value: {_Copy(value)} for value in graph.inputs}, uses)
    nodes = graph.nodes
    sizing = (v for node in nodes for v in node.operands[_SIZED_BY.get(node.kind, slice(0))])
    for value in _feeding(sizing, uses):
        shape = value.type.static_shape
        uses[value].steers = True
        uses[value].is_setting = shape is not None and np.prod(shape).item() <= _MAX_SETTINGS
    # This operator takes the sum of a mask for the length of its cache.
    summed = (node.operand(5) for node in nodes if node.kind == _GROUPED_ATTENTION)
    for value in _feeding(summed, uses):
        uses[value].bounds = uses[value].bounds or [(sc.ONE, sc.const(2))]
    return uses


def _feeding(values: Iterable[Value], inputs: Mapping[Value, Use]) -> list[Value]:
    """The inputs whose elements, and not just their sizes, these values depend on."""
    nodes = upstream([v.node for v in values], lambda node: node.kind not in ("Shape", "Size"))
    return [node.out for node in nodes if node.out in inputs]


def _follow(graph: Graph, copies: dict[Value, set[_Copy]], uses: Mapping[Value, Use]) -> None:
    for node in graph.nodes:
        if not any(operand in copies for operand in node.operands):
            continue
        for body in typed_bodies(node).values():
            pairs = zip(body.captures, node.captured, strict=True)
            _follow(body, {inner: copies[outer] for inner, outer in pairs if outer in copies}, uses)
        made = set()
        for place, operand in enumerate(node.inputs):
            for copy in copies.get(operand, ()):
                with suppress(NotKnown):
                    _note(uses[copy.input], copy.offset, node, place, graph)
                if (passed := _passed_on(copy, node, place)) is not None:
                    made.add(passed)
        if made:
            copies.update(dict.fromkeys(node.outputs, made))


def _passed_on(copy: _Copy, node: Node, place: int) -> _Copy | None:
    if place in range(len(node.inputs))[_MOVED.get(node.kind, slice(0))]:
        return copy
    if node.kind not in ("Add", "Sub") or copy.offset is None:
        return None
    number = node.operand(1 - place).item
    if number is None or not float(number).is_integer():
        return None
    if node.kind == "Sub" and place == 1:
        return _Copy(copy.input, None) if (number, copy.offset) == (1, 0) else None
    return _Copy(copy.input, copy.offset + int(number if node.kind == "Add" else -number))


def _note(use: Use, offset: int | None, node: Node, place: int, graph: Graph) -> None:
    """Learn from one operand of one node."""
    kind, other = node.kind, node.operand(int(place == 0))
    number, is_float = other.item, node.operand(place).dtype.is_float
    if kind == "Mul" and number is not None:  # (1 - mask) * -1e4, or (mask - 1) * 1e4
        use.is_mask |= number <= -_HUGE or (number >= _HUGE and offset in (None, -1))
    use.is_mask |= kind == "Cast" and node.out.dtype is dtypes.BOOL and offset in (None, 0)
    if offset is None:
        use.is_mask |= not is_float
        return
    use.bounds += [(low - offset, high - offset) for low, high in _bounds(node, place)]
    if kind in ops.COMPARISONS and number is not None and abs(number) < 2**31:
        steps = (0,) if kind == "Equal" else (-1, 0, 1)
        use.landmarks += [number - offset + step for step in steps]
    if offset:
        return
    use.landmarks += _keys(node)
    use.is_mask |= _MASKS.get(kind) == place and not is_float and node.operand(place).type.rank != 1
    use.is_bias |= is_float and (_BIASES.get(kind) == place or _adds_to_scores(node, other, graph))
    is_root = kind == "Pow" and place == 0 and number is not None and number % 1 != 0
    use.is_positive |= is_root or _WITHIN_ONE.get(kind) == place
    use.lengths += _counted(node, place)


def _keys(node: Node) -> Iterator[int | str]:
    """Those that an encoder of labels, categories or words looks up."""
    for name, keys in node.attributes.items():
        if name.startswith(("cats_", "keys_", "pool_")) and isinstance(keys, onnx.AttributeProto):
            yield from (key.decode(errors="replace") for key in keys.strings)
        elif name in ("cats_int64s", "keys_int64s", "pool_int64s") and isinstance(keys, tuple):
            yield from keys


def _adds_to_scores(node: Node, other: Value, graph: Graph) -> bool:
    if node.kind != "Add" or other.tensor is not None:
        return False
    reader = graph.only_reader(node.out)
    while reader is not None and reader.kind in (*ops.VIEWS, "Add", "Cast", "Max"):
        reader = graph.only_reader(reader.out)
    return reader is not None and reader.kind == "Softmax"


def _bounds(node: Node, place: int) -> list[tuple[Expr, Expr]]:
    """The ranges that an operand must lie in."""
    kind, sizes = node.kind, list[Expr]()
    if kind == BLOCKWISE and place == 1 and node.attribute("bits") == 8:
        sizes = [sc.const(BYTE_CODES)] * (node.attribute("accuracy_level") == BYTE_ROWS)
    elif kind == FILTERS and place != 1:
        sizes = [sc.const(BYTE_CODES)]
    elif kind in ("Gather", "GatherElements", "Scatter", "ScatterElements") and place == 1:
        sizes = [dims(node)[ops.axis_of(node)]]
    elif kind in ("GatherND", "ScatterND") and place == 1:
        first = node.attribute("batch_dims", 0)
        sizes = list(dims(node)[first : first + known(dims(node, 1)[-1].static)])
    elif kind == "OneHot" and place == 0:
        sizes = [sc.const(int(known(node.operand(1).item)))]
    elif kind == _GROUPED_ATTENTION and place in (5, 6):  # the last position, and the length
        last = cache_length(node) - (place == 5)
        return [(last, last + 1)]
    sizes += [dims(node, table)[0] for indices, table in _ROWS.get(kind, ()) if indices == place]
    return [(sc.ZERO, size) for size in sizes]


def cache_length(node: Node) -> Expr:
    """That of a GroupQueryAttention's cache, with the new tokens in it."""
    if node.kind != _GROUPED_ATTENTION or len(dims(node)) != 3:
        raise NotKnown
    past = dims(node, 3) if node.operand(3).present else ()
    return dims(node)[1] + (past[2] if len(past) == 4 else 0)


def _counted(node: Node, place: int) -> list[Expr]:
    """The size of which an operand is the valid length, if it is one."""
    kind = node.kind
    if kind in ("GRU", "LSTM", "RNN") and place == 4:
        return [dims(node)[node.attribute("layout", 0)]]
    if kind == "ReverseSequence" and place == 1:
        return [dims(node)[node.attribute("time_axis", 0)]]
    if kind == "TopK" and place == 1:
        return [dims(node)[ops.axis_of(node, -1)]]
    if kind not in ops.COMPARISONS - {"Equal"}:
        return []
    positions = node.operand(1 - place)
    while positions.kind in (*ops.VIEWS, "Cast", "Expand", "Tile"):
        positions = positions.node.operand(0)
    if positions.kind == "Range":
        return [known(positions.shape)[0]]
    table = positions.tensor
    if table is None or table.size < 2 or not table.dtype.is_integer:
        return []
    return [sc.const(table.size)] if (table.array().ravel() == np.arange(table.size)).all() else []
