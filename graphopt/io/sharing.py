"""Writing many versions of a model into one folder, and each weight only once."""

from __future__ import annotations

from pathlib import Path

import onnx

from graphopt.io.lowering import Lowered
from graphopt.io.writing import write_model
from graphopt.ir.tensor import Tensor


class SharedWeights:
    """A model's data file holds its new weights. For the rest, it points into earlier ones."""

    def __init__(self) -> None:
        self._stored: dict[Tensor, onnx.TensorProto] = {}

    def write(self, lowered: Lowered, path: Path) -> None:
        proto, new = onnx.ModelProto(), {}
        proto.CopyFrom(lowered.proto)
        for name, tensor in lowered.weights.items():
            if tensor in self._stored:
                proto.graph.initializer.append(self._stored[tensor])
                proto.graph.initializer[-1].name = name
            else:
                new[name] = tensor
        write_model(Lowered(proto, new), path, external=True)
        for written in onnx.load(path, load_external_data=False).graph.initializer:
            if written.name in new and written.external_data:
                self._stored[new[written.name]] = written
