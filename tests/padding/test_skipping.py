"""The CPU's kernels skip the rows that no output depends on, and change no result by it."""

import copy
import json

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.io.runtime import Session
from tests.fuzz.batches import Batch, runnable_instruction_sets
from tests.helpers import assert_same, run
from tests.padding.models import PATTERNS, Transformer, feed
from tests.passes.test_attention import inspect

SPARING = FIRST, THIRD, MEAN, WINDOWED, MAXIMUM, LAST, UNMASKED_LAST, COUNTED_LAST = [
    Transformer("first", "repeated", "endless"),
    Transformer("third", "padding", "fill"),
    Transformer("mean", "padding", "mild"),
    Transformer("mean by a product", "window", "lowest"),
    Transformer("maximum", "padding", "capped"),
    Transformer("last by pairs", "causal", "lowest", layers=3),
    Transformer("last of all rows", "causal alone", "endless"),
    Transformer("last by counting", "causal", "endless"),
]
OUTWEIGHED = Transformer("mean", "padding", "mild", key_size=150)
RIGHT, _, HOLES = PATTERNS[:3]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The optimised models, and their one library."""
    batch = Batch(tmp_path_factory.mktemp("padding"))
    models = {case: batch.optimize(case) for case in (*SPARING, OUTWEIGHED)}
    return models, batch.library(runnable_instruction_sets()[-1])


def live_rows(case, feeds, built):
    """What the kernel that finds them gives."""
    model = copy.deepcopy(built[0][case])
    (finder,) = (node for node in model.graph.node if "LiveRows" in node.op_type)
    assert sum(finder.output[0] in node.input for node in model.graph.node) >= 4
    model.graph.output.add(name=finder.output[0])
    return run(model, feeds, built[1])[-1]


@pytest.mark.parametrize("case", SPARING, ids=lambda case: case.reading)
def test_any_mask_gives_what_it_gave(case, built):
    original = Session(case.model.SerializeToString())
    feeds = [feed(length, seed=length) for length in (1, 3, 20, 70, 300)] + [feed(9, [RIGHT])]
    for library in (built[1], None):
        session = Session(built[0][case].SerializeToString(), library)
        for each in feeds:
            assert_same(session.run(each), original.run(each), 1e-4)


@pytest.mark.parametrize(
    ("case", "mask", "live"),
    [
        (FIRST, "11100 00110 10101 00000", "11100 10110 10101 11111"),
        (THIRD, "11000 00011", "11100 00111"),
        (MEAN, "11100 00110 10101 00000", "11100 00110 10101 00000"),
        (WINDOWED, "11000 10001", "11000 10001"),
        (MAXIMUM, "01100 11111", "01100 11111"),
        (LAST, "11100 00110 10101 00000", "11100 00110 10101 11111"),
        (UNMASKED_LAST, "11100 00110", "11100 11110"),
        (COUNTED_LAST, "11000 11110", "11000 11110"),
    ],
    ids=lambda each: getattr(each, "reading", ""),
)
def test_the_live_rows_are_those_that_are_read_or_seen(case, mask, live, built):
    """A query that its mask leaves no key sees them all."""
    mask, live = (np.array([list(row) for row in rows.split()], np.int64) for rows in (mask, live))
    feeds = feed(5, [RIGHT] * len(mask)) | {"mask": mask}
    np.testing.assert_array_equal(live_rows(case, feeds, built).reshape(mask.shape), live)


@pytest.mark.parametrize("shared", ["x", "mask"])
def test_no_row_is_skipped_if_dims_of_one_name_differ(shared, built):
    feeds = feed(9) | {shared: feed(9, [HOLES])[shared]}
    assert live_rows(FIRST, feeds, built).size == 0
    assert_same(run(built[0][FIRST], feeds, built[1]), run(FIRST.model, feeds), 1e-4)


def test_a_mild_mask_hides_no_key_whose_score_could_outweigh_it(built):
    feeds = feed(40, [RIGHT] * 4)
    want = run(OUTWEIGHED.model, feeds)
    unpadded = feeds | {"x": feeds["x"] * feeds["mask"][..., None].astype(np.float32)}
    assert not np.allclose(run(OUTWEIGHED.model, unpadded)[0], want[0], atol=0.05)
    assert live_rows(OUTWEIGHED, feeds, built).all()
    assert_same(run(built[0][OUTWEIGHED], feeds, built[1]), want, 1e-2)


def planned(case, tmp_path):
    onnx.save(case.model, tmp_path / "m.onnx")
    return json.loads(inspect(tmp_path / "m.onnx", "--json"))["plan"]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Transformer("all"), "the output y needs them all"),
        (Transformer("unmasked mean"), "ReduceMean y needs them all"),
        (Transformer("mean", activation="Log(up@)"), "Log act_2 may make a NaN"),
    ],
)
def test_inspect_says_why_all_rows_are_computed(case, reason, tmp_path):
    (found,) = planned(case, tmp_path)["padding"]
    assert found["rows"] == "[B, N]"
    assert found["kernels"] == 0
    assert reason in found["reason"]
    assert reason in " ".join(inspect(tmp_path / "m.onnx").split())


def test_a_session_without_the_kernels_does_not_look_for_live_rows():
    result = graphopt.optimize(SPARING[0].model, verify=False, arch="sm_80", skip="fuse-cuda")
    (finder,) = (each for each in result.model.functions if "LiveRows" in each.name)
    assert {node.op_type for node in finder.node} <= {"Constant", "Identity"}
