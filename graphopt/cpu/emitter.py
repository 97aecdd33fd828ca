"""The loop IR as C++ on the vector types of support/simd.h."""

from __future__ import annotations

from functools import partial

from graphopt.cpu.workspace import Workspace
from graphopt.fusion.emit.printer import Printed, Printer
from graphopt.fusion.emit.syntax import c_type, spelled, tight
from graphopt.fusion.emit.values import LaneSpan
from graphopt.fusion.loops.building import build_loops
from graphopt.fusion.loops.pipelines import build_pipeline
from graphopt.fusion.loops.statements import BlockMma, Function, flatten, written
from graphopt.fusion.schedule.pipeline import Pipeline
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32
from graphopt.ir.scalar import Expr
from graphopt.ir.scalar.functions import SPEEDS, Speed

# What simd.h and vector_math.h do on all lanes at once, for floats and masks.
_VECTOR_OPERATIONS = {
    op for op, speed in SPEEDS.items() if speed not in (Speed.FREE, Speed.LIBRARY)
} - {"cast"}
_QUICK_OPERATIONS = frozenset({"div", "exp"})
_VECTOR_CASTS = {
    *((narrow, FLOAT32) for narrow in (FLOAT16, BFLOAT16, BOOL, INT32)),
    *((FLOAT32, narrow) for narrow in (FLOAT16, BFLOAT16)),
}


def emit(name: str, schedule: Schedule, quick: frozenset[str], peel: bool) -> Printed:
    build = partial(build_loops, peel=peel, quick=quick & _QUICK_OPERATIONS)
    function = (
        build_pipeline(schedule, build) if isinstance(schedule, Pipeline) else build(schedule)
    )
    return _CpuPrinter(name, function).printed()


def _is_padded_load(choice: Expr) -> bool:
    """Whether it is a load or else zero, which is what a guarded load gives by itself."""
    condition, value, other = choice.args
    if value.op != "load" or other is not sc.const(0, choice.dtype):
        return False
    return {*sc.conjuncts(condition)} <= {*sc.conjuncts(value.guard)}


class _CpuPrinter(Printer):
    unroll = "#pragma GCC unroll 4"
    index_type = "Index"

    def __init__(self, name: str, function: Function) -> None:
        super().__init__(name, function)
        self._workspace = Workspace.of(function)

    def vector_type(self, expr: Expr) -> str:
        return f"Vec<{c_type(expr.dtype)}>"

    def lanewise(self, expr: Expr, element: str) -> str:
        return f"LANEWISE({c_type(expr.dtype)}, {element})"

    def vector_access(self, buffer: Expr, base: Expr, span: LaneSpan, stride: Expr) -> str | None:
        arguments = [f"{buffer.name} + {tight(self.scalar(base))}"]
        if stride is not sc.ONE:
            arguments.append(f"Stride{{{self.scalar(stride)}}}")
        if span[1:] != (sc.ZERO, self.width) or (
            span.uniform is not sc.TRUE and len(arguments) > 1
        ):
            arguments.append(self.lanes(span))
        elif span.uniform is not sc.TRUE:
            arguments.append(f"bool({self.scalar(span.uniform)})")
        return f"({', '.join(arguments)}"

    def whole_vector(self, expr: Expr) -> str | None:
        op, args = expr.op, expr.args
        if op == "read" and args[2].op == "xor" and expr.dtype is FLOAT32:
            distance = args[2].args[1]
            return f"swap_lanes<{distance}>({self.local(*args[:2])})"
        if op == "uniform":
            stream = ", ".join(map(self.scalar, args[:-1]))
            return f"uniform_scattered({stream}, {self.vector(args[-1])})"
        if op == "cast" and (args[0].dtype, expr.dtype) in _VECTOR_CASTS:
            return f"convert_lanes<{c_type(expr.dtype)}>({self.vector(args[0])})"
        if op == "field_of" and not self.varies(args[1]):
            word, zero = self.vector(args[0]), self.vector(args[3])
            return f"field_of({word}, {self.scalar(args[1])}, {self.scalar(args[2])}, {zero})"
        if op == "bit_xor" and expr.dtype is INT32:
            return " ^ ".join(tight(self.vector(arg)) for arg in args)
        if op == "where" and _is_padded_load(expr) and (loaded := self.vector_load(*args[1].args)):
            return loaded
        if op == "where" and expr.dtype is INT32 and not self.varies(args[0]):
            return f"({self.scalar(args[0])} ? {self.vector(args[1])} : {self.vector(args[2])})"
        if op == "where" and expr.dtype is FLOAT32 and not self.varies(args[0]):
            return f"choose({self.scalar(args[0])}, {self.vector(args[1])}, {self.vector(args[2])})"
        on_floats = all(arg.dtype is FLOAT32 or (arg.dtype is BOOL and op != "eq") for arg in args)
        return spelled(expr, self._operand) if op in _VECTOR_OPERATIONS and on_floats else None

    def _operand(self, expr: Expr) -> str:
        """A float converts to a vector by itself."""
        return (
            self.scalar(expr)
            if expr.dtype is FLOAT32 and not self.varies(expr)
            else self.vector(expr)
        )

    def operation(self, expr: Expr, operands: list[str]) -> str | None:
        return f"check({', '.join(operands)}, fault)" if expr.op == "check" else None

    def _in_workspace(self, array: Expr, type: str) -> str:
        start = self._workspace.starts[array]
        return f"{type}* const {array.name} = array_at<{type}>(workspace, {start});"

    def declaration(self, local: Expr, slots: int) -> str:
        if slots > 1 and local in self._workspace.starts:
            return self._in_workspace(local, self.vector_type(local))
        return super().declaration(local, slots)

    def body(self) -> None:
        if self._workspace.size:
            self.line(f"char* const workspace = workspace_of({self._workspace.size}, fault);")
            self.line("if (!workspace) return;")
        for buffer in self.function.shared:
            self.line(self._in_workspace(buffer.symbol, c_type(buffer.symbol.dtype)))
        blocks = (line for line in flatten(self.function.body) if isinstance(line, BlockMma))
        for instruction in dict.fromkeys(line.instruction for line in blocks):
            self.line(f"const {instruction} multiply{{}};")
        task = self.function.task
        name = task.name or "task"
        with self.scopes.block(
            [f"for (Index {name} = begin; {name} < end; ++{name})"],
            {task, *written(self.function.body)},
        ):
            super().body()

    def frame(self, parameters: list[str]) -> tuple[list[str], list[str]]:
        parameters = ["Index begin", "Index end", "Fault& fault", *parameters]
        # Inlined into its launcher's closures, it would be optimised again in each of them.
        return [f"GRAPHOPT_OUTLINED void {self.name}(", f"    {', '.join(parameters)}) {{"], []
