"""The scalar functions that kernels may call, with their operands' kinds and their speed on a CPU.

Each is defined in the support headers under the same name.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphopt.ir.dtypes import BOOL, FLOAT32, INDEX, INT32, INT64, UINT64, DType


class Speed(enum.Enum):
    FREE = enum.auto()  # memory traffic, which is counted apart
    CHEAP = enum.auto()  # an instruction for a whole vector of floats
    SLOW = enum.auto()  # a slow instruction, which every float type has
    VECTOR = enum.auto()  # some dozens for a vector of float32; the maths library for float64
    LIBRARY = enum.auto()  # a call of the maths library for each lane


_KINDS: dict[str, Callable[[DType], bool]] = {
    "any": lambda _: True,
    "bool": lambda dtype: dtype is BOOL,
    "float": lambda dtype: dtype.is_float,
    "float32": lambda dtype: dtype is FLOAT32,
    "index": lambda dtype: dtype is INDEX,
    "int32": lambda dtype: dtype is INT32,
    "int64": lambda dtype: dtype is INT64,
    "integer": lambda dtype: dtype.is_integer,
    "number": lambda dtype: dtype is not BOOL,
    "uint64": lambda dtype: dtype is UINT64,
}


@dataclass(frozen=True)
class Signature:
    """An operand of the kind "same" has the type of the first, as has the result by default."""

    operands: Sequence[str]
    speed: Speed
    result: DType | None = None

    def accepts(self, types: Sequence[DType]) -> bool:
        pairs = zip(self.operands, types, strict=False)
        fits = (
            dtype is types[0] if kind == "same" else _KINDS[kind](dtype) for kind, dtype in pairs
        )
        return len(types) == len(self.operands) and all(fits)


def _alike(names: str, operands: str, speed: Speed) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), Signature(operands.split(), speed))


FUNCTIONS = {
    **_alike("load", "any index bool", Speed.FREE),
    **_alike("read load_from_peer", "any index index", Speed.FREE),
    **_alike("shuffle", "any index", Speed.FREE),
    # Over the lanes and the threads of a warp at which the second operand holds.
    **_alike("warp_sum", "float32 bool", Speed.FREE),
    **_alike("check", "bool bool", Speed.FREE),
    **_alike("span", "index index", Speed.FREE),
    **_alike("abs", "number", Speed.CHEAP),
    **_alike("bit_not", "integer", Speed.CHEAP),
    **_alike("bit_and bit_or bit_xor shift_left shift_right", "integer same", Speed.CHEAP),
    **_alike("multiply_add", "float32 same same", Speed.CHEAP),
    **_alike("ceil floor round sqrt", "float", Speed.SLOW),
    **_alike("cos erf exp expm1 log log1p sin tanh", "float", Speed.VECTOR),
    **_alike("quick_exp quick_reciprocal", "float32", Speed.VECTOR),
    **_alike("quick_cos quick_erf quick_sin quick_tanh", "float32", Speed.VECTOR),
    **_alike("quick_div", "float32 same", Speed.VECTOR),
    **_alike("acos acosh asin asinh atan atanh cosh sinh tan", "float", Speed.LIBRARY),
    **_alike("pow", "float same", Speed.LIBRARY),
    **_alike("integer_power", "integer int64", Speed.LIBRARY),
    **_alike("floored_mod truncated_mod", "number same", Speed.LIBRARY),
    # A word of a product's operand is an int32: see fusion/decompose/words.py. It is made by
    # rounding floats, or from the bits of another word: by a shift, a mask and a zero point.
    **dict.fromkeys(("pair_of", "bfloat_pair"), Signature(["float32"] * 2, Speed.CHEAP, INT32)),
    "quad_of": Signature(["float32"] * 4, Speed.CHEAP, INT32),
    **_alike("field_of", "int32 index same same", Speed.CHEAP),
    **_alike("bfloat_rest", "float32", Speed.CHEAP),  # what rounding to bfloat16 loses
    **_alike("pair_product quad_product", "int32 same", Speed.CHEAP),
    "bfloat_product": Signature(["int32"] * 2, Speed.CHEAP, FLOAT32),
    # The sum of its operand along the depth of a head, until attention's stage takes it in.
    **_alike("dot", "float32", Speed.FREE),
    # Its first operand, which is known to be zero where the second is false.
    **_alike("zero_unless", "float32 bool", Speed.FREE),
    # Its first operand, which nothing reads where the second is false.
    **_alike("unread_unless", "float32 bool", Speed.FREE),
    # Of the key, the run's number, the counter's mask, the operator's place and the element.
    "uniform": Signature("uint64 same same index index".split(), Speed.VECTOR, FLOAT32),
}
# With the operations that the builder knows by heart. All others are arithmetic on indices.
SPEEDS = {
    **{name: signature.speed for name, signature in FUNCTIONS.items()},
    **dict.fromkeys(("const", "symbol"), Speed.FREE),
    **dict.fromkeys("add and cast eq le lt max min mul neg not or sub where".split(), Speed.CHEAP),
    "div": Speed.SLOW,
}
