"""The operators that are all of attention, or its rotary embedding, in terms of its one stage.

Their operands are brought to [batch, heads, length, depth] first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.attending import attend, dots
from graphopt.fusion.decompose.primitives import (
    Buffer,
    Formula,
    Index,
    Refusal,
    Stage,
    check,
    linear,
    load,
    positions,
)
from graphopt.fusion.decompose.products import transposed
from graphopt.fusion.decompose.registry import CPU_DECOMPOSITIONS, Site
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BOOL, FLOAT32, INT64
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape

rule = CPU_DECOMPOSITIONS.on
_WINDOWS_OPSET = 25
Score = Callable[[Expr, Index], Expr]  # of a scaled product, at (batch, head, query, key)
Start = Callable[[Expr, Expr], Expr]  # a position in a sample, under a guard
Row = Callable[[Index, Expr], Index]  # where a token's angles are in the tables, under a guard


def _refuse(site: Site, operands: Sequence[int] = (), attributes: Sequence[str] = ()) -> None:
    given = [f"its operand {slot}" for slot in operands if site.node.operand(slot).present]
    given += [
        name for name in attributes if site.node.attribute(name) not in (None, 0, -1, b"NONE")
    ]
    if given:
        raise Refusal(f"kernels have no {site.node.op.name} with {given[0]}")


def _refuse_unreturned_cache(site: Site, slot: int) -> None:
    """onnxruntime appends to a cache only in its results."""
    node = site.node
    if node.operand(slot).present and (node.output_count < 3 or {1, 2} & {*node.omitted}):
        raise Refusal(f"kernels have no {node.op.name} that takes a cache and returns none")


def _shaped(x: Formula, shape: Shape) -> Formula:
    """With sizes that the operator wants equal to these, and does not broadcast."""
    if len(x.shape) != len(shape):
        raise Refusal("an operand of attention has another rank than kernels take")
    x.program.require(sc.and_(*map(sc.eq, x.shape, shape)), "the operands of attention do not fit")
    return x.view(shape)


def _by_head(x: Formula, heads: int, first: int = 0, of: int = 0) -> Formula:
    """Some `heads` from the `first`, among the `of` that lie side by side at each position."""
    if len(x.shape) == 4:
        return x
    if len(x.shape) != 3 or heads < 1 or not (width := x.shape[2].static) or width % (of or heads):
        raise Refusal("the size of a head is not a constant")
    depth = width // (of or heads)
    shape = (x.shape[0], sc.const(heads), x.shape[1], sc.const(depth))
    return x.moved(shape, lambda i: (i[0], i[2], (i[1] + first) * depth + i[3]))


def _by_position(x: Formula) -> Formula:
    batch, heads, length, depth = x.shape
    turned = x.moved((batch, length, heads, depth), lambda i: (i[0], i[2], i[1], i[3]))
    return turned.view((batch, length, heads * depth))


def _extended(
    past: Formula | None,
    new: Formula,
    length: Expr | None = None,
    start: Start | None = None,
) -> Formula:
    """A cache with the new positions at its end, or at a `start` for each batch, and then zeros."""
    batch, heads, count, depth = new.shape
    held = past.shape[2] if past is not None and len(past.shape) == 4 else sc.ZERO
    old = past and _shaped(past, (batch, heads, held, depth))

    def element(index: Index, guard: Expr) -> Expr:
        place = index[2] - (start(index[0], guard) if start else held)
        is_new = (place >= 0) & (place < count) if start else place >= 0
        value = sc.where(is_new, new.at((*index[:2], place, index[3]), guard & is_new), 0)
        is_old = (place < 0) & (index[2] < held)
        return value if old is None else sc.where(is_old, old.at(index, guard & is_old), value)

    return Formula(
        new.program,
        new.dtype,
        (batch, heads, held + count if length is None else length, depth),
        element,
    )


def _appended(name: str, new: Formula, length: Expr, used: Expr, start: Start) -> Formula:
    """The first `used` positions of an output that holds the cache already, once the new ones are
    stored there."""
    (batch, heads, _, depth), index = new.shape, positions("i", new.shape)
    shape = (batch, heads, length, depth)
    cache = Buffer(sc.symbol(name, new.dtype), sc.product(shape))
    place = linear((*index[:2], start(index[0], sc.TRUE) + index[2], index[3]), shape)
    stored = sc.cast(new.at(index, sc.TRUE), new.dtype)
    new.program.stages.append(Stage(cache, place, (stored,), index))
    new.program.outputs.add(cache.symbol)

    def element(index: Index, guard: Expr) -> Expr:
        return sc.cast(load(cache.symbol, linear(index, shape), guard), new.dtype.computed_as)

    return Formula(new.program, new.dtype, (batch, heads, used, depth), element)


def _zeroed_after(values: Formula, end: Start) -> Formula:
    """What a buffer holds beyond a sample's own tokens may be NaN, which no weight of 0 hides."""

    def element(index: Index, guard: Expr) -> Expr:
        return sc.where(index[2] < end(index[0], sc.TRUE), values.at(index, guard), 0)

    return Formula(values.program, values.dtype, values.shape, element)


