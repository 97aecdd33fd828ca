"""An attention block's operands, and the shapes in which onnxruntime's operators want them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import reduce

from graphopt.ir import dtypes
from graphopt.ir.attention import require
from graphopt.ir.node import Value
from graphopt.ir.operators import axis_of, known
from graphopt.ir.scalar import Expr
from graphopt.passes.attention.groups import materialised
from graphopt.passes.attention.matching import Factor, MaskedAttention, repeated_heads
from graphopt.passes.attention.sizes import (
    is_unstretched,
    likely_shape,
    size_along,
)
from graphopt.passes.rewriter import Rewriter

SWAP = (0, 2, 1, 3)  # heads and positions
_ALIGNMENT = 8  # of a bias's rows, for the one CUDA kernel that takes a bias at any shape
_CHECKED_ALIGNMENT = {dtypes.FLOAT16: 8, dtypes.FLOAT32: 16}  # without which it is not chosen
_HEAD_ALIGNMENT, _LARGEST_HEAD = 8, 1024


@dataclass(frozen=True)
class Operands:
    """Each is [batch, heads, positions, depth]."""

    query: Value
    key: Value
    value: Value

    @staticmethod
    def of(attention: MaskedAttention, rw: Rewriter) -> Operands:
        def by_head(factor: Factor) -> Value:
            value = materialised(factor, rw)
            return value if value.type.rank == 4 else rw.with_axes("Unsqueeze", value, [1])

        operands = Operands(*map(by_head, (attention.query, attention.key, attention.value)))
        shared = [f for f in map(repeated_heads, (attention.key, attention.value)) if f is not None]
        if len(shared) < 2 or len({likely_shape(f.source)[1] for f in shared}) > 1:
            return operands
        if rw.context.target != "onnx":
            require(operands.is_square, "its grouped heads read a cache, too long to repeat")
            return operands
        key, value = (
            materialised(replace(f, source=rw.with_axes("Squeeze", f.source, [2])), rw)
            for f in shared
        )
        return replace(operands, key=key, value=value)

    @property
    def is_square(self) -> bool:
        """Whether there are sure to be as many keys as queries."""
        return known(self.query.shape)[2] is known(self.key.shape)[2]

    @property
    def extends_cache(self) -> bool:
        """Whether the keys and the values are each a cache, and then one more for each query."""
        shape = known(self.query.shape)
        return all(
            each.kind == "Concat"
            and axis_of(each.node) == 2
            and [part.shape for part in each.node.operands[1:]] == [shape]
            for each in (self.key, self.value)
        )

    @property
    def looks_square(self) -> bool:
        """If not, there may be so few queries that a copy of the keys costs as much as the rest."""
        return likely_shape(self.query)[2] is likely_shape(self.key)[2]

    @property
    def has_aligned_heads(self) -> bool:
        """For CUDA's one-launch kernels. The others fail on a causal block of some 12,000 keys."""
        sizes = (likely_shape(each)[3] for each in (self.query, self.value))
        return all((n % _HEAD_ALIGNMENT).hi == 0 and n.hi <= _LARGEST_HEAD for n in sizes)

    @property
    def gets_aligned_lengths(self) -> bool:
        """Whether such a kernel takes the bias too, after `spare_positions` are added."""
        step, lengths = _CHECKED_ALIGNMENT[self.query.dtype], (self.query, self.key)
        return self._is_padded or all((known(x.shape)[2] % step).hi == 0 for x in lengths)

    @property
    def _is_padded(self) -> bool:
        return self.looks_square and self.query.dtype is dtypes.FLOAT16

    def with_one_batch(self, bias: Value | None, rw: Rewriter) -> Operands:
        """MatMul and Add broadcast a batch of 1. The attention operators do so only for a bias."""
        everything = [self.query, self.key, self.value, *filter(None, [bias])]

        def stretches(other: Value, operand: Value) -> bool:
            pairs = itertools.product(_batches(operand), _batches(other))
            return not any(itertools.starmap(is_unstretched, pairs))

        def wider(a: Value, b: Value) -> Value:
            return rw.make("Where", rw.make("Equal", a, rw.literal([1])), b, a)

        def expanded(operand: Value) -> Value:
            others = {known(v.shape)[0]: v for v in everything if stretches(v, operand)}
            if not others:
                return operand
            # A kernel expands what it computes for free. What is stored would have to be copied.
            is_stored = operand.node.is_leaf or operand.kind == "Concat"
            require(
                not is_stored or operand == self.query or self.looks_square,
                "its keys or values may have to be broadcast, and are too long to copy",
            )
            batch = reduce(wider, (size_along(other, 0, rw) for other in others.values()))
            return rw.make("Expand", operand, rw.make("Concat", batch, rw.literal([1] * 3), axis=0))

        return Operands(*map(expanded, everything[:3]))

    def spare_positions(self, rw: Rewriter) -> tuple[Value | None, Value | None]:
        """How many queries and keys to add, for the sake of CUDA's kernel with a bias.

        It takes one launch and not five, but needs both counts to be aligned. MultiHeadAttention
        looks only at the queries', and fails if the keys' is not.
        """
        lengths = (known(self.query.shape)[2], known(self.key.shape)[2])
        if all((length % _ALIGNMENT).hi == 0 for length in lengths):
            return None, None
        step = rw.literal([_ALIGNMENT])
        queries, keys = size_along(self.query, 2, rw), size_along(self.key, 2, rw)
        if self._is_padded:
            spare = [rw.make("Mod", rw.make("Neg", count), step) for count in (queries, keys)]
            return spare[0], spare[1]
        if self.is_square or lengths[0].hi < _ALIGNMENT:
            return None, None
        # One more query, if only they are aligned, steers clear of that kernel. It is spelled so
        # that each factor is plainly 0 or 1, which lets a kernel do the padding.
        odd_keys, odd_queries = (rw.make("Mod", count, step) for count in (keys, queries))
        ragged = rw.make("Div", rw.make("Add", odd_keys, rw.literal([_ALIGNMENT - 1])), step)
        aligned = rw.make("Div", rw.make("Sub", step, odd_queries), step)
        return rw.make("Mul", ragged, aligned), None


def _batches(value: Value) -> list[Expr]:
    """Sizes that all equal its batch."""
    is_joined = value.kind == "Concat" and axis_of(value.node) != 0
    parts = (value, *(value.node.operands if is_joined else ()))
    return [part.shape[0] for part in parts if part.shape]


def by_position(value: Value, rw: Rewriter) -> Value:
    return joined_heads(rw.make("Transpose", value, perm=SWAP), rw)


def joined_heads(value: Value, rw: Rewriter) -> Value:
    """[batch, positions, heads, depth] as [batch, positions, heads * depth]."""
    heads, depth = likely_shape(value)[2:]
    return rw.make("Reshape", value, rw.literal([0, 0, known((heads * depth).static)]))


def padded(value: Value, spare: dict[int, Value | None], rw: Rewriter, fill: float = 0) -> Value:
    """With more positions at the end of some axes."""
    if not any(spare.values()):
        return value
    rank = known(value.type.rank)
    after = (spare.get(axis) or rw.literal([0]) for axis in range(rank))
    pads = rw.make("Concat", rw.literal([0] * rank), *after, axis=0)
    return rw.make("Pad", value, pads, *[rw.literal(fill, value.dtype)] * bool(fill))
