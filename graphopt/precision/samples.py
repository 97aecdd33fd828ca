"""The made-up input that a budget is held on, if the user gives none."""

from __future__ import annotations

from contextlib import suppress

from graphopt.io.runtime import RuntimeFailure
from graphopt.ir import scalar as sc
from graphopt.ir.caches import LENGTH_AXIS, caches
from graphopt.ir.graph import Graph
from graphopt.ir.operators import known
from graphopt.verify.feeds import Feeds, Sample
from graphopt.verify.reference import Reference


def mildest_sample(reference: Reference) -> Sample:
    """The others are made to find faults. Noise in a cache would make a decoder err at random."""
    first = reference.cases.found[0]
    with suppress(KeyError, RuntimeFailure):
        if (feeds := _with_empty_caches(reference.side.model.graph, first.feeds)) is not None:
            reference.trials.session(reference.side).run(feeds, first.allowance)
            return Sample("", feeds)
    return Sample("", first.feeds)


def _with_empty_caches(graph: Graph, feeds: Feeds) -> Feeds | None:
    if not (found := caches(graph)):
        return None
    shaped = (value for value in graph.inputs if value.shape and value.name in feeds)
    sizes = {d: n for v in shaped for d, n in zip(v.shape or (), feeds[v.name].shape, strict=True)}
    past, total = (sc.evaluate(known(each.shape)[LENGTH_AXIS], sizes) for each in found[0])
    masks = {k: v[:, : total - past] for k, v in feeds.items() if v.shape[1:] == (total,)}
    return {**feeds, **masks, **{value.name: feeds[value.name][:, :, :0] for value, _ in found}}