def _attend(
    site: Site, query: Formula, key: Formula, value: Formula, score: Score, spares: bool = False
) -> Formula:
    """If it `spares` a query that sees no key, the result for that one is 0, and not NaN."""
    (batch, heads, _, depth), (_, shared, keys, _) = query.shape, key.shape
    if not (heads.is_const and shared.is_const and depth.is_const) or int(heads) % int(shared):
        raise Refusal("the number or the size of the heads is not a constant")

    def repeated(x: Formula, size: Expr) -> Formula:
        x, copies = _shaped(x, (batch, shared, keys, size)), heads // shared
        return x.moved((batch, heads, keys, size), lambda i: (i[0], i[1] // copies, *i[2:]))

    products = dots(query, transposed(repeated(key, depth)))
    scale = site.node.attribute("scale") or 1 / math.sqrt(int(depth))
    cap = site.node.attribute("softcap", 0.0)

    def element(index: Index, guard: Expr) -> Expr:
        scaled = products.at(index, guard) * scale
        return score(sc.call("tanh", scaled / cap) * cap if cap > 0 else scaled, index)

    scores = Formula(site.program, query.dtype, products.shape, element)
    reducer = reducers.SPARING_ATTENTION if spares else reducers.ATTENTION
    return attend(scores, repeated(value, value.shape[3]), reducer)


def _bias(given: Formula | None, query: Formula, keys: Expr) -> Callable[[Index], Expr]:
    if given is None:
        return lambda _: sc.const(-0.0, query.dtype.computed_as)
    if len(given.shape) != 4:
        raise Refusal("an attention bias has another rank than 4")
    full = _shaped(given, (*given.shape[:2], query.shape[2], keys)).broadcast(
        (*query.shape[:3], keys)
    )
    return lambda index: full.at(index, sc.TRUE)


def _from(vector: Formula, start: Expr, length: Expr) -> Formula:
    return vector.moved((length,), lambda index: [index[0] + start])


@rule("com.microsoft::MultiHeadAttention")
def _multi_head(site: Site) -> Sequence[Formula]:
    _refuse(site, operands=(8, 9))
    site.refuse_outputs(3)
    _refuse_unreturned_cache(site, 6)
    node, heads = site.node, site.node.attribute("num_heads", 0)
    if not (node.operand(1).present and node.operand(2).present) or len(site[0].shape) != 3:
        raise Refusal("kernels have no MultiHeadAttention with packed operands")
    operands, offset = [site[0], site[1], site[2]], sc.ZERO
    for slot, x in enumerate(operands if node.operand(3).present else ()):
        if len(x.shape) != 3:
            raise Refusal("kernels add no bias to keys that come by head")
        part = _from(site[3], offset, x.shape[2])
        operands[slot], offset = site.program.pointwise(sc.add, x, part), offset + x.shape[2]
    if node.operand(3).present:
        _shaped(site[3], (offset,))
    query, key, value = (_by_head(x, heads) for x in operands)
    if len(site[1].shape) == 4:
        _refuse(site, operands=(6, 7))
        site.refuse_outputs(1, 2)
    past = site[6].shape[2] if node.operand(6).present and len(site[6].shape) == 4 else sc.ZERO
    key, value = _extended(site.optional(6), key), _extended(site.optional(7), value)
    keys, lowest = key.shape[2], -FLOAT32.largest
    bias, padding = _bias(site.optional(5), query, keys), site.optional(4)
    if padding is not None and len(padding.shape) != 2:
        raise Refusal("kernels take a key padding mask only as [batch, keys]")
    padding = padding and _shaped(padding, (query.shape[0], keys))

    def score(scaled: Expr, index: Index) -> Expr:
        mask = sc.const(-0.0, FLOAT32)
        if padding is not None:
            is_kept = sc.cast(padding.at((index[0], index[3]), sc.TRUE), FLOAT32) > 0
            mask = sc.where(is_kept, mask, node.attribute("mask_filter_value", -10000.0))
        if node.attribute("unidirectional"):  # the last query sees all keys, however many
            is_future = (index[3] > index[2] + past) & (index[2] < query.shape[2] - 1)
            mask = sc.where(is_future, lowest, mask)
        return scaled + (bias(index) + mask)

    return _by_position(_attend(site, query, key, value, score)), key, value


@rule("Attention")
def _standard(site: Site) -> Sequence[Formula]:
    _refuse(site, operands=(6,))
    site.refuse_outputs(3)
    node, mask = site.node, site.optional(3)
    query = _by_head(site[0], node.attribute("q_num_heads", 0))
    key, value = (_by_head(site[slot], node.attribute("kv_num_heads", 0)) for slot in (1, 2))
    past = site[4].shape[2] if node.operand(4).present and len(site[4].shape) == 4 else sc.ZERO
    key, value = _extended(site.optional(4), key), _extended(site.optional(5), value)
    keys = key.shape[2]
    if (
        node.attribute("softmax_precision", FLOAT32.code) != FLOAT32.code
        or node.attribute("scale") == 0
    ):
        raise Refusal("kernels take a softmax in float32, of scores with a scale")
    if mask is not None:
        if not mask.shape or mask.dtype not in (BOOL, query.dtype):
            raise Refusal("kernels take a mask of bools, or of the queries' type")
        mask = _shaped(mask, (*mask.shape[:-1], keys)).broadcast((*query.shape[:3], keys))
    before, after = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    after = 0 if node.attribute("is_causal") else after
    # onnxruntime's own kernel, which serves the older opsets, takes the lowest number for -inf.
    is_older = node.op.version < _WINDOWS_OPSET
    hiding = -query.dtype.largest if is_older else -math.inf
    # It also shows every key to a lone query that follows a past.
    sees_all = sc.eq(query.shape[2], 1) & (past > 0) if is_older else sc.FALSE

    def score(scaled: Expr, index: Index) -> Expr:
        ahead = index[3] - index[2] - past
        reach = sc.where(sees_all, keys, after)
        is_seen = sc.and_(
            ahead >= -before if before >= 0 else None, ahead <= reach if after >= 0 else None
        )
        if mask is not None and mask.dtype is BOOL:
            is_seen &= mask.at(index, sc.TRUE)
        elif mask is not None:
            term = mask.at(index, sc.TRUE)
            scaled, is_seen = scaled + term, is_seen & ~(term <= hiding)
        return sc.where(is_seen, scaled, -math.inf)

    mixed = _attend(site, query, key, value, score, spares=True)
    return _by_position(mixed) if len(site[0].shape) == 3 else mixed, key, value


def _position(chosen: Expr, size: Expr, guard: Expr) -> Expr:
    """A tensor's element as an index below `size`. Any other is an error."""
    wide = sc.cast(chosen, INT64)
    is_valid = check((wide >= 0) & (wide < sc.cast(size, INT64)), guard)
    return sc.wrap_index(sc.where(is_valid, wide, 0), size)


def _rotated(x: Formula, cos: Formula, sin: Formula, row: Row, turned: int = 0) -> Formula:
    """The first `turned` of a head take part."""
    if not (half := cos.shape[-1].static) or 2 * half > (x.shape[3].static or 0):
        raise Refusal("the size of a rotary embedding is not a constant")
    if turned not in (0, 2 * half):
        raise Refusal("a rotary embedding's tables do not have one angle for each pair")
    sin = _shaped(sin, cos.shape)
    x.program.require(
        (sc.product(cos.shape) > 0) | sc.eq(sc.product(x.shape), 0), "a table is empty"
    )

    def element(index: Index, guard: Expr) -> Expr:
        *outer, place = index
        is_turned, angle = place < 2 * half, (*row(index, guard), place % half)
        own = x.at(index, guard)
        other = x.at((*outer, (place + half) % (2 * half)), guard)
        across = sc.where(place % (2 * half) < half, -other, other) * sin.at(angle, guard)
        return sc.where(is_turned, own * cos.at(angle, guard) + across, own)

    return Formula(x.program, x.dtype, x.shape, element)


def _counting(first: Formula, tokens: Shape) -> Formula:
    def element(index: Index, guard: Expr) -> Expr:
        return first.at((), guard) + sc.cast(index[1], first.dtype)

    return Formula(first.program, first.dtype, tokens, element)


@rule("RotaryEmbedding", "com.microsoft::RotaryEmbedding")
def _rotary(site: Site) -> Formula:
    _refuse(site, attributes=("interleaved", "is_packed_batching"))
    node = site.node
    if node.attribute("scale", 1.0) != 1:
        raise Refusal("kernels have no RotaryEmbedding with a scale")
    slots = (1, 2, 3) if node.kind == "RotaryEmbedding" else (2, 3, 1)
    cos, sin, ids = site[slots[0]], site[slots[1]], site.optional(slots[2])
    heads = node.attribute("num_heads") or (site[0].shape[-1] // (cos.shape[-1] * 2)).static
    x = _by_head(site[0], heads or 0)
    tokens = (x.shape[0], x.shape[2])
    if ids is None:
        cos = _shaped(cos, (*tokens, cos.shape[-1]))
    elif len(cos.shape) != 2:
        raise Refusal("kernels take a table with a row for each position")
    elif len(ids.shape) < 2:
        ids = _counting(ids.view(()), tokens)
    else:
        ids = _shaped(ids, tokens)

    def row(index: Index, guard: Expr) -> Index:
        token = (index[0], index[2])
        return token if ids is None else (_position(ids.at(token, guard), cos.shape[0], guard),)

    result = _rotated(x, cos, sin, row, node.attribute("rotary_embedding_dim", 0))
    return _by_position(result) if len(site[0].shape) == 3 else result


@rule("com.microsoft::GroupQueryAttention")
def _grouped(site: Site) -> Sequence[Formula]:
    """Each batch's new tokens go after its own past ones, unless they are the whole sequence."""
    node = site.node
    options = (
        "rotary_interleaved smooth_softmax qk_output sliding_window_cache k_quant_type v_quant_type"
    )
    _refuse(site, operands=range(9, len(node.operands)), attributes=options.split())
    site.refuse_outputs(3)
    if node.attribute("causal", 1) != 1 or len(site[0].shape) != 3:
        raise Refusal("kernels have no GroupQueryAttention that is not causal")
    heads, shared = node.attribute("num_heads", 0), node.attribute("kv_num_heads", 0)
    window = node.attribute("local_window_size", -1)
    if node.operand(1).present:
        query, key, value = map(_by_head, (site[0], site[1], site[2]), (heads, shared, shared))
    else:
        parts = ((heads, 0), (shared, heads), (shared, heads + shared))
        query, key, value = (_by_head(site[0], n, first, heads + 2 * shared) for n, first in parts)
    (batch, _, count, depth), (total,) = query.shape, known(node.operand(6).type.values)
    key, value = (_shaped(x, (batch, sc.const(shared), count, depth)) for x in (key, value))
    length = known(node.outputs[1].shape)[2] if node.output_count > 1 else total
    lasts = site[5].view((batch,))
    site.program.require(total >= count, "there are more new tokens than total_sequence_length")

    def past(sample: Expr, guard: Expr) -> Expr:
        held = sc.cast(lasts.at((sample,), guard), INT64) + 1 - sc.cast(count, INT64)
        return _position(sc.where(sc.eq(count, total), 0, held), length - count + 1, guard)

    def row(index: Index, guard: Expr) -> Index:
        own = sc.cast(past(index[0], guard) + index[2], INT64)
        return (_position(own, site[7].shape[0], guard),)

    if node.attribute("do_rotary"):
        query, key = (_rotated(x, site[7], site[8], row) for x in (query, key))
    caches = [site.program.in_place.get(result) for result in node.outputs[1:3]]
    if any(caches):
        keys, values = map(known, caches)
        key, value = (
            _appended(keys, key, length, total, past),
            _appended(values, value, length, total, past),
        )
        value = _zeroed_after(value, lambda sample, guard: past(sample, guard) + count)
    else:
        key = _extended(site.optional(3), key, length, past)
        value = _extended(site.optional(4), value, length, past)

    def score(scaled: Expr, index: Index) -> Expr:
        last = _position(lasts.at(index[:1], sc.TRUE), length, sc.TRUE)
        own = past(index[0], sc.TRUE) + index[2]
        is_near = index[3] > own - window if window >= 0 else None
        return sc.where(sc.and_(index[3] <= sc.minimum(own, last), is_near), scaled, -math.inf)

    # A window can leave a query in the padding with no key.
    mixed = _by_position(_attend(site, query, key, value, score, spares=window >= 0))
    return [mixed] if any(caches) else [mixed, key, value]
