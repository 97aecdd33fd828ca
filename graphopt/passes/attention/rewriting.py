"""Attention as the one operator that suits the target."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir.attention import NotAttention, require
from graphopt.ir.graph import Graph
from graphopt.ir.node import ABSENT, Node, Value, upstream
from graphopt.ir.operators import NotKnown, known
from graphopt.passes.attention import groups
from graphopt.passes.attention.layouts import SWAP, Operands, by_position, joined_heads, padded
from graphopt.passes.attention.masks import FLOORS, Masking
from graphopt.passes.attention.matching import Fill, MaskedAttention, as_masked
from graphopt.passes.attention.neighbours import softmaxes_between_products
from graphopt.passes.attention.products import with_literal_views, with_matmuls
from graphopt.passes.attention.sizes import (
    are_equal,
    are_tied,
    is_unstretched,
    likely_shape,
    size_along,
    trusted_shape,
)
from graphopt.passes.attention.sources import shares_rows
from graphopt.passes.context import Context
from graphopt.passes.rewriter import Replacement, Rewriter, need

_OLDEST_OPSET = 11  # with Equal on floats
_STANDARD_OPSET = 23  # with Attention


@dataclass(frozen=True)
class _FullBias:
    """[batch, heads, queries, keys], as the operator takes it, and the positions that it adds."""

    bias: Value
    is_causal: bool
    spare_queries: Value | None
    spare_keys: Value | None


@dataclass(frozen=True)
class _Overlong:
    """The operator's result, with spare rows after the first `length`."""

    mixed: Value
    length: Value


