"""What the generators have found, each made small."""

from unittest import mock

import pytest

from graphopt.cpu import schedules as cpu
from graphopt.fusion.schedule.choice import Choice
from graphopt.fusion.schedule.domain import Binding, Domain
from graphopt.fusion.schedule.schedule import Schedule
from graphopt.fusion.schedule.splitting import across_grid
from tests.fuzz.batches import Batch
from tests.fuzz.graphs import Case
from tests.helpers import assert_same, draw, parse, run

FINDS = {
    "a function's integer constant before opset 9": (
        """(float[2,6] x) => (float[3,4] y) <int64[2] shape = {3, 4}> {
        n = Neg(x) r = Reshape(n, shape) y = Abs(r) }""",
        8,
    ),
    "a float16 MeanVarianceNormalization in a function": (
        """(float16[3,17] x) => (float16[3,17] y) {
        n = Neg(x) y = MeanVarianceNormalization<axes = [1]>(n) }""",
        22,
    ),
    "default axes in a function": (
        "(float[3,2,4,5] x) => (float[3,2,4,5] y) { n = Neg(x) y = MeanVarianceNormalization(n) }",
        14,
    ),
    "a slope of a higher rank than its input": (
        """(float[5] x, float[1,5] k) => (float[?,?] p, float[?,?,?] y) <int64[1] last = {2}> {
        p = PRelu(x, k) s = Add(p, p) y = Unsqueeze(s, last) }""",
        17,
    ),
    "a default float among doubles": (
        "(double[3,17] x) => (double[3,17] y) { n = Neg(x) y = LeakyRelu(n) }",
        18,
    ),
}


def agrees(model, folder, **sizes):
    batch, feeds = Batch(folder), draw(model, **sizes)
    result = batch.optimize(Case(0, model, [feeds], {"fuse": "always"}))
    for library in (None, batch.library("baseline")):
        assert_same(run(result, feeds, library), run(model, feeds))


@pytest.mark.parametrize("name", FINDS)
def test_a_find_stays_mended(name, tmp_path):
    agrees(parse(*FINDS[name]), tmp_path)


def test_an_integer_has_no_negative_zero_once_the_compiler_optimises(compiled):
    model = parse("(float[6,32] x) => (float[6,32] y) { i = Cast<to = 7>(x) y = Cast<to = 1>(i) }")
    path, feeds = compiled(model, target="cpu"), draw(model)
    assert_same(run(path, feeds, path.with_suffix(".so")), run(model, feeds), 0)


def test_a_pad_may_crop_an_empty_axis(tmp_path):
    text = """(float[N,3] x) => (float[?,3] y) <int64[4] pads = {2, 0, -1, 0}> {
        n = Neg(x) y = Pad(n, pads) }"""
    agrees(parse(text), tmp_path, N=0)


def test_a_reduction_may_be_on_the_grid_alone(tmp_path):
    def shares(nest):
        domain = Domain(nest.rows, nest.columns)
        row, column = domain.leaves
        domain.bind(Binding.VECTOR, domain.split(row, cpu.LANES, "vector lane")[1])
        domain.bind(Binding.GRID, *domain.split(column, 2))
        return Schedule("shares", nest, domain)

    def choose(nest, *_, **__):
        rest = dict.fromkeys(("inner", "outer", "pointwise"), cpu.outer_reduction)
        return Choice().otherwise(lambda: across_grid(nest, shares, **rest))

    model = parse("(float[6,5] x) => (float[1,5] y) { y = ReduceMax<axes = [0]>(x) }", 13)
    with mock.patch.object(cpu, "choose", choose):
        agrees(model, tmp_path)
