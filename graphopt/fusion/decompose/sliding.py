"""Windows that slide over an image, and the depthwise convolution that both devices share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from graphopt.fusion.decompose.primitives import Formula, Index, Refusal
from graphopt.fusion.decompose.registry import GPU_DECOMPOSITIONS, Site
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.scalar import Expr
from graphopt.ir.windows import Window, windows

MOST_TAPS = 64  # that are spelled out, for a window that stays in its own channel


def is_within(image: Formula, place: Sequence[Expr]) -> Expr:
    pairs = zip(place, image.shape[2:], strict=True)
    return sc.and_(*((at >= 0) & (at < size) for at, size in pairs))


def element_or(image: Formula, fill: float, index: Index, guard: Expr) -> Expr:
    """An element, at an index that may lie beyond the image's edge."""
    within = is_within(image, index[2:])
    return sc.where(within, image.at(index, guard & within), fill)


def fixed_windows(site: Site) -> list[Window]:
    found = windows(site.node)
    if site[0].dtype.computed_as is not FLOAT32:
        raise Refusal(f"kernels have no {site.node.kind} of {site[0].dtype}")
    if not all(w.taps.is_const and min(w.before.hi, w.after.hi) >= 0 for w in found):
        raise Refusal("its window is not fixed, or its padding is negative")
    return found


def under_tap(frame: Sequence[Window], place: Index, tap: Sequence[Expr | int]) -> Iterator[Expr]:
    """Where a tap falls, in the padded image."""
    for window, at, step in zip(frame, place, tap, strict=True):
        yield at * window.stride + step * window.dilation


def each_tap(frame: Sequence[Window], place: Index) -> Iterator[tuple[Index, Index]]:
    """Each tap of a window, and where it falls in the image itself."""
    if math.prod(int(window.taps) for window in frame) > MOST_TAPS:
        raise Refusal(f"its window has more than {MOST_TAPS} taps")
    for tap in itertools.product(*(map(sc.const, range(int(w.taps))) for w in frame)):
        padded = zip(under_tap(frame, place, tap), frame, strict=True)
        yield tap, tuple(at - window.before for at, window in padded)


def with_bias(site: Site, result: Formula) -> Formula:
    if (bias := site.optional(2)) is None:
        return result
    by_channel = bias.view((result.shape[1], *[sc.ONE] * (len(result.shape) - 2)))
    return site.program.pointwise(sc.add, result, by_channel)


def convolution_windows(site: Site) -> list[Window]:
    """The launcher checks that the image fits the weights."""
    frame, groups = fixed_windows(site), site.node.attribute("group", 1)
    width, depth, *taps = site[1].shape
    fits = sc.eq(site[0].shape[1], depth * groups) & sc.eq(width % groups, 0)
    site.program.require(fits, "the channels of a Conv do not fit its weights")
    site.program.require(
        sc.and_(*((w.room >= 0) & sc.eq(w.taps, t) for w, t in zip(frame, taps, strict=True))),
        "the window of a Conv does not fit its image",
    )
    return frame


def depthwise(site: Site, image: Formula, frame: Sequence[Window]) -> Formula:
    """Each tap is spelled out. A channel of the image may give several of the result."""
    weight = site[1]
    multiplier = weight.shape[0] // site.node.attribute("group", 1)

    def element(index: Index, guard: Expr) -> Expr:
        total = sc.const(0, FLOAT32)
        for tap, under in each_tap(frame, index[2:]):
            value = element_or(image, 0, (index[0], index[1] // multiplier, *under), guard)
            factor = weight.at((index[1], sc.ZERO, *tap), guard)
            total = sc.call("multiply_add", value, factor, total)
        return total

    return Formula(site.program, image.dtype, site.shape, element)


@GPU_DECOMPOSITIONS.on("Conv")
def _depthwise_in_place(site: Site) -> Formula:
    """A GPU reads the image in the model's own layout."""
    if site[1].shape[1] is not sc.ONE:
        raise Refusal("it is not depthwise")
    return with_bias(site, depthwise(site, site[0], convolution_windows(site)))
