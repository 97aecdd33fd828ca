"""Made-up inputs for a whole model: which sizes and styles to try, and in what order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir import scalar as sc
from graphopt.ir.model import Model
from graphopt.ir.node import Value
from graphopt.ir.scalar import Expr
from graphopt.verify.inputs.drawing import STYLES, Style, draw
from graphopt.verify.inputs.footprint import peak_bytes
from graphopt.verify.inputs.sizes import Scale, Sizing
from graphopt.verify.inputs.uses import Use, uses_of
from graphopt.verify.running.variants import inlined
from graphopt.verify.running.worker import Allowance

_MAX_ELEMENTS = 1 << 26
# Where the graph does not show it, a decoder still needs one length to be the sum of two others.
# The largest come last, for strided convolutions that leave nothing of a small image or sound.
_FIRST = [
    *(Scale(2, lengths) for lengths in ((7, 12, 5), (7, 5, 12))),
    *(Scale(*each) for each in ((1, [64]), (4, [4]), (1, [1]), (1, [224]), (1, [1024]))),
]
# Windows, buckets and vector loops show only on a longer input.
_LONGER = [Scale(33, [96]), Scale(1, [96]), Scale(1, [32])]
_LONGER_STYLES = (Style("holed", settings=(1, 1.5)), Style("holed", (0, 2)), Style("full", (1, 2)))
_MAX_GROWTH = 16  # over the first guess, in elements; a light model is quick at any size
_LIGHT_BYTES, _LIGHT_ELEMENTS = 1 << 20, 1 << 16
# A size of 1 is the commonest in serving, and the one that broadcasts and steers an exported If.
# Its values are the wider ones, which reach clips and saturations.
_ONES = [Scale(1, lengths) for lengths in ((1,), (1, 6, 5), (1, 5, 6), (64,))]
_ONES_STYLES = (Style("full", (-9, 10), 4, (1, 4)), Style("full", (0, 2)), Style("full", (1, 2)))


def _elements(feeds: dict[str, Any]) -> int:
    return sum(map(np.size, feeds.values()))


class Guesser:
    """Each method gives alternatives, the most telling first."""

    def __init__(self, model: Model, seed: int = 0) -> None:
        self._graph, self._seed = inlined(model.graph), seed
        self._inputs = [value for value in model.graph.inputs if value.name not in model.defaults]

    @cached_property
    def uses(self) -> dict[Value, Use]:
        return uses_of(self._graph)

    @cached_property
    def _sizing(self) -> Sizing:
        return Sizing(self._graph, self._inputs)

    @cached_property
    def _weight_bytes(self) -> int:
        nodes = {node for graph in self._graph.all_graphs() for node in graph.nodes}
        return sum(node.tensor.nbytes for node in nodes if node.tensor is not None)

    @property
    def budget(self) -> Allowance:
        """For all the guesses together. It grows with what no guess can make smaller."""
        shapes = (value.shape or () for value in self._inputs)
        fixed = sum(math.prod(dim.static or 1 for dim in shape) for shape in shapes)
        fixed = min(fixed, _MAX_ELEMENTS)
        seconds = 10 + self._weight_bytes / 1e7 + fixed / 2e4
        return Allowance(seconds, 2**31 + 4 * self._weight_bytes + 1024 * fixed)

    @cached_property
    def _least_bytes(self) -> int:
        return peak_bytes(self._graph, {})

    def can_afford(self, sizes: Mapping[Expr, int]) -> bool:
        """Half of the budget is for what shapes do not show, such as an allocator's slack."""
        return peak_bytes(self._graph, sizes) <= self._least_bytes + self.budget.bytes / 2

    def first(self) -> Iterator[dict[str, Any]]:
        return self._guesses(_FIRST, STYLES, range(_MAX_ELEMENTS + 1))

    def longer(self, first: dict[str, Any]) -> Iterator[dict[str, Any]]:
        is_light, fed = self._weight_bytes <= _LIGHT_BYTES, _elements(first)
        most = max(min(_MAX_GROWTH * fed, _MAX_ELEMENTS), _LIGHT_ELEMENTS * is_light)
        scales = _LONGER if is_light else _LONGER[1:]
        return self._guesses(scales, _LONGER_STYLES, range(fed + 1, most + 1))

    def ones(self, first: dict[str, Any]) -> Iterator[dict[str, Any]]:
        return self._guesses(_ONES, _ONES_STYLES, range(1, _elements(first) + 1))

    def _guesses(
        self, scales: Sequence[Scale], styles: Sequence[Style], elements: range
    ) -> Iterator[dict[str, Any]]:
        if any(value.dtype is dtypes.UNKNOWN for value in self._inputs):
            return
        seen = []
        for sizes in (sizes for scale in scales for sizes in self._sizing.at(scale)):
            shapes = [
                [3] if value.shape is None else [sc.evaluate(dim, sizes) for dim in value.shape]
                for value in self._inputs
            ]
            if shapes in seen or sum(map(math.prod, shapes)) not in elements:
                continue
            seen.append(shapes)
            if not self.can_afford(sizes):
                continue
            drawn: list[list[Any]] = []
            for style in styles:
                arrays = [
                    draw(value.dtype, shape, self.uses[value], sizes, style, seed)
                    for seed, (value, shape) in enumerate(
                        zip(self._inputs, shapes, strict=True), self._seed * len(shapes)
                    )
                ]
                if not any(all(map(np.array_equal, arrays, earlier)) for earlier in drawn):
                    drawn.append(arrays)
                    pairs = zip(self._inputs, arrays, strict=True)
                    yield {v.name: [a, a] if v.type.is_sequence else a for v, a in pairs}
