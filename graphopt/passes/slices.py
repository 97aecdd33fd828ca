"""Slices: those that take everything go, chains merge, and those that tile a tensor are a Split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, Stretch, dims, known
from graphopt.passes.context import Context, Pass
from graphopt.passes.rewriter import Replacement, Rewriter, Rules, need

RULES = Rules()
rule = RULES.on


def _cuts(node: Node) -> dict[int, Stretch]:
    """The axes of which a Slice does not take everything, in order."""
    runs = enumerate(zip(ops.slice_runs(node), dims(node), strict=True))
    return {axis: run for axis, (run, size) in runs if run != (sc.ZERO, 1, size)}


def _constant_bounds(node: Node) -> dict[int, tuple[int, int, int]]:
    bounds = ops.slice_bounds(node).items()
    return {
        axis: (known(start.static), known(end.static), step) for axis, (start, end, step) in bounds
    }


@rule("Slice", "Slice(x) of everything = x")
def _whole(node: Node, rw: Rewriter) -> Replacement:
    need(not _cuts(node))
    return node.operand(0)


@rule("Slice", "x[a:b][c:d] = x[a + c : a + d], and x[a:b][:, c:d] = x[a:b, c:d]")
def _chain(node: Node, rw: Rewriter) -> Replacement:
    inner = rw.sole(node.operand(0), "Slice")
    first, second = _constant_bounds(inner), _constant_bounds(node)
    merged = first | second
    for axis in first.keys() & second.keys():
        a, b = ops.slice_runs(inner)[axis], ops.slice_runs(node)[axis]
        start, length = known((a.start + b.start * a.step).static), known(b.length.static)
        step = a.step * b.step if length > 1 else 1
        end = start + (length - 1) * step + (1 if step > 0 else -1)
        merged[axis] = (start, end if end >= 0 else -(2**63), step) if length else (0, 0, 1)
    return rw.slice(inner.operand(0), dict(sorted(merged.items())))


@rule("Slice", "Concat(a, b)[len(a):] = b")
def _of_concat(node: Node, rw: Rewriter) -> Replacement:
    joined = node.operand(0).node
    need(joined.kind == "Concat")
    axis, cuts, start = ops.axis_of(joined), _cuts(node), sc.ZERO
    for part in joined.operands:
        if cuts == {axis: (start, 1, known(part.shape)[axis])}:
            return part
        start += known(part.shape)[axis]
    return None


def _tilings(value: Value, readers: Sequence[Node]) -> Iterator[tuple[int, list[Node]]]:
    """For each axis, Slices that cover it once from end to end."""
    by_start: dict[tuple[int, int], tuple[Node, int]] = {}
    for reader in readers:
        try:
            need(reader.kind == "Slice" and reader.operand(0) == value and len(_cuts(reader)) == 1)
            ((axis, run),) = _cuts(reader).items()
            need(run.step == 1 and known(run.length.static) > 0)
            by_start[axis, known(run.start.static)] = reader, run.length.lo
        except NotKnown:
            continue
    for axis in sorted({axis for axis, _ in by_start}):
        tiles, reached = list[Node](), 0
        while (axis, reached) in by_start:
            reader, length = by_start[axis, reached]
            tiles, reached = [*tiles, reader], reached + length
        if reached == known(value.shape)[axis].static:
            yield axis, tiles


def _into_splits(graph: Graph, context: Context) -> Graph:
    sliced = {node.operand(0) for node in graph.nodes if node.kind == "Slice"}
    tilings = {
        tile: (axis, tuple(tiles))
        for value in sliced
        if len(graph.users[value]) > 1 and value.type.values is None
        for axis, tiles in _tilings(value, graph.users[value])
        for tile in tiles
    }
    rw, pieces = Rewriter(graph, context), dict[Node, Value]()

    def visit(old: Node, new: Node) -> tuple[str, Replacement] | None:
        if old not in tilings:
            return None
        if old not in pieces:
            axis, tiles = tilings[old]
            sizes = [known(tile.out.shape)[axis].lo for tile in tiles]
            pieces.update(zip(tiles, rw.split(new.operand(0), axis, sizes), strict=True))
        return "x[:a], x[a:b], x[b:] = Split(x)", pieces[old]

    return rw.run(visit) if tilings else graph


def _simplify(graph: Graph, context: Context) -> Graph:
    return _into_splits(RULES.run(graph, context), context)


PASS = Pass("slices", "drop and merge Slices; make one Split of those that tile", _simplify)
