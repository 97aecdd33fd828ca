"""Attention as one stage, with no buffer for its scores. Each device has a schedule for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import Formula, Index, Refusal, Stage
from graphopt.fusion.decompose.products import terms
from graphopt.fusion.decompose.registry import Site
from graphopt.ir import scalar as sc
from graphopt.ir.attention import AttentionBlock
from graphopt.ir.dtypes import FLOAT32
from graphopt.ir.node import Node
from graphopt.ir.scalar import Expr

DOT = sc.symbol("dot", FLOAT32)
_MOST_DEPTH = 512  # of a head, whose queries and results wait in the cache


class Untiled(Refusal):
    def __init__(self) -> None:
        super().__init__("its attention does not fit the tiles of a kernel")


class Factors(NamedTuple):
    """The values of an attention stage. `score` is in terms of DOT, the sum of `query * key`."""

    score: Expr
    value: Expr
    query: Expr
    key: Expr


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


def attend(scores: Formula, values: Formula, reducer: reducers.Reducer) -> Formula:
    """softmax(scores) @ values, for scores that each follow from one of the `dots`."""
    _need_head(values)
    products, stages = terms(scores, values), scores.program.stages
    if products.shape[-1] is sc.ONE:
        raise Untiled
    mixed = products.reduce(reducer, [len(products.shape) - 1])
    (term,), (wide, key_axis) = stages[-1].values, stages[-1].axes[-2:]
    found = [each for each in sc.walk([term]) if each.op == "dot"]
    if term.op != "mul" or len(found) != 1 or found[0].args[0].op != "mul":
        raise Untiled
    score, value = term.args
    query, key = sorted(found[0].args[0].args, key=lambda factor: key_axis in factor.free)
    if key_axis not in key.free - query.free or wide not in value.free - score.free:
        raise Untiled
    factors = Factors(sc.substitute(score, {found[0]: DOT}), value, query, key)
    stages[-1] = replace(stages[-1], values=tuple(factors))
    return mixed.view(products.shape[:-1])


def rules_for(block: AttentionBlock) -> dict[Node, Callable[[Site], Formula]]:
    """The scores take the place of the weights, and the second product does the softmax."""
    softmax = block.weighing[0]

    def mixed(site: Site) -> Formula:
        if site[0].shape[-1] is not site.tensor(block.scores).shape[-1]:
            raise Untiled  # a view may have cut the rows in other places
        reducer = reducers.GUARDED_ATTENTION if block.zeroes_nan else reducers.ATTENTION
        return attend(site[0], site[1], reducer)

    return {
        block.product: lambda site: dots(site[0], site[1]),
        softmax: lambda site: site.tensor(block.scores),
        **{node: lambda site: site[2] for node in block.weighing if node.kind == "Where"},
        block.mixing: mixed,
    }
