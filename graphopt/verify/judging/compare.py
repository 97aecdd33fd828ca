"""Comparing outputs element by element, with a tolerance that follows each one's neighbours."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphopt.ir import dtypes
from graphopt.ir.graph import Graph
from graphopt.ir.quantisation import quantises
from graphopt.ir.tensor import Array

_RTOL = {"float64": 1e-9, "float32": 1e-3, "float16": 1e-2, "bfloat16": 6e-2}
_QUANTISED_RTOL = 5e-2  # a last-bit difference becomes a whole step
_DEFAULT_SIZE = 1e-3  # of a tensor that holds nothing but whole numbers
# Among values of one kind, the k smallest lie n octaves below the rest with a chance of 2^-(k*n).
_GAP_OCTAVES, _GAP_EVIDENCE = 3, 12
_SHORTEST_LINE = 4
_DEEPEST_OCTAVES = 7  # below its band, a line may hold nothing but the band's rounding errors


@dataclass(frozen=True)
class Tolerance:
    """`|got - want| <= atol + rtol * |want|`. `atol` defaults to rtol times the local size."""

    rtol: float
    atol: float | None = None
    is_firm: bool = False  # the user set it, so rounding is no excuse for going beyond it

    @staticmethod
    def of(*graphs: Graph, rtol: float | None = None, atol: float | None = None) -> Tolerance:
        """By default, the least precise type decides."""
        is_firm = rtol is not None or atol is not None
        if rtol is None:
            nodes = [n for graph in graphs for inner in graph.all_graphs() for n in inner.nodes]
            rtol = max((_RTOL.get(t.dtype.name, 0) for n in nodes for t in n.types), default=0)
            if any(map(quantises, nodes)):
                rtol = max(rtol, _QUANTISED_RTOL)
        return Tolerance(rtol, atol, is_firm)


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fV"


def as_float(array: Array) -> Array:
    """In a type that NumPy computes with."""
    return array.astype(np.float64 if array.itemsize > 4 else np.float32, copy=False)


def _band_means(counts: Array) -> Array:
    """For each octave of a histogram, the mean octave of its band. Wide gaps part the bands."""
    means, filled = np.zeros(len(counts), np.float32), np.flatnonzero(counts).tolist()
    first = 0
    for octave, following in zip(filled, [*filled[1:], None], strict=True):
        band = counts[first : octave + 1]
        gap = np.inf if following is None else following - octave - 1
        if gap >= _GAP_OCTAVES and gap * band.sum() >= _GAP_EVIDENCE:
            means[first:] = first + np.average(np.arange(len(band)), weights=band)
            first = following or 0
    return means


def local_sizes(want: Array) -> Array:
    """How large the values around each element are, which its rounding error goes by.

    That is the geometric mean of its band of magnitudes, or of a line of the tensor through it if
    that is less. Whole numbers have no say: they are masks, counts and zeros, and seldom rounded.
    """
    size = np.abs(want)
    telling = size > np.floor(size)
    if not telling.any():
        return np.array(_DEFAULT_SIZE)
    octaves = np.frexp(size)[1].astype(np.int16)
    lowest = int(octaves.min(where=telling, initial=np.iinfo(np.int16).max))
    octaves = (octaves - lowest) * telling
    local = bands = _band_means(np.bincount(octaves[telling]))[octaves]
    for axis in np.flatnonzero(np.array(want.shape) >= _SHORTEST_LINE):
        count = telling.sum(axis, keepdims=True)
        mean = octaves.sum(axis, keepdims=True) / np.maximum(count, 1)
        local = np.minimum(local, np.where(count < _SHORTEST_LINE, np.inf, mean), dtype="f4")
    exponents = np.maximum(local, bands - _DEEPEST_OCTAVES) + (lowest - 0.5)
    return np.asarray(np.exp2(exponents, dtype=want.dtype))


def distance(got: Array, want: Array) -> Array:
    """0 for equal elements, NaN among them; infinite for unequal ones that are not both finite."""
    if not is_float(want):
        return np.where(got == want, np.float32(0), np.float32(np.inf))
    a, b = as_float(got), as_float(want)
    with np.errstate(all="ignore"):
        gaps = np.asarray(np.abs(a - b))
    if (odd := ~np.isfinite(gaps)).any():
        gaps[odd] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf)[odd]
    return gaps


class Expected:
    """One tensor of the reference's, and how far each element of another may be from it."""

    def __init__(self, label: str, want: Array, tolerance: Tolerance) -> None:
        self.label, self.want, self._tolerance = label, want, tolerance

    @cached_property
    def allowed(self) -> Array:
        rtol, atol = self._tolerance.rtol, self._tolerance.atol
        if not is_float(self.want):
            return np.zeros(())
        want = as_float(self.want)
        if atol is None:
            # Processors and libraries flush what is too small for float32's full precision.
            flushed = np.finfo(want.dtype).tiny if rtol else 0
            return np.asarray(rtol * (self._sizes() + local_sizes(want)) + flushed)
        return np.asarray(rtol * self._sizes() + atol)

    @cached_property
    def broadly_allowed(self) -> Array:
        """By the median size of the whole tensor, as if it held values of one kind."""
        if not is_float(self.want) or self._tolerance.atol is not None:
            return self.allowed
        sizes = self._sizes()
        median = np.median(sizes[sizes > 0]) if sizes.any() else 0
        return np.asarray(np.maximum(self._tolerance.rtol * (sizes + median), self.allowed))

    def _sizes(self) -> Array:
        sizes = np.abs(as_float(self.want))
        return np.where(np.isfinite(sizes), sizes, 0)

    def missed(self, gaps: Array) -> Array:
        return np.asarray(gaps > (self.allowed if gaps.any() else 0))

    def complaint(self, got: Array, wrong: Array) -> str:
        """It quotes the wrong element that is furthest off."""
        gaps = np.where(wrong, distance(got, self.want), -1)
        at = np.unravel_index(np.argmax(gaps), self.want.shape)
        return f"{self.label}{list(map(int, at))} is {got[at]!s}, not {self.want[at]!s}"


def tensors(value: Any, label: str = "") -> Iterator[tuple[str, Array]]:
    """Those in an output, which may be a sequence, a map, or an empty optional."""
    if isinstance(value, dict):
        yield label, np.array([value[key] for key in sorted(value)])
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from tensors(item, f"{label}[{index}]")
    elif isinstance(value, np.ndarray):
        yield label, value


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{dtypes.from_numpy(value.dtype)}{list(value.shape)}"
    if isinstance(value, dict):
        return f"a map of {sorted(value)}"
    return f"a sequence of {len(value)}" if isinstance(value, list) else type(value).__name__


def misfit(got: Any, want: Any, label: str = "") -> str:
    """How two outputs differ in type or shape, if they do."""
    if _described(got) != _described(want):
        return f"{label} is {_described(got)}, not {_described(want)}"
    items = enumerate(zip(got, want, strict=True)) if isinstance(want, list) else ()
    return next(filter(None, (misfit(a, b, f"{label}[{i}]") for i, (a, b) in items)), "")


def difference(got: Any, want: Any, name: str, tolerance: Tolerance) -> str:
    """Where an output is furthest out of tolerance, if it is anywhere."""
    if complaint := misfit(got, want, repr(name)):
        return complaint
    for (_, ours), (label, theirs) in zip(tensors(got), tensors(want, repr(name)), strict=True):
        expected = Expected(label, theirs, tolerance)
        if (missed := expected.missed(distance(ours, theirs))).any():
            return expected.complaint(ours, missed)
    return ""
