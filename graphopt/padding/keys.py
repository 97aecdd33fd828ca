"""Attention as a reader of rows: its masks may give some keys no weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from graphopt.ir import scalar as sc
from graphopt.ir.attention import AttentionBlock, blocks_in
from graphopt.ir.dtypes import BOOL, FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.masks import bias_of, masking_nodes
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown
from graphopt.ir.rows import MASK_SLOTS, Place
from graphopt.padding.readers import Grid, Rows
from graphopt.padding.scores import score_bound
from graphopt.passes.attention.sizes import likely_shape
from graphopt.passes.rewriter import need

_UNDERFLOW = 110  # a score that is this far below another has a weight of exactly zero
_KEY_PADDING = 4  # MultiHeadAttention's operand
# Scores that have no proved bound are taken to stay below these, as the attention pass takes them.
_ORDINARY_SCORES = {"float16": 3e4, "float32": 1e29}


@dataclass(frozen=True)
class MaskedKeys:
    """`bias` makes what the masks add to the scores, which broadcasts to [batch, heads, queries,
    keys]. Two with one `identity` have the same. None in `operands` stands for a whole operand.
    """

    queries: Value
    query_axis: int
    keys: Rows
    operands: Mapping[tuple[Node, int], Rows | None]
    bias: Callable[[Grid], Value]
    identity: Hashable
    masks: tuple[Value, ...]
    bound: Callable[[], float]

    @property
    def gap(self) -> float:
        """A key whose bias is this far below its query's highest gets no weight."""
        return 2 * min(self.bound(), _ORDINARY_SCORES[self.queries.dtype.name]) + _UNDERFLOW


def masked_keys(graph: Graph) -> Iterator[MaskedKeys]:
    for node in graph.nodes:
        with suppress(NotKnown):
            need(node.kind in MASK_SLOTS and node.out.dtype.name in _ORDINARY_SCORES)
            need(not any(map(graph.use_count, node.outputs[1:])))
            yield _of_operator(node)
    for block in blocks_in(graph):
        with suppress(NotKnown):
            need(block.scores.dtype.name in _ORDINARY_SCORES)
            need(set(block.shown(graph)) <= set(block.weighing))
            yield _of_block(block)


def _of_operator(node: Node) -> MaskedKeys:
    query, key, value = node.operands[:3]
    slot = MASK_SLOTS[node.kind]
    mask, padding = node.operand(slot), node.operand(_KEY_PADDING)
    windows = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    need(not any(each.present for each in node.operands[slot + 1 :]) and max(windows) < 0)
    need(not padding.present or len(likely_shape(padding)) == 2)
    keys, values = (Rows.along(likely_shape(x), len(likely_shape(x)) - 2) for x in (key, value))
    query_axis = len(likely_shape(query)) - 2
    is_causal = bool(node.attribute("is_causal") or node.attribute("unidirectional"))
    need(keys.tokens == values.tokens and (mask.present or padding.present or is_causal))
    need(not is_causal or likely_shape(query)[query_axis] is keys.token.size)
    need(not mask.present or likely_shape(mask)[-1:] == (keys.token.size,))
    while mask.kind == "Expand" and likely_shape(mask.node.operand(0))[-1:] == (keys.token.size,):
        mask = mask.node.operand(0)  # its sizes may be read from a tensor that comes late
    filler = node.attribute("mask_filter_value", -10000.0)

    def bias(grid: Grid) -> Value:
        make = grid.make
        total = zero = make.number(0, FLOAT32)
        if mask.present and mask.dtype is BOOL:
            total = make("Where", mask, zero, -math.inf)
        elif mask.present:
            total = make.cast(mask, FLOAT32)
        if padding.present:
            is_kept = make("Greater", make.unsqueezed(make.cast(padding, FLOAT32), [1, 2]), 0)
            total = make("Add", total, make("Where", is_kept, zero, filler))
        if is_causal:
            positions = make.cast(grid.positions, FLOAT32)
            is_future = make("Greater", positions, make.unsqueezed(positions, [1]))
            total = make("Add", total, make("Where", is_future, -FLOAT32.largest, zero))
        return total

    operands = {(node, 1): keys, (node, 2): values, (node, slot): None}
    masks = tuple(each for each in (mask, padding) if each.present)
    identity, bound = (masks, is_causal, filler), partial(score_bound, node)
    return MaskedKeys(query, query_axis, keys, operands, bias, identity, masks, bound)


def _of_block(block: AttentionBlock) -> MaskedKeys:
    chain, inside = masking_nodes(block), set(block.nodes)
    uses = [(n, slot) for n in chain for slot, v in enumerate(n.operands) if v.node not in inside]
    masks = tuple(node.operands[slot] for node, slot in uses)
    need(block.scores.type.rank == 4 and any(mask.item is None for mask in masks))
    batch, _, _, length = likely_shape(block.scores)
    need(batch.hi > 0 and length.hi > 1)

    def rows_in(operand: Value, axis: int) -> Rows:
        shape = likely_shape(operand)
        need(len(shape) > 2 and shape[axis] is length and shape[0] % batch is sc.ZERO)
        samples = None if batch is sc.ONE else Place(0, batch, shape[0] // batch)
        return Rows(samples, Place(len(shape) + axis, length))

    keys, values = rows_in(block.operands[1], -1), rows_in(block.operands[2], -2)
    operands = {(block.product, 1): keys, (block.mixing, 1): values, **dict.fromkeys(uses)}
    identity = tuple((n.kind, *(v.node in inside or v for v in n.operands)) for n in chain)

    def bias(grid: Grid) -> Value:
        return grid.make.cast(bias_of(block), FLOAT32)

    return MaskedKeys(block.scores, 2, keys, operands, bias, identity, masks, lambda: math.inf)
