"""The matrix instructions. Each is one entry here, and a header support/mma_NAME.h."""

from graphopt.fusion.decompose.words import Word
from graphopt.fusion.schedule.tensorizing import Block, Instruction

MULTIPLY_THEN_ADD = Instruction("multiply_then_add", Word.FLOAT, spare_registers=2)

VFMADD = Instruction("vfmadd", Word.FLOAT)
VPMADDWD = Instruction("vpmaddwd", Word.PAIR, spare_registers=2)
VPMADDUBSW = Instruction("vpmaddubsw", Word.QUAD, spare_registers=3)
VPDPWSSD = Instruction("vpdpwssd", Word.PAIR)
VPDPBUSD = Instruction("vpdpbusd", Word.QUAD)
VDPBF16PS = Instruction("vdpbf16ps", Word.BFLOATS, least_rows=16)
TDPBSSD = Instruction("tdpbssd", Word.QUAD, block=Block(32, 2, steps=16), least_rows=16)
TDPBF16PS = Instruction(
    "tdpbf16ps", Word.BFLOATS, block=Block(32, 2, steps=16), least_rows=32, outruns_floats=True
)

FMLA = Instruction("fmla", Word.FLOAT)
SMULL_PAIRS = Instruction("smull_pairs", Word.PAIR, spare_registers=3)
SMULL_QUADS = Instruction("smull_quads", Word.QUAD, spare_registers=3)
SDOT = Instruction("sdot", Word.QUAD)
SMMLA = Instruction("smmla", Word.QUAD, block=Block(4, 1, steps=2), least_rows=4)
BFMMLA = Instruction("bfmmla", Word.BFLOATS, block=Block(4, 1, steps=2), least_rows=16)
