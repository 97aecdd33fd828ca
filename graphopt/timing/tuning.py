"""`--tune`: each kernel's candidates and its unfused nodes, timed on the model's own tensors."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import cpuinfo

from graphopt.cpu import schedules as cpu_schedules
from graphopt.errors import BuildError, InputError
from graphopt.fusion.kernel import Kernel
from graphopt.fusion.schedule.choice import Tuning
from graphopt.gpu import choices as gpu_choices
from graphopt.gpu.device import Gpu, gpus
from graphopt.gpu.sizes import limits
from graphopt.io.runtime import RuntimeFailure
from graphopt.ir import scalar as sc
from graphopt.ir.graph import Graph
from graphopt.ir.hashing import digest
from graphopt.ir.model import Call, Model
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import known
from graphopt.library import sources
from graphopt.library.build import build_library, library_id
from graphopt.library.cache import cache_folder, cached
from graphopt.partition.partitioner import Partitioner
from graphopt.partition.reasons import Reason
from graphopt.timing.stopwatch import Setup, Stopwatch, race
from graphopt.timing.workload import working_device, workloads
from graphopt.verify.inputs.feeds import Feeds
from graphopt.verify.kernels import alone
from graphopt.verify.running.trials import Runnable, trials

_SECONDS_PER_KERNEL = 0.5
_RUN_BYTES, _MAX_COPIES = 16 << 20, 16
_L2_FILLS, _MAX_PLACES = 3, 256  # a kernel whose tensors still fit is bound by its launch
_MARGIN = 0.97  # a rival must take less than this share of the default's time, in most rounds
_GRAINS = {"cpu": (-2, 2), "cuda": (-1, 1)}


def candidates(kernel: Kernel, gpu: Gpu | None, operands: Feeds) -> list[Kernel]:
    """The kernel; then with a finer and a coarser grain, and without a schedule that it takes."""
    device = "cpu" if gpu is None else "cuda"
    sizes = {} if gpu is None else limits(gpu)
    for value, array in zip(kernel.body.inputs, operands.values(), strict=True):
        given = (*known(value.shape), *(value.type.values or ()))
        numbers = (*array.shape, *(array.ravel().tolist() if value.type.values else ()))
        sizes |= {dim: n for dim, n in zip(given, numbers, strict=True) if not dim.is_const}
    choose = cpu_schedules.choose if device == "cpu" else gpu_choices.choose
    tunings = [Tuning(device, grain) for grain in _GRAINS[device]]
    for nest in kernel.usual.nests:
        offered = choose(nest, True, Tuning()).optional
        taken = [name for condition, name in offered if sc.evaluate(condition, sizes)]
        tunings += [Tuning(device, avoided=name) for name in taken[:1]]
    source = sources.cpu_source if device == "cpu" else sources.cuda_sources
    by_code: dict[str, Kernel] = {}
    for each in (
        kernel,
        *(Kernel(kernel.body, kernel.likely, kernel.device, tuning) for tuning in tunings),
    ):
        by_code.setdefault(str(source(each)).replace(each.key, ""), each)
    return list(by_code.values())


def winner(samples: Sequence[Sequence[float]]) -> int:
    """The first, unless another beats it clearly."""

    def upper_quartile(times: Sequence[float]) -> float:
        return statistics.quantiles([t / d for t, d in zip(times, samples[0], strict=True)])[-1]

    clear = [i for i, times in enumerate(samples) if i and upper_quartile(times) < _MARGIN]
    return min(clear, key=lambda i: statistics.median(samples[i]), default=0)


def places(gpu: Gpu, run_bytes: int) -> int:
    """How many copies of a run's tensors to go round, so that each has left L2 by its next turn."""
    return min(math.ceil(_L2_FILLS * gpu.l2_bytes / run_bytes), _MAX_PLACES)


@cache
def _hardware(gpu: Gpu | None) -> str:
    if gpu is not None:
        return str(gpu)
    cpu = cpuinfo.get_cpu_info()
    return f"cpu {cpu['arch']} {cpu.get('brand_raw')} {cpu['count']}"


