"""Sizes for a model's dynamic dims that fit each other, as a mask's does a cache's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, dims, known
from graphopt.ir.scalar import Expr
from graphopt.ir.types import input_label, input_number, static
from graphopt.verify.inputs.uses import cache_length

Pairs = Iterator[tuple[Expr, Expr]]


class Scale(NamedTuple):
    """The size of the batch, and those of the other dims, in turn; the last one repeats."""

    batch: int
    lengths: Sequence[int]


def _paired_by(node: Node) -> Pairs:
    """The sizes that an operator needs to be equal, unless it broadcasts one."""
    if node.kind in ops.BROADCASTING | ops.COMPARISONS | {"Where"}:
        for a, b in itertools.combinations([v.shape or () for v in node.operands], 2):
            yield from (pair for pair in zip(a[::-1], b[::-1], strict=False) if sc.ONE not in pair)
    elif node.kind == "Concat":
        for a, b in itertools.pairwise(known(value.shape) for value in node.operands):
            pairs = enumerate(zip(a, b, strict=False))
            yield from (pair for axis, pair in pairs if axis != ops.axis_of(node))
    elif node.kind == "MatMul":
        left, right = dims(node), dims(node, 1)
        yield from zip(left[-1:], right[-2:], strict=False)
        batches = zip(left[-3::-1], right[-3::-1], strict=False)
        yield from (pair for pair in batches if sc.ONE not in pair)
    elif node.kind == "Conv" and len(dims(node)) > 2 and len(dims(node, 1)) > 2:
        yield dims(node)[1], dims(node, 1)[1] * node.attribute("group", 1)
    elif node.op.name == "GroupQueryAttention":
        yield from zip(known(node.operand(6).type.values), [cache_length(node)], strict=False)


def _paired_by_operators(graph: Graph) -> Pairs:
    for node in graph.nodes:
        with suppress(NotKnown):
            yield from _paired_by(node)


def _paired_by_outputs(graph: Graph, symbols: Sequence[Expr]) -> Pairs:
    """An output's dim may bear the name of an input's, and be computed from others."""
    by_name = {input_label(symbol): symbol for symbol in symbols}
    for info, value in zip(graph.shell.output, graph.outputs, strict=True):
        for said, size in zip(info.type.tensor_type.shape.dim, value.shape or (), strict=False):
            if said.dim_param and said.dim_param in by_name and len(size.free) > 1:
                yield by_name[said.dim_param], size


def _paired_by_name(symbols: Sequence[Expr]) -> Pairs:
    first: dict[str, Expr] = {}
    return ((first.setdefault(input_label(s) or s.name, s), s) for s in symbols)


def _solved(pairs: Pairs) -> dict[Expr, Expr]:
    """Formulas for some input dims in terms of the rest. A pair that gives none is left out."""
    formulas: dict[Expr, Expr] = {}
    for pair in dict.fromkeys(pair for pair in pairs if pair[0] is not pair[1]):
        with suppress(ZeroDivisionError):
            a, b = (sc.substitute(size, formulas) for size in pair)
            options = [
                (x, y)
                for x, y in ((a, b), (b, a))
                if sc.is_dim(x) and x not in y.free and y is not sc.ZERO
            ]
            if options:
                symbol, formula = max(options, key=lambda option: input_number(option[0]) or 0)
                known_now = sc.Rewrite({symbol: formula})
                formulas = {s: known_now(f) for s, f in formulas.items()} | {symbol: formula}
    return formulas


class Sizing:
    """Two readings of which dims go together: the operators', and that of the names alone."""

    def __init__(self, graph: Graph, inputs: Sequence[Value]) -> None:
        self._graph = graph
        self._symbols = [d for value in inputs for d in value.shape or () if not d.is_const]
        self._leading = [v.shape[0] for v in inputs if v.shape and len(v.shape) > 1]
        found = itertools.chain(
            _paired_by_operators(graph) if self._symbols else (),
            _paired_by_outputs(graph, self._symbols),
            _paired_by_name(self._symbols),
        )
        fed = set(self._symbols)
        usable = (pair for pair in found if pair[0].free | pair[1].free <= fed)
        self._readings = [_solved(usable), _solved(_paired_by_name(self._symbols))]

    def at(self, scale: Scale) -> Iterator[dict[Expr, int]]:
        for formulas in self._readings:
            free = [symbol for symbol in self._symbols if symbol not in formulas]
            sizes = dict.fromkeys([s for s in self._leading if s in free][:1], scale.batch)
            lengths = itertools.chain(scale.lengths, itertools.repeat(scale.lengths[-1]))
            sizes |= dict(zip([s for s in free if s not in sizes], lengths, strict=False))
            with suppress(ZeroDivisionError):
                sizes |= {symbol: sc.evaluate(size, sizes) for symbol, size in formulas.items()}
                if all(size > 0 for size in sizes.values()) and are_valid(self._graph, sizes):
                    yield sizes


def are_valid(graph: Graph, sizes: Mapping[Expr, int]) -> bool:
    """Whether each Concat's operands fit, as far as can be told.

    onnxruntime refuses other misfits, but gives room to an operand that is empty along some other
    axis, and leaves that room unwritten.
    """
    at_these = sc.Rewrite({symbol: sc.const(size) for symbol, size in sizes.items()})
    for node in graph.nodes:
        if node.kind != "Concat":
            continue
        with suppress(NotKnown, ZeroDivisionError):
            axis = ops.axis_of(node)
            shapes = [known(static(map(at_these, known(value.shape)))) for value in node.operands]
            if len({s[:axis] + s[axis + 1 :] for s in shapes if s[axis : axis + 1] != (0,)}) > 1:
                return False
    return True
