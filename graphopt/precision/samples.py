"""The made-up input that a budget is held on, if the user gives none."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from graphopt.io.runtime import RuntimeFailure
from graphopt.ir import scalar as sc
from graphopt.ir.caches import LENGTH_AXIS, caches
from graphopt.ir.graph import Graph
from graphopt.ir.operators import known
from graphopt.verify.inputs.feeds import Feeds, Sample, flipped
from graphopt.verify.judging.compare import is_float
from graphopt.verify.judging.reference import Reference

_MIXING = ("Conv", "ConvTranspose", "Gather", "Gemm", "MatMul")


def lifelike_sample(reference: Reference) -> Sample:
    """The check's own inputs are made to find faults, and say little about rounding."""
    first, original = reference.cases.found[0], reference.runnable
    feeds, session = first.feeds, reference.trials.session(original)
    for change in (_with_empty_caches, _with_silence):
        with suppress(KeyError, RuntimeFailure):
            changed = change(original.model.graph, feeds)
            if changed and not any(map(_has_nan, session.run(changed, first.allowance))):
                feeds = changed
    return Sample("", feeds)


def lifelike_samples(reference: Reference) -> list[Sample]:
    """One, and the same with each switch the other way, so that both branches are measured."""
    first, session = lifelike_sample(reference), reference.trials.session(reference.runnable)
    samples = [first]
    for name, feeds in flipped(first.feeds):
        with suppress(RuntimeFailure):
            session.run(feeds, reference.cases.found[0].allowance)
            samples.append(Sample(f"made-up inputs with {name!r} flipped", feeds))
    return samples


def _has_nan(output: object) -> bool:
    return isinstance(output, np.ndarray) and is_float(output) and bool(np.isnan(output).any())


def _signals(graph: Graph) -> set[str]:
    """The inputs that a convolution reads before anything has mixed their elements."""
    sources = {value: value.name for value in graph.inputs if value.dtype.is_float}
    for node in graph.nodes:
        if node.kind not in _MIXING and node.operand(0) in sources:
            sources.update(dict.fromkeys(node.outputs, sources[node.operand(0)]))
    images = (node.operand(0) for node in graph.nodes if node.kind == "Conv")
    return {sources[image] for image in images if image in sources}


def _with_silence(graph: Graph, feeds: Feeds) -> Feeds | None:
    """Sounds and images have flat stretches. Errors add up there, and in noise they cancel."""
    signals = {name: feeds[name].copy() for name in _signals(graph) if np.ndim(feeds[name])}
    for signal in signals.values():
        signal[..., (signal.shape[-1] + 1) // 2 :] = 0
    return feeds | signals if signals else None


def _with_empty_caches(graph: Graph, feeds: Feeds) -> Feeds | None:
    """Noise in a cache would make a decoder err at random."""
    if not (found := caches(graph)):
        return None
    shaped = (value for value in graph.inputs if value.shape and value.name in feeds)
    sizes = {d: n for v in shaped for d, n in zip(v.shape or (), feeds[v.name].shape, strict=True)}
    past, total = (sc.evaluate(known(each.shape)[LENGTH_AXIS], sizes) for each in found[0])
    masks = {k: v[:, : total - past] for k, v in feeds.items() if v.shape[1:] == (total,)}
    return {**feeds, **masks, **{value.name: feeds[value.name][:, :, :0] for value, _ in found}}
