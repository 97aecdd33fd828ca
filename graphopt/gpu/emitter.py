"""The loop IR as CUDA C++ on the types of support/device.cuh."""

from __future__ import annotations

from graphopt.fusion.emit.printer import Printed, Printer
from graphopt.fusion.emit.syntax import c_type, tight
from graphopt.fusion.emit.values import Span
from graphopt.fusion.loops import Function
from graphopt.fusion.lower import lower_schedule
from graphopt.fusion.primitives import volume
from graphopt.fusion.schedule import Schedule
from graphopt.gpu.schedules import shared_layout
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr

_MAX_THREADS = 512


def emit(name: str, schedule: Schedule, aligned: bool, quick: bool) -> Printed:
    """An `aligned` kernel counts on 16-byte pointers and on sizes that fit 32 bits."""
    return _CudaPrinter(name, lower_schedule(schedule, quick=quick), aligned).printed()


def shared_starts(function: Function) -> list[Expr]:
    return shared_layout([buffer.size * buffer.symbol.dtype.size for buffer in function.shared])


class _CudaPrinter(Printer):
    unroll = "#pragma unroll"

    def __init__(self, name: str, function: Function, aligned: bool) -> None:
        super().__init__(name, function)
        self.aligned = aligned
        self.index_type = "int32" if aligned else "int64"

    def vector_type(self, expr: Expr) -> str:
        return f"Vec<{c_type(expr.dtype)}, {self.width}>"

    def lanewise(self, expr: Expr, element: str) -> str:
        return f"LANEWISE({c_type(expr.dtype)}, {self.width}, {element})"

    def vector_access(self, buffer: Expr, base: Expr, span: Span, stride: Expr) -> str | None:
        if stride is not sc.ONE:
            return None
        start = f"<{self.width}>({buffer.name} + {tight(self.scalar(base))}"
        whole = (span.first, span.last) == (sc.ZERO, self.width)
        if self.aligned and whole and base % self.width is sc.ZERO:
            return f"{start}, {self.scalar(span.uniform)}"
        return f"{start}, {self.lanes(span)}"

    def operation(self, expr: Expr, operands: list[str]) -> str | None:
        # onnxruntime's own CUDA kernels report no bad index or divisor either.
        return operands[0] if expr.op == "check" else None

    def body(self) -> None:
        function = self.function
        sources = ("blockIdx.x", "threadIdx.x", "threadIdx.y", "threadIdx.z")
        for index, source in zip((function.task, *function.threads), sources, strict=True):
            if index is not sc.ZERO:
                self.line(f"const Index {index.name} = {source};")
        for buffer, start in zip(function.shared, shared_starts(function), strict=False):
            type = c_type(buffer.symbol.dtype)
            self.line(
                f"{type}* const {buffer.symbol.name} = shared_memory<{type}>({self.scalar(start)});"
            )
        super().body()

    def frame(self, parameters: list[str]) -> tuple[list[str], list[str]]:
        threads = min(volume(self.function.threads).hi, _MAX_THREADS)
        head = f'extern "C" __global__ void __launch_bounds__({threads}) {self.name}('
        return [head, f"    {', '.join(parameters)}) {{"], [f"using Index = {self.index_type};"]
