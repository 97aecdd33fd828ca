"""The instruction sets that a library holds code for. Each has a header, support/target_NAME.h."""

from __future__ import annotations

import platform
from dataclasses import dataclass

LANES = 16  # of a vector, whatever its registers, so that all targets sum in the same order


@dataclass(frozen=True)
class Target:
    """The caches are the smallest that a core with this instruction set is likely to have."""

    name: str
    flags: tuple[str, ...]  # for the compiler
    runs_here: str  # a test in C++
    register_lanes: int  # of float32
    registers: int
    first_cache_bytes: int = 32 << 10
    second_cache_bytes: int = 512 << 10

    @property
    def vectors(self) -> int:
        """How many the registers hold."""
        return self.registers * self.register_lanes // LANES

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        return (
            *self.flags,
            f"-DGRAPHOPT_ISA={self.name}",
            f"-DGRAPHOPT_TARGET=<target_{self.name}.h>",
        )


def _x86(name: str, features: str, **machine: int) -> Target:
    flags = tuple(f"-m{feature}" for feature in features.split())
    tests = " && ".join(f"x86::has_{feature}()" for feature in features.split())
    return Target(name, flags, tests or "true", **machine)


_AVX2 = "avx2 fma f16c"
_BY_MACHINE = {
    "x86_64": (
        _x86("baseline", "", register_lanes=4, registers=16),
        _x86("avx2", _AVX2, register_lanes=8, registers=16),
        _x86(
            "avx512",
            f"{_AVX2} avx512f avx512vl avx512bw avx512dq",
            register_lanes=16,
            registers=32,
            second_cache_bytes=1 << 20,
        ),
    )
}
_PORTABLE = Target("baseline", (), "true", register_lanes=4, registers=16)


def targets() -> tuple[Target, ...]:
    """Every one that the library may be served on, whatever this machine has. The best is last."""
    return _BY_MACHINE.get(platform.machine(), (_PORTABLE,))
