"""The sizes that graphopt makes up must fit in memory, intermediates and all."""

import pytest

from benchmarks.planning import planned_kernels
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.timing.workload import workloads
from graphopt.verify.inputs.footprint import peak_bytes
from graphopt.verify.inputs.guessing import Guesser
from graphopt.verify.kernels import _SIZES, _sizes
from tests.helpers import parse

OUTER_PRODUCT = """(float[N,1] a, float[1,M] b) => (float[N,1] y) <int64[1] last = {1}> {
    s = Mul(a, b)  t = Tanh(s)  u = Exp(t)  y = ReduceSum(u, last) }"""
OWN_ATTENTION = """(float[1,N,8] q, float[1,M,8] k) => (float[1,N,8] y) {
    y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, k) }"""
IN_A_BRANCH = """(float[N,1] a, float[1,M] b, bool c) => (float[] y) {
    y = If(c) <then_branch = t () => (float[] p) { s = Mul(a, b)  p = ReduceSum(s) },
               else_branch = e () => (float[] q) { q = ReduceSum(a) }> }"""


def imported(text):
    return import_model(Source(parse(text, domains=', "com.microsoft": 1')))


@pytest.mark.parametrize(
    ("text", "squares"), [(OUTER_PRODUCT, 2), (OWN_ATTENTION, 2), (IN_A_BRANCH, 1)]
)
def test_the_peak_counts_what_no_input_or_output_shows(text, squares):
    graph = imported(text).graph
    sizes = {dim: 10_000 for value in graph.inputs for dim in value.shape if not dim.is_const}
    assert peak_bytes(graph, sizes) == pytest.approx(squares * 4e8, rel=0.01)


def test_a_kernel_is_not_checked_at_a_length_whose_square_is_huge():
    model = parse("""(float[B,2,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v) => (float[B,2,S,8] y) {
        t = Transpose<perm = [0,1,3,2]>(k)  s = MatMul(q, t)  c = Tanh(s)  p = Softmax(c)
        y = MatMul(p, v) }""")
    (kernel,) = (each for each in planned_kernels(model) if "MatMul" in each.operators)
    lengths = [max(sizes.values()) for sizes in _sizes(kernel, _SIZES)]
    assert 131 in lengths and 40009 not in lengths


def test_no_guess_for_a_model_outgrows_the_budget():
    model = imported("""(float[B,H,W] x) => (float[] y) <int64[3] rows = {0, -1, 1}> {
        a = Reshape(x, rows)  t = Transpose<perm = [0,2,1]>(a)  s = Mul(a, t)
        y = ReduceSum(s) }""")
    guesses = [*Guesser(model).first(), *workloads(model, None)]
    assert max(feeds["x"][0].size for feeds in guesses) == 64 * 64
