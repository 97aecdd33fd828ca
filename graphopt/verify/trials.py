"""Running any version of a model in onnxruntime, and looking at its inner tensors."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from graphopt.io.lowering import graph_of, lower
from graphopt.io.runtime import CPU, Session
from graphopt.io.sharing import SharedWeights
from graphopt.ir.graph import Graph
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import is_random
from graphopt.verify.feeds import Feeds


@dataclass(frozen=True)
class Side:
    """One of two models that are compared. `source` is the model as the user gave it."""

    model: Model
    source: Path | bytes | None = None
    library: Path | None = None

    @property
    def is_random(self) -> bool:
        return any(map(is_random, self.model.graph.operators()))


def _pinned(graph: Graph) -> Graph:
    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if node.bodies:
            bodies = {name: _pinned(body) for name, body in node.bodies.items()}
            return node.with_bodies(bodies, node.captured).outputs
        if not is_random(node):
            return None
        seeded = {"seed": 1 if node.kind == "Dropout" else 1.0, **node.attributes}
        return Node(node.op, node.operands, seeded, node.output_count, node.origin).outputs

    return graph.transform(visit)


class Trials:
    """Writes models to a temporary folder, with one seed for random operators that have none."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._weights = folder, SharedWeights()
        self._files: dict[Model, Path] = {}

    def session(self, side: Side, provider: str = CPU, optimised: bool = False) -> Session:
        return Session(self._file(side), side.library, provider, optimised=optimised)

    def _file(self, side: Side) -> Path | bytes:
        model, random = side.model, side.is_random
        if side.source is not None and not random:
            return side.source
        if model not in self._files:
            path = self.folder / f"{len(self._files)}.onnx"
            graph = _pinned(model.graph) if random else model.graph
            self._weights.write(lower(replace(model, graph=graph)), path)
            self._files[model] = path
        return self._files[model]

    def tensors(
        self, side: Side, values: Sequence[Value], feeds: Feeds, provider: str = CPU
    ) -> Sequence[Any]:
        """What these values of the main graph hold."""
        graph = side.model.graph
        outputs = graph_of([], values).shell.output
        for info in outputs:
            info.name = f"graphopt.probe.{info.name}"
        shell = onnx.GraphProto(name="probe", input=graph.shell.input, output=outputs)
        probe = replace(side.model, graph=Graph(graph.inputs, tuple(values), shell))
        return self.session(Side(probe, library=side.library), provider).run(feeds)


@contextmanager
def trials() -> Iterator[Trials]:
    with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
        yield Trials(Path(folder))
