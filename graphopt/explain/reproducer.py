"""Cutting a small model out of a large one, such that optimising it still fails."""

from __future__ import annotations

import itertools
import json
import os
import shlex
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from graphopt.errors import InputError
from graphopt.files import staging_beside
from graphopt.io.importing import import_model
from graphopt.io.lowering import graph_of, lower
from graphopt.io.reading import Source
from graphopt.io.runtime import RuntimeFailure
from graphopt.io.writing import write_model
from graphopt.ir.model import Model
from graphopt.ir.node import DeviceData, Node, Value
from graphopt.optimization import Optimization, Options
from graphopt.results.figures import node_count
from graphopt.verify.inputs import feeds as inputs
from graphopt.verify.inputs.feeds import Feeds
from graphopt.verify.judging.reference import Reference
from graphopt.verify.running.trials import Runnable
from graphopt.verify.running.variants import inlined
from graphopt.version import FORMAT_VERSION, VERSION

_MODEL, _INPUTS, _MANIFEST = "model.onnx", "inputs.npz", "reproducer.json"


@dataclass(frozen=True)
class Reproducer:
    """A model on which `graphopt optimize`, with these options, fails verification."""

    model: Model
    feeds: Feeds | None
    options: Options

    @property
    def nodes(self) -> int:
        return node_count(self.model.graph)

    def command(self, folder: Path) -> str:
        fed = [] if self.feeds is None else ["--inputs", str(folder / _INPUTS)]
        model = "./" * str(folder).startswith("-") + str(folder / _MODEL)
        return shlex.join(["graphopt", "optimize", model, *fed, *self.options.flags()])

    def save(self, folder: str | os.PathLike[str]) -> str:
        """Write the model and its inputs into a folder. Returns the command that fails."""
        target = Path(folder)
        if target.exists() and not (target / _MANIFEST).exists() and not _is_empty_folder(target):
            raise InputError(f"{target} is in the way, and graphopt did not write it")
        manifest = {"format": FORMAT_VERSION, "graphopt": VERSION, "command": self.command(Path())}
        with staging_beside(target) as draft:
            (draft / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
            write_model(lower(self.model), draft / _MODEL, external=False)
            if self.feeds is not None:
                _save_arrays(draft / _INPUTS, self.feeds)
            target.mkdir(exist_ok=True)
            (target / _INPUTS).unlink(missing_ok=True)
            for path in sorted(draft.iterdir(), key=lambda path: path.name != _MANIFEST):
                path.replace(target / path.name)
        return self.command(target)

    def fails(self, folder: Path) -> bool:
        """Tried from its files, as a user would."""
        try:
            self.save(folder)
            source = Source(folder / _MODEL)
            model = import_model(source)
            given = inputs.samples(model, None if self.feeds is None else folder / _INPUTS)
            return Optimization(source, model, self.options, given).fails()
        except Exception:  # a wrong pass may as well crash, which must not hide the first failure
            return False


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _save_arrays(path: Path, arrays: Feeds) -> None:
    """As `numpy.savez`, which cannot take an array named "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def storable(feeds: Feeds | None) -> Feeds | None:
    """None, so that inputs are made up, if an .npz file cannot hold these."""
    if feeds is None or not all(isinstance(array, np.ndarray) for array in feeds.values()):
        return None
    return {name: a.astype(str) if a.dtype == object else a for name, a in feeds.items()}


def _boundary(seed: Node, depth: int) -> list[Value]:
    """The values that feed the nodes within some steps upstream of one.

    Shape arithmetic is not cut, since an input would hide what is known of it.
    """
    inside, level, reach = {seed: None}, [seed], 0
    while level:
        sources = (value for node in level for value in node.operands if value.present)
        wanted = (
            value.node
            for value in sources
            if reach < depth or value.type.values is not None or not _can_be_fed(value)
        )
        level = [node for node in dict.fromkeys(wanted) if not (node.is_leaf or node in inside)]
        inside |= dict.fromkeys(level)
        reach += 1
    read = (value for node in inside for value in node.operands)
    return [v for v in dict.fromkeys(read) if v.present and not v.tensor and v.node not in inside]


def _can_be_fed(value: Value) -> bool:
    return value.dtype.is_plain and not value.type.is_sequence


def _declared(name: str, value: Value, array: Any, static: bool) -> onnx.ValueInfoProto:
    """Dynamic dims of one size get one name, as they are likely to be one dim."""
    sizes = [
        size if static or (value.shape is not None and value.shape[axis].is_const) else f"n{size}"
        for axis, size in enumerate(array.shape)
    ]
    return helper.make_tensor_value_info(name, value.dtype.code, sizes)


def _cut(model: Model, seed: Node, arrays: Mapping[Value, Any], static: bool) -> Model:
    """The seed as a model whose inputs, x0, x1, ..., stand for these values."""
    leaves = {value: DeviceData(value.type, f"x{i}").out for i, value in enumerate(arrays)}

    def visit(old: Node, _: Node) -> Sequence[Value] | None:
        cut_off = any(value in leaves for value in old.outputs)
        return [leaves.get(value, value) for value in old.outputs] if cut_off else None

    results = [value for value in seed.outputs if model.graph.use_count(value)]
    graph = inlined(graph_of(leaves.values(), results, "reproducer").transform(visit))
    for info, (value, array) in zip(graph.shell.input, arrays.items(), strict=True):
        info.CopyFrom(_declared(info.name, value, array, static))
    shell = onnx.ModelProto(ir_version=model.shell.ir_version, functions=model.shell.functions)
    return replace(model, graph=graph, shell=shell, defaults={})


def cuts(
    reference: Reference, model: Model, seeds: Sequence[Node], depths: Sequence[int]
) -> Iterator[tuple[Node, Model, Feeds | None]]:
    """Ever larger pieces of a model that end in one of the seeds, and what flows into each."""
    if reference.feeds is None:
        return
    tried: set[tuple[Node, frozenset[Value]]] = set()
    for depth, seed in itertools.product(depths, seeds):
        values = _boundary(seed, depth)
        if (seed, frozenset(values)) in tried or not all(map(_can_be_fed, values)):
            continue
        tried.add((seed, frozenset(values)))
        try:
            held = values and reference.trials.tensors(Runnable(model), values, reference.feeds)
        except RuntimeFailure:
            continue
        feeds = storable({f"x{i}": array for i, array in enumerate(held)})
        for static in (False, True):
            yield seed, _cut(model, seed, dict(zip(values, held, strict=True)), static), feeds
