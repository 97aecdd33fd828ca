"""Depthwise convolutions for a GPU, which reads an image in the model's own layout."""

from __future__ import annotations

from graphopt.fusion.decompose.images import _or_else, _taps, _windows, _with_bias
from graphopt.fusion.decompose.primitives import Formula, Index
from graphopt.fusion.decompose.registry import GPU_DECOMPOSITIONS, Site
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.scalar import Expr


@GPU_DECOMPOSITIONS.on("Conv")
def _depthwise(site: Site) -> Formula:
    frame, image, weight = _windows(site), site[0], site[1]
    groups, (width, depth, *taps) = site.node.attribute("group", 1), weight.shape
    fits = sc.eq(image.shape[1], groups) & sc.eq(width % groups, 0) & sc.eq(depth, 1)
    site.program.require(fits, "the channels of a Conv do not fit its weights")
    site.program.require(
        sc.and_(*((w.room >= 0) & sc.eq(w.taps, t) for w, t in zip(frame, taps, strict=True))),
        "the window of a Conv does not fit its image",
    )

    def element(index: Index, guard: Expr) -> Expr:
        total = sc.const(0, FLOAT32)
        for tap, under in _taps(frame, index[2:]):
            value = _or_else(image, 0, (index[0], index[1] // (width // groups), *under), guard)
            factor = weight.at((index[1], sc.ZERO, *tap), guard)
            total = sc.call("multiply_add", value, factor, total)
        return total

    return _with_bias(site, Formula(site.program, image.dtype, site.shape, element))