class _Layers:
    """Rewrites the attention of one graph. Layers with the same masks share one bias."""

    def __init__(self, rw: Rewriter) -> None:
        self.rw, self.target = rw, rw.context.target
        self._is_for_gpu = self.target in ("all", "cuda")
        self.caches: dict[Value, Value] = {}  # each Concat that an operator's output equals
        self._maskings: dict[Hashable, Masking | None] = {}
        self._biases: dict[Hashable, _FullBias] = {}
        self._overlong: dict[Value, _Overlong] = {}

    def rewritten(self, mixing: Node) -> Value:
        rw, attention = self.rw, as_masked(mixing, self.rw)
        opset = _STANDARD_OPSET if self.target == "onnx" else _OLDEST_OPSET
        require(rw.opset >= opset, f"the operator for this target needs opset {opset}")
        require(0 < attention.scale < 2**32, "its scale is negative or huge")
        operands = Operands.of(attention, rw)
        heads, depth = (size.static for size in likely_shape(operands.query)[1::2])
        width = likely_shape(operands.value)[3].static
        require(heads and depth and width, "the size of a head is not a constant")
        masking, overlong = self._masking(attention, operands), None
        require(
            not masking or heads != 1 or len(attention.lead) == 1 or self.target == "cuda",
            "with a mask, MultiHeadAttention would give its one head to one of a CPU's threads",
        )
        has_keys = None
        if masking is None:
            mixed = self._operator(operands.with_one_batch(None, rw), attention.scale)
        elif self._is_only_causal(masking, operands):
            mixed = self._causal(masking, operands, attention.scale)
        else:
            full, has_keys = self._full_bias(masking, operands), masking.prepared.has_keys
            mixed = self._biased(masking, full, operands, attention.scale)
            if full.spare_queries is not None:
                length = rw.make("Sub", size_along(mixed, 1, rw), full.spare_queries)
                overlong, mixed = _Overlong(mixed, length), self._first_rows(mixed, length)
        mixed = rw.make("Reshape", mixed, rw.literal([0, 0, heads, width]))
        if has_keys is not None:
            mixed = rw.make("Where", has_keys, mixed, rw.literal(0, mixed.dtype))
        result = self._shaped_like(rw.make("Transpose", mixed, perm=SWAP), mixing)
        if overlong is not None and has_keys is None:
            self._overlong[result] = overlong
        return result

    def projected(self, product: Node) -> Value:
        """Dropping spare rows is a copy before the output projection, and fuses after it."""
        rows, weight = product.operands
        need(rows.kind == "Reshape" and (swapped := rows.node.operand(0)).kind == "Transpose")
        overlong = known(self._overlong.get(swapped.node.operand(0)))
        need(ops.permutation(swapped.node) == SWAP and weight.type.rank == 2)
        need(trusted_shape(rows) == trusted_shape(joined_heads(swapped, self.rw)))
        return self._first_rows(self.rw.make("MatMul", overlong.mixed, weight), overlong.length)

    def _first_rows(self, value: Value, count: Value) -> Value:
        return self.rw.make("Slice", value, self.rw.literal([0]), count, self.rw.literal([1]))

    def _masking(self, attention: MaskedAttention, operands: Operands) -> Masking | None:
        has_own_keys = shares_rows(operands.key, operands.value)
        require(
            has_own_keys or not any(isinstance(mask, Fill) for mask in attention.masks),
            "its Where may hide a NaN in a key, which the operator would spread",
        )
        require(
            not attention.zeroes_nan
            or (has_own_keys and shares_rows(operands.query, operands.value)),
            "it gives zeros for a NaN in a query or a key, which the operator would spread",
        )
        identity = (
            attention.masks,
            has_own_keys,
            attention.zeroes_nan,
            len(attention.lead),
            operands.query.dtype,
            queries := known(operands.query.shape)[2],
        )
        if identity not in self._maskings:
            self._maskings[identity] = Masking.of(attention, has_own_keys, queries, self.rw)
        masking = self._maskings[identity]
        return None if masking is None or masking.is_void(operands) else masking

    def _is_only_causal(self, masking: Masking, operands: Operands) -> bool:
        """Whether the operator's own causal mask does all that the masks do.

        Providers align it differently, unless the keys that precede the queries come as a cache.
        """
        batch, _, queries, keys = known(masking.bias.shape)
        own = known(operands.query.shape)
        if not (is_unstretched(own[0], batch) and are_tied(queries, own[2])):
            return False
        if self._is_for_gpu and not operands.has_aligned_heads:
            return False
        if self.target == "onnx":
            return operands.is_square and are_tied(keys, own[2]) and masking.is_only_causal
        # A mask that is 1 x 1 may stretch over more keys, and one query sees them all either way.
        return (are_equal(keys, queries) or operands.extends_cache) and masking.is_only_causal

    def _causal(self, masking: Masking, operands: Operands, scale: float) -> Value:
        rw, (queries, keys) = self.rw, known(masking.bias.shape)[2:]
        if self.target == "onnx" or are_equal(keys, queries):
            return self._operator(operands.with_one_batch(None, rw), scale, is_causal=True)
        past, new = zip(operands.key.node.operands, operands.value.node.operands, strict=True)
        inputs = (by_position(each, rw) for each in (operands.query, *new))
        heads = int(likely_shape(operands.query)[1])
        node = self._multi_head(*inputs, past=past, num_heads=heads, scale=scale, unidirectional=1)
        self.caches |= {operands.key: node.outputs[1], operands.value: node.outputs[2]}
        return node.out

    def _full_bias(self, masking: Masking, operands: Operands) -> _FullBias:
        query, key = operands.query, operands.key
        lengths = (known(query.shape)[2], known(key.shape)[2])
        identity = (masking, lengths, operands.has_aligned_heads)
        if identity not in self._biases:
            rw, bias = self.rw, masking.prepared.bias
            sizes = known(bias.shape)[2:]
            # Beside a bias, it spares a GPU half of the work, and costs a CPU one more pass.
            pays = self.target == "cuda" or (self.target == "all" and bias.dtype is dtypes.FLOAT16)
            # A stretched bias has lost its diagonal. If names hide that, the operator refuses it.
            fits = all(map(is_unstretched, sizes, lengths))
            fits |= trusted_shape(bias)[2:] == (trusted_shape(query)[2], trusted_shape(key)[2])
            suits = (
                operands.is_square and operands.has_aligned_heads and operands.gets_aligned_lengths
            )
            is_causal = pays and fits and suits and masking.hides_the_future
            if not (is_causal or all(map(are_tied, sizes, lengths))):
                full = (size_along(operand, 2, rw) for operand in (query, key))
                bias = rw.make("Expand", bias, rw.make("Concat", *full, axis=0))
            queries, keys = operands.spare_positions(rw) if self._is_for_gpu else (None, None)
            bias = padded(bias, {2: queries, 3: keys}, rw, FLOORS[bias.dtype] if keys else 0)
            self._biases[identity] = _FullBias(bias, is_causal, queries, keys)
        return self._biases[identity]

    def _biased(self, masking: Masking, full: _FullBias, operands: Operands, scale: float) -> Value:
        rw, prepared = self.rw, masking.prepared
        operands = operands.with_one_batch(prepared.bias, rw)
        # Worked on by position, as it was projected, so that the Transposes cancel.
        rows, gain = rw.make("Transpose", operands.query, perm=SWAP), prepared.query_gain
        if prepared.has_readers is None:
            rows = rw.make("Mul", rows, gain)
        else:  # a fill leaves no trace of a score, even of one that is not finite
            zero, keys = rw.literal(0, rows.dtype), rw.make("Transpose", operands.key, perm=SWAP)
            rows = rw.make("Where", rw.make("Greater", gain, zero), rows, gain)
            keys = rw.make("Where", prepared.has_readers, keys, zero)
            operands = replace(operands, key=rw.make("Transpose", keys, perm=SWAP))
        operands = Operands(
            rw.make("Transpose", padded(rows, {1: full.spare_queries}, rw), perm=SWAP),
            *(padded(each, {2: full.spare_keys}, rw) for each in (operands.key, operands.value)),
        )
        return self._operator(operands, scale, full.bias, full.is_causal)

    def _operator(
        self, operands: Operands, scale: float, bias: Value = ABSENT, is_causal: bool = False
    ) -> Value:
        rw, key, value = self.rw, operands.key, operands.value
        rows, heads = by_position(operands.query, rw), int(likely_shape(operands.query)[1])
        key_heads, _, depth = likely_shape(key)[1:]
        # Keys by head save a CPU two transposes, and keep CUDA from a kernel that ignores `scale`.
        # Keys by position reach the CPU's flash attention, which takes no mask.
        is_masked, source = bias.present or is_causal, value.node.operand(0)
        is_projected = "Transpose" in (value.kind, value.kind == "Expand" and source.kind)
        for_flash = not is_masked and rows.dtype is dtypes.FLOAT32 and is_projected
        if self.target == "onnx" or for_flash or likely_shape(value)[3] is not depth:
            key, value = by_position(key, rw), by_position(value, rw)
        if self.target == "onnx":
            counts = {"q_num_heads": heads, "kv_num_heads": int(key_heads)}
            counts |= {"is_causal": 1} if is_causal else {}
            masks = [bias] * bias.present
            return rw.make("Attention", rows, key, value, *masks, scale=scale, **counts)
        flag: dict[str, Any] = {"unidirectional": 1} if is_causal else {}
        return self._multi_head(
            rows, key, value, bias=bias, num_heads=heads, scale=scale, **flag
        ).out

    def _multi_head(
        self, *inputs: Value, bias: Value = ABSENT, past: tuple[Value, ...] = (), **attributes: Any
    ) -> Node:
        # Before 1.21, onnxruntime misreads a broadcast bias. It refuses to load a ninth operand.
        if bias.present or "unidirectional" in attributes:
            inputs += (ABSENT, ABSENT, bias, *(past or (ABSENT, ABSENT)), ABSENT)
        name = "com.microsoft::MultiHeadAttention"
        return self.rw.node(name, *inputs, outputs=1 + len(past), **attributes)

    def _shaped_like(self, mixed: Value, mixing: Node) -> Value:
        rw, shape = self.rw, likely_shape(mixing.out)
        if likely_shape(mixed)[:2] == shape[:-2]:
            return mixed
        require(len(shape) == 3, "its result has more axes than a batch and heads")
        if likely_shape(mixed)[0] is shape[0]:
            return rw.with_axes("Squeeze", mixed, [1])
        matrices = rw.make("Mul", size_along(mixed, 0, rw), size_along(mixed, 1, rw))
        sizes = (matrices, size_along(mixed, 2, rw), size_along(mixed, 3, rw))
        return rw.make("Reshape", mixed, rw.make("Concat", *sizes, axis=0))


