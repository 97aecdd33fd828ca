"""The primitives that operators decompose into. A tensor is a function from index to scalar.

Elementwise and movement primitives compose those functions and cost no memory. A reduction ends
in a buffer, which its readers load from; planning later keeps that buffer in registers if it can.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from graphopt.fusion.decompose.reducers import Reducer
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import DType
from graphopt.ir.node import Value
from graphopt.ir.scalar import Expr
from graphopt.ir.types import Shape, broadcast_shapes

Index: TypeAlias = tuple[Expr, ...]
GUARDED = ("load", "check", "warp_sum")  # those whose last operand says whether they happen
_MAX_EVALUATIONS = 2000


class Refusal(Exception):
    """Why some nodes cannot be one kernel, or should not be."""

    @property
    def reason(self) -> object:
        """A value, whose text is its `str`."""
        return self.args[0]


@dataclass(frozen=True)
class Buffer:
    symbol: Expr
    size: Expr


@dataclass(frozen=True)
class Stage:
    """`target[offset] = values[0]` at each point of `axes`, or its reduction over `reduced`."""

    target: Buffer
    offset: Expr
    values: tuple[Expr, ...]
    axes: Index
    reducer: Reducer | None = None
    reduced: Index = ()

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Stage:
        return replace(self, offset=rewrite(self.offset), values=tuple(map(rewrite, self.values)))

    def loads(self) -> Iterator[Expr]:
        return (expr for expr in sc.walk((*self.values, self.offset)) if expr.op == "load")

    def reads(self, buffer: Buffer) -> bool:
        return any(buffer.symbol in value.free for value in self.values)


def load(buffer: Expr, offset: Expr, guard: Expr = sc.TRUE) -> Expr:
    """`buffer[offset]`. Where the guard is false, the offset may be wild and the value is any."""
    return (
        sc.const(0, buffer.dtype) if guard is sc.FALSE else sc.call("load", buffer, offset, guard)
    )


def is_in_memory(value: Expr) -> bool:
    return value.op == "load" and value.guard is sc.TRUE


def check(holds: Expr, guard: Expr) -> Expr:
    """`holds`; where it does not, although the guard does, a CPU kernel reports an error."""
    return holds if holds is sc.TRUE else sc.call("check", holds, guard)


def extent(axis: Expr) -> Expr:
    return axis.args[0] if sc.is_position(axis) else sc.ONE


def extents(axes: Iterable[Expr]) -> Shape:
    return tuple(map(extent, axes))


def volume(axes: Iterable[Expr]) -> Expr:
    return sc.product(extents(axes))


def positions(prefix: str, shape: Iterable[Expr]) -> Index:
    return tuple(sc.position(f"{prefix}{axis}", size) for axis, size in enumerate(shape))


def linear(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return sc.add_all(i * sc.product(shape[axis + 1 :]) for axis, i in enumerate(index))


def unravel(offset: Expr, shape: Sequence[Expr]) -> Index:
    """The index of a row-major offset that lies within `shape`."""
    index, outermost = [], True
    for axis, size in enumerate(shape):
        above = offset // sc.product(shape[axis + 1 :])
        index.append(above if outermost and size is not sc.ONE else above % size)
        outermost &= size is sc.ONE
    return tuple(index)


def _alike(a: Shape, b: Shape) -> int:
    """How many leading sizes are the same."""
    differing = (axis for axis, (x, y) in enumerate(zip(a, b, strict=False)) if x is not y)
    return next(differing, min(len(a), len(b)))


class Formula:
    """A tensor by the formula of its elements: `at(index, guard)` is one, as `dtype` computes."""

    def __init__(
        self, program: Program, dtype: DType, shape: Shape, element: Callable[[Index, Expr], Expr]
    ) -> None:
        if sc.ZERO in shape:
            raise Refusal("a tensor is always empty")
        self.program, self.dtype, self.shape, self._element = program, dtype, shape, element
        self._known: dict[tuple[Index, Expr], Expr] = {}

    def at(self, index: Index, guard: Expr) -> Expr:
        if guard is sc.FALSE:
            return sc.const(0, self.dtype.computed_as)
        if (index, guard) not in self._known:
            self.program.evaluations += 1
            if self.program.evaluations > _MAX_EVALUATIONS:
                raise Refusal("the kernel would be too large")
            self._known[index, guard] = self._element(index, guard)
        return self._known[index, guard]

    def moved(self, shape: Shape, source: Callable[[Index], Iterable[Expr]]) -> Formula:
        """An index map: a transpose, a slice, a broadcast or a view."""
        return Formula(self.program, self.dtype, shape, lambda i, g: self.at(tuple(source(i)), g))

    def view(self, shape: Shape) -> Formula:
        self.program.require(
            sc.eq(sc.product(shape), sc.product(self.shape)), "a Reshape changes the element count"
        )
        # Leading and trailing axes that stay as they are need no arithmetic.
        first = _alike(shape, self.shape)
        last = _alike(shape[first:][::-1], self.shape[first:][::-1])
        old, new = (sizes[first : len(sizes) - last] for sizes in (self.shape, shape))

        def source(index: Index) -> Index:
            end = first + len(new)
            return *index[:first], *unravel(linear(index[first:end], new), old), *index[end:]

        return self.moved(shape, source)

    def broadcast(self, shape: Shape) -> Formula:
        if shape == self.shape:
            return self
        if len(shape) < len(self.shape):
            raise Refusal("an operand has too many axes")
        lead = len(shape) - len(self.shape)
        steps = [self.program.step(*sizes) for sizes in zip(self.shape, shape[lead:], strict=True)]
        return self.moved(shape, lambda index: map(sc.mul, index[lead:], steps))

    def map(self, function: Callable[[Expr], Expr], dtype: DType | None = None) -> Formula:
        return self.program.pointwise(function, self, dtype=dtype)

    def stored(self, name: str, unrolled: int | None = None, always: bool = False) -> Formula:
        """Computed once into scratch memory, unless it lies in memory along its last axis.

        Each place along the `unrolled` axis has a stage of its own, so that they can share work.
        With `always`, a product is stored too, so that its readers do not become its epilogue.
        """
        index, stages = positions("i", self.shape), self.program.stages
        indices = [index]
        if unrolled is not None:
            places = map(sc.const, range(int(self.shape[unrolled])))
            indices = [tuple(at if i is index[unrolled] else i for i in index) for at in places]
        elif (
            not always
            and is_in_memory(value := self.at(index, sc.TRUE))
            and (index[-1] is sc.ZERO or sc.coefficient_of(value.offset, index[-1]) is sc.ONE)
        ):
            return self
        symbol = sc.symbol(f"{name}{len(stages)}", self.dtype.computed_as)
        target = Buffer(symbol, sc.product(self.shape))
        for own in indices:
            axes = tuple(filter(sc.is_position, own))
            stages.append(Stage(target, linear(own, self.shape), (self.at(own, sc.TRUE),), axes))

        def element(index: Index, guard: Expr) -> Expr:
            return load(symbol, linear(index, self.shape), guard)

        return Formula(self.program, self.dtype, self.shape, element)

    def reduce(self, reducer: Reducer, axes: Sequence[int]) -> Formula:
        """The reduced axes stay, with size 1."""
        shape = tuple(sc.ONE if axis in axes else size for axis, size in enumerate(self.shape))
        if shape == self.shape:
            return self
        index, stages = positions("i", self.shape), self.program.stages
        symbol = sc.symbol(f"{reducer.name}{len(stages)}", self.dtype.computed_as)
        kept = [sc.ZERO if axis in axes else i for axis, i in enumerate(index)]
        target, value = Buffer(symbol, sc.product(shape)), self.at(index, sc.TRUE)
        reduced = tuple(index[axis] for axis in axes if index[axis] is not sc.ZERO)
        stages.append(Stage(target, linear(kept, shape), (value,), index, reducer, reduced))

        def element(index: Index, guard: Expr) -> Expr:
            offset = linear(index, shape)
            return load(symbol, offset, _bearing_on(offset, guard))

        return Formula(self.program, self.dtype, shape, element)


def _bearing_on(offset: Expr, guard: Expr) -> Expr:
    """The guard without its fixed bounds on other axes, so that a row's result is read once."""

    def is_elsewhere(part: Expr) -> bool:
        fixed = all(sc.is_position(axis) and extent(axis).is_const for axis in part.free)
        return fixed and part.free.isdisjoint(offset.free)

    return sc.and_(*(part for part in sc.conjuncts(guard) if not is_elsewhere(part)))


