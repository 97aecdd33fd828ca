"""The operators that can have the fixed batch built into an argument or an operand.

A rule gives the node's outputs for any batch, or None if the node needs no change. Inference then
finds the batch in the outputs that the rule gives no place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from graphopt.editing.batch.lifting import squeezed_axes
from graphopt.editing.batch.places import BatchMaker, BatchPlace, Followed, obstacle
from graphopt.editing.opset.respelling import integers
from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.infer.registry import Table
from graphopt.ir.node import Node, Value
from graphopt.ir.operators import dims, known

# The operands that have a part for each sample, on the same axis.
_PER_SAMPLE = {
    "DeformConv": (0, 2, 4),
    "GatherElements": (0, 1),
    "GridSample": (0, 1),
    "MaxUnpool": (0, 1),
    "Scatter": (0, 1, 2),
    "ScatterElements": (0, 1, 2),
}


@dataclass(frozen=True)
class Rebuilding:
    """A node of the fixed model, and its operands in the freed one. Some have the batch."""

    node: Node
    given: Sequence[Followed]
    to: BatchMaker
    fed: Set[Value]  # of the fixed model: all that is computed from the inputs' elements

    @property
    def like(self) -> Followed:
        return next(each for each in self.given if each.place)

    @property
    def operands(self) -> list[Value]:
        return [each.value for each in self.given]

    def again(self, operands: Sequence[Value], place: BatchPlace | None = None) -> list[Followed]:
        return [Followed(value, place) for value in self.node.with_operands(operands).outputs]

    def shared(self, index: int) -> Value:
        """An operand such as a class token: the same for each sample, and sized for the batch."""
        if self.to.batch > 1 and self.node.operand(index) in self.fed:
            raise obstacle(
                self.node, "reads an input whose batch is still fixed: free that one too"
            )
        return self.given[index].value

    def per_sample(self, index: int, place: BatchPlace) -> Value:
        own = self.given[index]
        if own.place or not own.value.present:
            return own.value
        return self.to.repeated(self.shared(index), place, self.like).value


RULES: Table[Callable[[Rebuilding], Sequence[Followed] | None]] = Table()
rule = RULES.on


def place_in_view(view: Node, source: BatchPlace, batch: int) -> BatchPlace | None:
    """As many elements come before the batch as did in the operand."""
    result, options = known(view.out.shape), []
    before = sc.product(dims(view)[: source.axis] if source.axis else ()) * source.outer
    for axis, size in enumerate(result):
        passed = sc.product(result[:axis])
        outer = sc.ONE if before is passed else before // passed
        fits = outer.static and size.static and outer * passed is before
        if fits and int(size) % (int(outer) * batch) == 0:
            options.append(BatchPlace(axis, int(size), int(outer)))

    def doubt(place: BatchPlace) -> tuple[bool, ...]:
        is_alone = place.size == batch
        holds_features = place.axis == len(result) - 1
        return not is_alone, holds_features, place.outer > 1, place.axis != source.axis

    return min(options, key=doubt, default=None)


def _sized(site: Rebuilding, index: int, place: BatchPlace, data: Value) -> list[Followed]:
    """The node, with the batch's size as it runs in place of the one that it was given."""
    node, operands = site.node, [data, *site.operands[1:]]
    if node.operand(index).present and node.operand(index).ints != ():
        sizes = operands[index]
        (count,) = known(sizes.type.static_shape)
        axes = [ops.wrap(a, len(dims(node))) for a in node.attribute("axes", ())]
        axes = axes or [*range(len(known(node.out.shape)))][-count:]
        if node.kind == "Reshape" and 0 in (sizes.ints or ()) and node.out.type.static_shape:
            sizes = integers(*node.out.type.static_shape)  # a 0 may copy the batch to another axis
        if place.axis in axes:
            shares = [place.size // site.to.batch if axis == place.axis else None for axis in axes]
            operands[index] = site.to.scaled(sizes, shares, site.like)
    return site.again(operands, place)


@rule("Reshape", "Flatten")
def _view(site: Rebuilding) -> Sequence[Followed] | None:
    node, (data, source) = site.node, site.given[0]
    if source is None:
        return None
    if (place := place_in_view(node, source, site.to.batch)) is None:
        raise obstacle(node, "splits it, or merges it with a size that is not fixed")
    if node.kind == "Reshape":
        return _sized(site, 1, place, data)
    if node.attribute("axis", 1) == source.axis == place.axis == 0:
        return [Followed(site.to.reshape(data, 0, -1), place._replace(size=source.size))]
    return site.again([data], place)


def _in_result(site: Rebuilding, index: int) -> BatchPlace:
    """Where broadcasting puts an operand's batch."""
    place, rank = known(site.given[index].place), known(site.node.out.type.rank)
    return place._replace(axis=place.axis + rank - len(dims(site.node, index)))


@rule("Expand", "Resize")
def _expand(site: Rebuilding) -> Sequence[Followed] | None:
    node, data = site.node, site.given[0]
    if data.place is None:
        return None
    place = _in_result(site, 0)
    if (size := known(node.out.shape)[place.axis].static) not in (None, place.size):
        if node.kind == "Resize":
            raise obstacle(node, f"stretches it to a fixed size of {size}")
        place = BatchPlace(place.axis, known(size))
        data = site.to.stretched(data, place)
    return _sized(site, 1 if node.kind == "Expand" else 3, place, data.value)


@rule(*ops.BROADCASTING, *ops.COMPARISONS, "Where", "MatMul")
def _broadcasting(site: Rebuilding) -> Sequence[Followed] | None:
    node, to, operands = site.node, site.to, site.operands
    if any(value.shape is None for value in node.operands):
        return None
    # Axes are counted from the end, as they are matched.
    found = (
        own.place._replace(axis=own.place.axis - len(dims(node, i)))
        for i, own in enumerate(site.given)
        if own.place
    )
    place = max(found, key=lambda each: each.size)
    if node.kind == "MatMul" and place.axis >= -2:
        return None
    for index, own in enumerate(site.given):
        if (axis := len(dims(node, index)) + place.axis) < 0:
            continue
        size, aligned = dims(node, index)[axis].static, place._replace(axis=axis)
        if own.place and own.place.axis == axis and own.place.size < place.size:
            operands[index] = to.stretched(own, place).value
        elif own.place or size in (None, 1):
            continue
        elif size != place.size:
            raise obstacle(node, f"stretches it to a fixed size of {size}")
        elif size == to.batch:
            operands[index] = to.first_sample(site.shared(index), aligned)
        else:
            operands[index] = site.per_sample(index, aligned)
    return site.again(operands)


@rule("Gemm")
def _gemm(site: Rebuilding) -> Sequence[Followed] | None:
    rows, bias = site.given[0].place, site.node.operand(2).type.static_shape or ()
    if rows is None or rows.size == 1 or len(bias) != 2 or bias[0] == 1:
        return None
    return site.again([*site.operands[:2], site.per_sample(2, rows._replace(axis=0))])


@rule(*_PER_SAMPLE)
def _per_sample(site: Rebuilding) -> Sequence[Followed] | None:
    operands, place = site.operands, known(site.like.place)
    for index in _PER_SAMPLE[site.node.kind]:
        shape = site.node.operand(index).shape
        if shape and shape[place.axis].static == place.size:
            operands[index] = site.per_sample(index, place)
    return site.again(operands)


def sample_axis(node: Node, index: int) -> int:
    """Where the standard has the batch in this operand."""
    if node.kind == "ReverseSequence" and index == 0:
        return int(node.attribute("batch_axis", 1))
    is_recurrent = node.kind in ("GRU", "LSTM", "RNN")
    return int(is_recurrent and index != 4 and not node.attribute("layout"))


@rule("GRU", "LSTM", "RNN", "ReverseSequence")
def _recurrent(site: Rebuilding) -> Sequence[Followed] | None:
    """The steps, their lengths and the initial states."""
    node, operands, place = site.node, site.operands, known(site.like.place)
    for index in (0, 1) if node.kind == "ReverseSequence" else (0, 4, 5, 6):
        if index < len(operands):
            operands[index] = site.per_sample(index, place._replace(axis=sample_axis(node, index)))
    return site.again(operands)


@rule("Concat")
def _concat(site: Rebuilding) -> Sequence[Followed] | None:
    if site.like.value.shape is None:
        return None
    to, place = site.to, known(site.like.place)
    if place.axis != ops.wrap(site.node.attribute("axis"), len(site.like.value.shape)):
        return site.again([site.per_sample(index, place) for index in range(len(site.given))])
    parts = [each.place for each in site.given if each.place]
    if len(parts) < len(site.given) or len(set(map(to.inner, parts))) > 1:
        return None
    size, outer = sum(part.size for part in parts), sum(part.outer for part in parts)
    return site.again(site.operands, BatchPlace(place.axis, size, outer))


@rule("Tile")
def _tile(site: Rebuilding) -> Sequence[Followed] | None:
    place, repeats = site.given[0].place, site.node.operand(1).ints
    if place is None or repeats is None:
        return None
    count = repeats[place.axis]
    tiled = BatchPlace(place.axis, place.size * count, place.outer * count)
    return site.again([site.operands[0], integers(*repeats)], tiled)


def _part(place: BatchPlace, start: int, length: int) -> BatchPlace | None:
    """The place in a stretch of the batch's axis, if that has as much of each sample."""
    whole = place.size // place.outer
    is_even = length and start % whole == length % whole == 0
    return BatchPlace(place.axis, length, length // whole) if is_even else None


@rule("Slice")
def _slice(site: Rebuilding) -> Sequence[Followed] | None:
    node, to, (data, place) = site.node, site.to, site.given[0]
    if place is None or node.out.shape is None:
        return None
    count = len(node.attribute("starts", ())) or known(node.operand(1).type.static_shape)[0]
    axes = [ops.wrap(a, len(dims(node))) for a in ops.int_argument(node, "axes", 3) or range(count)]
    if place.axis not in axes:
        return None
    run = ops.slice_runs(node)[place.axis]
    start, length = known(run.start.static), known(run.length.static)
    if (part := _part(place, start, length)) is None or (run.step != 1 and length > 1):
        return None
    bounds = []
    for index, name, bound in ((1, "starts", start), (2, "ends", start + length)):
        listed = node.attribute(name)
        own = to.cast(site.operands[index], dtypes.INT64) if listed is None else integers(*listed)
        if length == place.size:  # a constant will do
            own = to.spread(integers(bound and 2**63 - 1), [axes.index(place.axis)], own)
        else:
            own = to.scaled(
                own, [bound // to.batch if a == place.axis else None for a in axes], site.like
            )
        bounds.append(own)
    steps = (
        1 if axis == place.axis else step for axis, (*_, step) in ops.slice_bounds(node).items()
    )
    return [Followed(to("Slice", data, *bounds, integers(*axes), integers(*steps)), part)]


@rule("Split")
def _split(site: Rebuilding) -> Sequence[Followed] | None:
    node, to, (data, place) = site.node, site.to, site.given[0]
    if place is None or data.shape is None or ops.axis_of(node) != place.axis:
        return None
    results, start = [], 0
    for length in (known(size.static) for size in ops.split_sizes(node)):
        if (part := _part(place, start, length)) is None:
            raise obstacle(node, "splits it")
        bounds = (to("Mul", to.count(site.like), n // to.batch) for n in (start, start + length))
        results.append(Followed(to("Slice", data, *bounds, integers(place.axis)), part))
        start += length
    return results


@rule("Squeeze")
def _squeeze(site: Rebuilding) -> Sequence[Followed] | None:
    """With no axes named, it would take away a batch of 1."""
    if site.node.out.shape is None or ops.int_argument(site.node, "axes", 1):
        return None
    data, axes = site.operands[0], squeezed_axes(site.node)
    return [Followed(site.to("Squeeze", data, integers(*axes)) if axes else data)]


@rule("Gather")
def _gather(site: Rebuilding) -> Sequence[Followed] | None:
    """Each sample picks among its own rows, of a tensor that has the rows of all."""
    to, (data, rows), (indices, place) = site.to, *site.given
    if rows is None or place is None or rows.outer > 1 or rows.axis != ops.axis_of(site.node):
        return None
    own = to("Mod", to.cast(indices, dtypes.INT64), to.inner(rows))
    samples = _on_axis(site, place, len(dims(site.node, 1)))
    return site.again([data, to("Add", own, to("Mul", samples, to.inner(rows)))])


def _on_axis(site: Rebuilding, place: BatchPlace, rank: int) -> Value:
    """Each sample's number, to broadcast with a tensor of this rank."""
    numbers = site.to.sample_numbers(place, site.like)
    return site.to.reshape(numbers, -1, *[1] * (rank - 1 - place.axis))


@rule("GatherND", "ScatterND")
def _indexed(site: Rebuilding) -> Sequence[Followed] | None:
    """One of the numbers in each index may be that of the sample."""
    node, to, operands = site.node, site.to, site.operands
    if node.operand(0).shape is None or node.operand(1).shape is None:
        return None
    *grid, depth = dims(node, 1)
    data, listed = site.given[0].place, next((e.place for e in site.given[1:] if e.place), None)
    if node.attribute("batch_dims"):
        return site.again([site.per_sample(i, known(site.like.place)) for i in (0, 1)])
    if data is None and node.kind == "ScatterND" and dims(node)[0].static == to.batch:
        operands[0] = site.per_sample(0, data := BatchPlace(0, to.batch))
    if data is None or data.size != to.batch or data.axis >= known(depth.static) or not grid:
        return None
    axis = data.axis if len(grid) > data.axis and grid[data.axis].static == to.batch else 0
    place = listed or BatchPlace(axis, known(grid[axis].static))
    operands[1:] = [site.per_sample(index, place) for index in range(1, len(operands))]
    is_sample = [column == data.axis for column in range(int(depth))]
    others = to("Mul", operands[1], integers(*(not each for each in is_sample)))
    samples = to("Mul", _on_axis(site, place, len(grid) + 1), integers(*is_sample))
    operands[1] = to("Add", others, samples)
    return site.again(operands, data if node.kind == "ScatterND" else place)
