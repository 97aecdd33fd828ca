"""The table of decompositions, and what each is handed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphopt.fusion.decompose.primitives import Formula, Program, Refusal
from graphopt.ir.infer.registry import Table
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import REDUCTIONS, known
from graphopt.ir.types import Shape

# The operands that say what shape a node has. They stay on the host.
SHAPE_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(
        [*REDUCTIONS, "Expand", "Reshape", "Split", "Squeeze", "Tile", "Unsqueeze"], (1,)
    ),
    "ConstantOfShape": (0,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


@dataclass(frozen=True)
class Site:
    """One node of a fusion."""

    node: Node
    program: Program
    tensor: Callable[[Value], Formula]

    def __getitem__(self, index: int) -> Formula:
        return self.tensor(self.node.operands[index])

    def optional(self, index: int) -> Formula | None:
        return self[index] if self.node.operand(index).present else None

    def refuse_outputs(self, *slots: int) -> None:
        if any(slot < self.node.output_count and slot not in self.node.omitted for slot in slots):
            raise Refusal(f"kernels do not give every result of {self.node.op.name}")

    @property
    def operands(self) -> list[Formula]:
        return [self.tensor(value) for value in self.node.operands]

    @property
    def shape(self) -> Shape:
        return known(self.node.out.shape)


DECOMPOSITIONS: Table[Callable[[Site], Formula | Sequence[Formula]]] = Table()
# Products, and what goes with them. No kernel that all devices share holds one.
CPU_DECOMPOSITIONS: Table[Callable[[Site], Formula | Sequence[Formula]]] = Table()
# In a kernel for the GPU alone, these come before either.
GPU_DECOMPOSITIONS: Table[Callable[[Site], Formula | Sequence[Formula]]] = Table()
