import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphopt.fusion.schedule.domain import Domain
from graphopt.ir import scalar as sc


def matrix(rows=3, columns=10):
    i, r = sc.position("i", sc.const(rows)), sc.position("r", sc.const(columns))
    return Domain([i], [r]), i, r


def names(axes):
    return [axis.name for axis in axes]


def points(domain, *roots):
    """The root index at each point of the leaves that the bounds let through."""
    formulas = [domain.express(root) for root in roots]
    bounds = domain.bounds(False) & domain.bounds(True)
    for point in itertools.product(*(range(int(leaf.extent)) for leaf in domain.leaves)):
        values = {leaf.index: at for leaf, at in zip(domain.leaves, point, strict=True)}
        if sc.evaluate(bounds, values):
            yield tuple(sc.evaluate(formula, values) for formula in formulas)


@given(st.integers(2, 5), st.integers(2, 13), st.data())
def test_any_history_visits_each_point_once(rows, columns, data):
    domain, i, r = matrix(rows, columns)
    for _ in range(data.draw(st.integers(0, 4))):
        axis, other = data.draw(st.permutations(domain.leaves))[:2]
        step = data.draw(st.sampled_from(["split", "outer", "merge", "shift", "reorder"]))
        if step == "merge" and domain.is_reduced(axis) == domain.is_reduced(other):
            domain.merge([axis, other])
        elif step == "shift" and domain.is_reduced(axis):
            domain.shift(axis, i % 3, sc.const(2))
        elif step in ("split", "outer"):
            domain.split(axis, data.draw(st.integers(1, 4)), outer=step == "outer")
        else:
            domain.reorder(axis)
    assert Counter(points(domain, i, r)) == Counter(itertools.product(range(rows), range(columns)))


def test_an_even_split_needs_no_predicate():
    domain, _, _ = matrix()
    domain.split(domain.leaves[1], 5)
    assert domain.bounds(True) is sc.TRUE


def test_rfactor_shares_the_leaves_out():
    domain, _, _ = matrix()
    domain.split(domain.leaves[1], 4)
    producer, consumer = domain.rfactor([1])
    assert names(producer.reduced) == ["outer"]
    assert names(producer.leaves) == names(producer.rfactor_domain) == ["i", "outer", "inner"]
    assert names(consumer.root) == names(consumer.leaves) == ["i", "inner"]
    assert names(consumer.reduced) == ["inner"]
    assert names(domain.reduced) == ["outer", "inner"]


def test_rfactors_chain():
    domain, _, _ = matrix(columns=100)
    domain.split(domain.split(domain.leaves[1], 4, "rest lane")[0], 8, "step thread")
    _, consumer = domain.rfactor([1])
    producer, last = consumer.rfactor([-1])
    assert (names(producer.root), names(producer.reduced)) == (["i", "thread", "lane"], ["lane"])
    assert (names(last.root), names(last.reduced)) == (["i", "thread"], ["thread"])


def test_negative_axes_wrap_and_repeats_collapse():
    domain, _, _ = matrix()
    domain.split(domain.leaves[1], 4)
    assert list(map(str, domain.rfactor([-1, 2, 2]))) == list(map(str, domain.rfactor([2])))


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ([], "needs an axis"),
        ([3], "no axis 3"),
        ([-4], "no axis -4"),
        ([0], "not a reduction"),
        ([1, 2], "must leave"),
    ],
)
def test_rfactor_refuses(axes, cause):
    domain, _, _ = matrix()
    domain.split(domain.leaves[1], 4)
    with pytest.raises(ValueError, match=cause):
        domain.rfactor(axes)


def test_a_reduction_axis_does_not_merge_with_an_iteration_axis():
    domain, _, _ = matrix()
    with pytest.raises(ValueError, match="cannot merge"):
        domain.merge(domain.leaves[:])


def test_a_clone_keeps_its_names_and_goes_its_own_way():
    domain, _, _ = matrix()
    clone = domain.clone()
    clone.split(clone.leaves[1], 2)
    assert (names(domain.leaves), clone.root) == (["i", "r"], domain.root)
