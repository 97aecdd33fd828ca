"""Indices near and past 32 bits, which no test tensor is large enough to reach."""

import ctypes
import random

from graphopt.cpu.targets import targets
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.library.sources import cuda_sources
from graphopt.library.toolchain import Compiler
from graphopt.partition.partitioner import Partitioner
from graphopt.partition.shared import SharedPolicy
from tests.helpers import parse

DIVIDE = """
#include "call.h"
#include "simd.h"
using namespace graphopt;
extern "C" __attribute__((visibility("default"))) int64 divide(int bits, int64 n, int64 d) {
  return bits == 32 ? quotient<int32>(n, divisor<int32>(d)) : quotient<int64>(n, divisor<int64>(d));
}
"""


def test_division_by_multiplication_is_exact(tmp_path):
    (tmp_path / "divide.cc").write_text(DIVIDE)
    Compiler.find().compile(
        tmp_path / "divide.cc", tmp_path / "divide.o", targets()[0].compiler_flags
    )
    Compiler.find().link([tmp_path / "divide.o"], tmp_path / "divide.so")
    divide = ctypes.CDLL(tmp_path / "divide.so").divide
    divide.restype, divide.argtypes = ctypes.c_int64, [ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    draw = random.Random(0)
    for bits in (32, 64):
        top = 2 ** (bits - 1) - 1
        near_powers = [2**k + step for k in range(1, bits - 1) for step in (-1, 0, 1)]
        for d in (*near_powers, top, *(draw.randint(1, top >> k) for k in range(bits - 1))):
            for n in (0, d - 1, d, top, top - top % d, top - top % d - 1, draw.randint(0, top)):
                assert divide(bits, n, d) == n // d, (bits, n, d)


def index_types(shape):
    model = parse(f"(float[{shape}] x) => (float[{shape}] y) {{ a = Abs(x) y = Exp(a) }}")
    partitioner = Partitioner()
    partitioner.run(import_model(Source(model)).graph, SharedPolicy())
    device, launcher = cuda_sources(*partitioner.kernels.values())
    return [bits for bits in (32, 64) if f"using Index = int{bits};" in device], launcher


def test_a_launcher_keeps_large_tensors_from_32_bit_kernels():
    types, launcher = index_types("N,1024")
    assert types == [32, 64]
    assert f"call.aligned() && (d0 < {2**20})" in launcher
    assert index_types(f"{2**22},1024")[0] == [64]
