"""The CPU's plan, which is coarser than the GPU's: it takes products in, with what reads them.

Each becomes a function around today's nodes and fusions. Wherever no kernel is registered for it,
onnxruntime inlines it, folds the unpacking of its weights, and is back at the plan for all devices.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphopt.cpu.operands import Product
from graphopt.cpu.targets import targets
from graphopt.fusion.decompose import DECOMPOSITIONS
from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.kernel import Kernel, call_of, cut_out
from graphopt.fusion.segment.protected import is_free, left_to_runtime
from graphopt.fusion.segment.segmenter import MAX_RANK, Segmenter
from graphopt.ir import operators as ops
from graphopt.ir.dtypes import FLOAT16, FLOAT32
from graphopt.ir.graph import Graph
from graphopt.ir.model import Call, Model
from graphopt.ir.node import Node, Value
from graphopt.ir.packing import FIRST_OPSET, PANEL, Packed

_PRODUCTS = ("Gemm", "MatMul")
_LEAST_WEIGHTS = 1 << 12  # below this, a product's time is onnxruntime's own for any node
_MOST_PADDING = 1.125
_MOST_BYTES = 1 << 30  # that onnxruntime folds into one constant
_LONGEST_EPILOGUE = 4  # in nodes, of which a fusion is one


@dataclass(frozen=True)
class _Use:
    """A node that reads a weight, in its operand `slot`. There it is `transposed`, or it is not."""

    node: Node
    slot: int
    transposed: bool  # from how the constant is stored

    @property
    def is_product(self) -> bool:
        return self.node.kind in _PRODUCTS and self.slot == 1

    @property
    def has_depth_last(self) -> bool:
        """Of the constant, as this product sees it."""
        return self.transposed != bool(self.node.attribute("transB"))


def take_over(model: Model, segmenter: Segmenter) -> Graph:
    """Of the main graph alone: in a nested one, onnxruntime would never free what it folded."""
    if not any(target.matrix_instructions for target in targets()):
        return model.graph
    return _Takeover(model, segmenter).result()


class _Takeover:
    def __init__(self, model: Model, segmenter: Segmenter) -> None:
        self.model, self.graph, self.segmenter = model, model.graph, segmenter
        self.opset = model.opsets.get("", 1)
        self.protected = {} if segmenter.always else left_to_runtime(self.graph, for_cpu=True)
        self.unpacking: dict[Node, dict[int, list[Node]]] = {}  # by reader and operand
        self.groups: dict[Node, list[Node]] = {}  # by their last node
        self.taken: set[Node] = set()
        inner = (
            g for node in self.graph.nodes for b in node.bodies.values() for g in b.all_graphs()
        )
        self.nested = {node for graph in inner for node in graph.nodes if node.tensor is not None}

    def result(self) -> Graph:
        for node in self.graph.nodes:
            if node.kind in _PRODUCTS:
                try:
                    self._take(node)
                except Refusal as refusal:
                    self.segmenter.refusals[node,] = str(refusal)
        for node in self.unpacking.keys() - self.taken:
            self.groups[node] = [node]
        return self._rebuilt() if self.groups else self.graph

    def _take(self, product: Node) -> None:
        if product not in self.unpacking:
            self._screen(product)
            weight = product.operand(1)
            weight = weight.node.operand(0) if weight.kind == "Transpose" else weight
            try:
                self._pack(weight)
            except Refusal:
                if not self.segmenter.always:
                    raise
                self._planned([product])
        group = [product]
        for reader in self._readers(product):
            try:
                kernel = self._planned([*group, reader])
            except Refusal:
                break
            if not (self.segmenter.always or _is_all_epilogue(kernel)):
                break
            group.append(reader)
        self.groups[group[-1]] = group
        self.taken.update(group)

    def _screen(self, node: Node) -> None:
        if node.origin.matches(self.segmenter.keep):
            raise Refusal("--keep names it")
        if node in self.protected:
            raise Refusal(self.protected[node])
        values = [value for value in (*node.operands, *node.outputs) if value.present]
        if any(value.shape is None or len(value.shape) > MAX_RANK for value in values):
            raise Refusal(f"a rank is unknown, or above {MAX_RANK}")
        if node.kind not in _PRODUCTS:
            return
        if node.out.dtype not in (FLOAT32, FLOAT16):
            raise Refusal(f"the CPU's kernels have no tile for products of {node.out.dtype}")
        left = node.operand(0)
        if left.tensor is not None and node.operand(1).tensor is not None:
            raise Refusal("it does not depend on any input")
        is_folded_in = (
            left.kind not in ops.VIEWS and not left.node.is_leaf and is_free(left.node, self.graph)
        )
        if is_folded_in and not self.segmenter.always:
            raise Refusal(f"onnxruntime folds the {left.kind} before it into the product")

    def _uses(self, weight: Value) -> Iterator[_Use]:
        for node in dict.fromkeys(self.graph.users[weight]):
            is_turn = node.kind == "Transpose" and ops.permutation(node) == (1, 0)
            value = node.out if is_turn and node.out not in self.graph.output_set else weight
            for reader in dict.fromkeys(self.graph.users[value]) if value != weight else [node]:
                slots = (slot for slot, each in enumerate(reader.operands) if each == value)
                yield from (_Use(reader, slot, value != weight) for slot in slots)

    def _pack(self, weight: Value) -> None:
        """For all its readers or for none, so that it is stored once."""
        tensor = weight.tensor
        if tensor is None or len(tensor.shape) != 2 or not tensor.size:
            raise Refusal(
                "onnxruntime is as quick where the second operand is not a constant matrix"
            )
        if self.opset < FIRST_OPSET:
            raise Refusal(f"before opset {FIRST_OPSET}, a function cannot unpack a weight")
        uses = list(self._uses(weight))
        forms = {use.has_depth_last for use in uses if use.is_product}
        is_shared = weight.node in self.nested or weight in self.graph.output_set
        if is_shared or len(forms) != 1 or not all(u.is_product or _looks_up(u) for u in uses):
            raise Refusal("its weight is needed in another layout too")
        (transposed,) = forms
        width = tensor.shape[0 if transposed else 1]
        padding = math.ceil(width / PANEL) * PANEL / width
        if (tensor.size < _LEAST_WEIGHTS or width < PANEL) and not self.segmenter.always:
            raise Refusal("it is too small for a kernel to beat onnxruntime")
        if tensor.size * padding * FLOAT32.size > _MOST_BYTES:
            raise Refusal("onnxruntime could not unpack a weight this large ahead of time")
        if (
            padding > _MOST_PADDING
            and tensor.nbytes * (padding - 1) > 1 << 16
            and not self.segmenter.always
        ):
            raise Refusal("its weight would grow by being packed")
        for use in uses:
            self._screen(use.node)
        packed = Packed.of(weight, transposed, self.opset)
        for use in uses:
            nodes = packed.unpacking(transposed, self.model)
            if use.transposed:
                nodes.append(use.node.operands[use.slot].node.with_operands([nodes[-1].out]))
            self.unpacking.setdefault(use.node, {})[use.slot] = nodes
        try:
            for use in uses:
                self._planned([use.node])
        except Refusal:
            for use in uses:
                self.unpacking.pop(use.node, None)
            raise

    def _readers(self, node: Node) -> Iterator[Node]:
        """The chain of nodes that each alone reads the one before, up to a fusion."""
        for _ in range(_LONGEST_EPILOGUE):
            readers = set(self.graph.users.get(node.out, ()))
            if len(readers) != 1 or node.output_count > 1 or node.out in self.graph.output_set:
                return
            (node,) = readers
            is_fusable = node.kind in DECOMPOSITIONS and node.out.type.values is None
            if node in self.taken or not (isinstance(node, Call) or is_fusable):
                return
            try:
                self._screen(node)
            except Refusal:
                return
            yield node
            if isinstance(node, Call):
                return

    def _with_unpacking(self, group: Sequence[Node]) -> tuple[list[Node], list[Value]]:
        """The nodes of a function, and its results."""
        nodes: list[Node] = []
        moved: dict[Value, Value] = {}
        for node in group:
            operands = [moved.get(value, value) for value in node.operands]
            for slot, unpacking in self.unpacking.get(node, {}).items():
                nodes += unpacking
                operands[slot] = unpacking[-1].out
            nodes.append(node.with_operands(operands))
            nodes[-1].known_types = node.types
            moved.update(zip(node.outputs, nodes[-1].outputs, strict=True))
        return nodes, [moved[value] for value in self._results(group)]

    def _results(self, group: Sequence[Node]) -> list[Value]:
        return [value for value in group[-1].outputs if self.graph.use_count(value)]

    def _planned(self, group: Sequence[Node]) -> Kernel:
        return self.segmenter.estimate(*self._with_unpacking(group)).kernel

    def _rebuilt(self) -> Graph:
        moved: dict[Value, Value] = {}

        def visit(old: Node, new: Node) -> Sequence[Value] | None:
            results: Sequence[Value] = new.outputs
            if (group := self.groups.get(old)) is not None:
                nodes, outputs = self._with_unpacking(group)
                kernel, operands = cut_out(nodes, outputs)
                self.segmenter.kernels[kernel.name] = self._planned(group)
                call = call_of(kernel, group, [moved.get(v, v) for v in operands], outputs)
                made = dict(zip(self._results(group), call.outputs, strict=True))
                results = [made.get(value, value) for value in old.outputs]
                for node in group:
                    self.segmenter.refusals.pop((node,), None)
            moved.update(zip(old.outputs, results, strict=True))
            return results

        return self.graph.transform(visit)


def _looks_up(use: _Use) -> bool:
    """Whether the weight is only a table of embeddings to the node."""
    if isinstance(use.node, Call):
        function = use.node.function
        table = function.inputs[use.slot]
        return all(n.kind == "Gather" and n.operand(0) == table for n in function.users[table])
    return use.node.kind == "Gather" and use.slot == 0


def _is_all_epilogue(kernel: Kernel) -> bool:
    """Whether the products go straight from their accumulators to the results, in whole vectors."""
    plan = kernel.usual
    for nest in plan.nests:
        product = Product.of(nest, plan.program.sizes)
        if product is None or not product.is_in_panels:
            return False
        if any(stage.target.symbol not in plan.program.outputs for stage in nest.stores):
            return False
        wide = [
            access for access in product.nest.accesses if product.wide[-1] in access.offset.free
        ]
        if not all(product.is_along_lanes(access.offset) for access in wide):
            return False
    return True
