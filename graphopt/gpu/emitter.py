"""The loop IR as CUDA C++ on the types of support/device.cuh."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.fusion.decompose.primitives import Buffer, volume
from graphopt.fusion.emit.printer import Printed, Printer
from graphopt.fusion.emit.syntax import c_type, tight
from graphopt.fusion.emit.values import LaneSpan
from graphopt.fusion.loops.building import build_loops
from graphopt.fusion.loops.statements import Function
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.gpu.sizes import shared_layout
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT16, FLOAT32
from graphopt.ir.scalar import Expr

_MAX_THREADS = 512
_WORD_BYTES = 4
# Unless it is told how few blocks will do, ptxas saves registers by moving loads behind shuffles.
_SHUFFLING_BLOCKS = 3


def emit(
    name: str, schedule: Schedule, inputs: Sequence[Buffer], usual: bool, quick: frozenset[str]
) -> Printed:
    """A kernel of the `usual` plan counts on 16-byte pointers and on sizes that fit 32 bits."""
    return _CudaPrinter(name, build_loops(schedule, quick=quick), inputs, usual).printed()


def shared_starts(function: Function) -> list[Expr]:
    return shared_layout([buffer.size * buffer.symbol.dtype.size for buffer in function.shared])


class _CudaPrinter(Printer):
    unroll = "#pragma unroll"
    sums_across_warps = False

    def __init__(
        self, name: str, function: Function, inputs: Sequence[Buffer], usual: bool
    ) -> None:
        super().__init__(name, function)
        self.sizes = {buffer.symbol: buffer.size for buffer in inputs}
        self.usual = usual
        self.index_type = "int32" if usual else "int64"

    def vector_type(self, expr: Expr) -> str:
        return f"Vec<{c_type(expr.dtype)}, {self.width}>"

    def lanewise(self, expr: Expr, element: str) -> str:
        return f"LANEWISE({c_type(expr.dtype)}, {self.width}, {element})"

    def vector_access(self, buffer: Expr, base: Expr, span: LaneSpan, stride: Expr) -> str | None:
        if stride is not sc.ONE:
            return None
        start = f"<{self.width}>({buffer.name} + {tight(self.scalar(base))}"
        whole = (span.first, span.last) == (sc.ZERO, self.width)
        if self.usual and whole and base % self.width is sc.ZERO:
            return f"{start}, {self.scalar(span.uniform)}"
        return f"{start}, {self.lanes(span)}"

    def vector_load(self, buffer: Expr, offset: Expr, guard: Expr) -> str | None:
        """An input's ragged and misaligned vectors are read whole, where its size allows."""
        span, base = self.span(guard), offset - self.lane
        if self.usual and buffer in self.sizes and span is not None and not self.varies(base):
            is_skewed = base % self.width is not sc.ZERO
            # Wider elements, a few to a vector, are quicker read one by one than shifted.
            shifts = buffer.dtype.size < _WORD_BYTES <= buffer.dtype.size * int(self.width)
            if shifts if is_skewed else span[1:] != (sc.ZERO, self.width):
                place = ", ".join(map(self.scalar, (buffer, base, self.sizes[buffer])))
                how = "skewed" if is_skewed else "ragged"
                return f"load_{how}<{self.width}>({place}, {self.lanes(span)})"
        return super().vector_load(buffer, offset, guard)

    def whole_vector(self, expr: Expr) -> str | None:
        if expr.op == "cast" and (expr.operand.dtype, expr.dtype) == (FLOAT32, FLOAT16):
            return f"to_halves({self.vector(expr.operand)})"
        if expr.op == "warp_sum":
            term, is_real = expr.args
            self.sums_across_warps = True
            return f"warp_sum({self.vector(sc.where(is_real, term, 0))})"
        is_sine = expr.op in ("quick_sin", "quick_cos")
        return f"{expr.op}({self.vector(expr.operand)})" if is_sine else None

    def operation(self, expr: Expr, operands: list[str]) -> str | None:
        # onnxruntime's own CUDA kernels report no bad index or divisor either.
        return operands[0] if expr.op == "check" else None

    def body(self) -> None:
        function = self.function
        sources = ("blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.y", "threadIdx.z")
        indices = (function.task, function.peer, *function.threads)
        for index, source in zip(indices, sources, strict=True):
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
        bounds = f"{threads}, {_SHUFFLING_BLOCKS}" if self.sums_across_warps else threads
        head = f'extern "C" __global__ void __launch_bounds__({bounds}) {self.name}('
        return [head, f"    {', '.join(parameters)}) {{"], [f"using Index = {self.index_type};"]
