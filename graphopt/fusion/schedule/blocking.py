"""Long sums in short blocks, so that their error does not grow with their length."""

from __future__ import annotations

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import Stage
from graphopt.fusion.plan.nest import Nest
from graphopt.fusion.schedule.domain import Axis, Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule

_BLOCK_TERMS = 64  # for each lane
_SUMS = (reducers.SUM, reducers.MMA, reducers.WELFORD, reducers.ONLINE_SOFTMAX)


def rounds_off(stage: Stage) -> bool:
    """Whether it is a sum of floats, which loses more of each term the larger it grows."""
    return stage.reducer in _SUMS and stage.target.symbol.dtype.is_float


def _blocks(domain: Domain) -> Axis | None:
    """The loop that numbers the blocks, which is split off if need be."""
    room = _BLOCK_TERMS
    for leaf in filter(domain.is_reduced, reversed(domain.bound_to(Binding.SERIAL))):
        if leaf.extent.hi > room:
            return leaf if room == 1 else domain.split(leaf, room, "block term")[0]
        room //= max(leaf.extent.hi, 1)
    return None


def summed_in_blocks(name: str, nest: Nest, domain: Domain) -> Schedule:
    blocks = _blocks(domain) if any(map(rounds_off, nest.stages)) else None
    schedule = Schedule(name, nest, domain)
    schedule.blocks = blocks
    return schedule
