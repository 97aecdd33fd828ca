"""Reading a block of attention as softmax(q @ k' * scale + masks) @ v, as operators take it.

Exporters tie dims together through Reshapes that prove nothing, so shapes are compared as they
would be if input dims of one name agreed. The rewriting deals with those that do not.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.attention import MAX_STEPS, AttentionBlock, NotAttention, block_ending_in, require
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import NotKnown, known, uniform
from graphopt.ir.types import Shape
from graphopt.passes.attention.neighbours import products_before
from graphopt.passes.attention.sizes import likely_shape, trusted_shape
from graphopt.passes.rewriter import Rewriter, either_way

FLOATS = (dtypes.FLOAT16, dtypes.FLOAT32)
_UNLIKE = "its operands do not have one batch and one constant number of heads"


@dataclass(frozen=True)
class Factor:
    """An operand of a product: `source * scale`, with its last two axes swapped if `flipped`."""

    source: Value
    scale: float = 1.0
    flipped: bool = False


@dataclass(frozen=True)
class Bias:
    """`scores + term * number`."""

    term: Value
    number: float


@dataclass(frozen=True)
class Fill:
    """`scores` where the condition is as `kept` has it, and `number` elsewhere."""

    condition: Value
    kept: bool
    number: float


@dataclass(frozen=True)
class Floor:
    """`max(scores, number)`."""

    number: float


Mask = Bias | Fill | Floor


@dataclass(frozen=True)
class MaskedAttention:
    """The three operands have the leading dims `lead`: batch and heads, or the two as one."""

    query: Factor
    key: Factor
    value: Factor
    lead: Shape
    scale: float
    masks: tuple[Mask, ...]
    zeroes_nan: bool  # whether a row with no finite score gives zeros, and not NaN


def _unscaled(value: Value) -> tuple[Value, float] | None:
    """(x, s) if the value is x * s, for a constant s."""
    if value.kind in ("Mul", "Div"):
        for x, other in either_way(value.node)[: 2 if value.kind == "Mul" else 1]:
            if other.item and x.shape == value.shape:
                return x, other.item if value.kind == "Mul" else 1 / other.item
    return None


def _regroups_lead(value: Value) -> bool:
    if value.kind not in ops.VIEWS or value.node.operand(0).shape is None:
        return False
    ends = (value, value.node.operand(0))
    exact = {known(end.shape)[-2:] for end in ends}
    trusted = {trusted_shape(end)[-2:] for end in ends}
    return len(known(value.shape)) > 1 and 1 in (len(exact), len(trusted))


def factors(value: Value, flipped: bool = False) -> Iterator[Factor]:
    """Ever earlier values that hold the same stack of matrices."""
    factor = Factor(value, flipped=flipped)
    for _ in range(MAX_STEPS):
        yield factor
        node, rank = factor.source.node, known(factor.source.type.rank)
        swap = (*range(rank - 2), rank - 1, rank - 2)
        if (scaled := _unscaled(factor.source)) is not None:
            factor = replace(factor, source=scaled[0], scale=factor.scale * scaled[1])
        elif node.kind == "Transpose" and ops.permutation(node) == swap:
            factor = replace(factor, source=node.operand(0), flipped=not factor.flipped)
        elif _regroups_lead(factor.source):
            factor = replace(factor, source=node.operand(0))
        else:
            return


def earliest(found: Sequence[Factor], lead: Shape) -> Factor:
    fitting = [factor for factor in found if likely_shape(factor.source)[:-2] == lead]
    require(fitting, _UNLIKE)
    return fitting[-1]


def repeated_heads(factor: Factor) -> Factor | None:
    """The [batch, heads, 1, rows, columns] operand that grouped-query attention repeats."""
    *_, last = factors(factor.source, factor.flipped)
    if last.source.kind != "Expand" or last.source.type.rank != 5:
        return None
    narrow = last.source.node.operand(0)
    batch, heads, copies, *matrix = likely_shape(last.source)
    if narrow.shape is None or likely_shape(narrow) != (batch, heads, sc.ONE, *matrix):
        return None
    if not (heads * copies).is_const or likely_shape(factor.source)[:-2] != (batch, heads * copies):
        return None
    return Factor(narrow, factor.scale * last.scale, last.flipped)


def _passes_through(value: Value) -> bool:
    is_cast = value.kind == "Cast" and {value.dtype, value.node.operand(0).dtype} <= {*FLOATS}
    return is_cast or _regroups_lead(value)


def _need_plain_weights(block: AttentionBlock, rw: Rewriter) -> None:
    for node in reversed(block.weighing):
        require(rw.uses(node.out) == block.reads[node.out], "something else reads its weights")
        is_plain = node.kind in ("IsNaN", "Softmax", "Where") or _passes_through(node.out)
        require(is_plain, f"its weights reach the product through {node.op.name}")


def _masked(node: Node, scale: float) -> Iterator[tuple[Value, Mask]]:
    """The ways to read a node as scores under a mask."""
    if node.kind == "Add":
        yield from ((x, Bias(term, scale)) for x, term in either_way(node))
    elif node.kind == "Sub":
        yield node.operand(0), Bias(node.operand(1), -scale)
    elif node.kind == "Max" and len(node.operands) == 2 and scale > 0:
        yield from ((x, Floor(c.item * scale)) for x, c in either_way(node) if c.item is not None)
    elif node.kind == "Where":
        for kept, (x, other) in ((True, node.operands[1:]), (False, node.operands[:0:-1])):
            if (number := uniform(other)) is not None and other.type.static_shape is not None:
                yield x, Fill(node.operand(0), kept, number * scale)


def _scores_behind(
    value: Value, scale: float = 1.0, steps: int = 0
) -> tuple[Node, float, list[tuple[Value, Mask]]]:
    """The product, its scale, and each mask with the scores that it is applied to."""
    require(steps < MAX_STEPS, "too many nodes lie between the first product and the Softmax")
    if value.kind == "MatMul":
        return value.node, scale, []
    if (scaled := _unscaled(value)) is not None:
        return _scores_behind(scaled[0], scale * scaled[1], steps + 1)
    if _passes_through(value):
        return _scores_behind(value.node.operand(0), scale, steps + 1)
    refusal: NotKnown = NotAttention(f"its scores reach the Softmax through {value.node.op.name}")
    for scores, mask in _masked(value.node, scale):
        try:
            require(_fits(value, scores), "a mask is larger than the scores")
            product, total, masks = _scores_behind(scores, scale, steps + 1)
        except NotKnown as failure:
            refusal = failure if products_before(scores.node) else refusal
            continue
        return product, total, [*masks, (scores, mask)]
    raise refusal


def _fits(masked: Value, scores: Value) -> bool:
    """Whether the mask leaves the shape as it is, unless a dynamic dim turns out to be 1."""
    before, after = likely_shape(scores), likely_shape(masked)
    pairs = zip(before, after, strict=False)
    return len(before) == len(after) and all(a is b or a is not sc.ONE for a, b in pairs)


def as_masked(mixing: Node, rw: Rewriter) -> MaskedAttention:
    """The block that ends in this MatMul; raises NotKnown if there is none of this form."""
    dtype = mixing.out.dtype
    require(dtype in FLOATS, f"it is in {dtype}, not float32 or float16")
    block = block_ending_in(mixing)
    _need_plain_weights(block, rw)
    product, scale, masked = _scores_behind(block.scores)
    require(product is block.product, "a bias comes from a matrix product")
    scores = (node.out for node in (product, *block.scoring))
    require(all(rw.uses(v) == block.reads[v] for v in scores), "something else reads its scores")
    sites = (product.out, *(site for site, _ in masked))
    require(all(site.dtype is dtype for site in sites), "its scores and values differ in type")
    operands = (*product.operands, mixing.operand(1))
    require(min(known(v.type.rank) for v in operands) >= 3, "an operand has no batch axis")
    found = [list(factors(operand, index == 1)) for index, operand in enumerate(operands)]
    # Operands that a MatMul broadcasts would only look alike further back.
    require(likely_shape(operands[0])[:-2] == likely_shape(operands[1])[:-2], _UNLIKE)
    require(likely_shape(mixing.out)[:-2] == likely_shape(operands[2])[:-2], _UNLIKE)

    if masked:
        leads = {likely_shape(scores)[:-2] for scores, _ in masked}
        require(len(leads) == 1, "its masks are applied to scores of different shapes")
        lead = leads.pop()
    else:
        shared = set.intersection(*({likely_shape(f.source)[:-2] for f in each} for each in found))
        ordered = (likely_shape(factor.source)[:-2] for factor in found[0])
        usable = [dims for dims in ordered if dims in shared and len(dims) in (1, 2)]
        lead = max(usable, key=len, default=())
    query, key, value = (earliest(each, lead) for each in found)
    require(len(lead) in (1, 2) and all(size.is_const for size in lead[1:]), _UNLIKE)
    scale *= query.scale * key.scale
    query, key = replace(query, scale=1.0), replace(key, scale=1.0)
    masks = tuple(mask for _, mask in masked)
    return MaskedAttention(query, key, value, lead, scale, masks, block.zeroes_nan)
