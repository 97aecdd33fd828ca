"""Convolutions, pooling and resizing. They are quick where the channels lie last in memory.

A convolution is a product whose left factor is the padded image, read through an index map.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from graphopt.fusion.decompose import reducers, winograd
from graphopt.fusion.decompose.primitives import Formula, Index, Refusal, unravel
from graphopt.fusion.decompose.quantised import BlockWeight, blockwise_product
from graphopt.fusion.decompose.registry import CPU_DECOMPOSITIONS, Site
from graphopt.fusion.decompose.sliding import (
    MOST_TAPS,
    convolution_windows,
    depthwise,
    each_tap,
    element_or,
    fixed_windows,
    is_within,
    under_tap,
    with_bias,
)
from graphopt.fusion.decompose.words import Word
from graphopt.ir import scalar as sc
from graphopt.ir.composites import operands_of_filters
from graphopt.ir.dtypes import BOOL, FLOAT32, INT64
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import known
from graphopt.ir.packing import PANEL
from graphopt.ir.quantisation import Blocks
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape
from graphopt.ir.windows import Window, windows

rule = CPU_DECOMPOSITIONS.on
MOST_DOTTED_CHANNELS = 4  # of a result: up to here, a panel would be mostly padding
_LEAST_WINOGRAD_CHANNELS, _LEAST_WINOGRAD_WIDTH = 16, 12
_MOST_SPELLED_WEIGHTS = 9  # of a depthwise window, with no padded copy of its image
_CROWDING_CHANNELS = 128
_LEAST_SKIPPED_CHANNELS = 64  # from which a test for each tap costs less than it saves
_LEAST_RUN = 8  # channels; an image with fewer is padded plane by plane
_DILATED_AVERAGE = 19  # the opset from which onnxruntime has a second AveragePool
_LINEAR_MAPPINGS = (b"align_corners", b"asymmetric", b"half_pixel", b"pytorch_half_pixel")


def _channels_last(image: Formula) -> Formula:
    batch, channels, *sizes = image.shape
    return image.moved((batch, *sizes, channels), lambda i: (i[0], i[-1], *i[1:-1]))


def _channels_first(image: Formula) -> Formula:
    batch, *sizes, channels = image.shape
    return image.moved((batch, channels, *sizes), lambda i: (i[0], *i[2:], i[1]))


def _in_memory(image: Formula) -> Formula:
    if image.shape[1].hi < _LEAST_RUN:
        return image.stored("planes")
    return _channels_first(_channels_last(image).stored("image"))


def _padded(image: Formula, margins: Sequence[tuple[Expr, Expr]]) -> Formula:
    pairs = list(zip(image.shape[2:], margins, strict=True))
    shape = (*image.shape[:2], *(size + before + after for size, (before, after) in pairs))

    def element(index: Index, guard: Expr) -> Expr:
        inner = (at - before for at, (before, _) in zip(index[2:], margins, strict=True))
        return element_or(image, 0, (*index[:2], *inner), guard)

    return Formula(image.program, image.dtype, shape, element)


def _summed(
    site: Site, shape: Shape, depth: Shape, term: Callable[[Index, Index, Expr], Expr]
) -> Formula:
    """For each index of `shape`, the sum of its terms over `depth`."""
    rank = len(shape)
    terms = Formula(
        site.program, site[0].dtype, (*shape, *depth), lambda i, g: term(i[:rank], i[rank:], g)
    )
    reducer = reducers.MMA if site.shape[1].hi > MOST_DOTTED_CHANNELS else reducers.SUM
    return terms.reduce(reducer, range(rank, rank + len(depth))).view(shape)


def _depthwise_product(site: Site, frame: Sequence[Window]) -> Formula:
    """A tile of pixels shares each weight, which makes up for a padded copy of the image."""
    padded = _channels_last(_padded(site[0], [(w.before, w.after) for w in frame]))
    (batch, channels, *sizes), weight = site.shape, site[1]
    # An odd number of vectors to a pixel spreads a window over the sets of the cache.
    room = sc.ceil_div(channels, PANEL) * PANEL
    room += PANEL * (room % _CROWDING_CHANNELS is sc.ZERO)

    def element(index: Index, guard: Expr) -> Expr:
        within = index[-1] < channels
        return sc.where(within, padded.at(index, guard & within), 0)

    image = Formula(site.program, FLOAT32, (*padded.shape[:-1], room), element).stored("image")

    def term(index: Index, tap: Index, guard: Expr) -> Expr:
        number, *place, channel = index
        pixel = image.at((number, *under_tap(frame, (*place,), tap), channel), guard)
        return pixel * weight.at((channel, sc.ZERO, *tap), guard)

    return _channels_first(_summed(site, (batch, *sizes, channels), weight.shape[2:], term))


def uses_winograd(node: Node) -> bool:
    """Whether the transforms cost less than the products that they save."""
    weight, last = known(node.operand(1).shape), windows(node)[-1]
    is_plain = (
        node.kind == "Conv" and node.attribute("group", 1) == last.stride == last.dilation == 1
    )
    is_large = min(weight[0].lo, weight[1].lo) >= _LEAST_WINOGRAD_CHANNELS
    return (
        is_plain
        and is_large
        and last.taps.static in winograd.TAPS
        and sc.product(weight[2:]).hi <= MOST_TAPS
        and last.room.hi + 1 >= _LEAST_WINOGRAD_WIDTH
    )


def _window_energies(site: Site, frame: Sequence[Window]) -> Formula:
    """[batch, ...]: the sum of the squares in each result's window."""
    pixels = site[0].map(lambda x: x * x, FLOAT32).reduce(reducers.SUM, [1])

    def element(index: Index, guard: Expr) -> Expr:
        places = ((index[0], sc.ZERO, *at) for _, at in each_tap(frame, index[1:]))
        return reduce(sc.add, (element_or(pixels, 0, place, guard) for place in places))

    shape = (site.shape[0], *site.shape[2:])
    return Formula(site.program, FLOAT32, shape, element).stored("energies")


