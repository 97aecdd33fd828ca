"""Launchers: host code that checks the real sizes, makes the outputs and picks the schedules."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from graphopt.cpu import attention, products
from graphopt.cpu import emitter as cpu_emitter
from graphopt.cpu import schedules as cpu_schedules
from graphopt.cpu.dispatch import owners, upgrades
from graphopt.cpu.operands import Product
from graphopt.cpu.targets import Target
from graphopt.fusion.cost import work_of
from graphopt.fusion.decompose.attending import is_attention
from graphopt.fusion.decompose.primitives import Buffer, extent
from graphopt.fusion.emit.printer import Printed
from graphopt.fusion.emit.scopes import indented
from graphopt.fusion.emit.syntax import c_type, on_host, tight
from graphopt.fusion.kernel import Kernel, Plan
from graphopt.fusion.loops.precision import contraction, quick_operations
from graphopt.fusion.schedule.choice import Choice
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.tensorizing import Instruction
from graphopt.gpu import emitter as gpu_emitter
from graphopt.gpu.attention import Fork, Matrices, RuntimeProduct
from graphopt.gpu.choices import choose_all
from graphopt.ir import scalar as sc
from graphopt.ir.model import Device, flattened
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr

# Half of what 32 bits hold, since a padded thread's offsets overshoot its tensor.
NARROW_INDEX_LIMIT = 1 << 30
_GRAIN_STEPS = 8
Decision: TypeAlias = Choice | Fork | RuntimeProduct


def _require(condition: str, complaint: str) -> str:
    return f'if (!call.require({condition}, "{complaint}")) return;'


def _preamble(kernel: Kernel, binds: bool) -> Iterator[str]:
    """Read the inputs, refuse sizes that cannot be right, and make the outputs.

    If it `binds` caches in place, it first finds out whether this call's are so.
    """
    seen: set[Expr] = set()

    def bound(sizes: Iterable[Expr], source: str, complaint: str) -> Iterator[str]:
        checks = []
        for axis, size in enumerate(sizes):
            if size.is_const or size in seen:
                checks.append(f"{source}[{axis}] == {on_host(size)}")
            else:
                seen.add(size)
                yield f"const int64 {size.name} = {source}[{axis}];"
        yield _require(" && ".join(checks) or "true", complaint)

    for index, value in enumerate(kernel.body.inputs):
        shape = known(value.shape)
        yield f"const Input in{index} = call.input({index}, {len(shape)});"
        yield from bound(shape, f"in{index}.dims", f"input {index} is not {value.type}")
        if value.type.values is not None:
            sizes = f"static_cast<const {c_type(value.dtype)}*>(in{index}.data)"
            yield from bound(value.type.values, sizes, f"input {index} has unexpected sizes")
    if kernel.precondition is not None:
        yield "const int64 nothing[] = {0};"
        yield f"if (!{tight(on_host(kernel.applies))}) return void(call.output(0, nothing, 1));"
    for condition, complaint in kernel.general.program.requirements.items():
        yield _require(on_host(condition), complaint)
    yield f"Memory results[{len(kernel.body.outputs)}];"
    for index, value in enumerate(kernel.body.outputs):
        type, shape = c_type(value.dtype), known(value.shape)
        yield f"const int64 shape{index}[] = {{{', '.join(map(on_host, shape)) or '1'}}};"
        yield f"results[{index}] = call.output({index}, shape{index}, {len(shape)});"
        yield f"{type}* const y{index} = static_cast<{type}*>(results[{index}].data);"
    if binds:
        yield f"const bool in_place = {_bound_in_place(kernel)};"
    for index, value in enumerate(kernel.body.inputs):
        if value.type.values is None:
            type = f"const {c_type(value.dtype)}*"
            data = f"call.apart(in{index}, results, {len(kernel.body.outputs)})"
            data = f"in_place ? nullptr : {data}" if binds and index in kernel.bindable else data
            yield f"{type} const x{index} = static_cast<{type}>({data});"
    for source, words in kernel.general.program.words.items():
        yield f"const auto {words.symbol.name} = reinterpret_cast<const int32*>({source.name});"


def _bound_in_place(kernel: Kernel) -> str:
    same = (
        f"in{i}.data == y{o} && in{i}.bytes == results[{o}].bytes"
        for i, o in kernel.bindable.items()
    )
    return " && ".join([*same, tight(on_host(kernel.usual.condition))])


def _scratch(buffer: Buffer) -> str:
    type, size = c_type(buffer.symbol.dtype), on_host(buffer.size * buffer.symbol.dtype.size)
    return f"{type}* const {buffer.symbol.name} = static_cast<{type}*>(call.scratch({size}));"


def trial_of(instruction: Instruction) -> str:
    """The test that an instruction agrees with its model."""
    word, block = instruction.word.model, instruction.block
    if block is None:
        return f"is_sound<{word}, as_block<{word}, {instruction.name}>, 1, 1>()"
    return f"is_sound<{word}, {instruction.name}, {block.rows}, {block.vectors}>()"


def _matrices(stack: Matrices) -> str:
    return f"{{{', '.join([stack.buffer.name, *map(on_host, stack.shape)])}}}"


def _branches(cases: Sequence[tuple[str, list[str]]]) -> list[str]:
    """The first case whose condition holds. The last has none."""
    lines: list[str] = []
    for position, (condition, body) in enumerate(cases):
        test = f"if ({condition}) " if position < len(cases) - 1 else ""
        lines += [f"{'} else ' if position else ''}{test}{{", *indented(body)]
    return [*lines, "}"]


class Launcher(abc.ABC):
    """`lines` is the launcher's body, and `functions` are the kernels that it may start."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.quick = kernel, quick_operations(kernel.general.program)
        self.functions: list[Printed] = []
        self.schedules: dict[str, Schedule] = {}  # by function
        self.binds = kernel.device is Device.CPU and bool(kernel.bindable)
        self.lines = [*_preamble(kernel, self.binds), *_branches(self.cases())]

    def cases(self) -> list[tuple[str, list[str]]]:
        """The plans, each with its condition."""
        cases = []
        if (condition := self.usual_condition()) is not None:
            cases.append((condition, self._plan(self.kernel.usual, usual=True)))
        if condition != "true":
            cases.append(("", self._plan(self.kernel.general, usual=False)))
        return cases

    @abc.abstractmethod
    def usual_condition(self) -> str | None:
        """When the usual plan applies, if they ever can."""

    @abc.abstractmethod
    def choices(self, plan: Plan, usual: bool) -> Iterable[Decision]: ...

    @abc.abstractmethod
    def start(self, name: str, schedule: Schedule, plan: Plan, usual: bool) -> list[str]:
        """Add the schedule's function, and return the lines that start it."""

    def _plan(self, plan: Plan, usual: bool) -> list[str]:
        stored = dict.fromkeys(stage.target for nest in plan.nests for stage in nest.stores)
        lines = [_scratch(buffer) for buffer in stored if buffer.symbol not in plan.program.outputs]
        existing = {buffer.symbol for buffer in stored} | plan.program.outputs
        for choice in self.choices(plan, usual):
            lines += self.decided(choice, plan, usual, existing)
        return lines

    def decided(self, choice: Decision, plan: Plan, usual: bool, existing: set[Expr]) -> list[str]:
        """The lines that take one of its ways. Buffers other than the `existing` are their own."""
        assert isinstance(choice, Choice)
        cases = ((on_host(c), self._steps(s, plan, usual, existing)) for c, s in choice.options)
        return _branches(list(cases))

    def _steps(
        self, schedules: Sequence[Schedule], plan: Plan, usual: bool, existing: set[Expr]
    ) -> list[str]:
        lines: list[str] = []
        for schedule in schedules:
            label = schedule.name.replace(" ", "_").replace("-", "_")
            name = f"{label}_{len(self.functions)}_{self.kernel.key}"
            starting, self.schedules[name] = self.start(name, schedule, plan, usual), schedule
            written = self.functions[-1].function.writes
            lines += [*(_scratch(b) for b in written if b.symbol not in existing), *starting]
        return lines


