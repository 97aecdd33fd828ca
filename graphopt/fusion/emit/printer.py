"""The loop IR as a C++ function. An emitter overrides what its device does differently."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass

from graphopt.fusion.decompose.primitives import extent
from graphopt.fusion.emit.scopes import indented
from graphopt.fusion.emit.syntax import HostCode, c_type, tight
from graphopt.fusion.emit.values import ValuePrinter
from graphopt.fusion.loops import statements
from graphopt.fusion.loops.statements import Function, Statement
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import INDEX
from graphopt.ir.scalar import Expr


@dataclass(frozen=True)
class Printed:
    """A function's source, and the host's expression for each of its arguments."""

    name: str
    function: Function
    source: str
    arguments: Sequence[str]
    host: HostCode
    hosted: Sequence[tuple[Expr, bool]]  # the values after the tensors, and which are divisors


class Printer(ValuePrinter):
    unroll: str
    index_type: str

    def __init__(self, name: str, function: Function) -> None:
        roots = [
            e for line in statements.flatten(function.body) for e in statements.expressions(line)
        ]
        super().__init__(function.lane, roots)
        self.name, self.function = name, function

    @abc.abstractmethod
    def frame(self, parameters: list[str]) -> tuple[list[str], list[str]]:
        """The lines before the function's opening brace, and the first lines after it."""

    def body(self) -> None:
        self.block(self.function.body)

    def declaration(self, local: Expr, slots: int) -> str:
        return f"{self.vector_type(local)} {local.name}{f'[{slots}]' * (slots > 1)};"

    def printed(self) -> Printed:
        self.body()
        function = self.function
        pointers = [f"const {c_type(b.dtype)}* __restrict__ {b.name}" for b in function.reads]
        pointers += [
            f"{c_type(b.symbol.dtype)}* __restrict__ {b.symbol.name}" for b in function.writes
        ]
        arguments = [b.name for b in function.reads] + [b.symbol.name for b in function.writes]
        hosted = [f"{self._type_of(*key)} {name}" for key, name in self.hosted.items()]
        head, prologue = self.frame(pointers + hosted)
        notes = [f"// {line}" for line in (function.schedule, *function.description.splitlines())]
        lines = [*notes, *head, *indented(prologue + self.scopes.current.lines), "}"]
        host = HostCode()
        for value, divides in self.hosted:
            made_by = self._type_of(value, divides).replace("Divisor", "divisor")
            arguments.append(f"{made_by}({host(value)})")
        source = "\n".join(lines) + "\n"
        return Printed(self.name, function, source, arguments, host, list(self.hosted))

    def _type_of(self, value: Expr, divides: bool) -> str:
        if value.dtype is not INDEX:
            return c_type(value.dtype)
        return f"Divisor<{self.index_type}>" if divides else self.index_type

    def line(self, code: str) -> None:
        self.scopes.current.lines.append(code)

    def block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case statements.Loop():
                    self._loop(statement)
                case statements.When():
                    self._when(statement)
                case statements.Let(symbol, value):
                    self.line(f"const Index {symbol.name} = {self.scalar(value)};")
                    self.scopes.current.changing.add(symbol)
                case statements.Declare(local, slots):
                    self.line(self.declaration(local, slots))
                    self.arrays = self.arrays | {local} if slots > 1 else self.arrays - {local}
                    self.scopes.current.changing.add(local)
                case statements.Assign():
                    self._assign(statement)
                case statements.Store():
                    self._store(statement)
                case statements.Turn(source, target, shape, used):
                    sizes, counts = (", ".join(map(self.scalar, pair)) for pair in (shape, used))
                    self.line(f"turn<{sizes}>({source.name}, {target.name}, {counts});")
                    self.scopes.forget(target)
                case statements.Mma():
                    self._mma(statement)
                case statements.BlockMma():
                    self._block_mma(statement)
                case statements.Join(totals, slot, sums, count, is_first):
                    places = f"&{self.local(totals, slot)}, &{self.local(sums, sc.ZERO)}"
                    self.line(f"join<{count}>({places}, {self.scalar(is_first)});")
                    self.scopes.forget(totals)
                case statements.Prefetch(buffer, offset):
                    self.line(f"prefetch({buffer.name}, {self.scalar(offset)});")
                case statements.Barrier(cluster):
                    self.line("cluster_barrier();" if cluster else "__syncthreads();")
                case statements.Note(note):
                    self.line(f"// {note}")

    def _when(self, when: statements.When) -> None:
        """The condition may be what makes a load safe, so none is hoisted out of it."""
        header = "" if when.condition is sc.TRUE else f"if ({self.scalar(when.condition)})"
        lines = statements.flatten(when.body) if header else ()
        parts = sc.walk(expr for line in lines for expr in statements.expressions(line))
        loaded = {part.buffer for part in parts if part.op == "load"}
        with self.scopes.block([header], {*loaded, *statements.written(when.body)}):
            self.block(when.body)

    def _loop(self, loop: statements.Loop) -> None:
        if loop.stop is loop.start:
            return
        index, start, stop = loop.index.name, self.scalar(loop.start), self.scalar(loop.stop)
        header = [self.unroll] * loop.unrolled
        header.append(f"for (Index {index} = {start}; {index} < {tight(stop)}; ++{index})")
        with self.scopes.block(header, {loop.index, *statements.written(loop.body)}):
            self.block(loop.body)

    def _assign(self, assign: statements.Assign) -> None:
        codes = [self.vector(value) for value in assign.values]
        if len(codes) > 1 and not all(value.is_const for value in assign.values):
            for index, (value, code) in enumerate(zip(assign.values, codes, strict=True)):
                if not code.isidentifier():
                    codes[index] = self.fresh_name("next")
                    self.line(f"{self.vector_type(value)} {codes[index]} = {code};")
        for local, code in zip(assign.locals, codes, strict=True):
            self.line(f"{self.local(local, assign.slot)} = {code};")
            self.scopes.forget(local)

    def _mma(self, mma: statements.Mma) -> None:
        vectors = [self.vector(value) for value in mma.right]
        lanes = int(extent(self.function.lane))
        for row, left in enumerate(mma.left):
            number = self.vector(left) if self.varies(left) else self.scalar(left)
            for column, vector in enumerate(vectors):
                sums = self.local(mma.sums, sc.const(row * len(vectors) + column))
                real_lanes = (mma.columns or 0) - column * lanes
                kept = f", {real_lanes}" if 0 < real_lanes < lanes else ""
                self.line(f"mma<{mma.instruction}{kept}>({sums}, {number}, {vector});")
        self.scopes.forget(mma.sums)

    def _block_mma(self, mma: statements.BlockMma) -> None:
        left, right = (
            f"{x.buffer.name} + {tight(self.scalar(x.offset))}" for x in (mma.left, mma.right)
        )
        sizes = list(map(self.scalar, mma.sizes))
        operands = ", ".join([left, *sizes[:2], right, *sizes[2:]])
        self.line(f"multiply({mma.sums.name}, {{{operands}}});")
        self.scopes.forget(mma.sums)

    def _store(self, store: statements.Store) -> None:
        buffer, offset, guard = store.buffer, store.offset, store.guard
        by_lane = self.varies(offset) or self.varies(guard)
        if self.varies(offset) and (place := self.place(buffer, offset, guard)):
            self.line(f"store_lanes{place}, {self.vector(store.value)});")
        elif guard is not sc.FALSE:
            code = f"{buffer.name}[{self.scalar(offset)}] = {self.scalar(store.value)};"
            code = code if guard is sc.TRUE else f"if ({self.scalar(guard)}) {code}"
            self.line(f"EACH_LANE({self.width}) {code}" if by_lane else code)
        self.scopes.forget(buffer)
