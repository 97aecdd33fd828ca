"""The instruction sets that a library holds code for. Each has a header, support/target_NAME.h."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphopt.fusion.decompose.attending import is_attention
from graphopt.fusion.kernel import Kernel
from graphopt.fusion.schedule.tensorizing import Instruction
from graphopt.ir.composites import RELAYOUT
from graphopt.ir.dtypes import FLOAT32, INT32, DType
from graphopt.ir.model import Device
from graphopt.ir.quantisation import BLOCKWISE, DEQUANTISE
from graphopt.platforms import Platform, host

LANES = 16  # of a vector, whatever its registers, so that all targets sum in the same order


class Work(enum.Flag):
    """What a target may leave to onnxruntime, by having no code for the function that holds it."""

    NONE = 0
    ATTENTION = enum.auto()
    IMAGES = enum.auto()
    BLOCKS = enum.auto()  # products by weights that are quantised in blocks
    INTEGERS = enum.auto()  # products of two matrices of bytes


def _work_in(kernel: Kernel) -> Work:
    kinds = {node.kind for node in kernel.body.nodes}
    found = {
        Work.ATTENTION: kernel.is_paired or any(map(is_attention, kernel.usual.program.stages)),
        Work.IMAGES: RELAYOUT in kinds,
        Work.BLOCKS: BLOCKWISE in kinds,
        Work.INTEGERS: not kinds.isdisjoint(("MatMulInteger", DEQUANTISE)),
    }
    return Work(sum(work.value for work, is_there in found.items() if is_there))


@dataclass(frozen=True)
class Target:
    """`runs_here` and `outruns_runtime` are tests in C++. The second fails on a CPU that has wider
    registers, which onnxruntime's products would use.

    A target with a `base` has code of its own only where it has a better matrix instruction.
    """

    name: str
    register_lanes: int  # of float32
    registers: int
    flags: tuple[str, ...] = ()
    runs_here: str = "true"
    outruns_runtime: str = "true"
    matrix_instructions: tuple[Instruction, ...] = ()
    work: Work = ~Work.NONE
    base: Target | None = None

    def code_for(self, kernel: Kernel) -> Target | None:
        """The target whose code serves this one, if the kernel is not left to onnxruntime."""
        if (
            work := _work_in(kernel) if kernel.device is Device.CPU else Work.NONE
        ) not in self.work:
            return None
        if self.base is None:
            return self
        is_better = self.instruction_for(INT32) != self.base.instruction_for(INT32)
        return self if is_better and Work.BLOCKS in work else self.base

    def instruction_for(self, operands: DType) -> Instruction | None:
        return next((each for each in self.matrix_instructions if each.operands is operands), None)

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        header = f"-DGRAPHOPT_TARGET=<target_{(self.base or self).name}.h>"
        return (*self.flags, f"-DGRAPHOPT_ISA={self.name}", f"-DGRAPHOPT_FOR_{self.name}", header)


def _flags(features: str) -> tuple[str, ...]:
    return tuple(f"-m{feature}" for feature in features.split())


def _has(features: str) -> str:
    return " && ".join(f"x86::has_{feature}()" for feature in features.split())


_AVX2_FEATURES = "avx2 fma f16c"
_AVX512_FEATURES = f"{_AVX2_FEATURES} avx512f avx512vl avx512bw avx512dq"
_FUSED = Instruction("mma_floats", FLOAT32, spare_registers=1)
_PAIRS = Instruction("mma_pairs", INT32, spare_registers=2)
_BASELINE = Target(
    "baseline",
    register_lanes=4,
    registers=16,
    outruns_runtime=f"!{_has('avx')}",
    matrix_instructions=(Instruction("mma_floats", FLOAT32, spare_registers=2),),
    work=Work.NONE,  # such CPUs are rare, and their code is the slowest to compile
)
AVX2 = Target(
    "avx2",
    register_lanes=8,
    registers=16,
    flags=_flags(_AVX2_FEATURES),
    runs_here=_has(_AVX2_FEATURES),
    outruns_runtime=f"!{_has('avx512f')}",
    matrix_instructions=(_FUSED, _PAIRS),
)
AVX512 = Target(
    "avx512",
    register_lanes=16,
    registers=32,
    flags=_flags(_AVX512_FEATURES),
    runs_here=_has(_AVX512_FEATURES),
    matrix_instructions=(_FUSED, _PAIRS),
)
# With these, onnxruntime multiplies four bytes in the time that a kernel takes for two.
_BUT_INTEGERS = ~Work.INTEGERS
_X86 = (
    _BASELINE,
    AVX2,
    replace(
        AVX2,
        name="avx2vnni",
        runs_here=_has(f"{_AVX2_FEATURES} avxvnni"),
        work=_BUT_INTEGERS,
        base=AVX2,
    ),
    AVX512,
    replace(
        AVX512,
        name="avx512vnni",
        flags=_flags(f"{_AVX512_FEATURES} avx512vnni"),
        runs_here=_has(f"{_AVX512_FEATURES} avx512vnni"),
        matrix_instructions=(_FUSED, replace(_PAIRS, spare_registers=1)),
        work=_BUT_INTEGERS,
        base=AVX512,
    ),
)
_ARM = (
    Target(
        "neon",
        register_lanes=4,
        registers=32,
        outruns_runtime="!arm::has_sme()",
        matrix_instructions=(_FUSED, replace(_PAIRS, spare_registers=3)),
        work=_BUT_INTEGERS,
    ),
)
_PORTABLE = (Target("baseline", register_lanes=4, registers=16, outruns_runtime="false"),)


def served_by(kernel: Kernel, among: Sequence[Target]) -> list[Target | None]:
    """For each target, the one whose code it runs, if any.

    A GPU's kernel runs on the CPU only in a session that did not say that it is on the CPU, so
    one target's code serves for all.
    """
    if kernel.device is not Device.GPU:
        return [target.code_for(kernel) for target in among]
    able = [each for each in among if each.matrix_instructions and Work.ATTENTION in each.work]
    return [able[0] if target in able else None for target in among]


def compiled_for(kernel: Kernel, among: Sequence[Target]) -> list[Target]:
    return list(dict.fromkeys(filter(None, served_by(kernel, among))))


def targets(platform: Platform | None = None) -> tuple[Target, ...]:
    """Every one that the library may be served on, whatever this machine has. The best is last."""
    return {"x86_64": _X86, "aarch64": _ARM}.get((platform or host()).machine, _PORTABLE)
