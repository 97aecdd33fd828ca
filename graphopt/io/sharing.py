"""Writing many versions of a model into one folder, and each weight only once."""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path

import onnx

from graphopt.io.lowering import Lowered, initializers_in
from graphopt.io.writing import write_model
from graphopt.ir.tensor import Tensor


class SharedWeights:
    """A model's data file holds its new weights. For the rest, it points into earlier ones."""

    def __init__(self) -> None:
        self._stored: dict[Tensor, onnx.TensorProto] = {}

    def write(self, lowered: Lowered, path: Path) -> None:
        earlier, new = [], {}
        for name, tensor in lowered.weights.items():
            if tensor in self._stored:
                earlier.append(copy.copy(self._stored[tensor]))
                earlier[-1].name = name
            else:
                new[name] = tensor
        rest = replace(lowered, proto=lowered.with_initializers(earlier), weights=new)
        write_model(rest, path, external=True)
        for written in initializers_in(onnx.load(path, load_external_data=False).graph):
            if written.name in new and written.external_data:
                self._stored[new[written.name]] = written
