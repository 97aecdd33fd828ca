"""Running any version of a model in onnxruntime, and looking at its inner tensors."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from graphopt.errors import InputError
from graphopt.io.lowering import graph_of, lower
from graphopt.io.runtime import CPU, RuntimeFailure, trivial_model
from graphopt.io.sharing import SharedWeights
from graphopt.ir.graph import Graph
from graphopt.ir.model import Model
from graphopt.ir.node import Value
from graphopt.ir.operators import is_random
from graphopt.serving.cuda import cuda_options
from graphopt.verify.inputs.feeds import Feeds
from graphopt.verify.running.pinning import pinned
from graphopt.verify.running.worker import Allowance, Opening, RemoteSession, Worker, worker


@dataclass(frozen=True)
class Runnable:
    """A model with what it needs to be run. `source` is the model as the user gave it."""

    model: Model
    source: Path | bytes | None = None
    library: Path | None = None
    every_kernel: bool = False  # also those that the library would not serve on this machine

    @cached_property
    def is_random(self) -> bool:
        return any(map(is_random, self.model.graph.operators()))


def _for_worker(path: Path) -> Path:
    """The same file, to a process with another working folder and other descriptors."""
    if path.is_relative_to("/proc/self"):
        return Path("/proc", str(os.getpid()), *path.parts[3:])
    return path.absolute()


class Trials:
    """Writes models to a temporary folder, and runs them in a worker.

    Random operators are pinned: they draw the same numbers on every run, in a kernel or not.
    """

    def __init__(self, folder: Path, worker: Worker, custom_ops: Sequence[Path]) -> None:
        self.folder, self._worker, self._weights = folder, worker, SharedWeights()
        self._files: dict[Model, Path] = {}
        self._seeded: set[Model] = set()  # whose draws repeat only in a new session
        self._custom_ops: list[Path] = []
        for path in custom_ops:
            self._custom_ops.append(_for_worker(path))
            try:
                RemoteSession(worker, Opening(trivial_model(), custom_ops=self._custom_ops))
            except RuntimeFailure as failure:
                raise InputError(f"the custom operators in {path} do not load: {failure}") from None

    def abandon(self) -> None:
        """From another thread: what runs now fails, and so does all that follows."""
        self._worker.abandon()

    def session(self, runnable: Runnable, provider: str = CPU, threads: int = 0) -> RemoteSession:
        """On a GPU it has the attention kernels that the model is to be served with."""
        opening = self._opening(runnable, provider, threads)
        return RemoteSession(self._worker, opening, afresh=runnable.model in self._seeded)

    def operators_run(
        self, runnable: Runnable, feeds: Feeds, allowance: Allowance, provider: str = CPU
    ) -> set[str]:
        """By onnxruntime's own account, in nested graphs too. An inlined function is not one."""
        opening = replace(self._opening(runnable, provider), profile=self.folder / "profile")
        session = RemoteSession(self._worker, opening)
        session.run(feeds, allowance)
        return session.operators_run()

    def _opening(self, runnable: Runnable, provider: str, threads: int = 0) -> Opening:
        model = self._file(runnable)
        return Opening(
            model if isinstance(model, bytes) else _for_worker(model),
            runnable.library and _for_worker(runnable.library),
            provider,
            self._custom_ops,
            threads,
            cuda_options(info.SerializeToString() for info in runnable.model.graph.shell.input),
            runnable.every_kernel,
        )

    def _file(self, runnable: Runnable) -> Path | bytes:
        model, random = runnable.model, runnable.is_random
        if runnable.source is not None and not random:
            return runnable.source
        if model not in self._files:
            path = self.folder / f"{len(self._files)}.onnx"
            written = pinned(model) if random else model
            self._weights.write(lower(written), path)
            if random and Runnable(written).is_random:
                self._seeded.add(model)
            self._files[model] = path
        return self._files[model]

    def tensors(
        self, runnable: Runnable, values: Sequence[Value], feeds: Feeds, provider: str = CPU
    ) -> Sequence[Any]:
        """What these values of the main graph hold."""
        return self.probe(runnable, values, provider).run(feeds)

    def probe(
        self, runnable: Runnable, values: Sequence[Value], provider: str = CPU
    ) -> RemoteSession:
        """A session whose outputs are these values of the main graph."""
        graph = runnable.model.graph
        outputs = graph_of([], values).shell.output
        for info in outputs:
            info.name = f"graphopt.probe.{info.name}"
        shell = onnx.GraphProto(name="probe", input=graph.shell.input, output=outputs)
        probe = replace(runnable.model, graph=Graph(graph.inputs, tuple(values), shell))
        return self.session(Runnable(probe, library=runnable.library), provider)


@contextmanager
def trials(custom_ops: Sequence[Path] = ()) -> Iterator[Trials]:
    scratch = tempfile.TemporaryDirectory(prefix="graphopt-", ignore_cleanup_errors=True)
    with scratch as folder, worker() as made:
        yield Trials(Path(folder), made, custom_ops)
