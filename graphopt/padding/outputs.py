"""What a user says that they read of the outputs: --padding zero and --last-token.

Each edits the original model, so that the passes find less to do, and the check compares like
with like.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, get_args

from graphopt.errors import InputError
from graphopt.ir import scalar as sc
from graphopt.ir.attention import blocks_in
from graphopt.ir.caches import caches
from graphopt.ir.graph import Graph
from graphopt.ir.making import Maker
from graphopt.ir.masks import bias_of
from graphopt.ir.model import Model
from graphopt.ir.node import Value
from graphopt.ir.operators import NotKnown, known
from graphopt.ir.rows import ELEMENTWISE, MASK_SLOTS, PRODUCTS
from graphopt.padding.keys import masked_keys
from graphopt.padding.liveness import Liveness
from graphopt.padding.readers import Grid, Tokens, is_mask
from graphopt.passes.attention.causality import triangles
from graphopt.passes.attention.sizes import likely_shape
from graphopt.passes.manager import REPEATED, PassManager

PaddingOption = Literal["keep", "zero"]
_OLDEST_OPSET = 11
_TOKEN_AXIS = 1
_HIDDEN = -1e3  # a bias from here down is a mask, and not a matter of position
_LEAST_VOCABULARY = 4  # times the width of a token's state


@dataclass(frozen=True)
class Reading:
    """Which parts of the outputs are read. In a folder, not every model need have padding."""

    padding: PaddingOption = "keep"
    last_token: tuple[str, ...] = ()
    is_optional: bool = False

    def __post_init__(self) -> None:
        if self.padding not in get_args(PaddingOption):
            raise InputError(f"padding is one of keep, zero, not {self.padding!r}")

    def applied(self, model: Model) -> Model:
        if self.padding == "keep" and not self.last_token:
            return model
        if model.opsets.get("", 1) < _OLDEST_OPSET:
            raise InputError(f"--padding and --last-token need opset {_OLDEST_OPSET}; see --opset")
        graph, make = model.graph, Maker(model)
        if self.padding == "zero":
            with suppress(*[InputError] * self.is_optional):
                graph = _with_zero_padding(graph, _simplified(model), make)
        for name in dict.fromkeys(self.last_token):
            graph = _with_last_token(graph, name, make)
        return model if graph is model.graph else replace(model, graph=graph, is_edited=True)


def _simplified(model: Model) -> Graph:
    manager = PassManager(model, "onnx", [each.name for each in REPEATED], lambda _: None)
    manager.simplify()
    return manager.graph


def _real_tokens(plain: Graph, make: Maker) -> dict[Tokens, Value]:
    """[batch, length]: false at each position that the attention's masks hide from all queries."""
    found: dict[Tokens, Value] = {}
    for attention in masked_keys(plain):
        tokens, fed = attention.keys.tokens, list(filter(is_mask, attention.masks))
        is_own = likely_shape(attention.queries)[attention.query_axis] is tokens.length
        if fed and is_own and tokens not in found:
            length = make("Gather", make("Shape", fed[0]), -1)
            positions = make("Range", 0, length, 1)
            bias = attention.bias(Grid(make, positions, positions))
            bias = make.unsqueezed(bias, range(4 - known(bias.type.rank)))
            found[tokens] = make("Greater", make.highest(bias, [1, 2], keepdims=0), _HIDDEN)
    return found


def _with_zero_padding(graph: Graph, plain: Graph, make: Maker) -> Graph:
    """The masks are taken from the `plain` graph, which has the same inputs and is simplified."""
    if not (real := _real_tokens(plain, make)):
        raise InputError("--padding zero needs attention with a padding mask, and found none")
    outputs = list(graph.outputs)
    for index, value in enumerate(plain.outputs):
        shape = likely_shape(value) if value.shape and value.dtype.is_float else ()
        if len(shape) > _TOKEN_AXIS and (tokens := Tokens(*shape[:2])) in real:
            is_real = make.unsqueezed(real[tokens], range(2, len(shape)))
            outputs[index] = make("Where", is_real, outputs[index], make.number(0, value.dtype))
    if tuple(outputs) == graph.outputs:
        sizes = " or ".join(map(str, real))
        raise InputError(
            f"--padding zero found no output of floats whose shape starts with {sizes}"
        )
    return replace(graph, outputs=tuple(outputs))


def _with_last_token(graph: Graph, name: str, make: Maker) -> Graph:
    names, shell = [info.name for info in graph.shell.output], copy.deepcopy(graph.shell)
    if name not in names:
        raise InputError(f"--last-token names {name!r}, but the outputs are: {', '.join(names)}")
    outputs = list(graph.outputs)
    for index in (index for index, each in enumerate(names) if each == name):
        dims = shell.output[index].type.tensor_type.shape.dim
        if (rank := len(dims) or outputs[index].type.rank) != 3:
            found = "an unknown number" if rank is None else rank
            raise InputError(
                f"--last-token needs an output of [batch, tokens, width]; {name!r} has {found} axes"
            )
        outputs[index] = make("Gather", outputs[index], make.integers([-1]), axis=_TOKEN_AXIS)
        for dim in dims[_TOKEN_AXIS : _TOKEN_AXIS + 1]:
            dim.dim_value = 1
    return replace(graph, outputs=tuple(outputs), shell=shell)


def suggestions(model: Model, plain: Graph, can_skip: bool) -> Iterator[dict[str, str]]:
    """The options that would save work. `plain` is the simplified graph, before any rewriting of
    attention. Padding saves none unless kernels `can_skip` it."""
    if model.opsets.get("", 1) < _OLDEST_OPSET:
        return
    predicting = _next_token_outputs(plain)
    for name in predicting:
        yield {"option": "--last-token", "value": name, "if": "only its last position is read"}
    if can_skip and not predicting and _would_skip_padding(plain, Maker(model)):
        yield {"option": "--padding", "value": "zero", "if": "no padded position is read"}


def _would_skip_padding(plain: Graph, make: Maker) -> bool:
    def skips(graph: Graph) -> bool:
        liveness = Liveness(graph)
        return any(liveness.rows_of(each.queries) for each in liveness.attentions)

    with suppress(InputError, NotKnown):
        return skips(_with_zero_padding(plain, plain, make)) and not skips(plain)
    return False


def _next_token_outputs(plain: Graph) -> Sequence[str]:
    """Those of a causal model that have a score for each word of a vocabulary, at each token."""

    def is_logits(value: Value) -> bool:
        if value.type.rank != 3 or known(value.shape)[_TOKEN_AXIS] is sc.ONE:
            return False
        while value.kind in ELEMENTWISE:
            value = max(value.node.operands, key=lambda operand: operand.type.rank or 0)
        if value.kind not in PRODUCTS or not (given := value.node.operand(0).shape):
            return False
        return (value.shape or given)[-1].lo >= _LEAST_VOCABULARY * given[-1].hi

    pairs = zip(plain.shell.output, plain.outputs, strict=True)
    names = [info.name for info, value in pairs if is_logits(value)]
    return names if names and _is_causal(plain) else []


def _is_causal(plain: Graph) -> bool:
    for node in plain.nodes:
        is_flagged = node.attribute("is_causal") or node.attribute("unidirectional")
        if node.op.name == "GroupQueryAttention" or (node.kind in MASK_SLOTS and is_flagged):
            return True
    for block in blocks_in(plain):
        with suppress(NotKnown):
            found = triangles(bias_of(block), cached=False)
            return bool(caches(plain)) or (found is not None and found.future.high <= _HIDDEN)
    return False
