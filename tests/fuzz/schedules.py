"""The generator of schedules: random splits, merges, reorders and bindings of a nest's domain.

They take the place of the schedulers' own, and go through rfactor, lowering and the emitters.
"""

import random
from contextlib import contextmanager
from functools import partial
from unittest import mock

from graphopt.cpu import schedules as cpu
from graphopt.fusion.plan.nest import in_fewer_sweeps
from graphopt.fusion.schedule import persistence
from graphopt.fusion.schedule.choice import Choice
from graphopt.fusion.schedule.domain import Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.splitting import across_grid
from graphopt.gpu import choices as gpu
from graphopt.ir import scalar as sc

THEMES = tuple(
    """ReduceSum Softmax Transpose ReduceMax normalisation Concat ReduceMean LayerNormalization Pad
    ReduceProd LogSoftmax Slice InstanceNormalization ReduceMin Gather""".split()
)
_MAX_SLOTS = 64  # of accumulators or kept values, per thread


def scramble(domain, draw, steps):
    """Split, merge and reorder the leaves at random."""
    for _ in range(steps):
        axis, step = draw.choice(domain.leaves), draw.choice(["split", "merge", "reorder"])
        alike = [a for a in domain.leaves if domain.is_reduced(a) == domain.is_reduced(axis)]
        if step == "split":
            domain.split(axis, draw.choice([1, 2, 3, 4, 5, 8]), outer=draw.random() < 0.3)
        elif step == "merge":
            domain.merge(draw.sample(alike, draw.randint(1, min(len(alike), 3))))
        else:
            domain.reorder(axis)


def _serial(domain, reduced):
    return [leaf for leaf in domain.bound_to(Binding.SERIAL) if domain.is_reduced(leaf) == reduced]


def _peel_off(domain, axis, size, binding):
    name = "lane" if binding is Binding.VECTOR else binding.name.lower()  # the printer's word
    domain.bind(binding, domain.split(axis, size, f"rest {name}")[1])


def _onto_threads(domain, draw):
    """A block is whole warps, and a reduction across warps has all of each, as on any schedule."""
    columns, in_warp = _serial(domain, True), gpu.WARP
    if columns and draw.random() < 0.6:
        in_warp = draw.choice([2, 8, gpu.WARP, gpu.WARP])
        _peel_off(domain, draw.choice(columns), in_warp, Binding.THREAD_X)
    else:
        _peel_off(domain, draw.choice(_serial(domain, False)), in_warp, Binding.THREAD_X)
    if columns and in_warp == gpu.WARP and draw.random() < 0.5:
        warps = draw.choice([2, 3, 4])
        _peel_off(domain, draw.choice(_serial(domain, True)), warps, Binding.THREAD_Y)
    if columns and draw.random() < 0.3:
        _peel_off(domain, draw.choice(_serial(domain, True)), draw.choice([2, 4]), Binding.CLUSTER)
    together = gpu.WARP // in_warp * draw.choice([1, 2])
    _peel_off(domain, draw.choice(_serial(domain, False)), together, Binding.THREAD_Z)


def _slots(leaves):
    return sc.product(leaf.extent for leaf in leaves).static or _MAX_SLOTS + 1


def _schedule(draw, on_gpu, counts, nest, shares=False):
    domain = Domain(nest.rows, nest.columns)
    if not nest.rows:
        domain.merge([])
    scramble(domain, draw, draw.randint(0, 4))
    lanes = draw.choice([2, 4, 8]) if on_gpu else cpu.LANES
    _peel_off(domain, draw.choice(domain.leaves), lanes, Binding.VECTOR)
    if on_gpu:
        _onto_threads(domain, draw)
    if shares:
        domain.bind(Binding.GRID, draw.choice(_serial(domain, True)))
    # Threads that meet must make the same number of trips, so their rows are not looped over.
    meeting = domain.bound_to(Binding.THREAD_X, Binding.THREAD_Y, Binding.CLUSTER)
    meet = any(map(domain.is_reduced, meeting))
    for leaf in domain.bound_to(Binding.SERIAL):
        if not domain.is_reduced(leaf) and (meet or draw.random() < 0.5):
            domain.bind(Binding.GRID, leaf)
        elif _slots([leaf]) <= 3 and draw.random() < 0.3:
            domain.bind(Binding.UNROLLED, leaf)

    # Rows inside a loop over columns need an accumulator each.
    loops = domain.bound_to(Binding.SERIAL, Binding.UNROLLED)
    if _slots(leaf for leaf in loops if not domain.is_reduced(leaf)) > _MAX_SLOTS:
        domain.reorder(*filter(domain.is_reduced, loops))
    counts["schedules"] += 1
    schedule = Schedule("random", nest, domain)
    if len(nest.sweeps) < 2 or _slots(loops) > _MAX_SLOTS or draw.random() < 0.3:
        return schedule
    if not on_gpu:
        return persistence.kept_on_stack(schedule, _slots(loops))
    if draw.random() < 0.5:
        return persistence.kept_in_registers(schedule, _slots(loops))
    return persistence.kept_in_shared_memory(schedule)


@contextmanager
def random_schedules(seed, counts):
    draw = random.Random(seed)

    def choose(on_gpu, nest, *_, **__):
        whole = partial(_schedule, draw, on_gpu, counts)
        if nest.columns and draw.random() < 0.3:
            rest = dict.fromkeys(("inner", "outer", "pointwise"), whole)
            build = partial(across_grid, nest, partial(whole, shares=True), **rest)
        else:
            build = partial(whole, in_fewer_sweeps(nest) if draw.random() < 0.4 else nest)
        return Choice().otherwise(build)

    with (
        mock.patch.object(cpu, "choose", partial(choose, False)),
        mock.patch.object(gpu, "choose", partial(choose, True)),
    ):
        yield
