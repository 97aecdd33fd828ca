"""The consumer of an rfactor, and the buffer that it reads, follow from the replay."""

import pytest

from benchmarks.planning import planned_kernels
from graphopt.cpu import emitter, schedules
from graphopt.fusion.schedule.domain import Domain
from graphopt.fusion.schedule.splitting import shares_of
from graphopt.gpu import schedules as gpu_schedules
from graphopt.ir import scalar as sc
from tests.helpers import parse


@pytest.fixture
def nest():
    model = parse("""(float[4,50000] x) => (float[4,1] y) <int64[1] last = {1}>
        { e = Abs(x) y = ReduceSum(e, last) }""")
    (kernel,) = planned_kernels(model, fuse="always")
    return kernel.usual.nests[0]


def test_the_shares_have_the_shape_of_the_rfactor_domain(nest):
    schedule = schedules.split_inner_reduction(nest)
    producer = schedule.chain[-2]
    kept = [axis for axis in producer.rfactor_domain if not producer.is_reduced(axis)]
    (buffer,), offset = shares_of(schedule, nest.reductions[0])
    assert [int(axis.extent) for axis in kept] == [4, 4]
    assert buffer.size is sc.const(16)
    assert offset is kept[0].index * 4 + kept[1].index


def test_without_the_replay_the_result_is_stored_nowhere(nest, monkeypatch):
    def store():
        source = emitter.emit(
            "k", gpu_schedules.inner_reduction(nest), frozenset(), peel=True
        ).source
        return next(line for line in source.splitlines() if "y0[" in line)

    row = nest.rows[0].name
    assert row not in store()
    replay = Domain._replayed_on

    def forgetful(domain, root):
        consumer = replay(domain, root)
        consumer.history = []
        return consumer

    monkeypatch.setattr(Domain, "_replayed_on", forgetful)
    assert f"y0[{row}]" in store()  # an index that no loop defines
