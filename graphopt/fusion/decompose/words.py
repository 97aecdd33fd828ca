"""What 32 bits of a product's operand hold. Every matrix instruction takes one of these.

The depth goes in groups, and each group in as many equal parts as a word has elements. A word has
the same place of each part, so that whole vectors of the parts make a vector of words.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from graphopt.ir.dtypes import FLOAT32, INT32, DType


class _Layout(NamedTuple):
    elements: int
    sums: DType
    product: str  # the scalar operation on two words, which support/words.h defines
    model: str  # its struct there


class Word(_Layout, enum.Enum):
    FLOAT = (1, FLOAT32, "mul", "FloatWord")
    PAIR = (2, INT32, "pair_product", "PairWord")  # of 16-bit integers
    # Signed bytes on the left. Those on the right are below 128, so any instruction may take them
    # as signed or not, and two products never saturate 16 bits.
    QUAD = (4, INT32, "quad_product", "QuadWord")
    BFLOATS = (2, FLOAT32, "bfloat_product", "BFloatWord")
