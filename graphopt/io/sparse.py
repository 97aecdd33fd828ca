"""Sparse constants."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx

from graphopt.errors import InputError
from graphopt.io.reading import Source, checked_shape
from graphopt.io.validity import as_text
from graphopt.ir import dtypes
from graphopt.ir.tensor import Tensor

MAX_DENSE_BYTES = 128 << 20
_GROWTH_BYTES = 1 << 12


@dataclass(frozen=True)
class Sparse:
    name: str
    shape: tuple[int, ...]
    values: Tensor
    indices: Tensor  # a row-major position for each value, or a row of coordinates

    @staticmethod
    def read(proto: onnx.SparseTensorProto, source: Source) -> Sparse:
        name, shape = as_text(proto.values.name), checked_shape(proto.values.name, proto.dims)
        values, indices = source.tensor(proto.values), source.tensor(proto.indices)
        forms = ((values.size,), (values.size, len(shape)))
        if len(values.shape) != 1 or indices.shape not in forms or not indices.dtype.is_integer:
            raise InputError(f"the sparse tensor {name!r} does not have an index for each value")
        places, ends = indices.array(), shape if len(indices.shape) == 2 else math.prod(shape)
        if ((places < 0) | (places >= np.array(ends))).any():
            raise InputError(f"the sparse tensor {name!r} has an index outside {list(shape)}")
        return Sparse(name, shape, values, indices)

    @property
    def dense_bytes(self) -> int:
        return math.prod(self.shape) * (self.values.dtype.size or 8)

    @property
    def saves_space(self) -> bool:
        return self.dense_bytes > self.values.nbytes + self.indices.nbytes + _GROWTH_BYTES

    def dense(self) -> Tensor:
        """onnxruntime makes the same tensor when it loads the model."""
        if self.saves_space and self.dense_bytes > MAX_DENSE_BYTES:
            raise InputError(
                f"the sparse tensor {self.name!r} must be made dense, "
                f"and would then pass {MAX_DENSE_BYTES >> 20} MiB"
            )
        values, indices = self.values.array(), self.indices.array()
        dense = np.full(self.shape, "" if self.values.dtype is dtypes.STRING else 0, values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return Tensor.of(dense)

    def attribute(self) -> onnx.AttributeProto:
        """For a Constant node. It holds its data itself, wherever that was."""
        parts = self.values.to_proto(self.name), self.indices.to_proto()
        return onnx.helper.make_attribute(
            "sparse_value", onnx.helper.make_sparse_tensor(*parts, self.shape)
        )
