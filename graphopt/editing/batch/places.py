"""Where a tensor has the batch, and the nodes that compute sizes and positions from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphopt.editing.opset.adapters import ADAPTERS
from graphopt.editing.opset.respelling import Respeller, integers
from graphopt.errors import InputError
from graphopt.ir.model import Model
from graphopt.ir.node import Node, Value, constant
from graphopt.ir.operators import known


class BatchPlace(NamedTuple):
    """The axis of `size` that has the batch in it. Merged with others, it is [outer, batch, ..]."""

    axis: int
    size: int
    outer: int = 1
    is_added: bool = False  # the fixed model has no such axis


ADDED = BatchPlace(0, 1, is_added=True)


class Followed(NamedTuple):
    """A value of the freed model. One with no place is the same for every sample."""

    value: Value
    place: BatchPlace | None = None


def obstacle(node: Node, why: str) -> InputError:
    return InputError(f"the batch cannot be freed: {node} {why}")


class BatchMaker(Respeller):
    """`batch` is the fixed size. The size as it runs is read from `like`, which has the batch."""

    def __init__(self, model: Model, batch: int) -> None:
        super().__init__(model, model.opsets.get("", 1), ADAPTERS)
        self.batch = batch

    def inner(self, place: BatchPlace) -> int:
        return place.size // (place.outer * self.batch)

    def count(self, like: Followed) -> Value:
        """The number of samples, as a vector of one element."""
        place = known(like.place)
        size = self("Gather", self("Shape", like.value), integers(place.axis))
        return size if place.size == self.batch else self("Div", size, place.size // self.batch)

    def scaled(self, sizes: Value, shares: Sequence[int | None], like: Followed) -> Value:
        """Some sizes, of which those that have a share are that much for each sample."""
        others = self("Mul", sizes, integers(*(share is None for share in shares)))
        grown = self("Mul", self.count(like), integers(*(share or 0 for share in shares)))
        return self("Add", others, grown)

    def _along(self, numbers: Value, place: BatchPlace, like: Followed) -> Value:
        """A vector for the batch's axis, from numbers that broadcast to [outer, batch, inner]."""
        sizes = self.scaled(integers(place.outer, 0, self.inner(place)), (None, 1, None), like)
        return self.reshape(self("Expand", numbers, sizes), -1)

    def sample_numbers(self, place: BatchPlace, like: Followed) -> Value:
        """The sample at each position of the batch's axis."""
        zero, one = (constant(np.array(number, np.int64)) for number in (0, 1))
        numbers = self("Range", zero, self.reshape(self.count(like)), one)
        return self._along(self.reshape(numbers, 1, -1, 1), place, like)

    def first_sample(self, value: Value, place: BatchPlace) -> Value:
        return value if place.size == 1 else self("Gather", value, integers(0), axis=place.axis)

    def repeated(self, value: Value, place: BatchPlace, like: Followed) -> Followed:
        """A value that is sized for the fixed batch, with its first sample's part for each."""
        if place.size == self.batch:
            shares = [1 if axis == place.axis else None for axis in range(known(value.type.rank))]
            sizes = self.scaled(integers(*[1] * len(shares)), shares, like)
            return Followed(self("Expand", self.first_sample(value, place), sizes), place)
        first = np.arange(place.size, dtype=np.int64).reshape(place.outer, self.batch, -1)[:, :1]
        positions = self._along(constant(first), place, like)
        return Followed(self("Gather", value, positions, axis=place.axis), place)

    def stretched(self, given: Followed, place: BatchPlace) -> Followed:
        """A batch of 1 that was broadcast along an axis which it is now merged with."""
        own = known(given.place)
        place = place._replace(axis=own.axis)
        positions = self.sample_numbers(place, given)
        return Followed(self("Gather", given.value, positions, axis=own.axis), place)

    def lifted(self, given: Followed) -> Value:
        """With a batch of 1 on an added axis, in front of those of the fixed model."""
        value, place = given.value, known(given.place)
        if place.is_added:
            return value
        rank, axis = known(value.type.rank), place.axis
        if place.size == 1:
            return self("Unsqueeze", self._moved(value, axis, 0), integers(axis + 1))
        shape, count = self("Shape", value), self.count(given)
        before, after = (
            self("Gather", shape, integers(*r)) for r in (range(axis), range(axis + 1, rank))
        )
        apart = (before, integers(place.outer), count, integers(self.inner(place)), after)
        moved = self._moved(self("Reshape", value, self("Concat", *apart, axis=0)), axis + 1, 0)
        return self(
            "Reshape", moved, self("Concat", count, before, integers(place.size), after, axis=0)
        )

    def merged(self, value: Value, axis: int) -> Followed:
        """With its added axis merged into one of the fixed model's."""
        rank, size = known(value.type.rank), known(known(value.shape)[axis + 1].static)
        moved = self._moved(value, 0, axis)
        if size == 1:
            return Followed(self("Squeeze", moved, integers(axis + 1)), BatchPlace(axis, 1))
        kept = integers(*(each for each in range(rank) if each != axis + 1))
        factors = integers(*(size if each == axis else 1 for each in range(rank - 1)))
        sizes = self("Mul", self("Gather", self("Shape", moved), kept), factors)
        return Followed(self("Reshape", moved, sizes), BatchPlace(axis, size))

    def _moved(self, value: Value, axis: int, to: int) -> Value:
        order = [each for each in range(known(value.type.rank)) if each != axis]
        order.insert(to, axis)
        return value if axis == to else self("Transpose", value, perm=tuple(order))
