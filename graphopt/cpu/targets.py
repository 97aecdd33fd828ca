"""The instruction sets that a library holds code for. Each has a header, support/target_NAME.h."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from graphopt.cpu import instructions as isa
from graphopt.fusion.decompose.attending import is_attention
from graphopt.fusion.decompose.words import Word
from graphopt.fusion.kernel import Kernel
from graphopt.fusion.schedule.tensorizing import Instruction
from graphopt.ir.composites import RELAYOUT, UNPACK
from graphopt.ir.model import Device
from graphopt.ir.quantisation import BLOCKWISE, DEQUANTISE
from graphopt.platforms import Platform, host

LANES = 16  # of a vector, whatever its registers, so that all targets sum in the same order


class Work(enum.Flag):
    """What a target may leave to onnxruntime, by having no code for the function that holds it."""

    NONE = 0
    FLOATS = enum.auto()  # products of those, and whatever else reads their packed weights
    ATTENTION = enum.auto()
    IMAGES = enum.auto()
    BLOCKS = enum.auto()  # products by weights that are quantised in blocks
    INTEGERS = enum.auto()  # products of two matrices of bytes


_PAIRED = Work.FLOATS | Work.ATTENTION | Work.BLOCKS


def can_be_paired(kernel: Kernel) -> bool:
    return _work_in(kernel) in _PAIRED


def _work_in(kernel: Kernel) -> Work:
    if kernel.is_paired:
        return _PAIRED
    kinds = {node.kind for node in kernel.body.nodes}
    found = {
        Work.ATTENTION: any(map(is_attention, kernel.usual.program.stages)),
        Work.IMAGES: RELAYOUT in kinds,
        Work.BLOCKS: BLOCKWISE in kinds,
        Work.INTEGERS: not kinds.isdisjoint(("MatMulInteger", DEQUANTISE)),
    }
    work = Work(sum(work.value for work, is_there in found.items() if is_there))
    return work or (Work.FLOATS if kernel.has_products or UNPACK in kinds else Work.NONE)


@dataclass(frozen=True)
class Target:
    """It runs on a CPU with the `features`, each of which has a test in x86.h or arm.h.

    An extension of a `base` has code only for the kernels that its own `instructions` speed up.
    """

    name: str
    register_lanes: int  # of float32
    registers: int
    features: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    instructions: tuple[Instruction, ...] = ()
    work: Work = ~Work.NONE
    base: Target | None = None

    def extended(self, name: str, features: str, *instructions: Instruction) -> Target:
        """With bytes in one instruction, onnxruntime's exact products outrun those of pairs."""
        own = (*self.features, *features.split())
        work = self.work & ~Work.INTEGERS
        return replace(
            self, name=name, features=own, instructions=instructions, work=work, base=self
        )

    @property
    def lineage(self) -> list[Target]:
        return [self, *(self.base.lineage if self.base else ())]

    def instruction_for(self, word: Word) -> Instruction | None:
        """The best that works on registers, and so takes any product."""
        every = (each for target in self.lineage for each in target.instructions)
        return next((each for each in every if each.word is word and not each.is_choosy), None)

    def leaves(self, kernel: Kernel) -> bool:
        """Whether the kernel is left to onnxruntime."""
        return kernel.device is Device.CPU and _work_in(kernel) not in self.work

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        header = f"-DGRAPHOPT_TARGET=<target_{self.lineage[-1].name}.h>"
        return (*self.flags, f"-DGRAPHOPT_ISA={self.name}", f"-DGRAPHOPT_FOR_{self.name}", header)


def _x86(name: str, lanes: int, registers: int, features: str) -> Target:
    flags = tuple(f"-m{feature}" for feature in features.split())
    own = (isa.VFMADD, isa.VPMADDWD, isa.VPMADDUBSW)
    return Target(name, lanes, registers, tuple(features.split()), flags, own)


# Such CPUs are rare, and their code is the slowest to compile.
_BASELINE = Target("baseline", 4, 16, instructions=(isa.MULTIPLY_THEN_ADD,), work=Work.FLOATS)
_AVX = replace(_BASELINE.extended("avx", "avx"), work=Work.NONE)  # onnxruntime's products use it
AVX2 = _x86("avx2", 8, 16, "avx2 fma f16c")
AVX512 = _x86("avx512", 16, 32, "avx2 fma f16c avx512f avx512vl avx512bw avx512dq")
_AVX2_VNNI = AVX2.extended("avx2vnni", "avxvnni", isa.VPDPWSSD, isa.VPDPBUSD)
_VNNI = AVX512.extended("avx512vnni", "avx512vnni", isa.VPDPWSSD, isa.VPDPBUSD)
_BF16 = _VNNI.extended("avx512bf16", "avx512bf16", isa.VDPBF16PS)
_AMX = _BF16.extended("amx", "amxbf16 amxint8", isa.TDPBSSD, isa.TDPBF16PS)

_NEON = Target(
    "neon",
    register_lanes=4,
    registers=32,
    instructions=(isa.FMLA, isa.SMULL_PAIRS, isa.SMULL_QUADS),
    work=~Work.INTEGERS,
)
_DOTPROD = _NEON.extended("dotprod", "asimddp", isa.SDOT)
_MMLA = _DOTPROD.extended("mmla", "i8mm bf16", isa.SMMLA, isa.BFMMLA)
# onnxruntime multiplies floats by SME's matrices, in products and convolutions.
_SME = replace(_MMLA.extended("sme", "sme"), work=Work.ATTENTION | Work.BLOCKS)

_BY_MACHINE = {
    "x86_64": (_BASELINE, _AVX, AVX2, _AVX2_VNNI, AVX512, _VNNI, _BF16, _AMX),
    "aarch64": (_NEON, _DOTPROD, _MMLA, _SME),
}
_PORTABLE = (Target("baseline", register_lanes=4, registers=16),)


def targets(platform: Platform | None = None) -> tuple[Target, ...]:
    """Every one that the library may be served on, whatever this machine has. The best is last."""
    return _BY_MACHINE.get((platform or host()).machine, _PORTABLE)
