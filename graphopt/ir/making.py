"""Making nodes in the spelling of a model's opset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphopt.ir.dtypes import DType
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value, constant

_MIN_BROADCASTS, _AXES_AS_OPERAND = 8, 18  # opsets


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

    def _reduced(self, kind: str, value: Value, axes: Sequence[int]) -> Value:
        if self.opset < _AXES_AS_OPERAND:
            return self(kind, value, axes=tuple(axes))
        return self(kind, value, constant(np.array(axes, np.int64)))

    def mean(self, value: Value, axes: Sequence[int]) -> Value:
        return self._reduced("ReduceMean", value, axes)

    def peak(self, value: Value, axes: Sequence[int]) -> Value:
        """The largest magnitude."""
        return self._reduced("ReduceMax", self("Abs", value), axes)

    def at_most(self, value: Value, most: float) -> Value:
        if self.opset < _MIN_BROADCASTS:
            return self("Clip", value, max=most)
        return self("Min", value, most)

    def reshape(self, value: Value, *sizes: int) -> Value:
        return self("Reshape", value, constant(np.array(sizes, np.int64)))
