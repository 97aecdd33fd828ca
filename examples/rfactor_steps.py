"""rfactor, step by step: the sums of a matrix's rows, by lanes, then threads, then the whole row.

It uses graphopt's internals, as a scheduler does, and runs each level in plain Python.
"""

import itertools
from collections import defaultdict

import numpy as np

from graphopt.fusion.schedule.domain import Binding, Domain
from graphopt.ir import scalar as sc

ROWS, COLUMNS = 2, 100


def show(title, domain):
    print(f"{title}\n{domain}\n")


def reduce(level, value_at):
    """Sum over the leaves that `level` reduces, for each point of the others."""
    kept = [leaf for leaf in level.leaves if leaf not in level.reduced]
    partial = defaultdict(float)
    for point in itertools.product(*(range(int(leaf.extent)) for leaf in level.leaves)):
        at = dict(zip(level.leaves, point, strict=True))
        partial[tuple(at[leaf] for leaf in kept)] += value_at(at)
    return lambda at: partial[tuple(at[leaf] for leaf in kept)]


def main():
    row, column = sc.position("row", sc.const(ROWS)), sc.position("column", sc.const(COLUMNS))
    domain = Domain([row], [column])
    show("1. The algorithm: iterate over rows, reduce over columns.", domain)

    vectors, lane = domain.split(domain.leaves[1], 4, "vector lane")
    _, thread = domain.split(vectors, 8, "step thread")
    domain.bind(Binding.VECTOR, lane)
    domain.bind(Binding.THREAD_X, thread)
    show("2. The schedule: 8 threads, each taking 4 lanes at a step.", domain)
    index, real = domain.express(column), domain.bounds(reduction=True)
    print(f"column = {index}, wherever {real}\n")

    by_lane, rest = domain.rfactor([1])
    show("3. rfactor(step): each lane of each thread sums its own steps.", by_lane)
    by_thread, by_row = rest.rfactor([-1])
    show("4. rfactor(lane) of that consumer: each thread sums its lanes.", by_thread)
    show("5. The last consumer sums the threads.", by_row)

    matrix = np.random.default_rng(0).standard_normal((ROWS, COLUMNS))

    def element(at):
        values = {leaf.index: position for leaf, position in at.items()}
        if not sc.evaluate(real, values):
            return 0.0  # the padding of an uneven split is the reducer's identity
        return matrix[values[row], sc.evaluate(index, values)]

    total = reduce(by_row, reduce(by_thread, reduce(by_lane, element)))
    sums = [total({domain.root[0]: number}) for number in range(ROWS)]
    np.testing.assert_allclose(sums, matrix.sum(1))
    print("The three levels give the plain sums.")


if __name__ == "__main__":
    main()
