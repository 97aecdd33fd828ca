"""Whether a region of convolutions would be quicker in the CPU's kernels than in onnxruntime.

It is a roofline: arithmetic at the peak rate, plus passes over memory, in clocks.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import NamedTuple

from graphopt.cpu.targets import AVX2
from graphopt.fusion.decompose.images import uses_winograd
from graphopt.fusion.decompose.winograd import RESULTS
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, members
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.packing import PANEL
from graphopt.partition.cpu.panels import CONVOLUTIONS, IMAGE_OPERATORS, has_panels
from graphopt.partition.members import is_fusable, readers
from graphopt.partition.protected import conv_epilogues

_LANES = AVX2.register_lanes  # also the channels in a block of onnxruntime's
_PEAK = 2 * _LANES  # multiply-adds in a clock. In the same time, an element is read and written.
_UNTILED = 1.2  # the slowdown of a loop whose operands are not packed for its registers
_MARGIN = 1.1  # a near tie goes to the kernels, which also save nodes
_NOMINAL_SIZE = 256  # of each dynamic dim: the costs of a region all grow alike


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
        return _Cost(terms * padding / _PEAK, terms * (_UNTILED / _PEAK + 1 / width))
    results, padding = _elements(node.out), _padding(width, PANEL)
    arithmetic = results * depth * math.prod(taps) / _PEAK
    if depth == 1 and node.attribute("group", 1) == width:
        is_vectorised = len(taps) == 2 and width % _LANES == 0
        runtime = results / 2 + arithmetic * (_UNTILED if is_vectorised else _LANES)
        return _Cost((results + arithmetic * _UNTILED) * padding, runtime)
    if not has_panels(node):
        return _Cost(arithmetic, arithmetic)
    ours = arithmetic * padding
    if uses_winograd(node):  # fewer terms, but a pass to transform the image
        growth = (RESULTS + taps[-1] - 1) / RESULTS
        ours = growth * (ours / taps[-1] + _elements(node.operand(0)))
    if len(taps) == 2 and (depth < _LANES or depth % _LANES == 0):
        return _Cost(ours, arithmetic * _padding(width, _LANES) * _UNTILED)
    unfolded = arithmetic * _PEAK / width if math.prod(taps) > 1 else 0
    return _Cost(ours, arithmetic * _UNTILED + unfolded)


def _rearranges(node: Node) -> bool:
    """A model that changes the layout itself, as from tokens to pixels, has paid for that edge."""
    inner = members(node.function) if isinstance(node, Call) else [node]
    return any(each.kind in ("Reshape", "Transpose") for each in inner)


def _costs(region: set[Node], graph: Graph, free: Container[Node]) -> Iterator[_Cost]:
    edges = set[Value]()
    for node in region:
        if node.kind in CONVOLUTIONS:
            yield _of_convolution(node)
            if node.operand(0).node not in region:
                edges.add(node.operand(0))
        elif node not in free:
            yield _Cost(_elements(node.out) / 2, _elements(node.out))  # ours shares a pass
        leaving = (v for v in node.outputs if v in graph.output_set or readers([v], graph) - region)
        edges.update(leaving)
    for image in edges:
        if image.type.rank in (3, 4) and known(image.shape)[1].hi >= _LANES:
            # A change of layout takes us two passes, and onnxruntime one.
            passes = 0 if _rearranges(image.node) else 2
            yield _Cost(_elements(image) * passes, _elements(image))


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


def losing_convolutions(graph: Graph) -> Iterator[Node]:
    """On a CPU, onnxruntime has no convolution of float16 that could win."""
    epilogues = conv_epilogues(graph)
    for region in _regions(graph):
        with suppress(NotKnown, ZeroDivisionError):
            ours, runtime = map(math.fsum, zip(*_costs(region, graph, epilogues), strict=True))
            if ours > runtime * _MARGIN:
                yield from (n for n in region if n.kind in CONVOLUTIONS and n.out.dtype is FLOAT32)
