"""Changes to constants: which of them are weights, and how far they moved."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from graphopt.diff import describe
from graphopt.diff.changes import Change, Magnitude
from graphopt.diff.outline import Constant, Step
from graphopt.ir import dtypes
from graphopt.ir.tensor import Array, Tensor

_BLOCK = 1 << 16  # elements, few enough to stay in the cache
_MOST_SETTINGS = 64
_SETTING_TYPES = ("int64", "int32", "bool", "string")
_TAKE_SCALES = ("Resize", "Upsample", "OneHot")
_TAKE_ONLY_WEIGHTS = (
    *("Conv", "Gemm", "MatMul", "Normalization", "PRelu", "LSTM", "GRU", "RNN"),
    *("QuantizeLinear", "DequantizeLinear", "QLinear"),
)


def is_weight(constant: Constant, user: Step) -> bool:
    """Whether training or calibration may have set it, rather than the model's author."""
    if constant.size > _MOST_SETTINGS or any(part in user.kind for part in _TAKE_ONLY_WEIGHTS):
        return True
    if user.kind == "Mul" and any(s.kind == "DynamicQuantizeLinear" for s in user.sources):
        return True  # a quantised weight's scale
    learnable = constant.dtype not in _SETTING_TYPES and user.kind not in _TAKE_SCALES
    return learnable and constant.size > 1


def kind_of_change(old: Constant, new: Constant, user: Step) -> str:
    if old.dtype != new.dtype:
        return "types"
    if not (is_weight(old, user) and is_weight(new, user)):
        return "constants"
    return "weights" if old.dims == new.dims else "shapes"


def constant_change(old: Constant, new: Constant, user: Step, measure: bool) -> Change:
    kind, title = kind_of_change(old, new, user), describe.title(user)
    if kind != "weights":
        sized = kind != "constants" and is_weight(new, user)
        was, now = (c.type if sized else describe.constant(c) for c in (old, new))
        summary = f"{'weight' if sized else 'constant'} of {title}: {was} -> {now}"
        return Change(kind, "changed", summary, user.name, user.inside, of_constant=not sized)
    moved = None
    if measure and old.tensor and new.tensor and new.tensor.dtype is not dtypes.STRING:
        moved = magnitude(old.tensor, new.tensor)
    spelled = not new.content.startswith("#")
    lines = [f"- {describe.constant(old)}", f"+ {describe.constant(new)}"] * spelled
    at = new.out.name or old.out.name or user.name
    return Change(kind, "changed", f"{new.type} of {title}", at, user.inside, lines, moved)


def _blocks(tensor: Tensor) -> Iterator[Array]:
    whole = None if tensor.dtype.is_plain else tensor.array().ravel()  # packed, as int4 is
    for start in range(0, tensor.size, _BLOCK):
        count = min(_BLOCK, tensor.size - start)
        if whole is None:
            yield np.frombuffer(tensor.elements(start, count), tensor.dtype.numpy)
        else:
            yield whole[start : start + count]


def magnitude(old: Tensor, new: Tensor) -> Magnitude:
    """A NaN or an infinity that comes or goes is an infinite difference."""
    changed, largest, moved, norm = 0, 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for a, b in zip(_blocks(old), _blocks(new), strict=True):
            bits = f"u{a.itemsize}" if a.itemsize <= 8 else f"V{a.itemsize}"
            differs = a.view(bits) != b.view(bits)
            changed += int(np.count_nonzero(differs))
            wide = np.complex128 if a.dtype.kind == "c" else np.float64
            before = a.astype(wide)
            distance = np.abs(b.astype(wide) - before)
            if not np.isfinite(peak := distance.max()):
                distance = np.where(differs, np.where(np.isnan(distance), np.inf, distance), 0)
                peak, before = distance.max(), np.where(np.isfinite(before), before, 0)
            largest = max(largest, float(peak))
            moved += float(np.einsum("i,i", distance, distance))
            norm += float(np.einsum("i,i", before, before.conj()).real)
    relative = math.sqrt(moved / norm) if 0 < norm < math.inf else math.inf if moved else 0.0
    return Magnitude(old.size, changed, largest, relative)
