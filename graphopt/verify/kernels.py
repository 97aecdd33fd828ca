"""Each kernel against its own body, at awkward sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from graphopt.fusion.decompose.skipping import LIVE_ROWS
from graphopt.fusion.kernel import Kernel
from graphopt.io.lowering import graph_of, lower
from graphopt.io.runtime import RuntimeFailure
from graphopt.ir import scalar as sc
from graphopt.ir.model import Call, Model, flattened
from graphopt.ir.node import DeviceData, Value
from graphopt.ir.operators import REDUCTIONS, known
from graphopt.verify.inputs.drawing import STYLES, Style, draw
from graphopt.verify.inputs.feeds import Feeds
from graphopt.verify.inputs.footprint import peak_bytes
from graphopt.verify.inputs.sizes import are_valid
from graphopt.verify.inputs.triviality import Triviality
from graphopt.verify.inputs.uses import Use, uses_of
from graphopt.verify.judging.compare import Tolerance
from graphopt.verify.judging.rounding import Evidence, Finding, Rounding, gravest
from graphopt.verify.running.pinning import pinned
from graphopt.verify.running.trials import Runnable, Trials
from graphopt.verify.running.worker import Allowance, Crash, RemoteSession

_SIZES = ((3, 37, 5, 19), (1, 1), (2, 131, 67), (17, 17), (1, 40009), (4099, 1))
_EVEN_SIZES = ((2, 24, 16), (32,))  # for a body that pairs up its rows, and so takes few of those
_ENOUGH_SIZES = 3
_MAX_ELEMENTS = 1 << 20  # of an operand or a result
_MAX_BYTES = 1 << 27  # of all tensors at one time, beyond what the least sizes take
_ALLOWANCE = Allowance(seconds=120)


def _sizes(kernel: Kernel, guesses: Sequence[Sequence[int]]) -> Iterator[dict[sc.Expr, int]]:
    """Values for the kernel's dims, consistent because they follow from values for the model's."""
    free = list(
        dict.fromkeys(
            d for size in kernel.likely.values() for d in sorted(size.free, key=sc.by_rank)
        )
    )
    seen, body = list[dict[sc.Expr, int]](), flattened(kernel.body)
    budget = peak_bytes(body, {}) + _MAX_BYTES
    for sizes in guesses:
        outer = dict(zip(free, itertools.cycle(sizes), strict=False))
        try:
            own = {dim: sc.evaluate(size, outer) for dim, size in kernel.likely.items()}
            own |= {dim: sc.evaluate(size, own) for dim, size in kernel.usual.assumed.items()}
        except ZeroDivisionError:
            continue
        if any(own.items() <= each.items() for each in seen):
            continue
        if min(own.values(), default=0) < 0 or not are_valid(kernel.body, own):
            continue
        if not sc.evaluate(kernel.applies, own):
            continue
        own |= {LIVE_ROWS: _row_count(kernel, own)} if kernel.row_axes else {}
        values = (*kernel.body.inputs, *kernel.body.outputs)
        varying = (known(value.shape) for value in values if value.type.static_shape is None)
        largest = max((math.prod(sc.evaluate(d, own) for d in dims) for dims in varying), default=0)
        if (largest <= _MAX_ELEMENTS and peak_bytes(body, own) <= budget) or max(sizes) == 1:
            seen.append(own)
            yield own
    # The general schedules: one operand is broadcast at run time.
    stretched = ({**own, dim: 1} for own in seen[:1] for dim in list(kernel.usual.assumed)[-1:])
    valid = (own for own in stretched if are_valid(kernel.body, own))
    yield from (own for own in valid if sc.evaluate(kernel.applies, own))


def _row_count(kernel: Kernel, sizes: Mapping[sc.Expr, int]) -> int:
    shape = known(kernel.body.outputs[0].shape)
    return math.prod(sc.evaluate(shape[axis], sizes) for axis in kernel.row_axes[0])


def _without_dead_rows(kernel: Kernel, feeds: Feeds, results: Sequence[Any]) -> Sequence[Any]:
    """Zeros in their place, as a kernel that skips them gives."""
    live, kept = feeds[f"x{len(kernel.body.inputs) - 1}"], list(results)
    for index, axes in enumerate(kernel.row_axes):
        kept[index] = np.array(results[index])
        by_row = np.moveaxis(kept[index], axes, range(len(axes)))
        if math.prod(sizes := by_row.shape[: len(axes)]) == live.size:
            by_row[~live.reshape(sizes)] = 0
    return kept


def _whole_frames(kernel: Kernel) -> list[tuple[int, ...]]:
    """Sizes for a body that cuts an axis into frames, and so takes only multiples of their size."""
    shapes = (n.out.shape or () for n in flattened(kernel.body).nodes if n.kind == "Reshape")
    frame = math.lcm(*(math.prod(size.static or 1 for size in shape) for shape in shapes))
    return [(2, 3 * frame), (3 * frame, 2), (frame,)]


def _needs_tame_inputs(kernel: Kernel) -> bool:
    """Whether ONNX leaves the result open for some inputs, as on overflow."""
    return any(
        node.out.dtype.is_integer and (node.kind in ("Cast", "Pow") or node.kind in REDUCTIONS)
        for node in kernel.body.operators()
    )


def _feeds(
    kernel: Kernel, uses: Mapping[Value, Use], sizes: dict[sc.Expr, int], style: Style
) -> Feeds:
    feeds, tame = {}, _needs_tame_inputs(kernel)
    for index, value in enumerate(kernel.body.inputs):
        shape = [sc.evaluate(d, sizes) for d in known(value.shape)]
        if value.type.values is None:
            array = draw(value.dtype, shape, uses[value], sizes, style, index)
            feeds[f"x{index}"] = np.asarray(abs(array)) if tame and value.dtype.is_float else array
        else:
            numbers = [sc.evaluate(item, sizes) for item in value.type.values]
            feeds[f"x{index}"] = np.array(numbers, value.dtype.numpy).reshape(shape)
    return feeds


def _calling(kernel: Kernel, model: Model, copies: int = 1) -> Model:
    operands = [[DeviceData(v.type).out for v in kernel.body.inputs] for _ in range(copies)]
    results = (Call(kernel.name, kernel.body, each).outputs for each in operands)
    graph = graph_of(itertools.chain(*operands), itertools.chain(*results))
    shell = onnx.ModelProto(ir_version=model.shell.ir_version)
    return replace(model, graph=graph, shell=shell, defaults={})


def alone(kernel: Kernel, model: Model, copies: int = 1) -> bytes:
    """A model that is one call of the kernel, or several, each with inputs of its own."""
    return lower(_calling(kernel, model, copies)).whole().SerializeToString()


def _has_empty_tensor(kernel: Kernel, sizes: dict[sc.Expr, int]) -> bool:
    shapes = (type.shape or () for node in flattened(kernel.body).nodes for type in node.types)
    given = (size for shape in shapes for size in shape if size.free <= sizes.keys())
    return not all(sc.evaluate(size, sizes) for size in given)


def _accepted(kernel: Kernel, body: RemoteSession) -> Iterator[tuple[Feeds, Sequence[object]]]:
    """For each size at which the kernel's nodes run, some feeds and their results."""
    uses, accepted = uses_of(kernel.body), list[dict[sc.Expr, int]]()
    spare = itertools.chain(_sizes(kernel, _EVEN_SIZES), _sizes(kernel, _whole_frames(kernel)))
    needed = (sizes for sizes in spare if len(accepted) < _ENOUGH_SIZES)
    for sizes in itertools.chain(_sizes(kernel, _SIZES), needed):
        if sizes in accepted:
            continue
        for style in STYLES[_needs_tame_inputs(kernel) : 3]:
            feeds = _feeds(kernel, uses, sizes, style)
            try:
                want = body.run(feeds, _ALLOWANCE)
            except RuntimeFailure as failure:
                # The nodes may divide by zero, or read from an empty tensor. Any other crash is a
                # kernel's damage coming out.
                is_damage = isinstance(failure, Crash) and not failure.is_arithmetic
                if is_damage and not _has_empty_tensor(kernel, sizes):
                    raise
                continue
            accepted.append(sizes)
            yield feeds, _without_dead_rows(kernel, feeds, want) if kernel.row_axes else want
            break