class Tuner:
    """The partitioner gains the winners, and a refusal for each fusion that is undone.

    Calls inside If, Loop and Scan are left as they are.
    """

    def __init__(
        self,
        partitioner: Partitioner,
        target: str,
        feeds: Feeds | None,
        architectures: Sequence[str],
        on_progress: Callable[[float], None],
    ) -> None:
        self.partitioner, self.feeds, self.architectures = partitioner, feeds, architectures
        self.device = working_device(None if target == "all" else target)
        self.gpu = next(iter(gpus()), None) if self.device == "cuda" else None
        if self.device == "cuda" and self.gpu is None:
            raise InputError("--tune cannot ask the CUDA driver about the GPU: try --target cpu")
        self.on_progress, self.choices = on_progress, list[dict[str, Any]]()

    def run(self, model: Model) -> Graph:
        calls: dict[str, Call] = {}
        for node in model.graph.nodes:
            if isinstance(node, Call):
                calls.setdefault(node.op.name, node)
        chosen: dict[str, Kernel | None] = {}
        for name, operands in zip(calls, self._operands(model, [*calls.values()]), strict=False):
            chosen[name] = self._chosen(self.partitioner.kernels[name], operands, model)
            self.on_progress(len(chosen) / len(calls))

        def visit(_: Node, node: Node) -> Sequence[Value] | None:
            if not isinstance(node, Call):
                return None
            if (kernel := chosen[node.op.name]) is None:
                members = list(node.function.operators())
                self.partitioner.refusals[members[0], members[-1]] = Reason.MEASURED_SLOWER
                return node.function.apply(node.operands)
            self.partitioner.kernels[kernel.name] = kernel
            call = Call(kernel.name, node.function, node.operands, node.origin)
            call.known_types = node.types
            return call.outputs

        return model.graph.transform(visit)

    def _operands(self, model: Model, calls: Sequence[Call]) -> Iterator[Feeds]:
        """What each call is given when the model runs."""
        wanted = list(dict.fromkeys(v for call in calls for v in call.operands if v.tensor is None))
        arrays = dict(zip(wanted, self._tensors(model, wanted), strict=True))
        for call in calls:
            given = (arrays[v] if v.tensor is None else v.tensor.array() for v in call.operands)
            yield {f"x{index}": array for index, array in enumerate(given)}

    def _tensors(self, model: Model, values: Sequence[Value]) -> Sequence[Any]:
        complaint = "graphopt cannot make up inputs for it"
        with trials() as bench:
            for feeds in workloads(model, self.feeds):
                try:
                    return bench.tensors(Runnable(model), values, feeds)
                except RuntimeFailure as failure:
                    complaint = str(failure)
        raise InputError(f"--tune must run the model, and --inputs gives it feeds: {complaint}")

    def _chosen(self, kernel: Kernel, operands: Feeds, model: Model) -> Kernel | None:
        import onnxruntime

        shapes = [list(array.shape) for array in operands.values()]
        key = digest(kernel.key, shapes, _hardware(self.gpu), onnxruntime.__version__)
        entry = cache_folder() / "tuning" / f"{key}.json"
        was_cached = entry.exists()
        cached(
            entry, lambda path: path.write_text(json.dumps(self._timed(kernel, operands, model)))
        )
        choice = json.loads(entry.read_text())
        self.choices.append(
            {"kernel": kernel.name, "shapes": shapes, "cached": was_cached, **choice}
        )
        if choice["tuning"] is None:
            return None
        return Kernel(kernel.body, kernel.likely, kernel.device, Tuning(**choice["tuning"]))

    def _timed(self, kernel: Kernel, operands: Feeds, model: Model) -> Mapping[str, Any]:
        """The winner's tuning, which is None for the unfused nodes."""
        rivals = candidates(kernel, self.gpu, operands)
        model, setup = replace(model, library_id=library_id(rivals)), Setup(self.device)
        build = build_library(rivals, model.call_domain, self.device == "cuda", self.architectures)
        if build.missing:
            raise InputError(f"--tune needs kernels to time, but {build.missing[0]}")
        # Several calls to a run, as in a model: waking a CPU's threads would drown a single one.
        size = 1 + sum(array.nbytes for array in operands.values())
        copies = min(1 + _RUN_BYTES // size, _MAX_COPIES)
        feeds = {f"x{i}": array for i, array in enumerate([*operands.values()] * copies)}
        try:
            watches = [
                Stopwatch(alone(k, model, copies), build.library, feeds, setup) for k in rivals
            ]
        except RuntimeFailure as failure:
            raise BuildError(f"--tune cannot run the kernel {kernel.name}: {failure}") from None
        with suppress(RuntimeFailure):  # the provider may lack one of the operators
            watches.append(Stopwatch(alone(kernel, model, copies), None, feeds, setup))
        if self.gpu is not None:
            count = places(self.gpu, size * copies)
            for watch in watches:
                watch.bind(feeds, count)
                watch.seconds(count)  # which allocates the outputs
        samples = race(watches, _SECONDS_PER_KERNEL)
        best = winner(samples)
        return {
            "tuning": asdict(rivals[best].tuning) if best < len(rivals) else None,
            "default_seconds": statistics.median(samples[0]) / copies,
            "seconds": statistics.median(samples[best]) / copies,
        }
