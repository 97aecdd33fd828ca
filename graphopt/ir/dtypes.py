"""Element types. Their codes are ONNX's, which onnxruntime's C API shares."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx

Kind = Literal["bool", "signed", "unsigned", "float", "index", "other"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    code: int
    kind: Kind
    bits: int

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_plain(self) -> bool:
        """Whether graphopt computes with this type, rather than only carrying it."""
        return self.kind != "other"

    @property
    def is_niche(self) -> bool:
        """Whether few operators take this type, such as float8 or int4, even to move it."""
        return not self.is_plain and self.bits > 0

    @property
    def size(self) -> int:
        return -(-self.bits // 8)

    def bytes_of(self, count: int) -> int:
        """Elements of under a byte are packed."""
        return -(-count * self.bits // 8)

    @property
    def limits(self) -> tuple[int, int]:
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    @property
    def largest(self) -> float:
        """The largest finite number of a float type."""
        exponent_bits = {FLOAT16: 5, BFLOAT16: 8, FLOAT32: 8, FLOAT64: 11}[self]
        fraction_bits = self.bits - 1 - exponent_bits
        return math.ldexp(2 - 2.0**-fraction_bits, (1 << exponent_bits - 1) - 1)

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(self.code))

    @property
    def computed_as(self) -> DType:
        """The type of the arithmetic inside a kernel."""
        return FLOAT32 if self.is_float and self.bits == 16 else self


_BY_CODE: dict[int, DType] = {}


def _define(name: str, code: int, kind: Kind, bits: int) -> DType:
    return _BY_CODE.setdefault(code, DType(name, code, kind, bits))


INDEX = DType("index", -1, "index", 64)  # sizes and positions: integers that never overflow
UNKNOWN = _define("?", 0, "other", 0)
FLOAT32 = _define("float32", 1, "float", 32)
UINT8 = _define("uint8", 2, "unsigned", 8)
INT8 = _define("int8", 3, "signed", 8)
UINT16 = _define("uint16", 4, "unsigned", 16)
INT16 = _define("int16", 5, "signed", 16)
INT32 = _define("int32", 6, "signed", 32)
INT64 = _define("int64", 7, "signed", 64)
STRING = _define("string", 8, "other", 0)
BOOL = _define("bool", 9, "bool", 8)
FLOAT16 = _define("float16", 10, "float", 16)
FLOAT64 = _define("float64", 11, "float", 64)
UINT32 = _define("uint32", 12, "unsigned", 32)
UINT64 = _define("uint64", 13, "unsigned", 64)
BFLOAT16 = _define("bfloat16", 16, "float", 16)


def from_code(code: int) -> DType:
    if code in _BY_CODE:
        return _BY_CODE[code]
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    name = names.get(code, f"type{code}")
    width = re.search(r"(?:int|float|complex)(\d+)", name)
    return _define(name, code, "other", int(width[1]) if width else 0)


def from_numpy(dtype: np.dtype[Any]) -> DType:
    return from_code(onnx.helper.np_dtype_to_tensor_dtype(dtype))
