"""A quick sample of each generator, and proof that they reach and see what they should."""

from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import pytest

from graphopt.fusion.decompose import DECOMPOSITIONS, pointwise
from graphopt.fusion.loops import combining
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.ir import scalar as sc
from graphopt.ir.operators import RANDOM, schema
from graphopt.ir.scalar import indexing
from graphopt.partition.partitioner import Partitioner
from graphopt.partition.shared import SharedPolicy
from graphopt.passes import algebra
from tests.fuzz import graphs, routes, scalars
from tests.fuzz.batches import runnable_instruction_sets
from tests.fuzz.operators import MOVES
from tests.fuzz.oracle import Oracle
from tests.fuzz.routes import CPU, EMULATOR, GPU, WITHOUT, Setup
from tests.fuzz.running import Runner
from tests.fuzz.shrinking import show, shrink
from tests.fuzz.steps import newest_opset
from tests.helpers import draw, operators, parse
from tests.operator_page import passes_by_operator


@pytest.fixture(scope="module")
def runner():
    with Runner() as made:
        yield made


@pytest.mark.parametrize(
    ("setup", "seeds", "route"),
    [
        (Setup(isa=runnable_instruction_sets()[-1]), range(0, 220, 13), EMULATOR),
        (Setup(generator="passes"), range(200, 260), WITHOUT),
        (Setup(generator="rows"), range(6), CPU),
        (Setup(generator="schedules"), range(4), EMULATOR),
        pytest.param(Setup(released=True, gpu=True), range(0, 220, 13), GPU, marks=pytest.mark.gpu),
    ],
    ids=["graphs", "passes", "rows", "schedules", "gpu"],
)
def test_a_sample_has_no_fault(setup, seeds, route):
    with Runner() as runner:  # a worker that has loaded the emulator cannot load a real driver
        tally = runner.run(seeds, setup)
    assert not tally.faults, show(tally.faults[0])
    assert tally.counts[f"graphs: {route}"] > len(seeds) / 2
    assert tally.counts["elements left open by rounding"] < tally.counts["elements compared"] / 20


def test_a_sample_of_scalar_expressions_has_no_fault():
    counts = Counter()
    assert not any(scalars.complaint(seed, counts) for seed in range(150))
    assert counts["scalar expressions"] > 2000


def can_run(kind):
    """SwiGLU has neither a kernel in onnxruntime nor a function body that it expands."""
    return kind != "SwiGLU" and schema(kind, "", newest_opset()) is not None


def test_every_fusable_operator_reaches_a_kernel():
    def fused(kind):
        for seed in range(30):
            partitioner = Partitioner(always=True)
            partitioner.run(
                import_model(Source(graphs.case(seed, [kind]).model)).graph, SharedPolicy()
            )
            if any(kind in kernel.operators for kernel in partitioner.kernels.values()):
                return True
        return False

    repeatable = set(DECOMPOSITIONS) - RANDOM - {"Dropout"}  # test_random.py has the others
    assert set(MOVES) >= repeatable
    assert not [kind for kind in repeatable if can_run(kind) and not fused(kind)]


def test_every_operator_that_a_pass_has_a_rule_for_is_drawn():
    missing = set(filter(can_run, passes_by_operator())) - set(DECOMPOSITIONS)
    themes = [*sorted(missing & set(MOVES)), "lists", "lists", "loops", "branches"]
    for seed in range(300):
        missing -= set(operators(graphs.case(seed, themes).model))
        if not missing:
            return
    pytest.fail(f"never drawn: {sorted(missing)}")


def absorb_padding(accumulator, given, real, absorb=combining.Accumulator.absorb):
    return absorb(accumulator, given, sc.TRUE)


# By name: the generator, its theme, the change to graphopt, and the route that must show it.
MUTATIONS = {
    "< for <=": (
        "graphs",
        "LessOrEqual",
        partial(mock.patch.dict, pointwise._COMPARISONS, LessOrEqual=sc.Expr.__lt__),
        CPU,
    ),
    "an error of 1e-5": (
        "graphs",
        "Softsign",
        partial(
            mock.patch.dict, pointwise._PLAIN, Softsign=lambda x: x / (1.00001 + sc.call("abs", x))
        ),
        EMULATOR,
    ),
    "lanes that never meet": (
        "schedules",
        "ReduceSum",
        partial(mock.patch.object, combining, "_across_lanes", lambda *_: []),
        EMULATOR,
    ),
    "padding that counts": (
        "schedules",
        "ReduceProd",
        partial(mock.patch.object, combining.Accumulator, "absorb", absorb_padding),
        CPU,
    ),
}


def mutated_routes(name):
    generator, theme, mutation, route = MUTATIONS[name]
    for first in range(0, 32, 2):
        cases = [graphs.case(seed, [theme]) for seed in range(first, first + 2)]
        with mutation():
            faults = routes.check(cases, Setup(generator=generator)).faults
        if any(fault.route == route for fault in faults):
            return True
    return False


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_wrong_kernel_is_seen(name, runner):
    assert runner.call(mutated_routes, name)


def test_a_wrong_rule_is_seen_and_shrunk():
    def faults(cases):
        return routes.check(cases, Setup()).faults  # with no kernels, it loads no emulator

    draws = (graphs.case(seed, ["neutral_operand"], {"target": "onnx"}) for seed in range(400))
    with mock.patch.dict(algebra._NEUTRAL, Add=0.0):  # -0.0 + 0.0 is 0.0
        small = shrink(next(fault for case in draws for fault in faults([case])), faults)
    assert len(small.case.model.graph.node) <= 3
    assert "= Add (" in show(small)
    assert "is -0.0, not 0.0" in small.complaint


def test_a_wrong_simplification_of_indices_is_seen():
    def remainder(rest, n):
        return sc.is_nonnegative(rest) and sc.is_nonnegative(n - rest)  # it lets n itself through

    with mock.patch.object(indexing, "_is_remainder", remainder):
        seen = any(scalars.complaint(seed, Counter()) for seed in range(1000, 1500))
    for function in vars(indexing).values():
        getattr(function, "cache_clear", lambda: None)()
    assert seen


@pytest.mark.parametrize(
    ("body", "change", "accepted"),
    [
        ("y = Neg(x)", lambda y: np.nextafter(y, np.inf), False),
        ("y = Exp(x)", lambda y: np.nextafter(y, np.inf), True),
        ("y = Exp(x)", lambda y: y * np.float32(1.00001), False),
        ("y = Softmax(x)", lambda y: y * np.float32(1.00003), False),
        ("y = Sqrt(x)", np.nan_to_num, False),
        ("e = Exp(x) l = Log(e) y = Sub(l, x)", lambda y: y + np.float32(1e-7), True),
        ("e = Exp(x) l = Log(e) y = Sub(l, x)", lambda y: y + np.float32(1e-4), False),
    ],
)
def test_the_oracle_allows_rounding_and_no_more(body, change, accepted):
    model = parse(f"(float[64] x) => (float[64] y) {{ {body} }}")
    (oracle,) = Oracle.for_each(model, [draw(model)])
    assert (oracle.complaint([change(oracle.want[0])]) is None) == accepted