class CpuLauncher(Launcher):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.target, self._upgrades = target, upgrades(kernel, target)
        super().__init__(kernel)

    @property
    def fallback(self) -> Target | None:
        return owners(self.kernel, self.target)[1] if self._upgrades else None

    @property
    def _falling_back(self) -> str:
        return f"return {known(self.fallback).name}::{self.kernel.name}(call);"

    def cases(self) -> list[tuple[str, list[str]]]:
        """An extension has code for the usual plan alone, at the sizes that suit it."""
        kernel = self.kernel
        if kernel.precondition is not None:  # its work is slight, so one schedule each will do
            return [("", self._plan(kernel.usual, usual=False))]
        if kernel.device is Device.GPU:  # it seldom runs here
            return [("", self._plan(kernel.general, usual=False))]
        if not self._upgrades:
            in_place = [("in_place", self._plan(kernel.in_place, usual=True))] if self.binds else []
            return [*in_place, *super().cases()]
        suits = sc.and_(kernel.usual.condition, *(u.condition for u in self._upgrades.values()))
        trials = dict.fromkeys(trial_of(each.instruction) for each in self._upgrades.values())
        condition = " && ".join([tight(on_host(suits)), *trials])
        return [(condition, self._plan(kernel.usual, usual=True)), ("", [self._falling_back])]

    def usual_condition(self) -> str:
        return on_host(self.kernel.usual.condition)

    def choices(self, plan: Plan, usual: bool) -> Iterable[Choice]:
        for nest in plan.nests:
            product = Product.of(nest, plan.program.sizes)
            if (upgrade := self._upgrades.get(nest)) and upgrade.launches:
                yield Choice(options=[(sc.TRUE, upgrade.launches)])
            elif any(map(is_attention, nest.stages)):
                yield attention.choose(nest, self.target, usual)
            elif product is not None and self.target.instruction_for(product.term.word):
                yield products.choose(product, self.target, usual)
            else:
                yield cpu_schedules.choose(nest, usual, self.kernel.tuning.on("cpu"))

    def start(self, name: str, schedule: Schedule, plan: Plan, usual: bool) -> list[str]:
        printed = cpu_emitter.emit(
            name, schedule, self.quick, peel=usual or self.kernel.has_products
        )
        self.functions.append(printed)
        tasks = printed.host(extent(printed.function.task))
        # The runtime cuts the work into pieces of one size, so less work means a coarser grain.
        total = work_of(schedule.nest) * _GRAIN_STEPS
        work = on_host(total // self.kernel.tuning.on("cpu").scaled(_GRAIN_STEPS))
        arguments = [f"const auto a{i} = {code};" for i, code in enumerate(printed.arguments)]
        names = "".join(f", a{i}" for i in range(len(arguments)))
        before, after = (
            ("if (!call.attempt", f") {self._falling_back}")
            if schedule.may_give_up
            else ("call.run", ";")
        )
        run = [
            f"{before}({tasks}, {work}, [&](int64 begin, int64 end, Fault& fault) {{",
            f"  {name}(begin, end, fault{names});",
            f"}}){after}",
        ]
        return ["{", *indented([*printed.host.declarations, *arguments, *run]), "}"]


class CudaLauncher(Launcher):
    def usual_condition(self) -> str | None:
        plan = self.kernel.usual
        # A tensor that never reaches memory counts too: a view of it computes its offsets.
        values = (value for node in flattened(self.kernel.body).nodes for value in node.outputs)
        volumes = [sc.product(value.shape) for value in values if value.shape is not None]
        volumes += [stage.target.size for stage in plan.program.stages]  # attention's scores
        sizes = (sc.substitute(volume, plan.assumed) for volume in volumes)
        condition = sc.and_(plan.condition, *(size < NARROW_INDEX_LIMIT for size in sizes))
        return None if condition is sc.FALSE else f"call.aligned() && {tight(on_host(condition))}"

    def choices(self, plan: Plan, usual: bool) -> Iterable[Choice | Fork]:
        nests = [nest.rewritten(contraction(self.quick)) for nest in plan.nests]
        tuning, factor_type = self.kernel.tuning.on("cuda"), self.kernel.factor_type
        return choose_all(nests, plan.program.outputs, usual, tuning, factor_type)

    def decided(self, choice: Decision, plan: Plan, usual: bool, existing: set[Expr]) -> list[str]:
        if isinstance(choice, RuntimeProduct):
            left, right, result = map(_matrices, (choice.left, choice.right, choice.result))
            return [f"call.multiply({left}, {right}, {int(choice.is_transposed)}, {result});"]
        if isinstance(choice, Choice):
            return super().decided(choice, plan, usual, existing)
        cases = []
        if choice.condition is not sc.FALSE:
            cases = [
                (on_host(choice.condition), self.decided(choice.direct, plan, usual, existing))
            ]
        if choice.condition is not sc.TRUE:
            held = existing | {buffer.symbol for buffer in choice.scratch}
            steps = (
                line for each in choice.steps for line in self.decided(each, plan, usual, held)
            )
            cases.append(("", [*map(_scratch, choice.scratch), *steps]))
        return _branches(cases)

    def start(self, name: str, schedule: Schedule, plan: Plan, usual: bool) -> list[str]:
        printed = gpu_emitter.emit(name, schedule, plan.program.inputs, usual, self.quick)
        function = printed.function
        shape = map(extent, (function.task, function.peer, *function.threads))
        sizes = (*shape, gpu_emitter.shared_starts(function)[-1])
        geometry = ", ".join(map(printed.host, sizes))
        launch = [
            f"call.launch({len(self.functions)}, {{{geometry}}},  // {name}",
            f"    {', '.join(printed.arguments)});",
        ]
        self.functions.append(printed)
        return ["{", *indented([*printed.host.declarations, *launch]), "}"]
