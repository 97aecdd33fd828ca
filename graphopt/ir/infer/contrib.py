"""Shape rules for onnxruntime's own operators, which its optimiser and its quantisers write."""

from __future__ import annotations

from collections.abc import Sequence

from graphopt.ir import dtypes
from graphopt.ir.infer.registry import TYPE_RULES
from graphopt.ir.infer.schemas import infer_from_schema
from graphopt.ir.node import Node
from graphopt.ir.operators import NotKnown, dims, wrap
from graphopt.ir.scalar import Expr, const, maximum
from graphopt.ir.types import Shape, Type, broadcast_shapes, fresh_dim

rule = TYPE_RULES.on


def _contrib(*names: str) -> list[str]:
    return [f"com.microsoft::{name}" for name in names]


def _result(node: Node, shape: Shape, typed_as: int = 0) -> list[Type]:
    """The first output has this shape, and the others only what the file declares."""
    return [Type(node.operand(typed_as).dtype, shape), *infer_from_schema(node)[1:]]


def _count(node: Node, name: str, default: int | None = None) -> int:
    """No schema has checked these nodes' attributes."""
    value = node.attribute(name, default)
    if not isinstance(value, int) or value < 1:
        raise NotKnown
    return value


def _ranked(node: Node, index: int, *ranks: int) -> Shape:
    if len(shape := dims(node, index)) not in ranks:
        raise NotKnown
    return shape


def _per_token(node: Node, width: Expr) -> list[Type]:
    return _result(node, (*_ranked(node, 0, 3)[:2], width))


@rule(*_contrib("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding"))
def _same(node: Node) -> Sequence[Type]:
    return _result(node, dims(node))


@rule("::SimplifiedLayerNormalization")
def _simplified_normalization(node: Node) -> Sequence[Type]:
    return _result(node, dims(node), typed_as=1)


@rule(*_contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def _skip_normalization(node: Node) -> Sequence[Type]:
    types = _result(node, dims(node))
    return *types[:3], types[0]  # the fourth is the sum before it is normalised


@rule(*_contrib("EmbedLayerNormalization"))
def _embed_normalization(node: Node) -> Sequence[Type]:
    types = _result(node, (*_ranked(node, 0, 2), _ranked(node, 2, 2)[1]), typed_as=2)
    return *types[:2], types[0]


@rule(*_contrib("GatherBlockQuantized"))
def _gather_quantised(node: Node) -> Sequence[Type]:
    table = dims(node)
    if not isinstance(axis := node.attribute("gather_axis", 0), int):
        raise NotKnown
    axis = wrap(axis, len(table))
    if node.operand(0).dtype is dtypes.UINT8:  # several elements to a byte
        table = (*table[:-1], table[-1] * (8 // _count(node, "bits", 4)))
    return _result(node, (*table[:axis], *dims(node, 1), *table[axis + 1 :]), typed_as=2)


@rule(*_contrib("MatMulNBits"))
def _quantised_matmul(node: Node) -> Sequence[Type]:
    return _result(node, (*dims(node)[:-1], const(_count(node, "N"))))


@rule(*_contrib("FusedMatMul"))
def _fused_matmul(node: Node) -> Sequence[Type]:
    left, right = dims(node), dims(node, 1)
    if min(len(left), len(right)) < 2 or any(map(node.attribute, ("transBatchA", "transBatchB"))):
        raise NotKnown
    rows = left[-1] if node.attribute("transA") else left[-2]
    columns = right[-2] if node.attribute("transB") else right[-1]
    return _result(node, (*broadcast_shapes([left[:-2], right[:-2]]), rows, columns))


@rule(*_contrib("Attention"))
def _attention(node: Node) -> Sequence[Type]:
    match node.attribute("qkv_hidden_sizes"):
        case None:
            return _per_token(node, _ranked(node, 1, 2)[1] // 3)
        case (_, _, int(width)):
            return _per_token(node, const(width))
    raise NotKnown


@rule(*_contrib("MultiHeadAttention"))
def _multi_head_attention(node: Node) -> Sequence[Type]:
    value = _ranked(node, 2, 3, 4)
    types = _per_token(node, value[-1] * (_count(node, "num_heads") if len(value) == 4 else 1))
    if len(value) == 4 or node.operand(8).present:
        return types

    def extended(cache: int) -> Type:
        if not node.operand(cache).present:
            heads, width = const(_count(node, "num_heads")), _ranked(node, cache - 5, 3)[2]
            return Type(types[0].dtype, (value[0], heads, value[1], width // heads))
        batch, heads, length, depth = _ranked(node, cache, 4)
        return Type(types[0].dtype, (batch, heads, length + value[1], depth))

    return types[0], extended(6), extended(7), *types[3:]


@rule(*_contrib("GroupQueryAttention"))
def _group_query_attention(node: Node) -> Sequence[Type]:
    width = _ranked(node, 0, 3)[2]
    heads, shared = _count(node, "num_heads"), _count(node, "kv_num_heads")
    if not node.operand(1).present:  # keys and values are packed behind the queries
        width = width // (heads + 2 * shared) * heads
    types, total, past = _per_token(node, width), node.operand(6).type.values, node.operand(3)
    is_plain = not past.present or (past.type.rank == 4 and past.dtype is types[0].dtype)
    if not is_plain or node.attribute("sliding_window_cache"):
        return types
    held = dims(node, 3)[2] if past.present else 0
    length = maximum(total[0], held) if total else fresh_dim()
    cache = Type(types[0].dtype, (dims(node)[0], const(shared), length, width // heads))
    return types[0], cache, cache, *types[3:]
