"""Estimates the time of CUDA kernels on an H100 from their machine code. It needs no GPU.

python -m benchmarks.estimate [--dtype float16]       the subgraphs of benchmarks.kernels
python -m benchmarks.estimate MODEL.onnx --dim N=4096 ...

Each figure is a time over that of a copy of the kernel's inputs and outputs, if that one resource
were the only limit. It is an estimate: it knows no bank conflicts, and no cache but by size.
"""

import argparse
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import sass
from benchmarks.planning import gpu_kernels, kernel_sizes, taken
from benchmarks.subgraphs import SUBGRAPHS
from graphopt.fusion.decompose.primitives import extent
from graphopt.fusion.loops import statements
from graphopt.fusion.schedule.choice import Choice
from graphopt.gpu import emitter, nvrtc
from graphopt.gpu.attention import Fork
from graphopt.gpu.device import Gpu
from graphopt.gpu.sizes import limits
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import INDEX
from graphopt.library import sources
from graphopt.library.launchers import CudaLauncher

H100 = Gpu("H100 SXM", 90, shared_bytes=227 << 10, l2_bytes=50 << 20, multiprocessors=132)
CLOCK, BYTES_PER_SECOND, LAUNCH_SECONDS = 1.755e9, 2.8e12, 2e-6
CACHED_BYTES = H100.l2_bytes // 2  # a tensor up to this size comes from memory only once
# The rest is for one multiprocessor. Rates are in instructions of a whole warp for each clock.
RATES = {"issue": 4, "integer": 2, "special": 0.5, "L1": 1}
REGISTERS, MOST_WARPS, MOST_BLOCKS = 1 << 16, 64, 32
RESERVED_SHARED_BYTES = 1 << 10  # beside each block's own
SAMPLED_WARPS = 8
BOUNDS = ("memory", *RATES, "latency")


@dataclass(frozen=True)
class Launch:
    schedule: str
    seconds: dict  # by bound
    instructions: float  # of single threads
    registers: int
    occupancy: float