def _inner_nodes(product: Node) -> Iterator[Node]:
    """A MatMul, and the nodes that lead to it from the one before."""
    yield product
    shape = product.operand(0).shape

    def holds_scores(node: Node) -> bool:
        return not node.is_leaf and node.kind != "MatMul" and node.out.shape == shape

    for node in upstream([product.operand(0).node], holds_scores):
        yield from (node, *(value.node for value in node.operands if value.kind == "MatMul"))


def _sweep(
    rw: Rewriter, rules: dict[str, Callable[[Node], Replacement]]
) -> tuple[Graph, dict[Node, str]]:
    """The graph after the first rule that applies to each MatMul, and why the first did not."""
    untouchable, reasons = rw.context.untouchable(rw.graph), dict[Node, str]()

    def visit(old: Node, node: Node) -> tuple[str, Replacement] | None:
        need(node.kind == "MatMul")
        for identity, rewrite in rules.items():
            try:
                result = rewrite(node)
                require(
                    not untouchable or untouchable.isdisjoint(_inner_nodes(old)),
                    "--keep names a part of it, or dynamic quantisation follows",
                )
                return identity, result
            except NotAttention as refusal:
                reasons.setdefault(old, str(refusal))
            except NotKnown:
                reasons.setdefault(old, "a rank or a size in it is not known")
        return None

    return rw.run(visit), reasons


def rewrite_attention(graph: Graph, context: Context) -> Graph:
    if not any(node.kind == "Softmax" for node in graph.nodes):
        return graph
    graph = with_matmuls(graph, context)
    layers = _Layers(Rewriter(graph, context))
    rules: dict[str, Callable[[Node], Replacement]] = {
        "softmax(q @ k' * scale + mask) @ v is one operator": layers.rewritten,
        "(the first rows of x) @ W = the first rows of x @ W": layers.projected,
    }
    result, reasons = _sweep(layers.rw, rules)
    for softmax, products in softmaxes_between_products(graph):
        if not any(product in context.results for product in products):
            other = f"its second product, {products[0].op.name}, is not a MatMul"
            context.not_attention[softmax] = reasons.get(products[0], other)
    if layers.caches:
        made = set(result.nodes)
        grown = {old: new for old, new in layers.caches.items() if new.node in made}
        result = replace(result, outputs=tuple(grown.get(v, v) for v in result.outputs))
    rw = Rewriter(with_literal_views(result, context), context)
    identity = "a @ (b, its heads repeated) = (a, its heads joined) @ b"
    return _sweep(rw, {identity: partial(groups.on_shared_heads, rw=rw)})[0]
