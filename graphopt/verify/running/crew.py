"""Several workers, for checks that do not depend on one another."""

from __future__ import annotations

import os
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from graphopt.verify.running.trials import Trials, trials

_CHECKS_PER_WORKER = 12  # fewer take less time than starting one does
_MOST_WORKERS = 4  # more would only wait for this process, which draws and compares for them all
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def crew_size(checks: int) -> int:
    return min(1 + checks // _CHECKS_PER_WORKER, os.cpu_count() or 1, _MOST_WORKERS)


def checked_by_crew(
    check: Callable[[Item, Trials], Outcome], items: Sequence[Item], first: Trials
) -> Iterator[Outcome]:
    """In the order of the items. If the caller stops early, all the workers are abandoned."""
    if (size := crew_size(len(items))) == 1:
        yield from (check(item, first) for item in items)
        return
    free = queue.SimpleQueue[Trials]()

    def run(item: Item) -> Outcome:
        bench = free.get()
        try:
            return check(item, bench)
        finally:
            free.put(bench)

    with ExitStack() as stack:
        crew = [first, *(stack.enter_context(trials()) for _ in range(size - 1))]
        for bench in crew:
            free.put(bench)
        pool = stack.enter_context(ThreadPoolExecutor(size))
        try:
            yield from pool.map(run, items)
        except BaseException:
            for bench in crew:
                bench.abandon()
            raise
