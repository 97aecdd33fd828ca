"""What `inspect` says of a model or a record when it is asked nothing in particular."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from graphopt.explain.listings import entries
from graphopt.explain.record import Record
from graphopt.explain.recorder import Recorder
from graphopt.io.fused import import_with_calls
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import blaming_invalid
from graphopt.ir.composites import NOTES
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, Device, Model, members
from graphopt.ir.text import listing, quoted
from graphopt.optimization import FORMAT_KEY, Optimization, Options
from graphopt.passes.context import TargetOption
from graphopt.results.account import account_of
from graphopt.results.figures import calls_by_kernel, interface, node_count, operator_counts
from graphopt.serving.header import read_header
from graphopt.serving.libraries import library_path, read_library

_LARGEST_WEIGHTS = 5


def _weights(model: Model) -> dict[str, Any]:
    nodes = dict.fromkeys(node for graph in model.graph.all_graphs() for node in graph.nodes)
    named = [(node.out.name, node.tensor) for node in nodes if node.tensor is not None]
    tensors = sorted([*named, *model.defaults.items()], key=lambda each: -each[1].nbytes)
    by_type = Counter[str]()
    for _, tensor in tensors:
        by_type[tensor.dtype.name] += tensor.nbytes
    largest = [
        {"name": name, "type": f"{tensor.dtype}{list(tensor.shape)}", "bytes": tensor.nbytes}
        for name, tensor in tensors[:_LARGEST_WEIGHTS]
    ]
    return {"count": len(tensors), "bytes": dict(by_type), "largest": largest}


def _kernels_for(device: Device, graph: Graph) -> list[dict[str, Any]]:
    def operators(call: Call) -> list[str]:
        own = (node for node in members(call.function) if node.origin.doc not in NOTES.values())
        return [node.op.name for node in own]

    return [
        {"name": name, "operators": operators(calls[0]), "uses": len(calls)}
        for name, calls in calls_by_kernel(graph).items()
        if calls[0].device is device
    ]


def model_listing(path: Path, hashes: bool) -> list[str]:
    """The main graph, and then each fusion's."""
    graph = import_with_calls(Source(path)).graph
    lines = listing(graph, hashes).splitlines()
    for name, calls in calls_by_kernel(graph).items():
        body = listing(calls[0].function, hashes).splitlines()
        lines += ["", f"{quoted(name)}:", *(f"    {line}" for line in body)]
    return lines


def of_model(path: Path) -> dict[str, Any]:
    source = Source(path)
    model, library = import_with_calls(source), library_path(path, read_header(path).metadata)
    whole = import_with_calls(source, tuple(Device)).graph if model.library_id else model.graph
    return {
        "bytes": source.size,
        "producer": f"{model.shell.producer_name} {model.shell.producer_version}".strip(),
        "ir_version": model.shell.ir_version,
        "opsets": {domain or "ai.onnx": version for domain, version in model.opsets.items()},
        **interface(model),
        "nodes": node_count(model.graph),
        "operators": operator_counts(model.graph),
        "weights": _weights(model),
        "optimised": any(entry.key == FORMAT_KEY for entry in model.shell.metadata_props),
        "library": read_library(library, model.call_domain)[0] if model.library_id else None,
        "kernels": _kernels_for(Device.ALL, model.graph),
        "cpu_kernels": _kernels_for(Device.CPU, whole),
        "gpu_kernels": _kernels_for(Device.GPU, whole),
        "account": account_of(whole, Device if model.library_id else ()),
    }


def planned(path: Path, target: TargetOption) -> Record:
    """What `optimize` would do, short of compiling."""
    with blaming_invalid(path):
        source = Source(path)
        run = Optimization(source, import_model(source), Options(target))
        recorder = Recorder(run)
        run.plan()
        return recorder.record()


def of_record(record: Record) -> dict[str, Any]:
    """What a dump does not record is None."""
    operators = {kernel["name"]: kernel["operators"] for kernel in record.stats.get("kernels", ())}
    uses = Counter(entry.op for entry in entries(record.stages[-1].listing) if entry.is_fusion)
    return {
        "passes": [
            {
                "step": stage.number,
                "name": stage.name,
                "nodes": stage.nodes,
                "seconds": stage.seconds,
                "rewrites": len(stage.rewrites),
            }
            for stage in record.stages
        ],
        "kernels": [
            {"name": name, "operators": operators.get(name), "uses": count}
            for name, count in uses.items()
        ],
        "refusals": [asdict(refusal) for refusal in record.refusals],
        "not_attention": [asdict(refusal) for refusal in record.not_attention],
        **{key: record.stats.get(key) for key in ("verification", "fault", "error")},
        **{key: record.stats.get(key) for key in ("account", "padding", "suggestions")},
    }
