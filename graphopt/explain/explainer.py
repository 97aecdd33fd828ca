"""`--dump-dir` and `--report`. Both are written however the run ends."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from graphopt.errors import InputError, VerificationError
from graphopt.explain.dumps import Dumper
from graphopt.explain.fusions import kernel_texts
from graphopt.explain.page import page
from graphopt.explain.record import RecordedPass
from graphopt.explain.recorder import Recorder
from graphopt.files import replacing
from graphopt.io.lowering import lower
from graphopt.ir.text import Line
from graphopt.optimization import Optimization
from graphopt.passes.manager import PassStep
from graphopt.results.figures import calls_by_kernel


class Explainer:
    def __init__(
        self, run: Optimization, folder: Path | None, with_onnx: bool, report: Path | None
    ) -> None:
        originals = run.source.files
        if report is not None and report.exists() and any(map(report.samefile, originals)):
            raise InputError(f"writing {report} would overwrite the original model")
        if report is not None and report.exists() and not report.is_file():  # as /dev/null is
            raise InputError(f"{report} cannot be the report: name a file such as report.html")
        self._run, self._with_onnx, self._report = run, with_onnx, report
        self._dumper = None if folder is None else Dumper(folder, originals)
        self._recorder = Recorder(run, self._on_stage)

    def _on_stage(self, stage: RecordedPass, step: PassStep, lines: list[Line]) -> None:
        if self._dumper is not None:
            self._dumper.write_stage(stage, lines)
            if self._with_onnx:
                self._dumper.write_model(stage, lower(self._run.model_of(step.graph)))

    @cached_property
    def _kernels(self) -> dict[str, dict[str, str]]:
        run = self._run
        calls, with_cuda = calls_by_kernel(run.optimised.graph), run.options.target != "cpu"
        return {k.name: kernel_texts(k, calls[k.name], run.build, with_cuda) for k in run.kernels}

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return
        self._run.progress("Explaining", None)
        record = self._recorder.record()
        if isinstance(error, VerificationError):
            record.stats = error.stats
        elif error is not None:
            record.stats["error"] = "\n".join([str(error), *getattr(error, "__notes__", ())])
        if self._dumper is not None:
            self._dumper.write_index(record)
            self._dumper.write_kernels(self._kernels)
        if self._report is not None:
            with replacing(self._report) as draft:
                draft.write_text(page(self._run, record, self._kernels), encoding="utf-8")
