"""How near an output is to the reference's, in figures, and the user's limits on those."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from graphopt.errors import InputError
from graphopt.ir.tensor import Array
from graphopt.verify.judging.compare import as_float, distance, is_float, misfit, tensors

Bounds = float | Mapping[str, float] | None  # for every output, or by name; "" is all the others
_LONG_ROW = 64  # elements, over which rounding errors even out
_MASKED = -9e3  # scores are masked with -1e4 or less


class _Figure(NamedTuple):
    flag: str
    title: str
    least: float
    most: float

    @property
    def is_error(self) -> bool:
        return self.most == math.inf


_FIGURES = {
    "max_error": _Figure("--max-error", "largest error", 0, math.inf),
    "relative_error": _Figure("--max-relative-error", "relative error", 0, math.inf),
    "cosine": _Figure("--min-cosine", "cosine similarity", -1, 1),
    "top1": _Figure("--min-top1", "top-1 agreement", 0, 1),
}


@dataclass(frozen=True)
class Measure:
    """Of one output. A figure that has no meaning for it is None."""

    name: str
    max_error: float | None = None
    relative_error: float | None = None
    cosine: float | None = None
    top1: float | None = None
    rows: int = 0  # that top1 is a share of
    is_whole: bool = True  # whether the figures leave out no differing shape, NaN or infinity

    def shown(self) -> dict[str, Any]:
        figures = {key: getattr(self, key) for key in _FIGURES}
        return {"name": self.name} | {k: None if v == math.inf else v for k, v in figures.items()}


def worst_of(name: str, measures: Sequence[Measure]) -> Measure:
    figures: dict[str, Any] = {}
    for key, figure in _FIGURES.items():
        known = [value for each in measures if (value := getattr(each, key)) is not None]
        figures[key] = (max if figure.is_error else min)(known, default=None)
    rows, is_whole = sum(m.rows for m in measures), all(m.is_whole for m in measures)
    return Measure(name, **figures, rows=rows, is_whole=is_whole)


def pooled(name: str, measures: Sequence[Measure]) -> Measure:
    """Over several inputs: the worst of each figure, but top-1 agreement over all their rows."""
    found = worst_of(name, measures)
    agreeing = sum(round((each.top1 or 0) * each.rows) for each in measures)
    return replace(found, top1=agreeing / found.rows) if found.rows else found


def measure(name: str, got: Any, want: Any) -> Measure:
    if misfit(got, want):
        return Measure(name, is_whole=False)
    pairs = zip(tensors(got), tensors(want), strict=True)
    return pooled(name, [_of_tensor(name, a, b) for (_, a), (_, b) in pairs if b.size])


def _of_tensor(name: str, got: Array, want: Array) -> Measure:
    if not is_float(want):  # labels are their own top 1
        labels = Measure(name, top1=float(np.mean(got == want)), rows=want.size)
        if want.dtype.kind not in "iu":
            return labels
        numbers = _of_floats(name, got.astype(np.float64), want.astype(np.float64))
        return replace(numbers, top1=labels.top1, rows=labels.rows)
    a, b = as_float(got), as_float(want)
    if not b.ndim or b.shape[-1] < 2:
        return _of_floats(name, a, b)
    chosen, best = (np.take_along_axis(b, x.argmax(-1, keepdims=True), -1) for x in (a, b))
    agreement = float(np.mean(distance(chosen, best) == 0))  # any of several equal bests will do
    return replace(_of_floats(name, a, b), top1=agreement, rows=best.size)


def _of_floats(name: str, got: Array, want: Array) -> Measure:
    """Masked scores that agree are left out of the norms, which would be all theirs."""
    gaps = distance(got, want)
    finite = np.isfinite(gaps)
    largest, is_whole = float(gaps.max(where=finite, initial=0)), bool(finite.all())
    if not largest:
        return Measure(name, 0.0, 0.0, 1.0, is_whole=is_whole)
    counted = finite & np.isfinite(want)
    unmasked = counted & ((want > _MASKED) | (gaps > np.abs(want) * 1e-3))
    kept = unmasked if unmasked.any() else counted
    a, b, gaps = (x.ravel() if kept.all() else x[kept] for x in (got, want, gaps))
    if b.itemsize > 4:  # so that no square overflows
        scale = max(np.abs(a).max(), np.abs(b).max()) or 1
        a, b, gaps = a / scale, b / scale, gaps / scale
    ours, theirs, error = (math.sqrt(np.einsum("i,i", x, x, dtype="f8")) for x in (a, b, gaps))
    if not (ours and theirs):
        relative = error and (1.0 if theirs else math.inf)
        return Measure(name, largest, relative, float(not error), is_whole=is_whole)
    cosine = 1 - (error**2 - (ours - theirs) ** 2) / (2 * ours * theirs)  # exact near 1
    return Measure(name, largest, error / theirs, min(max(cosine, -1.0), 1.0), is_whole=is_whole)


def worst_row(got: Any, want: Any) -> float:
    """The largest error of a long row, relative to its norm or else to that of a usual row."""
    if not isinstance(want, np.ndarray) or not is_float(want) or want.shape[-1:] < (_LONG_ROW,):
        return 0
    counted = np.isfinite(want) & (want > _MASKED)
    gaps, sizes = (
        np.linalg.norm(np.where(counted, x, 0).astype(np.float64), axis=-1)
        for x in (distance(as_float(got), as_float(want)), want)
    )
    return float(np.max(gaps / np.maximum(sizes, sizes.mean()))) if sizes.any() else 0


class Limit(NamedTuple):
    """On a figure of one output, or with the name "" of each that has no limit of its own."""

    figure: str
    output: str
    bound: float

    @property
    def flag(self) -> str:
        return f"{_FIGURES[self.figure].flag}={self.output}{'=' * bool(self.output)}{self.bound}"

    def tightened(self, share: float) -> Limit:
        """With only this share of the distance from a perfect figure."""
        perfect = 0 if _FIGURES[self.figure].is_error else 1
        return self._replace(bound=perfect + (self.bound - perfect) * share)

    def breach(self, found: Measure) -> str:
        value, figure = getattr(found, self.figure), _FIGURES[self.figure]
        if value is None or (value <= self.bound if figure.is_error else value >= self.bound):
            return ""
        side = "above" if figure.is_error else "below"
        return f"the {figure.title} of {found.name!r} is {value:.7g}, {side} {self.bound:.12g}"


def limits_of(
    max_error: Bounds = None,
    max_relative_error: Bounds = None,
    min_cosine: Bounds = None,
    min_top1: Bounds = None,
) -> tuple[Limit, ...]:
    given, limits = (max_error, max_relative_error, min_cosine, min_top1), []
    for (key, figure), bounds in zip(_FIGURES.items(), given, strict=True):
        by_name = bounds if isinstance(bounds, Mapping) else {} if bounds is None else {"": bounds}
        for output, bound in by_name.items():
            if not figure.least <= bound <= figure.most:
                span = "up" if figure.is_error else f"to {figure.most}"
                raise InputError(
                    f"{figure.flag} is a number from {figure.least} {span}, not {bound}"
                )
            limits.append(Limit(key, output, float(bound)))
    return tuple(limits)


def limits_by_output(limits: Iterable[Limit], names: Sequence[str]) -> dict[str, list[Limit]]:
    found: dict[str, dict[str, Limit]] = {name: {} for name in names}
    for limit in sorted(limits, key=lambda limit: bool(limit.output)):
        if limit.output and limit.output not in found:
            outputs = ", ".join(names)
            raise InputError(f"there is no output {limit.output!r}; the outputs are: {outputs}")
        for name in [limit.output] if limit.output else names:
            found[name][limit.figure] = limit
    return {name: list(own.values()) for name, own in found.items()}


def is_limited(found: Measure, limits: Iterable[Limit]) -> bool:
    """Whether some limit has a figure to hold this output to."""
    return found.is_whole and any(getattr(found, limit.figure) is not None for limit in limits)