def parameters(printed, sizes, tensor_bytes):
    """The kernel's arguments as the driver lays them out."""
    function = printed.function
    tensors = (*function.reads, *(buffer.symbol for buffer in function.writes))
    addresses = [(tensor_bytes[tensor] <= CACHED_BYTES) * (sass.CACHED + 256) for tensor in tensors]
    packed = np.uint64(addresses).tobytes()
    for value, divides in printed.hosted:
        known = sc.substitute(value, {dim: sc.const(sizes[dim]) for dim in value.free}).number
        if divides:
            shift = (max(known, 1) - 1).bit_length()
            words = (known, (((1 << shift) - known) << 32) // known + 1, shift)
            part, alignment = np.uint32(words).tobytes(), 4
        else:
            part = np.array(known).astype(np.int32 if value.dtype is INDEX else value.dtype.numpy)
            part, alignment = part.tobytes(), part.nbytes
        packed += bytes(-len(packed) % alignment) + part
    return packed


def traffic(function, tensor_bytes):
    """Bytes to and from memory. Each sweep that loads a large tensor reads it anew."""
    sweeps = Counter()
    for statement in function.body:
        used = (e for line in statements.flatten([statement]) for e in statements.expressions(line))
        read = {expr.args[0] for expr in sc.walk(used) if expr.op == "load"}
        sweeps.update(read if isinstance(statement, statements.Loop) else ())
    sizes = {name: tensor_bytes[name] for name in function.reads}
    reads = (size * (max(sweeps[n], 1) if size > CACHED_BYTES else 1) for n, size in sizes.items())
    return sum(reads) + sum(tensor_bytes[buffer.symbol] for buffer in function.writes)


def sampled(code, arguments, grid, shape):
    """Traces of a few warps, from all over the grid and from each part of a block."""
    threads, random = math.prod(shape), np.random.default_rng(0)
    warps = -(-threads // sass.WARP)
    for number in range(SAMPLED_WARPS):
        first = sass.WARP * (number * warps // SAMPLED_WARPS)
        z, y, x = np.unravel_index((first + np.arange(sass.WARP)) % threads, shape[::-1])
        special = {"SR_TID.X": x, "SR_TID.Y": y, "SR_TID.Z": z}
        for axis, blocks in zip("XY", grid, strict=True):
            special[f"SR_CTAID.{axis}"] = np.full(sass.WARP, random.integers(blocks))
        yield sass.Warp(code, arguments, special, grid[1] > 1).run(threads - first)


def estimated(printed, sizes, tensor_bytes):
    function = printed.function
    source = sources.device_source([printed])
    compiled = nvrtc.compile_cuda(source, "estimated", H100.architecture, sources.SUPPORT_FOLDERS)
    registers = compiled.resources[printed.name]["registers"]
    indices = (function.task, function.peer, *function.threads)
    clusters, peers, *shape = (sc.evaluate(extent(index), sizes) for index in indices)
    blocks = clusters * peers
    shared, warps = (
        sc.evaluate(emitter.shared_starts(function)[-1], sizes),
        -(-math.prod(shape) // 32),
    )
    resident = min(
        MOST_BLOCKS,
        MOST_WARPS // warps,
        REGISTERS // (-(-registers // 8) * 8 * sass.WARP * warps),
        (H100.shared_bytes + RESERVED_SHARED_BYTES) // (shared + RESERVED_SHARED_BYTES),
    )
    code = sass.disassemble(compiled.cubin)
    traces = list(sampled(code, parameters(printed, sizes, tensor_bytes), (clusters, peers), shape))

    def mean(figure):
        return np.mean(list(map(figure, traces)))

    moved = traffic(function, tensor_bytes)
    if moved > CACHED_BYTES and mean(lambda t: t.bytes_moved) * warps * blocks < 0.8 * moved:
        raise ValueError(f"the warps of {printed.name} were not followed through all their work")
    busiest = -(-blocks // H100.multiprocessors)  # the blocks of the multiprocessor that has most
    clocks = {p: mean(lambda t, p=p: t.issued[p]) * warps * busiest / RATES[p] for p in RATES}
    clocks["latency"] = -(-busiest // resident) * max(trace.clocks for trace in traces)
    seconds = {"memory": moved / BYTES_PER_SECOND} | {b: n / CLOCK for b, n in clocks.items()}
    instructions = mean(lambda t: t.issued["issue"]) * sass.WARP * warps * blocks
    occupancy = min(resident, busiest) * warps / MOST_WARPS
    return Launch(function.schedule, seconds, instructions, registers, occupancy)


def _launched(decisions, sizes):
    """The schedules that are launched. A product that is left to onnxruntime is not estimated."""
    for each in decisions:
        if isinstance(each, Fork):
            yield from _launched(
                [each.direct] if sc.evaluate(each.condition, sizes) else each.steps, sizes
            )
        elif isinstance(each, Choice):
            yield from taken(each, sizes)


def tables(plan):
    """The inputs that are read at loaded indices, and so only in part."""
    accesses = (access for nest in plan.nests for access in nest.accesses)
    gathered = {a.buffer for a in accesses if any(e.op == "load" for e in sc.walk([a.offset]))}
    return gathered & {buffer.symbol for buffer in plan.program.inputs}


def launches(kernel, dims):
    """What a kernel launches at these sizes of the model's dims, and its operands' bytes."""
    sizes = limits(H100) | kernel_sizes(kernel, dims)
    plan, launcher = kernel.usual, CudaLauncher(kernel)
    functions = [
        emitter.emit("kernel", schedule, plan.program.inputs, True, launcher.quick)
        for schedule in _launched(launcher.choices(plan, usual=True), sizes)
    ]
    buffers = [*plan.program.inputs, *(b for each in functions for b in each.function.writes)]
    tensor_bytes = {b.symbol: sc.evaluate(b.size, sizes) * b.symbol.dtype.size for b in buffers}
    results = {s.target for s in plan.program.stages if s.target.symbol in plan.program.outputs}
    largest = max(tensor_bytes[buffer.symbol] for buffer in results)
    tensor_bytes |= {table: min(tensor_bytes[table], largest) for table in tables(plan)}
    found = [estimated(printed, sizes, tensor_bytes) for printed in functions]
    return found, sum(tensor_bytes[buffer.symbol] for buffer in (*plan.program.inputs, *results))


def figures(model, dims):
    """For each kernel of a model: its name, and a row of the table."""
    for kernel in gpu_kernels(model):
        found, least = launches(kernel, dims)
        copy = least / BYTES_PER_SECOND
        total = sum(max(launch.seconds.values()) + LAUNCH_SECONDS for launch in found)
        longest = max(found, key=lambda launch: max(launch.seconds.values()))
        yield (
            kernel.name,
            {
                "estimate": total / (copy + LAUNCH_SECONDS),
                "bound by": max(longest.seconds, key=longest.seconds.get),
                **{bound: sum(each.seconds[bound] for each in found) / copy for bound in BOUNDS},
                "per byte": sum(launch.instructions for launch in found) / least,
                "occupancy": longest.occupancy,
                "registers": longest.registers,
                "launches": len(found),
                "schedule": longest.schedule,
            },
        )


def show(rows):
    for number, (name, row) in enumerate(rows):
        if not number:
            print(f"{'An estimate for an H100':32}", *(f"{title:>9}" for title in row))
        cells = (
            f"{cell:9.2f}" if isinstance(cell, float) else f"{cell:>9}" for cell in row.values()
        )
        print(f"{name[:32]:32}", *cells, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=SIZE")
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32")
    options = parser.parse_args()
    if options.model:
        dims = {name: int(size) for name, size in (dim.split("=") for dim in options.dim)}
        show(figures(options.model, dims))
    else:
        show(
            (name, row)
            for name, subgraph in SUBGRAPHS.items()
            for _, row in figures(subgraph.model(options.dtype), subgraph.sizes_on("cuda"))
        )


if __name__ == "__main__":
    main()
