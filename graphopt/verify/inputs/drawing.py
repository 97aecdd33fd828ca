"""Random arrays that suit the use that a graph makes of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import DType
from graphopt.ir.scalar import Expr
from graphopt.ir.tensor import Array
from graphopt.verify.inputs.uses import Use

Masking = Literal["padded", "holed", "full", "inverted"]
_MASKED_SCORE = -1e4  # it fits float16
_POOL_SIZE = 1_048_573  # a prime, so that the rows of a larger tensor still differ
_LANDMARK_SHARE = 0.25
_FRACTIONS = (0.25, 1.0)  # fit for a root, a logarithm, an arc sine or a threshold


class Style(NamedTuple):
    """`integers` is the range of those whose use is not known. Floats have a `spread` around 0."""

    masking: Masking = "padded"
    integers: tuple[int, int] = (0, 50)
    spread: float = 1
    settings: tuple[float, float] = _FRACTIONS


# An unknown integer may still be a type id or a mask, or a divisor. Some masks mark the padding.
STYLES = (
    Style(),
    Style(integers=(0, 2)),
    Style("full", (1, 2), settings=(1, 2)),
    Style("inverted"),
)


def _mask(random: np.random.Generator, shape: Sequence[int], masking: Masking) -> Array:
    """A row has both values where it can, unless the mask is full."""
    if masking == "full" or not shape or shape[-1] < 2:
        return np.full(shape, masking != "inverted")
    positions = np.arange(shape[-1])
    if masking == "holed":
        return np.asarray((random.random(shape) < 0.75) | (positions == 0))
    kept = positions < random.integers((shape[-1] + 1) // 2, shape[-1], (*shape[:-1], 1))
    return ~kept if masking == "inverted" else kept


def _known(size: Expr, sizes: Mapping[Expr, int]) -> int | None:
    try:
        return sc.evaluate(size, sizes)
    except (KeyError, ZeroDivisionError):
        return None


def _lengths(
    random: np.random.Generator, shape: Sequence[int], whole: int, masking: Masking
) -> Array:
    """A batch is padded to its longest row."""
    least = whole if masking == "full" else (whole + 1) // 2
    lengths = np.asarray(random.integers(least, max(whole, least + 1), shape))
    if masking != "holed":
        lengths.flat[:1] = whole
    return lengths


def _with_landmarks(random: np.random.Generator, array: Array, marks: Sequence[object]) -> Array:
    if not marks:
        return array
    chosen = np.array(marks, array.dtype)[random.integers(0, len(marks), array.shape)]
    is_marked = np.asarray(random.random(array.shape) < _LANDMARK_SHARE)
    if array.size > 1:  # as a padding token is: at the end of a row, and not all of it
        is_marked[..., 0], is_marked[..., -1] = False, True
    return np.where(is_marked, chosen, array)


def _integers(
    random: np.random.Generator,
    dtype: DType,
    shape: Sequence[int],
    use: Use,
    sizes: Mapping[Expr, int],
    style: Style,
) -> Array:
    least, most = dtype.limits
    evaluated = ((_known(low, sizes), _known(high, sizes)) for low, high in use.bounds)
    bounds = [(low, high) for low, high in evaluated if low is not None and high is not None]
    least = max([1 if use.is_positive else least, *(low for low, _ in bounds)])
    most = min([most, *(high - 1 for _, high in bounds)])
    if use.is_mask and (not bounds or (least, most) == (0, 1)):
        return _mask(random, shape, style.masking)
    if bounds:
        low, high = least, most + 1
    elif use.lengths:
        wholes = (_known(size, sizes) or max(sizes.values(), default=1) for size in use.lengths)
        return _lengths(random, shape, min(most, *wholes), style.masking)
    else:
        is_pixel = dtype.bits == 8 and style.integers == Style().integers
        low, high = (least, most + 1) if is_pixel else style.integers
    low = max(low, least)
    numbers = np.asarray(random.integers(low, max(high, low + 1), shape))
    marks = [m for m in use.landmarks if not isinstance(m, str) and least <= m <= most]
    return _with_landmarks(random, numbers, marks)


@cache
def _normal_pool() -> Array:
    return np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32)


def _normal(random: np.random.Generator, shape: Sequence[int]) -> Array:
    """Many are read from a pool, from a random place on, which is quicker than drawing them."""
    if (count := math.prod(shape)) < _POOL_SIZE // 16:
        return np.asarray(random.standard_normal(shape, np.float32))
    pool, start = _normal_pool(), random.integers(_POOL_SIZE)
    return np.resize(np.concatenate([pool[start:][:count], pool[:start][:count]]), shape)


def _floats(random: np.random.Generator, shape: Sequence[int], use: Use, style: Style) -> Array:
    if use.is_mask:
        return _mask(random, shape, style.masking)
    if use.is_setting or (use.is_positive and style.spread == 1):
        return np.asarray(random.uniform(*style.settings if use.is_setting else _FRACTIONS, shape))
    numbers = _normal(random, shape)
    numbers *= style.spread
    if use.is_bias:
        return np.where(_mask(random, shape, style.masking), numbers, _MASKED_SCORE)
    return _with_landmarks(random, numbers, [m for m in use.landmarks if not isinstance(m, str)])


def draw(
    dtype: DType, shape: Sequence[int], use: Use, sizes: Mapping[Expr, int], style: Style, seed: int
) -> Array:
    """`sizes` has the value of each input dim."""
    random = np.random.default_rng(seed)
    if dtype is dtypes.STRING:
        words = [mark for mark in use.landmarks if isinstance(mark, str)]
        words += [str(digit) for digit in range(1 + len(words) // 4 if words else 9)]
        return np.asarray(np.array(words, object)[random.integers(0, len(words), shape)], object)
    if dtype.is_integer:
        numbers = _integers(random, dtype, shape, use, sizes, style)
    elif dtype.is_float or dtype is dtypes.BOOL:
        numbers = _floats(random, shape, use, style)
    else:
        numbers = np.asarray(random.integers(0, 2, shape))
    with np.errstate(over="ignore"):
        return np.asarray(numbers).astype(dtype.numpy, copy=False)