class Program:
    """The stages of one fusion, and what they need of the sizes."""

    def __init__(self, in_place: Mapping[Value, str]) -> None:
        self.in_place = in_place  # the outputs that hold an input already, and their buffers' names
        self.stages: list[Stage] = []
        self.inputs: list[Buffer] = []
        self.outputs: set[Expr] = set()
        self.words: dict[Expr, Buffer] = {}  # for an input of bytes, the same memory as int32
        self.requirements: dict[Expr, str] = {}
        self.stretched: list[tuple[Expr, Expr]] = []  # (size, result): equal, or size is 1
        self.evaluations = 0
        self.places = 0  # that its random operators take in the generator's counter

    @property
    def sizes(self) -> dict[Expr, Expr]:
        """Of all that is in memory."""
        buffers = (*self.inputs, *self.words.values(), *(stage.target for stage in self.stages))
        return {buffer.symbol: buffer.size for buffer in buffers}

    def require(self, condition: Expr, complaint: str) -> None:
        if condition is sc.FALSE:
            raise Refusal(complaint)
        if condition is not sc.TRUE:
            self.requirements.setdefault(condition, complaint)

    def step(self, size: Expr, result: Expr) -> Expr:
        """How far an operand's index moves when the index of its broadcast moves by one."""
        if size is result or size is sc.ONE:
            return sc.ONE if size is result else sc.ZERO
        self.require(sc.eq(size, result) | sc.eq(size, 1), "the shapes do not broadcast")
        self.stretched.append((size, result))
        return sc.where(sc.eq(size, 1), 0, 1)

    def input(self, name: str, dtype: DType, shape: Shape) -> Formula:
        symbol = sc.symbol(name, dtype)
        self.inputs.append(Buffer(symbol, sc.product(shape)))

        def element(index: Index, guard: Expr) -> Expr:
            return sc.cast(load(symbol, linear(index, shape), guard), dtype.computed_as)

        return Formula(self, dtype, shape, element)

    def full(self, dtype: DType, shape: Shape, value: Expr) -> Formula:
        return Formula(self, dtype, shape, lambda *_: sc.cast(value, dtype.computed_as))

    def pointwise(
        self,
        function: Callable[..., Expr],
        *operands: Formula,
        dtype: DType | None = None,
        guarded: bool = False,
    ) -> Formula:
        """A `guarded` function takes the guard too, as its last argument."""
        shape = broadcast_shapes([operand.shape for operand in operands])
        spread = [operand.broadcast(shape) for operand in operands]

        def element(index: Index, guard: Expr) -> Expr:
            return function(*(operand.at(index, guard) for operand in spread), *[guard] * guarded)

        return Formula(self, dtype or operands[0].dtype, shape, element)

    def output(self, name: str, tensor: Formula, live: Formula | None = None) -> None:
        index = positions("i", tensor.shape)
        target = Buffer(sc.symbol(name, tensor.dtype), sc.product(tensor.shape))
        value = sc.cast(tensor.at(index, sc.TRUE), tensor.dtype)
        value = value if live is None else sc.where(live.at(index, sc.TRUE), value, 0)
        self.stages.append(Stage(target, linear(index, tensor.shape), (value,), index))
        self.outputs.add(target.symbol)
