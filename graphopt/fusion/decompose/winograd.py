"""Winograd's minimal filtering, along one axis: 4 results of 3 taps from 6 products, not 12.

The filter and the image are evaluated at a few points, multiplied there, and the products
interpolated (Toom and Cook). One axis is enough: the transforms then cost no pass of their own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.scalar import Expr

RESULTS = 4
TAPS = (3, 5)
MOST_CONTRAST = 16  # between the norms of a tile's windows; in photographs and speech it is under 4
_POINTS = (0, 1, -1, 2, -0.5, -2, 0.5)  # and infinity; these lose least to rounding

Matrix = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Transforms:
    """results = `output` @ ((`filter` @ taps) * (`image` @ pixels))."""

    image: Matrix
    filter: Matrix
    output: Matrix

    @staticmethod
    def of(taps: int) -> Transforms:
        points = _POINTS[: taps + RESULTS - 2]
        others = [[q for q in points if q != p] for p in points]

        def evaluating(count: int) -> list[list[float]]:
            at_infinity = [0.0] * (count - 1) + [1.0]
            return [[p**power for power in range(count)] for p in points] + [at_infinity]

        def with_roots(roots: Sequence[float]) -> list[float]:
            return [*np.poly(roots)[::-1], 0.0][: len(points) + 1]

        gains = [np.prod([p - q for q in rest]) for p, rest in zip(points, others, strict=True)]
        return Transforms(
            image=[with_roots(roots) for roots in (*others, points)],
            filter=(np.array(evaluating(taps)) / np.array([*gains, 1])[:, None]).tolist(),
            output=np.transpose(evaluating(RESULTS)).tolist(),
        )


def combination(factors: Iterable[float], values: Iterable[Expr]) -> Expr:
    terms = [
        (float(factor), value) for factor, value in zip(factors, values, strict=True) if factor
    ]
    total = terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = sc.call("multiply_add", value, sc.const(factor, FLOAT32), total)
    return total


def picked(options: Sequence[Expr], number: Expr) -> Expr:
    result = options[0]
    for place, option in enumerate(options[1:], 1):
        result = sc.where(number < place, result, option)
    return result
