"""Attention as one stage, with no buffer for its scores. Each device has a schedule for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import Formula, Index, Refusal, Stage, linear, load
from graphopt.fusion.decompose.products import terms
from graphopt.fusion.decompose.registry import Site
from graphopt.ir import scalar as sc
from graphopt.ir.attention import AttentionBlock
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import VIEWS
from graphopt.ir.scalar import Expr

DOT = sc.symbol("dot", FLOAT32)
_MOST_DEPTH = 512  # of a head, whose queries and results wait in the cache


class Untiled(Refusal):
    def __init__(self) -> None:
        super().__init__("its attention does not fit the tiles of a kernel")


class Factors(NamedTuple):
    """The values of an attention stage. `score` is in terms of DOT, the sum of `query * key`.

    If the weights are an output too, `weight` is the load of their place in it.
    """

    score: Expr
    value: Expr
    query: Expr
    key: Expr
    weight: Expr = sc.ZERO


def is_attention(stage: Stage) -> bool:
    return stage.reducer in reducers.ATTENTIONS


def _need_head(tensor: Formula) -> None:
    if (
        tensor.dtype.computed_as is not FLOAT32
        or not 1 < (tensor.shape[-1].static or 0) <= _MOST_DEPTH
    ):
        raise Untiled


def dots(queries: Formula, keys: Formula) -> Formula:
    """The first product, of keys that are transposed. Its sums are left for `attend` to place."""
    products = terms(queries, keys)
    _need_head(products)
    depth = sc.position("depth", products.shape[-1])

    def element(index: Index, guard: Expr) -> Expr:
        return sc.call("dot", products.at((*index, depth), guard))

    return Formula(queries.program, queries.dtype, products.shape[:-1], element)


def attend(
    scores: Formula, values: Formula, reducer: reducers.Reducer, weights: str = ""
) -> Formula:
    """softmax(scores) @ values, for scores that each follow from one of the `dots`.

    `weights` names the output that gets the softmax, if any does.
    """
    _need_head(values)
    products, stages = terms(scores, values), scores.program.stages
    if products.shape[-1] is sc.ONE:
        raise Untiled
    mixed = products.reduce(reducer, [len(products.shape) - 1])
    (term,), (wide, key_axis) = stages[-1].values, stages[-1].axes[-2:]
    found = [each for each in sc.walk([term]) if each.op == "dot"]
    if term.op != "mul" or len(found) != 1 or found[0].operand.op != "mul":
        raise Untiled
    score, value = term.args
    query, key = sorted(found[0].operand.args, key=lambda factor: key_axis in factor.free)
    if key_axis not in key.free - query.free or wide not in value.free - score.free:
        raise Untiled
    factors = Factors(sc.substitute(score, {found[0]: DOT}), value, query, key)
    if weights:
        if scores.shape[:-1] != products.shape[:-2]:  # several tasks would write one row
            raise Untiled
        scores.program.outputs.add(output := sc.symbol(weights, FLOAT32))
        place = linear((*stages[-1].axes[:-2], key_axis), scores.shape)
        factors = factors._replace(weight=load(output, place))
    stages[-1] = replace(stages[-1], values=tuple(factors))
    return mixed.view(products.shape[:-1])


def shown_weights(block: AttentionBlock, graph: Graph) -> Value | None:
    """Its weights, if they are an output and no more. Any other reader leaves it untiled."""
    if not (shown := block.shown(graph)):
        return None
    node, *others = shown
    later = block.nodes[block.nodes.index(node) + 1 : -1]
    is_final = all(each.kind in VIEWS for each in later)
    is_own = (
        graph.use_count(node.out) == block.reads[node.out] + 1
        and graph.outputs.count(node.out) == 1
    )
    if others or not (is_final and is_own) or node.out.dtype is not FLOAT32:
        raise Untiled
    return node.out


def rules_for(block: AttentionBlock, weights: str) -> dict[Node, Callable[[Site], Formula]]:
    """The scores take the place of the weights, and the second product does the softmax."""
    softmax = block.weighing[0]

    def mixed(site: Site) -> Formula:
        if site[0].shape[-1] is not site.tensor(block.scores).shape[-1]:
            raise Untiled  # a view may have cut the rows in other places
        reducer = reducers.GUARDED_ATTENTION if block.zeroes_nan else reducers.ATTENTION
        return attend(site[0], site[1], reducer, weights)

    return {
        block.product: lambda site: dots(site[0], site[1]),
        softmax: lambda site: site.tensor(block.scores),
        **{node: lambda site: site[2] for node in block.weighing if node.kind == "Where"},
        block.mixing: mixed,
    }
