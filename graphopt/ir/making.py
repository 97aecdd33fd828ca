"""Making nodes in the spelling of a model's opset."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphopt.ir.dtypes import DType
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value, constant

_MIN_BROADCASTS, _UNSQUEEZE_AXES_AS_OPERAND, _AXES_AS_OPERAND = 8, 13, 18  # opsets


class Maker:
    def __init__(self, model: Model) -> None:
        self._model, self.opset = model, model.opsets.get("", 1)

    def __call__(self, kind: str, *operands: Value | float, **attributes: Any) -> Value:
        """A number gets the type of the last tensor."""
        dtype = [each for each in operands if isinstance(each, Value)][-1].dtype
        given = [
            v if isinstance(v, Value) else constant(np.array(v, dtype.numpy)) for v in operands
        ]
        return Node(self._model.operator(kind), given, attributes).out

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self("Cast", value, to=dtype.code)

    def number(self, number: float, dtype: DType) -> Value:
        return constant(np.array(number, dtype.numpy))

    def integers(self, numbers: Iterable[int]) -> Value:
        return constant(np.array(list(numbers), np.int64))

    def _with_axes(self, kind: str, value: Value, axes: Sequence[int], **attributes: Any) -> Value:
        if self.opset < (_UNSQUEEZE_AXES_AS_OPERAND if kind == "Unsqueeze" else _AXES_AS_OPERAND):
            return self(kind, value, axes=tuple(axes), **attributes)
        return self(kind, value, self.integers(axes), **attributes)

    def unsqueezed(self, value: Value, axes: Sequence[int]) -> Value:
        return self._with_axes("Unsqueeze", value, axes) if axes else value

    def highest(self, value: Value, axes: Sequence[int], keepdims: int) -> Value:
        return self._with_axes("ReduceMax", value, axes, keepdims=keepdims) if axes else value

    def mean(self, value: Value, axes: Sequence[int]) -> Value:
        return self._with_axes("ReduceMean", value, axes)

    def peak(self, value: Value, axes: Sequence[int]) -> Value:
        """The largest magnitude."""
        return self._with_axes("ReduceMax", self("Abs", value), axes)

    def at_most(self, value: Value, most: float) -> Value:
        if self.opset < _MIN_BROADCASTS:
            return self("Clip", value, max=most)
        return self("Min", value, most)

    def reshape(self, value: Value, *sizes: int) -> Value:
        return self("Reshape", value, self.integers(sizes))
