"""The loop IR, which the CPU's and the GPU's emitters both print."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from graphopt.fusion.decompose.primitives import Buffer
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr


@dataclass(frozen=True)
class Loop:
    index: Expr
    start: Expr
    stop: Expr
    body: Sequence[Statement]
    unrolled: bool = False


@dataclass(frozen=True)
class When:
    """All threads of a block agree on the condition."""

    condition: Expr
    body: Sequence[Statement]


@dataclass(frozen=True)
class Let:
    """An index that keeps this value to the end of the block."""

    symbol: Expr
    value: Expr


@dataclass(frozen=True)
class Declare:
    """An array of a thread's own, with a value for each lane in each slot."""

    local: Expr
    slots: int


@dataclass(frozen=True)
class Assign:
    """All the values are computed before any local is written."""

    locals: Sequence[Expr]
    slot: Expr
    values: Sequence[Expr]


@dataclass(frozen=True)
class Store:
    buffer: Expr
    offset: Expr
    value: Expr
    guard: Expr


@dataclass(frozen=True)
class Turn:
    """Transposes the first `used` rows and columns of a tile of this `shape`."""

    source: Expr
    target: Expr
    shape: tuple[Expr, Expr]
    used: tuple[Expr, Expr]


@dataclass(frozen=True)
class Mma:
    """An outer product: `sums[i * len(right) + j] += left[i] * right[j]`, numbers by vectors."""

    instruction: str
    sums: Expr
    left: Sequence[Expr]
    right: Sequence[Expr]
    columns: int | None  # beyond which the lanes need no sums


@dataclass(frozen=True)
class BlockMma:
    """Sets a tile's `sums` to the product of words in memory, from the loads `left` and `right` on.

    `sizes` are the rows' stride and count, the strides of the vectors and steps, and the steps.
    """

    instruction: str
    sums: Expr
    left: Expr
    right: Expr
    sizes: tuple[Expr, Expr, Expr, Expr, Expr]


@dataclass(frozen=True)
class Join:
    """Adds a tile's `count` sums to the `totals` from `slot` on, or if `is_first`, sets those."""

    totals: Expr
    slot: Expr
    sums: Expr
    count: int
    is_first: Expr


@dataclass(frozen=True)
class Prefetch:
    """A hint, so the offset may lie beyond the buffer."""

    buffer: Expr
    offset: Expr


@dataclass(frozen=True)
class Barrier:
    """For the threads of a block, or for those of all the blocks in its cluster."""

    cluster: bool = False


@dataclass(frozen=True)
class Note:
    text: str


Statement: TypeAlias = (
    Loop
    | When
    | Let
    | Declare
    | Assign
    | Store
    | Turn
    | Mma
    | BlockMma
    | Join
    | Prefetch
    | Barrier
    | Note
)


def read(local: Expr, slot: Expr, lane: Expr) -> Expr:
    return sc.call("read", local, slot, lane)


def flatten(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop | When):
            yield from flatten(statement.body)


def expressions(statement: Statement) -> Sequence[Expr]:
    match statement:
        case Loop(_, start, stop):
            return start, stop
        case When(condition) | Let(_, condition):
            return (condition,)
        case Assign(_, slot, values):
            return slot, *values
        case Store(_, offset, value, guard):
            return offset, value, guard
        case Mma(_, _, left, right):
            return *left, *(vector for vector in right for _ in left)
        case BlockMma(_, _, left, right, sizes):
            return left.offset, right.offset, *sizes
        case Join(_, slot, _, _, is_first):
            return slot, is_first
        case Prefetch(_, offset):
            return (offset,)
    return ()


def rewritten(body: Sequence[Statement], rewrite: Callable[[Expr], Expr]) -> list[Statement]:
    """The statements, with the values that they assign and store rewritten."""

    def each(statement: Statement) -> Statement:
        match statement:
            case Loop() | When():
                return replace(statement, body=rewritten(statement.body, rewrite))
            case Assign():
                return replace(statement, values=list(map(rewrite, statement.values)))
            case Store():
                return replace(statement, value=rewrite(statement.value))
        return statement

    return list(map(each, body))


def written(body: Sequence[Statement]) -> frozenset[Expr]:
    symbols: set[Expr] = set()
    for statement in flatten(body):
        if isinstance(statement, Assign):
            symbols.update(statement.locals)
        elif isinstance(statement, Store):
            symbols.add(statement.buffer)
        elif isinstance(statement, Turn):
            symbols.add(statement.target)
        elif isinstance(statement, Mma | BlockMma):
            symbols.add(statement.sums)
        elif isinstance(statement, Join):
            symbols.add(statement.totals)
    return frozenset(symbols)


@dataclass(frozen=True)
class Function:
    """One launch.

    `task` ranges over the grid, `peer` over a cluster, `threads` over a block and `lane` over a
    vector.
    """

    schedule: str
    description: str
    body: Sequence[Statement]
    task: Expr
    peer: Expr
    threads: tuple[Expr, Expr, Expr]
    lane: Expr
    reads: Sequence[Expr]
    writes: Sequence[Buffer]
    shared: Sequence[Buffer]
