"""bf16, int8 and int4. They change the weights, and say how far a kernel may round their rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from graphopt.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from graphopt.ir.graph import Graph
from graphopt.ir.making import Maker
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.operators import known
from graphopt.ir.packing import OPSET_WITH_BFLOAT16, narrowest_type, stored_weight
from graphopt.ir.quantisation import BLOCKWISE, BYTE_ROWS, GROUP, Blocks, NarrowProducts, filters_of
from graphopt.ir.tensor import Tensor
from graphopt.precision.choices import (
    KEPT_BY_USER,
    Assignment,
    Candidate,
    Conversion,
    Precision,
    Rung,
    everywhere,
)
from graphopt.precision.rounding import (
    blocks_for,
    in_bytes,
    quantised,
    quantised_filters,
    rounded,
    row_sizes,
)

LEAST_WEIGHTS = 1 << 12  # in a tensor that is worth narrowing
_BITS = {"int4": 4, "bytes": 7, "int8": 8}
BYTE_RUNGS = ("int4", "bytes")  # whose rows are rounded to bytes
_READERS = {"Conv": 1, "ConvTranspose": 1, "Gather": 0, "Gemm": 1, "MatMul": 1}  # and their slots


def in_16_bits(weight: Value, dtype: DType) -> Value:
    """Its type stays. The file holds it in 16 bits, since that then loses nothing."""
    tensor = known(weight.tensor)
    made = Tensor(tensor.dtype, tensor.shape, lambda: rounded(tensor.array(), dtype))
    return constant(made, weight.name)


def stored_narrow(model: Model) -> Graph:
    """Each float32 weight that 16 bits hold exactly, as those and a Cast that onnxruntime folds."""
    make, stored = Maker(model), dict[Value, Value]()

    def visit(_: Node, node: Node) -> Sequence[Value] | None:
        if (tensor := node.tensor) is None or tensor.size < LEAST_WEIGHTS:
            return None
        if node.out not in stored:
            dtype = narrowest_type(tensor, make.opset)
            made = Tensor(dtype, tensor.shape, lambda: tensor.array().astype(dtype.numpy))
            stored[node.out] = node.out if dtype is tensor.dtype else constant(made, node.out.name)
        return [make.cast(stored[node.out], tensor.dtype)]

    return everywhere(model.graph, lambda inner: inner.transform(visit))


def _is_depth_last(reader: Node) -> bool:
    if reader.kind == "Gather":
        return True
    return (reader.operand(1).tensor is None) != bool(reader.attribute("transB"))


def _integer_limit(weight: Tensor, readers: Sequence[Node]) -> str:
    """Why the weight cannot be quantised, if it cannot."""
    if any(reader.kind.startswith("Conv") for reader in readers):
        is_dense = all(n.kind == "Conv" and n.attribute("group", 1) == 1 for n in readers)
        takes_bytes = is_dense and weight.dtype is FLOAT32 and weight.shape[1] % GROUP == 0
        return (
            ""
            if takes_bytes
            else f"its convolution is not dense over a multiple of {GROUP} channels"
        )
    if len(weight.shape) != 2 or len(set(map(_is_depth_last, readers))) > 1:
        return "it is not read as one matrix"
    if weight.shape[_is_depth_last(readers[0])] <= GROUP // 2:
        return "its blocks would be mostly padding"
    for reader in readers:
        is_plain = not reader.attribute("transA") and reader.attribute("alpha", 1.0) == 1
        if not is_plain or reader.attribute("beta", 1.0) != 1 or reader.attribute("axis"):
            return f"its {reader.kind} has attributes that the quantised one lacks"
        is_whole = weight.shape[1] % blocks_for(weight.shape[1], 1, 8).size == 0
        if reader.kind == "Gather" and not (is_whole and reader.out.shape):
            return "its rows are not whole blocks"
    return ""


class _Quantised(NamedTuple):
    """The operands of a MatMulNBits, and any `factors` for its rows."""

    blocks: Blocks
    codes: Value
    scales: Value
    zeros: Value | None
    factors: Value | None


class NarrowWeights(Conversion):
    def __init__(self, model: Model, precision: Precision, keep: Sequence[str]) -> None:
        self._model, self._make = model, Maker(model)
        has_bfloat16 = precision == "bf16" and self._make.opset >= OPSET_WITH_BFLOAT16
        self._short = BFLOAT16 if has_bfloat16 else FLOAT16  # which keeps three more bits
        rungs: list[Rung] = ["int4", "bytes", "int8", "bf16"]
        self.ladder = rungs[rungs.index("bytes" if precision == "int8" else precision) :]
        if self._short is FLOAT16:
            self.ladder[-1] = "fp16"
        self._readers: dict[Value, list[Node]] = {}
        for node in model.graph.operators():
            if node.kind in _READERS:
                weight = stored_weight(node.operand(_READERS[node.kind]))
                is_float = weight.tensor is not None and weight.dtype in (FLOAT32, FLOAT16)
                is_direct = weight in node.operands or node.kind in ("Gemm", "MatMul")
                if is_float and is_direct and known(weight.tensor).size >= LEAST_WEIGHTS:
                    self._readers.setdefault(weight, []).append(node)
        self.candidates = [self._candidate(weight, keep) for weight in self._readers]
        self._quantised, self._in_16_bits = cache(self._quantise), cache(self._round)
        self._filters = cache(self._quantise_filters)

    def _candidate(self, weight: Value, keep: Sequence[str]) -> Candidate:
        tensor, readers = known(weight.tensor), self._readers[weight]
        named = partial(Candidate, (*readers[-1].origin.names, weight.name)[0], weight.node)
        if any(node.origin.matches(keep) for node in (weight.node, *readers)):
            return named(tensor.shape, (), KEPT_BY_USER)
        values = tensor.array()
        if not float(max(-values.min(), values.max())) <= self._short.largest:
            return named(tensor.shape, (), "it holds a NaN or a huge number")
        allowed = [each for each in self.ladder if each in _BITS or tensor.dtype is FLOAT32]
        if limit := _integer_limit(tensor, readers):
            allowed = [each for each in allowed if each not in _BITS]
        elif readers[0].kind == "Conv":
            limit = "a convolution's weights have 7 bits or 16"
            allowed = [each for each in allowed if each not in ("int4", "int8")]
        elif any(reader.kind == "Gather" for reader in readers):
            is_tied = any(reader.kind != "Gather" for reader in readers)
            unfit = ("int4",) if is_tied else BYTE_RUNGS
            limit, allowed = "it is a table", [each for each in allowed if each not in unfit]
        return named(tensor.shape, allowed, limit)

    def _quantise(self, weight: Value, rung: Rung) -> _Quantised:
        values, readers = known(weight.tensor).array(), self._readers[weight]
        columns = values if _is_depth_last(readers[0]) else values.T
        is_table = any(reader.kind == "Gather" for reader in readers)
        factors = None if is_table or weight.dtype is FLOAT16 else row_sizes(columns)
        width, depth = columns.shape
        blocks = blocks_for(depth, width, 4 if rung == "int4" else 8)
        even = columns if factors is None else columns / factors
        codes, scales, zeros = quantised(even, blocks, _BITS[rung])
        return _Quantised(
            blocks,
            constant(codes, weight.name),
            constant(scales, f"{weight.name}_scales"),
            None if zeros is None else constant(zeros, f"{weight.name}_zeros"),
            None if factors is None else constant(factors, f"{weight.name}_rows"),
        )

    def _quantise_filters(self, weight: Value) -> tuple[Value, Sequence[Value]]:
        """The weight as it is rounded, and what that is made of."""
        tensor = known(weight.tensor)
        parts = [constant(part, weight.name) for part in quantised_filters(tensor.array())]
        codes, scales, zeros = (known(part.tensor) for part in parts)
        return constant(filters_of(codes, scales, zeros, tensor.shape), weight.name), parts

    def _round(self, weight: Value) -> Value:
        """bfloat16 gains nothing by becoming float16. The reverse gains quicker products."""
        is_short = narrowest_type(known(weight.tensor), self._make.opset) in (BFLOAT16, self._short)
        return weight if is_short else in_16_bits(weight, self._short)

    def _is_filter(self, weight: Value) -> bool:
        return self._readers[weight][0].kind == "Conv"

    def products(self, chosen: Assignment) -> NarrowProducts:
        def having(rung: Rung) -> list[Value]:
            return [each.node.out for each in chosen if chosen[each] == rung]

        filters = map(self._filters, filter(self._is_filter, having("bytes")))
        return NarrowProducts(set(map(self._in_16_bits, having("bf16"))), dict(filters))

    def applied(self, chosen: Assignment) -> Graph:
        rungs = {candidate.node.out: rung for candidate, rung in chosen.items()}

        def visit(old: Node, node: Node) -> Sequence[Value] | None:
            if old.out in rungs and rungs[old.out] not in _BITS:
                return [self._in_16_bits(old.out)]
            if old.out in rungs and self._is_filter(old.out):
                return [self._filters(old.out)[0]]
            weight = stored_weight(old.operand(_READERS.get(old.kind, 0)))
            if (
                rungs.get(weight) not in _BITS
                or old not in self._readers[weight]
                or old.kind == "Conv"
            ):
                return None
            made = self._quantised(weight, rungs[weight])
            if node.kind == "Gather":
                result = self._looked_up(node, made)
            else:
                result = self._product(node, made, takes_bytes=rungs[weight] in BYTE_RUNGS)
            result.node.origin = old.origin
            return [result]

        return everywhere(self._model.graph, lambda graph: graph.transform(visit))

    def simulated(self, chosen: Assignment) -> Graph:
        """With the rows rounded as the kernels may round them, whatever onnxruntime would do."""
        products, make = self.products(chosen), self._make
        matrices = {
            (made := self._quantised(each.node.out, rung)).codes: made.blocks
            for each, rung in chosen.items()
            if rung in BYTE_RUNGS and not self._is_filter(each.node.out)
        }

        def visit(_: Node, node: Node) -> Sequence[Value] | None:
            rows, weight = node.operand(0), node.operand(1)
            if node.kind == BLOCKWISE and (blocks := matrices.get(weight)):
                operands = [in_bytes(rows, blocks.depth, blocks.size, make), *node.operands[1:]]
                return Node(node.op, operands, blocks.attributes).outputs
            if node.kind == "Conv" and weight in products.filters:
                (depth, *taps), codes = known(weight.tensor).shape[1:], products.filters[weight][0]
                last = (0, *range(2, len(taps) + 2), 1)
                pixels = in_bytes(
                    make("Transpose", rows, perm=last), depth, known(codes.tensor).shape[-1], make
                )
                rows = make("Transpose", pixels, perm=tuple(np.argsort(last).tolist()))
            elif _READERS.get(node.kind) == 1 and stored_weight(weight) in products.bfloat16:
                rows = make.cast(make.cast(rows, BFLOAT16), FLOAT32)
            else:
                return None
            return node.with_operands([rows, *node.operands[1:]]).outputs

        return everywhere(self.applied(chosen), lambda graph: graph.transform(visit))

    def _product(self, node: Node, weight: _Quantised, takes_bytes: bool) -> Value:
        domain, _, name = BLOCKWISE.partition("::")
        rows = node.operand(0)
        if weight.factors is not None:
            rows = self._make("Mul", rows, weight.factors)
        operands = [rows, weight.codes, weight.scales, *filter(None, [weight.zeros])]
        attributes = weight.blocks.attributes | (
            {"accuracy_level": BYTE_ROWS} if takes_bytes else {}
        )
        origin = replace(node.origin, outputs=(), sources=node.origin.names)
        result = Node(self._model.operator(name, domain), operands, attributes, origin=origin)
        bias = node.operand(2)
        return self._make("Add", result.out, bias) if bias.present else result.out

    def _looked_up(self, node: Node, table: _Quantised) -> Value:
        """In standard operators, so that it fuses with what follows."""
        make, ids, dtype = self._make, node.operand(1), table.scales.dtype
        kept = [0] * (len(known(node.out.shape)) - 1)

        def by_block(numbers: Value) -> Value:
            rows = make.cast(make("Gather", numbers, ids), dtype)
            return make.reshape(rows, *kept, table.blocks.count, 1)

        zeros = 128 if table.zeros is None else by_block(table.zeros)
        steps = make("Sub", make.cast(make("Gather", table.codes, ids), dtype), zeros)
        return make.reshape(make("Mul", steps, by_block(table.scales)), *kept, table.blocks.depth)
