"""Each kernel against its own body, at awkward sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from graphopt.fusion.kernel import Kernel
from graphopt.io.lowering import graph_of, lower
from graphopt.io.runtime import RuntimeFailure, Session
from graphopt.ir import scalar as sc
from graphopt.ir.model import Call, Model
from graphopt.ir.node import DeviceData
from graphopt.ir.operators import REDUCTIONS, known
from graphopt.verify.compare import Comparison, Tolerance, compare, within_noise
from graphopt.verify.feeds import INTEGER_RANGES, Feeds, draw, nudged

_SIZES = ((3, 37, 5, 19), (1, 1), (2, 131, 67), (17, 17), (1, 40009), (4099, 1))
_MAX_ELEMENTS = 1 << 20
_NOISE_RUNS = 4


def _sizes(kernel: Kernel) -> Iterator[dict[sc.Expr, int]]:
    """Values for the kernel's dims, consistent because they follow from values for the model's."""
    free = list(
        dict.fromkeys(
            d for size in kernel.likely.values() for d in sorted(size.free, key=sc.by_rank)
        )
    )
    seen = []
    for sizes in _SIZES:
        outer = dict(zip(free, itertools.cycle(sizes), strict=False))
        try:
            own = {dim: sc.evaluate(size, outer) for dim, size in kernel.likely.items()}
            own |= {dim: sc.evaluate(size, own) for dim, size in kernel.usual.assumed.items()}
        except ZeroDivisionError:
            continue
        values = (*kernel.body.inputs, *kernel.body.outputs)
        largest = max(math.prod(sc.evaluate(d, own) for d in known(v.shape)) for v in values)
        if own not in seen and (largest <= _MAX_ELEMENTS or max(sizes) == 1):
            seen.append(own)
            yield own
    # The general schedules: one operand is broadcast at run time.
    yield from ({**own, dim: 1} for own in seen[:1] for dim in list(kernel.usual.assumed)[-1:])


def _needs_tame_inputs(kernel: Kernel) -> bool:
    """Whether ONNX leaves the result open for some inputs, as on overflow."""
    return any(
        node.out.dtype.is_integer and (node.kind in ("Cast", "Pow") or node.kind in REDUCTIONS)
        for node in kernel.body.operators()
    )


def _feeds(kernel: Kernel, sizes: dict[sc.Expr, int], integers: tuple[int, int]) -> Feeds:
    feeds, tame = {}, _needs_tame_inputs(kernel)
    for index, value in enumerate(kernel.body.inputs):
        shape = [sc.evaluate(d, sizes) for d in known(value.shape)]
        if value.type.values is None:
            array = draw(value.dtype, shape, integers, index)
            feeds[f"x{index}"] = np.asarray(abs(array)) if tame and value.dtype.is_float else array
        else:
            numbers = [sc.evaluate(item, sizes) for item in value.type.values]
            feeds[f"x{index}"] = np.array(numbers, value.dtype.numpy).reshape(shape)
    return feeds


def alone(kernel: Kernel, model: Model, copies: int = 1) -> bytes:
    """A model that is one call of the kernel, or several, each with inputs of its own."""
    operands = [[DeviceData(v.type).out for v in kernel.body.inputs] for _ in range(copies)]
    results = (Call(kernel.name, kernel.body, each).outputs for each in operands)
    graph = graph_of(itertools.chain(*operands), itertools.chain(*results))
    shell = onnx.ModelProto(ir_version=model.shell.ir_version)
    return lower(replace(model, graph=graph, shell=shell, defaults={})).whole().SerializeToString()


def check_kernel(
    kernel: Kernel, model: Model, library: Path, providers: Sequence[str]
) -> Comparison | None:
    """None if onnxruntime could not run the body, or cannot serve as its reference."""
    proto, tolerance, result = alone(kernel, model), Tolerance.of(kernel.body), None
    names = [f"{kernel.name} y{index}" for index in range(len(kernel.body.outputs))]
    try:
        body = Session(proto, threads=1)
    except RuntimeFailure:
        return None
    sessions = [Session(proto, library, provider) for provider in providers]

    def disturbed(feeds: Feeds, want: Sequence[object], seed: int) -> Comparison:
        try:
            return compare(body.run(nudged(feeds, seed)), want, names, tolerance)
        except RuntimeFailure:
            return Comparison()

    for sizes in _sizes(kernel):
        for integers in INTEGER_RANGES[_needs_tame_inputs(kernel) :]:
            feeds = _feeds(kernel, sizes, integers)
            try:
                want = body.run(feeds)
            except RuntimeFailure:
                continue
            for session in sessions:
                found = compare(session.run(feeds), want, names, tolerance)
                noise = (partial(disturbed, feeds, want, seed) for seed in range(_NOISE_RUNS))
                if found.leeway(kernel.body):
                    continue
                if found.misses and not within_noise(found, noise):
                    return found
                result = Comparison()
            break
    return result
