"""The kernel that says which rows are live in one run, from the masks and indices of that run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import reduce

from graphopt.fusion.decompose.primitives import Refusal
from graphopt.fusion.kernel import Kernel, cut_out
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import FLOAT32, INT64
from graphopt.ir.making import Maker
from graphopt.ir.model import Device
from graphopt.ir.node import Node, Value, upstream
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr
from graphopt.ir.types import input_number, likely
from graphopt.padding.keys import MaskedKeys
from graphopt.padding.liveness import Liveness
from graphopt.padding.readers import Grid, Tokens
from graphopt.passes.attention.sizes import likely_shape

_MOST_BIASES = 4  # each takes up to three passes over as many numbers as there are scores


def live_rows_kernel(
    liveness: Liveness, tokens: Tokens, outer: Mapping[Value, Value], make: Maker
) -> tuple[Kernel, list[Value]]:
    """The kernel and its operands. `outer` has the model's value for those that are in memory."""
    readers = [each for each in liveness.readers if each.rows.tokens == tokens]
    attentions = liveness.attentions_to(tokens)
    masks = [value for each in attentions for value in each.masks]
    inputs = (*liveness.graph.inputs, *liveness.graph.captures)
    sources = [*inputs, *masks, *(v for each in readers for v in each.operands)]
    batch, length = (_size(size, sources, make) for size in tokens)
    grid = Grid(make, *(make("Range", 0, size, 1) for size in (batch, length)))
    live = _closed([each.marks(grid) for each in readers], attentions, liveness, grid)
    shape = make("Concat", *(make.unsqueezed(size, [0]) for size in (batch, length)), axis=0)
    result = make.reshape(make("Expand", make("Greater", live, 0), shape), -1)
    sizes = {size for value in sources for size in value.shape or ()} | liveness.sizes_in(tokens)

    def is_computed(node: Node) -> bool:
        return not node.is_leaf and outer.keys().isdisjoint(node.outputs)

    given, moved = set(liveness.graph.nodes), dict[Value, Value]()
    for node in upstream([result.node], is_computed):
        if node.kind == "Shape" and node in given:  # of a tensor that comes too late
            sizes.update(own_sizes := known(node.out.type.values))
            early = (make.unsqueezed(_size(likely(n), sources, make), [0]) for n in own_sizes)
            moved[node.out] = make("Concat", *early, axis=0)
        elif not moved.keys().isdisjoint(node.operands):
            copy = node.with_operands([moved.get(value, value) for value in node.operands])
            moved.update(zip(node.outputs, copy.outputs, strict=True))
    result = moved.get(result, result)
    condition, measured = _as_likely(sizes, inputs)
    roots = [result.node, *(make("Shape", value).node for value in measured)]
    nodes = list(upstream(roots, is_computed))
    kernel, operands = cut_out(nodes, [result], Device.CPU)
    own = {
        size: dim
        for value, parameter in zip(operands, kernel.body.inputs, strict=True)
        for size, dim in zip(known(value.shape), known(parameter.shape), strict=True)
    }
    hint = Kernel(
        kernel.body, kernel.likely, Device.CPU, precondition=sc.substitute(condition, own)
    )
    return hint, [outer.get(value, value) for value in operands]


def _size(size: Expr, sources: Sequence[Value], make: Maker) -> Value:
    if size.is_const:
        return make.number(int(size), INT64)
    for value in (each for each in sources if each.shape is not None and each.dtype.is_plain):
        if size in (shape := likely_shape(value)):
            return make("Gather", make("Shape", value), shape.index(size))
    raise Refusal(f"no input or mask has their size, {size}")


def _as_likely(sizes: set[Expr], inputs: Sequence[Value]) -> tuple[Expr, list[Value]]:
    """That each size is what its dims' names suggest; and the inputs that have those dims."""
    holders = {dim: value for value in reversed(inputs) for dim in value.shape or ()}
    given = [dim for dim in holders if sc.is_dim(dim) and holders[dim].dtype.is_plain]
    named = {likely(dim): dim for dim in sorted(given, key=lambda dim: -(input_number(dim) or 0))}
    condition = sc.and_(*(sc.eq(size, sc.substitute(likely(size), named)) for size in sizes))
    if not condition.free <= set(given):
        raise Refusal("a size in them depends on data")
    dims = sorted(condition.free, key=sc.by_rank)
    return condition, list(dict.fromkeys(holders[dim] for dim in dims))


def _closed(
    marks: list[Value], attentions: Sequence[MaskedKeys], liveness: Liveness, grid: Grid
) -> Value:
    """The marked rows, and the keys that live queries see.

    Those keys are queries too. If they see yet other rows, all of their sample's are live.
    """
    make, groups = grid.make, dict[tuple[Hashable, bool], list[MaskedKeys]]()
    for each in attentions:
        groups.setdefault((each.identity, _attends_to_itself(each, liveness)), []).append(each)
    if len(groups) > _MOST_BIASES:
        raise Refusal(f"their attention has more than {_MOST_BIASES} different masks")
    visible = {key: _visible(group, grid) for key, group in groups.items()}
    among_rows = [each for (_, is_own), each in visible.items() if is_own]
    marks += [_by_key(each, make) for (_, is_own), each in visible.items() if not is_own]

    def united(parts: Sequence[Value]) -> Value:
        return reduce(lambda a, b: make("Max", a, b), parts)

    def seen_by(rows: Value) -> Value:
        rows = make.unsqueezed(make.unsqueezed(rows, range(2 - known(rows.type.rank))), [1, 3])
        return united([_by_key(make("Mul", each, rows), make) for each in among_rows])

    if not marks:
        raise Refusal("nothing reads them")
    if not among_rows:
        return united(marks)
    live = united([first := united(marks), seen_by(first)])
    return united([live, make.highest(make("Sub", seen_by(live), live), [1], keepdims=1)])


def _attends_to_itself(attention: MaskedKeys, liveness: Liveness) -> bool:
    """Whether its queries are the very rows that its keys are, so that some of them are dead."""
    rows = liveness.rows_of(attention.queries)
    if rows is None or rows.tokens != attention.keys.tokens:
        return False
    shape, axes = likely_shape(attention.queries), [place.axis for place in rows.places]
    is_plain = all(place.is_whole_axis(shape) for place in rows.places)
    return is_plain and axes in ([0, attention.query_axis], [attention.query_axis])


def _visible(attentions: Sequence[MaskedKeys], grid: Grid) -> Value:
    """[batch, heads, queries, keys] or 1s: 1 where a key may get any weight, as beside a NaN."""
    make, bias = grid.make, attentions[0].bias(grid)
    bias = make.unsqueezed(bias, range(4 - known(bias.type.rank)))
    below = make("Sub", bias, make.highest(bias, [3], keepdims=1))
    is_hidden = make("Less", below, -max(each.gap for each in attentions))
    return make("Where", is_hidden, make.number(0, FLOAT32), 1)


def _by_key(visible: Value, make: Maker) -> Value:
    return make.highest(visible, [1, 2], keepdims=0)
