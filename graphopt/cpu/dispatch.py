"""Which target's code serves a kernel on each CPU, and by which instruction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphopt.cpu import products
from graphopt.cpu.bfloats import can_convert, in_bfloats
from graphopt.cpu.operands import Product
from graphopt.cpu.targets import Target, Work
from graphopt.fusion.decompose.primitives import volume
from graphopt.fusion.decompose.words import Word
from graphopt.fusion.kernel import Kernel
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.tensorizing import Instruction
from graphopt.ir import scalar as sc
from graphopt.ir.model import Device
from graphopt.ir.packing import Arithmetic
from graphopt.ir.scalar import Expr


class Upgrade(NamedTuple):
    """A product by an extension's own instruction: for all sizes, or else by these `launches`."""

    instruction: Instruction
    condition: Expr = sc.TRUE
    launches: Sequence[Schedule] = ()


def upgrades(kernel: Kernel, target: Target) -> dict[Nest, Upgrade]:
    """For the nests of the usual plan."""
    found, plan = {}, kernel.usual
    for nest in plan.nests if target.base and kernel.device is Device.CPU else ():
        if (product := Product.of(nest, plan.sizes)) is not None:
            options = (_upgrade(product, each, kernel, target) for each in target.instructions)
            if upgrade := next(filter(None, options), None):
                found[nest] = upgrade
    return found


def _upgrade(
    product: Product, instruction: Instruction, kernel: Kernel, target: Target
) -> Upgrade | None:
    if not instruction.is_choosy:
        return Upgrade(instruction) if instruction.word is product.term.word else None
    if (condition := volume(product.tall) >= instruction.least_rows) is sc.FALSE:
        return None
    launches = []
    if instruction.word is Word.BFLOATS and can_convert(product):
        is_split = kernel.arithmetic is Arithmetic.SPLIT and instruction.outruns_floats
        if is_split or kernel.arithmetic is Arithmetic.BFLOAT16:
            conversion, product = in_bfloats(product, is_split)
            launches.append(conversion)
    if instruction.word is not product.term.word or not products.suits(product, instruction):
        return None
    return Upgrade(instruction, condition, [*launches, products.by(instruction, product, target)])


def owners(kernel: Kernel, target: Target) -> list[Target]:
    """The targets whose code may run for it: first its own, and then what that falls back on."""
    if target.leaves(kernel):
        return []
    return [each for each in target.lineage if each.base is None or upgrades(kernel, each)]


def served_by(kernel: Kernel, among: Sequence[Target]) -> list[Target | None]:
    """For each target, the one whose code it starts with, if any.

    A GPU's kernel runs on the CPU only in a session that did not say that it is on the CPU, so
    one target's code serves for all.
    """
    if kernel.device is not Device.GPU:
        return [next(iter(owners(kernel, target)), None) for target in among]
    able = [each for each in among if each.instructions and Work.ATTENTION in each.work]
    return [able[0].lineage[-1] if target in able else None for target in among]


def compiled_for(kernel: Kernel, among: Sequence[Target]) -> list[Target]:
    """Each after those that it falls back on."""
    first = dict.fromkeys(filter(None, served_by(kernel, among)))
    return list(dict.fromkeys(each for target in first for each in owners(kernel, target)[::-1]))
