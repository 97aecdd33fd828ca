"""Whether a region of convolutions would be quicker in the CPU's kernels than in onnxruntime.

Costs are in the time of a multiply-add at the peak rate, and fitted to benchmarks/convolutions.py.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from graphopt.cpu.takeover.members import is_fusable, readers
from graphopt.cpu.takeover.panels import CONVOLUTIONS, IMAGE_OPERATORS, has_panels
from graphopt.fusion.decompose.images import uses_winograd
from graphopt.fusion.segment.protected import CONV_EPILOGUE
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, members
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.packing import PANEL

WOULD_LOSE = "its region is too narrow or too short to pay for its padding and its change of layout"
_PASS = 14  # reading an element and writing one
_TURN = 2 * _PASS  # a change of layout; onnxruntime's, to its blocks, is one pass
_RUNTIME_BLOCK = 8  # channels, on AVX2
_RUNTIME_DENSE, _RUNTIME_DEPTHWISE, _RUNTIME_UNBLOCKED_DEPTHWISE = 1.2, 1.25, 8  # for each term
_WINOGRAD, _DEPTHWISE = 0.65, 1.4  # for each term
_NOMINAL_SIZE = 256  # of each dynamic dim: the costs of a region all grow alike
_MARGIN = 1.1  # for what the estimate does not know


class _Cost(NamedTuple):
    ours: float
    runtime: float


def _elements(value: Value) -> int:
    volume = sc.product(known(value.shape))
    return max(sc.evaluate(volume, dict.fromkeys(volume.free, _NOMINAL_SIZE)), 1)


def _padding(width: int, block: int) -> float:
    return math.ceil(width / block) * block / width


def _of_convolution(node: Node) -> _Cost:
    width, depth, *taps = known(node.operand(1).type.static_shape)
    if node.kind == "ConvTranspose":  # onnxruntime also sums the product's results into the image
        terms = _elements(node.operand(0)) * depth * math.prod(taps)
        padding = _padding(depth, PANEL) if has_panels(node) else 1
        return _Cost(terms * padding, terms * (_RUNTIME_DENSE + _PASS / width))
    results, padding = _elements(node.out), _padding(width, PANEL)
    terms = results * depth * math.prod(taps)
    if depth == 1 and node.attribute("group", 1) == width:
        is_blocked = len(taps) == 2 and width % _RUNTIME_BLOCK == 0
        rate = _RUNTIME_DEPTHWISE if is_blocked else _RUNTIME_UNBLOCKED_DEPTHWISE
        return _Cost(
            (results * _PASS + terms * _DEPTHWISE) * padding, results * _PASS / 2 + terms * rate
        )
    if not has_panels(node):
        return _Cost(terms, terms)
    ours = terms * padding * (_WINOGRAD if uses_winograd(node) else 1)
    if len(taps) == 2 and (depth < _RUNTIME_BLOCK or depth % _RUNTIME_BLOCK == 0):
        return _Cost(ours, terms * _padding(width, _RUNTIME_BLOCK) * _RUNTIME_DENSE)
    unfolding = _PASS / width if math.prod(taps) > 1 else 0
    return _Cost(ours, terms * (_RUNTIME_DENSE + unfolding))


def _rearranges(node: Node) -> bool:
    """A model that changes the layout itself, as from tokens to pixels, has paid for that edge."""
    inner = members(node.function) if isinstance(node, Call) else [node]
    return any(each.kind in ("Reshape", "Transpose") for each in inner)


def _costs(region: set[Node], graph: Graph, protected: Mapping[Node, str]) -> Iterator[_Cost]:
    edges = set[Value]()
    for node in region:
        if node.kind in CONVOLUTIONS:
            yield _of_convolution(node)
            if node.operand(0).node not in region:
                edges.add(node.operand(0))
        elif protected.get(node) != CONV_EPILOGUE:
            yield _Cost(_elements(node.out) * _PASS / 2, _elements(node.out) * _PASS)
        leaving = (v for v in node.outputs if v in graph.output_set or readers([v], graph) - region)
        edges.update(leaving)
    for image in edges:
        if image.type.rank in (3, 4) and known(image.shape)[1].hi >= _RUNTIME_BLOCK:
            turn = 0 if _rearranges(image.node) else _TURN
            yield _Cost(_elements(image) * turn, _elements(image) * _PASS)


def _regions(graph: Graph) -> list[set[Node]]:
    """The convolutions, with all that could follow their layout."""
    region_of: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        sources = [region_of[value.node] for value in node.operands if value.node in region_of]
        follows = sources and (is_fusable(node) or node.kind in IMAGE_OPERATORS)
        if node.kind in CONVOLUTIONS or (follows and node.out.type.rank in (3, 4)):
            largest = max(sources, key=len, default=set[Node]())
            for other in [{node}, *(each for each in sources if each is not largest)]:
                largest |= other
                region_of.update(dict.fromkeys(other, largest))
    return list({id(region): region for region in region_of.values()}.values())


def losing_convolutions(graph: Graph, protected: Mapping[Node, str]) -> Iterator[Node]:
    """On a CPU, onnxruntime has no convolution of float16 that could win."""
    for region in _regions(graph):
        with suppress(NotKnown, ZeroDivisionError):
            ours, runtime = map(math.fsum, zip(*_costs(region, graph, protected), strict=True))
            if ours > runtime * _MARGIN:
                yield from (n for n in region if n.kind in CONVOLUTIONS and n.out.dtype is FLOAT32)
