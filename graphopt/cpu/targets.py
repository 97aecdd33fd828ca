"""The instruction sets that a library holds code for. Each has a header, support/target_NAME.h."""

from __future__ import annotations

from dataclasses import dataclass

from graphopt.fusion.schedule.tensorizing import Instruction
from graphopt.ir.dtypes import FLOAT32
from graphopt.platforms import Platform, host

LANES = 16  # of a vector, whatever its registers, so that all targets sum in the same order


@dataclass(frozen=True)
class Target:
    """The caches are the smallest that a core with this instruction set is likely to have.

    `runs_here` and `outruns_runtime` are tests in C++. The second fails on a CPU that has wider
    registers, which onnxruntime's products would use.
    """

    name: str
    register_lanes: int  # of float32
    registers: int
    flags: tuple[str, ...] = ()
    runs_here: str = "true"
    outruns_runtime: str = "true"
    matrix_instructions: tuple[Instruction, ...] = ()
    first_cache_bytes: int = 32 << 10
    second_cache_bytes: int = 256 << 10

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        header = f"-DGRAPHOPT_TARGET=<target_{self.name}.h>"
        return (*self.flags, f"-DGRAPHOPT_ISA={self.name}", header)


def _flags(features: str) -> tuple[str, ...]:
    return tuple(f"-m{feature}" for feature in features.split())


def _has(features: str) -> str:
    return " && ".join(f"x86::has_{feature}()" for feature in features.split())


_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512vl avx512bw avx512dq"
_FUSED = Instruction("mma_floats", FLOAT32, spare_registers=1)
_X86 = (
    Target(
        "baseline",
        register_lanes=4,
        registers=16,
        outruns_runtime=f"!{_has('avx')}",
        matrix_instructions=(Instruction("mma_floats", FLOAT32, spare_registers=2),),
    ),
    Target(
        "avx2",
        register_lanes=8,
        registers=16,
        flags=_flags(_AVX2),
        runs_here=_has(_AVX2),
        outruns_runtime=f"!{_has('avx512f')}",
        matrix_instructions=(_FUSED,),
    ),
    Target(
        "avx512",
        register_lanes=16,
        registers=32,
        flags=_flags(_AVX512),
        runs_here=_has(_AVX512),
        matrix_instructions=(_FUSED,),
        second_cache_bytes=1 << 20,
    ),
)
_ARM = (
    Target(
        "neon",
        register_lanes=4,
        registers=32,
        outruns_runtime="!arm::has_sme()",
        matrix_instructions=(_FUSED,),
    ),
)
_PORTABLE = (Target("baseline", register_lanes=4, registers=16, outruns_runtime="false"),)


def targets(platform: Platform | None = None) -> tuple[Target, ...]:
    """Every one that the library may be served on, whatever this machine has. The best is last."""
    return {"x86_64": _X86, "aarch64": _ARM}.get((platform or host()).machine, _PORTABLE)
