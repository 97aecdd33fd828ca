"""One run of the optimiser, stage by stage. If a stage fails, the earlier ones can be looked at."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args

import onnx

from graphopt.editing.opset import with_opset
from graphopt.errors import InputError
from graphopt.fusion.kernel import Kernel
from graphopt.io.lowering import Lowered, lower
from graphopt.io.reading import Source
from graphopt.io.runtime import installation_warnings
from graphopt.io.writing import size_of
from graphopt.ir.graph import Graph
from graphopt.ir.making import Maker
from graphopt.ir.model import Device, Model
from graphopt.ir.node import Node
from graphopt.ir.quantisation import NarrowProducts
from graphopt.library.build import Build, build_library, library_id
from graphopt.padding.outputs import suggestions
from graphopt.padding.skipping import RowSkipping
from graphopt.padding.wide_masks import with_narrow_masks
from graphopt.partition.cpu.hoisting import with_unpacking_hoisted
from graphopt.partition.cpu.policy import CpuPolicy
from graphopt.partition.gpu import fuse_for_gpu
from graphopt.partition.partitioner import Partitioner
from graphopt.partition.shared import SharedPolicy
from graphopt.passes.context import Context, Pass, TargetOption
from graphopt.passes.manager import FINAL, REPEATED, PassManager, PassStep
from graphopt.platforms import platforms_named
from graphopt.precision.choices import Precision
from graphopt.precision.narrowing import Narrowing
from graphopt.precision.weights import stored_narrow
from graphopt.results import figures
from graphopt.results.account import account_of
from graphopt.serving.libraries import LIBRARY_KEY
from graphopt.verify.inputs.feeds import Sample
from graphopt.verify.judging.measures import Limit
from graphopt.verify.judging.reference import Criteria, Reference, Verdict
from graphopt.verify.models import Subject, verify
from graphopt.verify.running import worker
from graphopt.verify.running.crew import crew_size
from graphopt.verify.running.trials import Runnable, trials
from graphopt.version import FORMAT_VERSION, VERSION

Fuse = Literal["auto", "always", "never"]
Progress = Callable[[str, float | None], None]
FORMAT_KEY = "graphopt.format"
OPSET_STEP = "opset"
FUSING_PASSES = {Device.ALL: "fuse", Device.CPU: "fuse-products", Device.GPU: "fuse-cuda"}
SKIPPING_PASS = "skip-padding"
_DEVICES: dict[TargetOption, tuple[Device, ...]] = {
    "all": tuple(Device),
    "cpu": (Device.ALL, Device.CPU),
    "cuda": (Device.ALL, Device.GPU),
    "onnx": (),
}
_FUSING_SUMMARIES = {
    Device.ALL: "group memory-bound operators into kernels",
    Device.CPU: "pack weights; give products and attention kernels on the CPU",
    Device.GPU: "give convolutions' epilogues, depthwise ones and decoding kernels on a GPU",
}


def _fusing(device: Device, run: Callable[[Graph, Context], Graph]) -> Pass:
    return Pass(FUSING_PASSES[device], _FUSING_SUMMARIES[device], run)


def _narrowing(run: Callable[[Graph, Context], Graph]) -> Pass:
    return Pass("narrow", "with --precision: use fewer bits wherever the budget allows", run)


def _skipping(run: Callable[[Graph, Context], Graph]) -> Pass:
    return Pass(SKIPPING_PASS, "have the CPU's kernels skip the rows that nothing reads", run)


def all_passes() -> list[Pass]:
    def unchanged(graph: Graph, _: Context) -> Graph:
        return graph

    shared, cpu, gpu = (_fusing(device, unchanged) for device in Device)
    return [*REPEATED, *FINAL, _narrowing(unchanged), shared, cpu, _skipping(unchanged), gpu]


@dataclass(frozen=True)
class Options:
    """Those that decide the result and the verdict."""

    target: TargetOption = "all"
    fuse: Fuse = "auto"
    keep: tuple[str, ...] = ()
    arch: tuple[str, ...] = ()
    passes: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()
    rtol: float | None = None
    atol: float | None = None
    tune: bool = False
    limits: tuple[Limit, ...] = ()
    custom_ops: tuple[Path, ...] = ()
    opset: int | None = None
    platform: tuple[str, ...] = ()
    precision: Precision | None = None

    def __post_init__(self) -> None:
        for option, value, choices in (
            ("target", self.target, TargetOption),
            ("fuse", self.fuse, Fuse),
            ("precision", self.precision or "fp16", Precision),
        ):
            if value not in get_args(choices):
                known = ", ".join(get_args(choices))
                raise InputError(f"{option} is one of {known}, not {value!r}")
        for option, tolerance in (("rtol", self.rtol), ("atol", self.atol)):
            if tolerance is not None and not tolerance >= 0:
                raise InputError(f"{option} is a number from 0 up, not {tolerance}")
        names = [each.name for each in all_passes()]
        if unknown := {*(self.passes or ()), *self.skip}.difference(names):
            known = ", ".join(names)
            raise InputError(f"there is no pass {min(unknown)!r}; the passes are: {known}")
        platforms_named(self.platform)
        if self.precision in ("int8", "int4") and self.target == "onnx":
            raise InputError(
                f"{self.precision} needs onnxruntime's MatMulNBits, which --target onnx rules out"
            )
        if self.tune and "fuse" not in self.enabled:
            raise InputError("--tune needs kernels, and the other options rule them out")

    @property
    def enabled(self) -> set[str]:
        wanted = [each.name for each in all_passes()] if self.passes is None else self.passes
        is_fused = "fuse" in wanted and "fuse" not in self.skip and self.fuse != "never"
        devices = _DEVICES[self.target] if is_fused else ()
        ruled_out = [name for device, name in FUSING_PASSES.items() if device not in devices]
        ruled_out += [SKIPPING_PASS] * (Device.CPU not in devices)
        return set(wanted).difference(self.skip, ruled_out, ["narrow"] * (not self.precision))

    def flags(self) -> list[str]:
        """As they are given to `graphopt optimize`, less the defaults."""
        words = ["--tune"] * self.tune + [limit.flag for limit in self.limits]
        for name, value in asdict(replace(self, tune=False, limits=())).items():
            flag = f"--{name.replace('_', '-')}"
            for item in map(str, value if isinstance(value, tuple) else [value]):
                if value != getattr(Options, name):
                    words += [f"{flag}={item}"] if item.startswith("-") else [flag, item]
        return words


def _stamped(model: Model) -> Model:
    shell = onnx.ModelProto()
    shell.CopyFrom(model.shell)
    for entry in [entry for entry in shell.metadata_props if entry.key == LIBRARY_KEY]:
        shell.metadata_props.remove(entry)  # an earlier run's
    if all(entry.key != FORMAT_KEY for entry in shell.metadata_props):
        shell.metadata_props.add(key=FORMAT_KEY, value=str(FORMAT_VERSION))
    return replace(model, shell=shell)


class Optimization:
    """`plan`, `compile` and `verify` are called in that order."""

    def __init__(
        self,
        source: Source,
        original: Model,
        options: Options,
        samples: Sequence[Sample] = (),
        progress: Progress = lambda stage, fraction: None,
        started: float | None = None,
    ) -> None:
        self.source, self.original, self.options, self.samples = source, original, options, samples
        self.feeds = samples[0].feeds if samples else None
        self.progress, self._started = progress, started or time.perf_counter()
        self.history, self.optimised = figures.History(), original
        self.build, self.verdict = Build(), Verdict("skipped")
        self._partitioner = Partitioner(always=options.fuse == "always", keep=options.keep)
        first = original if options.opset is None else with_opset(original, options.opset)
        self._manager = PassManager(
            first, options.target, options.enabled, self._record, options.keep
        )
        self._row_skipping = RowSkipping(self._partitioner, Maker(first))
        self._tuned: dict[str, Any] = {}
        self._narrowed: Narrowing | None = None
        self.observers: list[Callable[[PassStep], None]] = []

    def _record(self, step: PassStep) -> None:
        self.history.record(step)
        for observer in self.observers:
            observer(step)

    def plan(self) -> None:
        self._record(PassStep("import", time.perf_counter() - self._started, self.original.graph))
        if self._manager.graph is not self.original.graph:
            self._record(PassStep(OPSET_STEP, 0, self._manager.graph))
        self.progress("Simplifying", None)
        try:
            self._manager.simplify()
            self._manager.run_on_whole(_narrowing(self._narrow))
            self.progress("Fusing", None)
            self._manager.run(_fusing(Device.ALL, self._fuse))
            self._manager.run(_fusing(Device.CPU, self._fuse_for_cpu))
            self._manager.run_on_whole(_narrowing(lambda *_: stored_narrow(self._manager.model)))
            self._manager.run(_skipping(self._skip_padding))
            self._manager.run(_fusing(Device.GPU, self._fuse_for_gpu))
            self._manager.run_on_whole(_fusing(Device.CPU, self._hoist_unpacking))
        finally:
            self.optimised = _stamped(self.model_of(self._manager.graph))

    def _narrow(self, graph: Graph, _: Context) -> Graph:
        """The budget would hide a fault of the passes before, so those are checked first."""
        options = self.options
        assert options.precision is not None
        self.progress("Measuring", None)
        with self._reference(Criteria()) as reference:
            if reference.fails(Runnable(self._manager.model)):
                return graph
            self._narrowed = Narrowing(
                self._manager.model, options.precision, options.keep, options.limits, reference
            )
        return self._narrowed.graph

    def _fuse(self, graph: Graph, _: Context) -> Graph:
        graph = self._partitioner.run(graph, SharedPolicy(for_cpu=self.options.target != "cuda"))
        if not self.options.tune or graph.shell is not self.original.graph.shell:
            return graph
        from graphopt.timing.tuning import Tuner  # a plain run does not pay for the import

        options, progress = self.options, partial(self.progress, "Tuning")
        tuner = Tuner(self._partitioner, options.target, self.feeds, options.arch, progress)
        self._tuned = {"tuning": tuner.choices}
        return tuner.run(self.model_of(graph))

    @cached_property
    def _cpu_policy(self) -> CpuPolicy:
        narrow = self._narrowed.products if self._narrowed else NarrowProducts()
        return CpuPolicy(self._manager.model, self._partitioner, narrow)

    def _fuse_for_cpu(self, graph: Graph, _: Context) -> Graph:
        graph = self._partitioner.run(graph, self._cpu_policy)
        return with_narrow_masks(graph, self._partitioner, Maker(self._manager.model))

    def _skip_padding(self, graph: Graph, _: Context) -> Graph:
        return self._row_skipping.run(graph)

    def _fuse_for_gpu(self, graph: Graph, _: Context) -> Graph:
        return fuse_for_gpu(graph, self._partitioner)

    def _hoist_unpacking(self, graph: Graph, _: Context) -> Graph:
        return with_unpacking_hoisted(graph, self._partitioner)

    def keep_steps(self) -> list[PassStep]:
        """A list that gets each step. Graphs share most of their nodes, so this is cheap."""
        steps: list[PassStep] = []
        self.observers.append(steps.append)
        return steps

    def model_of(self, graph: Graph) -> Model:
        """The whole model around the graph of any step."""
        model = self.original if graph is self.original.graph else self._manager.model
        return replace(model, graph=graph, library_id=library_id(self._kernels_of(graph)))

    def _kernels_of(self, graph: Graph) -> list[Kernel]:
        known = self._partitioner.kernels
        return [known[name] for name in figures.calls_by_kernel(graph)] if known else []

    @cached_property
    def kernels(self) -> list[Kernel]:
        return self._kernels_of(self.optimised.graph)

    @property
    def refusals(self) -> Mapping[tuple[Node, ...], str]:
        return {nodes: str(reason) for nodes, reason in self._partitioner.refusals.items()}

    @property
    def not_attention(self) -> Mapping[Node, str]:
        return self._manager.context.not_attention

    def compile(self, to_run: bool = True) -> None:
        compile_together([self], self.progress, to_run)

    @cached_property
    def _baseline(self) -> Runnable:
        given = self.source.path or self.source.proto.SerializeToString()
        return Runnable(self.original, None if self.original.is_edited else given)

    @cached_property
    def subject(self) -> Subject:
        return Subject(self._baseline, self.optimised, self.kernels, self.build)

    def reference(self) -> AbstractContextManager[Reference]:
        options = self.options
        limits = () if options.precision else options.limits
        limits = self._narrowed.budget if self._narrowed else limits
        return self._reference(Criteria(options.rtol, options.atol, limits))

    @contextmanager
    def _reference(self, criteria: Criteria) -> Iterator[Reference]:
        with trials(self.options.custom_ops) as bench:
            samples = self.samples or (self._narrowed.samples if self._narrowed else ())
            yield Reference(self._baseline, bench, samples, criteria)

    @property
    def unmet_budget(self) -> str:
        """Why nothing could have the precision that was asked for, if that is so."""
        return self._narrowed.complaint if self._narrowed else ""

    def verify(self, strict: bool = False) -> None:
        self.progress("Verifying", None)
        with self.reference() as reference:
            self.verdict = verify(self.subject, reference, strict)

    def fails(self) -> bool:
        """Go through all the stages, and say whether the result is wrong."""
        self.plan()
        self.compile()
        self.verify()
        return self.verdict.status == "failed"

    @cached_property
    def lowered(self) -> Lowered:
        return lower(self.optimised)

    @cached_property
    def _suggestions(self) -> list[dict[str, str]]:
        can_skip = {SKIPPING_PASS, FUSING_PASSES[Device.CPU]} <= self.options.enabled
        return list(suggestions(self._manager.model, self._manager.plain, can_skip))

    @cached_property
    def _account(self) -> dict[str, Any]:
        devices = _DEVICES[self.options.target] if "fuse" in self.options.enabled else ()
        return account_of(self.optimised.graph, devices, self._partitioner.reason_of)

    def stats(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "graphopt": VERSION,
            "target": self.options.target,
            "bytes": {"before": self.source.size, "after": size_of(self.lowered)},
            **self.history.stats(self.lowered.alias_count),
            **figures.fusion_stats(self.optimised, self.kernels, self.build),
            "account": self._account,
            "padding": list(map(asdict, self._row_skipping.findings)),
            "suggestions": self._suggestions,
            **self._tuned,
            **({"precision": self._narrowed.stats} if self._narrowed else {}),
            "verification": asdict(self.verdict),
            "warnings": [*self.build.missing, *installation_warnings()],
            "seconds": round(time.perf_counter() - self._started, 3),
        }


def compile_together(runs: Sequence[Optimization], progress: Progress, to_run: bool) -> Build:
    """One library serves all these plans. With `to_run`, there is one for this machine too."""
    kernels = list({kernel.name: kernel for run in runs for kernel in run.kernels}.values())
    if not kernels:
        return Build()
    compiled, options = partial(progress, "Compiling"), runs[0].options
    compiled(0)
    if to_run:
        worker.prepare(crew_size(len(kernels)))
    for run in runs:
        run.optimised = replace(run.optimised, library_id=library_id(kernels))
    domain, platforms = runs[0].optimised.call_domain, platforms_named(options.platform)
    with_cuda = options.target != "cpu"
    build = build_library(kernels, domain, with_cuda, options.arch, compiled, platforms, to_run)
    for run in runs:
        run.build = build
    return build