def check_kernel(
    kernel: Kernel, whole: Runnable, trials: Trials, providers: Sequence[str]
) -> Finding:
    """Inconclusive unless the kernel itself is seen to run, and to give results that tell."""
    model = pinned(_calling(kernel, whole.model), by_place=True)
    nodes = Runnable(model, lower(model).whole().SerializeToString())
    rounding = Rounding(nodes, trials, Tolerance.of(kernel.body))
    served = replace(nodes, library=whole.library, every_kernel=True)
    triviality, telling, body = Triviality(model.graph), None, None
    try:
        body = trials.session(nodes, threads=1)
        sessions = [trials.session(served, provider) for provider in providers]
        for (feeds, want), session in ((c, s) for c in _accepted(kernel, body) for s in sessions):
            evidence = Evidence(rounding, feeds, _ALLOWANCE)
            pairs = enumerate(zip(session.run(feeds, _ALLOWANCE), want, strict=True))
            found = gravest(
                evidence.judge(i, f"{kernel.name} y{i}", *pair, True) for i, pair in pairs
            )
            if found.status == "failed":
                return Finding("failed", f"a kernel differs from its nodes: {found.detail}")
            if telling is None and found.status == "passed" and not triviality.of_run(want):
                telling = feeds
        # A kernel that is not registered is inlined, and its nodes agree with themselves.
        if telling is not None and any(
            kernel.name in trials.operators_run(served, telling, _ALLOWANCE, provider)
            for provider in providers
        ):
            return Finding("passed")
    except RuntimeFailure as failure:
        if body is not None or isinstance(failure, Crash):
            return Finding("failed", f"the kernel {kernel.name} does not run: {failure}")
    return Finding("inconclusive")