def _spoilt_tiles(energies: Formula) -> Formula:
    """[batch, ..., tiles]: where Winograd's transforms would drown a result, or make it NaN.

    They err in proportion to the whole tile, of which each result's window is only a part.
    """
    *outer, width = energies.shape

    def element(index: Index, guard: Expr) -> Expr:
        first = index[-1] * winograd.RESULTS
        windows = [energies.at((*index[:-1], first), guard)]
        for at in (first + own for own in range(1, winograd.RESULTS)):
            energy = energies.at((*index[:-1], at), guard & (at < width))
            windows.append(sc.where(at < width, energy, windows[0]))
        highest, lowest = reduce(sc.maximum, windows), reduce(sc.minimum, windows)
        is_even = highest / winograd.MOST_CONTRAST**2 - lowest <= 0  # and not if it overflows
        return ~is_even & sc.or_(*(sc.eq(each, each) for each in windows))  # all NaN is right

    shape = (*outer, sc.ceil_div(width, winograd.RESULTS))
    return Formula(energies.program, BOOL, shape, element).stored("spoilt")


def _directly(site: Site, padded: Formula, frame: Sequence[Window], wanted: Formula) -> Formula:
    """[batch, ..., tiles, results, channels]: the plain sums, for the tiles that are `wanted`."""
    weight, rank = site[1], len(wanted.shape) + 2
    shape = (*wanted.shape, sc.const(winograd.RESULTS), site.shape[1])

    def term(index: Index, guard: Expr) -> Expr:
        (number, *place, tile, own, channel), (*tap, source) = index[:rank], index[rank:]
        under = under_tap(frame, (*place, tile * winograd.RESULTS + own), tap)
        pixel = element_or(padded, 0, (number, source, *under), guard)
        return pixel * weight.at((channel, source, *tap), guard)

    terms = Formula(site.program, FLOAT32, (*shape, *weight.shape[2:], weight.shape[1]), term)
    sums = terms.reduce(reducers.SUM, range(rank, len(terms.shape))).view(shape)
    by_result = wanted.view((*wanted.shape, sc.ONE, sc.ONE))
    return site.program.pointwise(partial(sc.call, "unread_unless"), sums, by_result).stored(
        "direct"
    )


