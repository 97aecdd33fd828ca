"""bf16, int8 and int4, which change the weights and leave the activations as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from graphopt.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from graphopt.ir.graph import Graph
from graphopt.ir.making import Maker
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.operators import known
from graphopt.ir.packing import OPSET_WITH_BFLOAT16, narrowest_type, stored_weight
from graphopt.ir.quantisation import BLOCKWISE, GROUP, Blocks
from graphopt.ir.tensor import Tensor
from graphopt.precision.choices import (
    KEPT_BY_USER,
    Assignment,
    Candidate,
    Conversion,
    Precision,
    everywhere,
)
from graphopt.precision.rounding import blocks_for, quantised, rounded, row_sizes

LEAST_WEIGHTS = 1 << 12  # in a tensor that is worth narrowing
_BITS = {"int4": 4, "int8": 8}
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
        return "onnxruntime has no convolution by quantised blocks"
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


class NarrowWeights(Conversion):
    def __init__(self, model: Model, precision: Precision, keep: Sequence[str]) -> None:
        self._model, self._make = model, Maker(model)
        has_bfloat16 = precision == "bf16" and self._make.opset >= OPSET_WITH_BFLOAT16
        self._short = BFLOAT16 if has_bfloat16 else FLOAT16  # which keeps three more bits
        rungs: list[Precision] = ["int4", "int8", "bf16"]
        self.ladder = rungs[rungs.index(precision) :]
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
        self._made: dict[tuple[Value, Precision], Sequence[Value]] = {}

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
        elif any(reader.kind == "Gather" for reader in readers):
            limit, allowed = "it is a table", [each for each in allowed if each != "int4"]
        return named(tensor.shape, allowed, limit)

    def _blocks(self, weight: Value, precision: Precision) -> Blocks:
        rows, columns = known(weight.tensor).shape
        sizes = (columns, rows) if _is_depth_last(self._readers[weight][0]) else (rows, columns)
        return blocks_for(*sizes, _BITS[precision])

    def _narrowed(self, weight: Value, precision: Precision) -> Sequence[Value]:
        """The rounded weight; or its bytes, their scales, and any factors for the activations."""
        if (weight, precision) in self._made:
            return self._made[weight, precision]
        if precision in _BITS:
            values = known(weight.tensor).array()
            columns = values if _is_depth_last(self._readers[weight][0]) else values.T
            is_table = any(reader.kind == "Gather" for reader in self._readers[weight])
            factors = None if is_table or weight.dtype is FLOAT16 else row_sizes(columns)
            even = columns if factors is None else columns / factors
            codes, scales = quantised(even, self._blocks(weight, precision))
            made = [constant(codes, weight.name), constant(scales, f"{weight.name}_scales")]
            made += [] if factors is None else [constant(factors, f"{weight.name}_rows")]
        elif narrowest_type(known(weight.tensor), self._make.opset) is FLOAT32:
            made = [in_16_bits(weight, self._short)]
        else:
            made = [weight]  # the other kind of 16 bits would only lose some
        return self._made.setdefault((weight, precision), made)

    def applied(self, chosen: Assignment) -> Graph:
        precisions = {candidate.node.out: precision for candidate, precision in chosen.items()}

        def visit(old: Node, node: Node) -> Sequence[Value] | None:
            if old.out in precisions and precisions[old.out] not in _BITS:
                return self._narrowed(old.out, precisions[old.out])
            weight = stored_weight(old.operand(_READERS.get(old.kind, 0)))
            if precisions.get(weight) not in _BITS or old not in self._readers[weight]:
                return None
            blocks = self._blocks(weight, precisions[weight])
            read = self._looked_up if node.kind == "Gather" else self._product
            result = read(node, blocks, *self._narrowed(weight, precisions[weight]))
            result.node.origin = old.origin
            return [result]

        return everywhere(self._model.graph, lambda graph: graph.transform(visit))

    def _product(
        self, node: Node, blocks: Blocks, codes: Value, scales: Value, factors: Value | None = None
    ) -> Value:
        domain, _, name = BLOCKWISE.partition("::")
        rows = node.operand(0) if factors is None else self._make("Mul", node.operand(0), factors)
        operands = [rows, codes, scales]
        origin = replace(node.origin, outputs=(), sources=node.origin.names)
        result = Node(
            self._model.operator(name, domain), operands, blocks.attributes, origin=origin
        )
        bias = node.operand(2)
        return self._make("Add", result.out, bias) if bias.present else result.out

    def _looked_up(self, node: Node, blocks: Blocks, codes: Value, scales: Value) -> Value:
        """In standard operators, so that it fuses with what follows."""
        make, ids = self._make, node.operand(1)
        kept = [0] * (len(known(node.out.shape)) - 1)
        steps = make("Sub", make.cast(make("Gather", codes, ids), scales.dtype), 128)
        by_block = make.reshape(make("Gather", scales, ids), *kept, blocks.count, 1)
        return make.reshape(make("Mul", steps, by_block), *kept, blocks.depth)