def _by_winograd(site: Site, padded: Formula, frame: Sequence[Window]) -> Formula:
    """Along the last axis. The image's transform takes the place of its padding."""
    program, weight, (batch, width, *sizes) = site.program, site[1], site.shape
    *taps, last_taps = weight.shape[2:]
    matrices, step = winograd.Transforms.of(int(last_taps)), winograd.RESULTS
    points, depth = sc.const(len(matrices.image)), weight.shape[1]
    spoilt = _spoilt_tiles(_window_energies(site, frame))
    direct = _directly(site, padded, frame, spoilt)

    def image_at(index: Index, guard: Expr) -> Expr:
        number, *place, tile, point, channel = index
        wide = ((number, channel, *place, tile * step + at) for at in range(int(points)))
        pixels = (element_or(padded, 0, each, guard) for each in wide)
        return winograd.combination(matrices.image[int(point)], pixels)

    def factor_at(index: Index, _: Expr) -> Expr:
        numbers = [sc.const(each, FLOAT32) for row in matrices.filter for each in row]
        return winograd.picked(numbers, index[0] * last_taps + index[1])

    shape = (batch, *padded.shape[2:-1], sc.ceil_div(sizes[-1], step), points, depth)
    image = Formula(program, FLOAT32, shape, image_at).stored("transformed", unrolled=-2)
    factors = Formula(program, FLOAT32, (points, last_taps), factor_at).stored("factors")

    def term(index: Index, steps: Index, guard: Expr) -> Expr:
        (number, *place, at, point, channel), (*tap, source) = index, steps
        pixel = image.at(
            (number, *under_tap(frame[:-1], (*place,), tap), at // step, point, source), guard
        )
        total = sc.const(0, FLOAT32)
        for last in map(sc.const, range(int(last_taps))):
            own = weight.at((channel, source, *tap, last), guard)
            total = sc.call("multiply_add", own, factors.at((point, last), guard), total)
        return pixel * total

    # The results of one tile share their products, and the scheduler computes them once.
    products = _summed(site, (batch, *sizes, points, width), (*taps, depth), term)

    def result_at(index: Index, guard: Expr) -> Expr:
        own = [
            products.at((index[0], *index[2:], sc.const(p), index[1]), guard)
            for p in range(int(points))
        ]
        results = [winograd.combination(row, own) for row in matrices.output]
        tile, at = (index[0], *index[2:-1], index[-1] // step), index[-1] % step
        is_spoilt = spoilt.at(tile, guard)
        exact = direct.at((*tile, at, index[1]), guard & is_spoilt)
        return sc.where(is_spoilt, exact, winograd.picked(results, at))

    return Formula(program, site[0].dtype, site.shape, result_at)


def _in_bytes(
    site: Site, padded: Formula, frame: Sequence[Window], operands: Sequence[Value]
) -> Formula:
    """Each pixel's channels are rounded as a row of a matrix is."""
    (batch, width, *sizes), (codes, scales, zeros) = site.shape, map(site.tensor, operands)
    _, count, size = map(int, codes.shape)
    weight = BlockWeight(Blocks(count * size, int(width), 8, size), Word.QUAD, codes, scales, zeros)

    def pixel_under(pixel: Index, tap: Index) -> Index:
        return pixel[0], *under_tap(frame, pixel[1:], tap)

    image, taps = _channels_last(padded), site[1].shape[2:]
    return _channels_first(
        blockwise_product(image, weight, (batch, *sizes, width), taps, pixel_under)
    )


def _skips_padding(frame: Sequence[Window], width: Expr, depth: Expr) -> bool:
    """A dilated window may be wider than its image. A signal is long beside its padding."""
    is_sparse = any(window.dilation > 1 and window.before.hi > 0 for window in frame)
    is_tiled = width.hi > MOST_DOTTED_CHANNELS and depth.lo >= _LEAST_SKIPPED_CHANNELS
    return is_sparse and is_tiled and len(frame) > 1


@rule("Conv")
def _convolution(site: Site) -> Formula:
    frame, weight, groups = convolution_windows(site), site[1], site.node.attribute("group", 1)
    (batch, width, *sizes), (_, depth, *taps) = site.shape, weight.shape
    if depth is sc.ONE and width is sc.const(groups):
        if sc.product(taps).lo > _MOST_SPELLED_WEIGHTS:
            return with_bias(site, _depthwise_product(site, frame))
        return with_bias(site, depthwise(site, _in_memory(site[0]), frame))
    margins = [(w.before, w.after) for w in frame]
    if operands := operands_of_filters(site.node.operand(1)):
        return with_bias(site, _in_bytes(site, _padded(site[0], margins), frame, operands))
    if uses_winograd(site.node):
        return with_bias(site, _by_winograd(site, _padded(site[0], margins), frame))
    if skips := _skips_padding(frame, width, depth):
        margins = [(sc.ONE, sc.ONE)] * len(frame)  # one pixel of zeros stands for all beyond it
    image, each = _in_memory(_padded(site[0], margins)), width // groups
    if width.hi <= MOST_DOTTED_CHANNELS:
        weight = _in_memory(weight)

    def term(index: Index, step: Index, guard: Expr) -> Expr:
        (number, *place, group, own), (*tap, source) = index, step
        under, live = list(under_tap(frame, (*place,), tap)), sc.TRUE
        if skips:
            inner = [at - window.before for at, window in zip(under, frame, strict=True)]
            under = [sc.clamp(at, -1, w.size) + 1 for at, w in zip(inner, frame, strict=True)]
            live = is_within(site[0], inner)
        value = image.at((number, group * depth + source, *under), guard)
        product = value * weight.at((group * each + own, source, *tap), guard)
        return product if live is sc.TRUE else sc.call("zero_unless", product, live)

    sums = _summed(site, (batch, *sizes, sc.const(groups), each), (*taps, depth), term)
    return with_bias(site, _channels_first(sums.view((batch, *sizes, width))))


@rule("ConvTranspose")
def _transposed_convolution(site: Site) -> Formula:
    """Each phase of the stride is a plain convolution, by every stride'th tap."""
    frame, weight, (batch, width, *sizes) = fixed_windows(site), site[1], site.shape
    if site.node.attribute("group", 1) > 1 or "output_shape" in site.node.attributes:
        raise Refusal("kernels have no ConvTranspose with groups or with an output_shape")
    if any(w.dilation > 1 or int(w.taps) % w.stride for w in frame):
        raise Refusal("the phases of its stride do not have the same number of taps")
    fits = sc.eq(site[0].shape[1], weight.shape[0])
    site.program.require(fits, "the channels of a ConvTranspose do not fit its weights")
    phases = tuple(sc.const(window.stride) for window in frame)
    taps = tuple(window.taps // window.stride for window in frame)
    if (
        width.hi <= MOST_DOTTED_CHANNELS <= (width * sc.product(phases)).hi
        and max(map(int, phases)) > 1
    ):
        return with_bias(site, _with_phases_in_lanes(site, frame, phases, taps))
    rounds = tuple(map(sc.ceil_div, sizes, phases))
    margins = []
    for window, own, length in zip(frame, taps, rounds, strict=True):
        last = length - 1 + sc.ceil_div(window.before, window.stride)
        before = sc.maximum(own - 1 - window.before // window.stride, 0)
        margins.append((before, sc.maximum(last + 1 - window.size, 0)))
    image, count = _in_memory(_padded(site[0], margins)), len(frame)
    if width.hi <= MOST_DOTTED_CHANNELS:
        weight = weight.moved((width, weight.shape[0], *weight.shape[2:]), _swapped)
        weight = _in_memory(weight).moved(site[1].shape, _swapped)

    def term(index: Index, step: Index, guard: Expr) -> Expr:
        places, own_taps = [], []
        for axis, window in enumerate(frame):
            shifted = index[axis] + window.before
            start = index[count + 1 + axis] + shifted // window.stride + margins[axis][0]
            places.append(start - step[axis])
            own_taps.append(step[axis] * window.stride + shifted % window.stride)
        value = image.at((index[count], step[-1], *places), guard)
        return value * weight.at((step[-1], index[-1], *own_taps), guard)

    sums = _summed(site, (*phases, batch, *rounds, width), (*taps, weight.shape[0]), term)

    def by_phase(index: Index) -> Index:
        own, whole = (map(op, index[2:], phases) for op in (Expr.__mod__, Expr.__floordiv__))
        return *own, index[0], *whole, index[1]

    whole = sums.moved((batch, width, *map(sc.mul, rounds, phases)), by_phase)
    if whole.shape != site.shape:
        whole = _in_memory(whole).moved(site.shape, lambda index: index)
    return with_bias(site, whole)


def _with_phases_in_lanes(
    site: Site, frame: Sequence[Window], phases: Shape, taps: Shape
) -> Formula:
    """For few channels: a pixel gives all its phases at once. The padding is cut off last."""
    (batch, width, *sizes), weight, count = site.shape, site[1], len(frame)
    rounds = [sc.ceil_div(size + w.before, w.stride) for size, w in zip(sizes, frame, strict=True)]
    margins = [
        (own - 1, sc.maximum(length - w.size, 0))
        for own, length, w in zip(taps, rounds, frame, strict=True)
    ]
    image = _in_memory(_padded(site[0], margins))
    shape, lanes = (batch, *rounds), (*phases, width)

    def term(index: Index, guard: Expr) -> Expr:
        (number, *place), lane, (*tap, source) = (
            index[: count + 1],
            index[count + 1],
            index[count + 2 :],
        )
        *phase, channel = unravel(lane, lanes)
        under = (at + own - 1 - step for at, own, step in zip(place, taps, tap, strict=True))
        own_taps = (step * stride + at for step, stride, at in zip(tap, phases, phase, strict=True))
        return image.at((number, source, *under), guard) * weight.at(
            (source, channel, *own_taps), guard
        )

    depth = (*taps, weight.shape[0])
    terms = Formula(site.program, site[0].dtype, (*shape, sc.product(lanes), *depth), term)
    sums = terms.reduce(reducers.MMA, range(count + 2, len(terms.shape)))
    by_phase = (
        sums.view((*shape, sc.product(lanes))).stored("phases", always=True).view((*shape, *lanes))
    )

    def source(index: Index) -> Index:
        shifted = [at + window.before for at, window in zip(index[2:], frame, strict=True)]
        whole, own = (map(op, shifted, phases) for op in (Expr.__floordiv__, Expr.__mod__))
        return index[0], *whole, *own, index[1]

    return by_phase.moved(site.shape, source)


def _swapped(index: Index) -> Index:
    return index[1], index[0], *index[2:]


@rule("AveragePool", "MaxPool")
def _pooling(site: Site) -> Formula:
    site.refuse_outputs(1)
    frame, image, is_max = fixed_windows(site), _in_memory(site[0]), site.node.kind == "MaxPool"
    given = [w for w in frame if w.before.is_const and w.after.is_const]  # `auto_pad` adds less
    is_hollow = any(max(w.before.hi, w.after.hi) >= int(w.taps) for w in given)
    if is_hollow or any(window.dilation > 1 for window in frame):
        raise Refusal("a window of it may hold nothing but padding")
    site.program.require(sc.and_(*(w.size > 0 for w in frame)), "an image to be pooled is empty")
    counts_padding, rounds_up = map(site.node.attribute, ("count_include_pad", "ceil_mode"))
    overhangs = not all(window.always_fits for window in frame)
    if counts_padding and overhangs and not rounds_up and site.node.op.version >= _DILATED_AVERAGE:
        raise Refusal("onnxruntime has two answers for an image that is smaller than its window")

    def covered(window: Window, at: Expr) -> Expr:
        start = at * window.stride - window.before
        if counts_padding and rounds_up:
            return sc.minimum(window.taps, window.size + window.after - start)
        if counts_padding:
            return window.taps
        return sc.minimum(start + window.taps, window.size) - sc.maximum(start, 0)

    def element(index: Index, guard: Expr) -> Expr:
        fill = -math.inf if is_max else 0
        taps = (
            element_or(image, fill, (*index[:2], *at), guard)
            for _, at in each_tap(frame, index[2:])
        )
        if is_max:
            return reduce(sc.maximum, taps)
        return reduce(sc.add, taps) / sc.cast(sc.product(map(covered, frame, index[2:])), FLOAT32)

    return Formula(site.program, image.dtype, site.shape, element)


def _interpolated(image: Formula, axis: int, size: Expr, scale: Expr, mapping: bytes) -> Formula:
    own = image.shape[axis]
    old, new = (sc.cast(each, FLOAT32) for each in (own, size))

    def element(index: Index, guard: Expr) -> Expr:
        at = sc.cast(index[axis], FLOAT32)
        if mapping == b"align_corners":
            source = at * (old - 1) / sc.maximum(new - 1, 1)
        elif mapping == b"asymmetric":
            source = at / scale
        else:
            source = (at + 0.5) / scale - 0.5
        if mapping == b"pytorch_half_pixel":
            source = sc.where(size > 1, source, 0)
        source = sc.clamp(source, 0, old - 1)
        low = sc.wrap_index(sc.cast(source, INT64), own)
        near, far = (
            image.at((*index[:axis], place, *index[axis + 1 :]), guard)
            for place in (low, sc.minimum(low + 1, own - 1))
        )
        share = source - sc.cast(low, FLOAT32)
        return near * (1 - share) + far * share

    shape = (*image.shape[:axis], size, *image.shape[axis + 1 :])
    return Formula(image.program, image.dtype, shape, element)


def _scales(site: Site) -> list[Expr]:
    """For each axis. One that is given may differ from the ratio of the rounded sizes."""
    pairs = list(zip(site[0].shape, site.shape, strict=True))
    if site.node.operand(3).type.values:
        return [sc.cast(new, FLOAT32) / sc.cast(old, FLOAT32) for old, new in pairs]
    given = known(site.node.operand(2).tensor).array().tolist()
    if any(old is new and scale != 1 for (old, new), scale in zip(pairs, given, strict=True)):
        raise Refusal("a scale of it changes no size")
    return [sc.const(scale, FLOAT32) for scale in given]


def _whole_factor(old: Expr, new: Expr, scale: Expr) -> int | None:
    factor = (new // old).static
    is_exact = not scale.is_const or scale is sc.const(factor or 0, FLOAT32)
    return factor if factor and new is old * factor and is_exact else None


@rule("Resize")
def _resize(site: Site) -> Formula:
    """Interpolating linearly, repeating each pixel, or taking the one at or before each place."""
    setting, image = site.node.attribute, site[0]
    mode = setting("mode", b"nearest")
    mapping = setting("coordinate_transformation_mode", b"half_pixel")
    stretches = setting("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    is_plain = site.node.op.version >= 11 and not setting("antialias") and not setting("axes")
    if not is_plain or image.dtype.computed_as is not FLOAT32 or image.shape[:2] != site.shape[:2]:
        raise Refusal("kernels resize only the width and height of a float image")
    if not stretches or any(size.hi < 1 for size in image.shape):
        raise Refusal("kernels neither keep an aspect ratio nor resize an empty image")
    site.program.require(sc.and_(*(old > 0 for old in image.shape[2:])), "an image is empty")
    axes = list(zip(image.shape, site.shape, _scales(site), strict=True))[2:]
    if mode == b"linear" and mapping in _LINEAR_MAPPINGS:
        image = _in_memory(image)
        for axis, (old, new, scale) in reversed(list(enumerate(axes, 2))):
            if old is not new:
                image = _interpolated(image, axis, new, scale, mapping)
        return image
    form = (mode, mapping, setting("nearest_mode", b"round_prefer_floor"))
    factors = [_whole_factor(*each) for each in axes]
    repeats = form == (b"nearest", b"half_pixel", b"round_prefer_floor") and all(factors)
    if form != (b"nearest", b"asymmetric", b"floor") and not repeats:
        raise Refusal("kernels have no such mode of Resize")

    def source(index: Index) -> Iterator[Expr]:
        yield from index[:2]
        for at, factor, (old, _, scale) in zip(index[2:], factors, axes, strict=True):
            if factor:
                yield at // factor
            else:
                place = sc.minimum(sc.cast(at, FLOAT32) / scale, sc.cast(old - 1, FLOAT32))
                yield sc.wrap_index(sc.cast(place, INT64), old)

    return (image if all(factors) else _in_memory(image)).moved(site.shape, source)
