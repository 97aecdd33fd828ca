"""Budgets on attributes, constants and attention, and models that keep weights in attributes."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import graphopt
from graphopt.diff import comparison, snapshot
from graphopt.diff.budgets import Budget
from graphopt.diff.changes import KINDS
from tests.diff.models import changes, layers, outline
from tests.helpers import parse

DOMAINS = ', "com.microsoft": 1, "ai.onnx.ml": 3'
DETECTOR = """(float[1,N,4] boxes, float[1,3,N] logits) => (int64[?,3] kept)
    <int64[1] most = {100}, float overlap = {0.5}, float least = {0.25}> {
    scores = Softmax<axis = 1>(logits)
    kept = NonMaxSuppression(boxes, scores, most, overlap, least) }"""


@pytest.fixture(params=["model", "snapshot"])
def offences(request, tmp_path):
    def check(budget, old, new):
        before = outline(old)
        if request.param == "snapshot":
            snapshot.write(before, tmp_path / "old.snapshot")
            before = snapshot.read(tmp_path / "old.snapshot")
        return Budget.parse(budget).check(comparison.compare(before, outline(new), KINDS)).offences

    return check


@pytest.mark.parametrize(
    ("old", "new", "attributes", "constants"),
    [
        ("axis = 1", "axis = 2", ["axis of Softmax: 1 -> 2"], []),
        ("<axis = 1>", "", ["axis of Softmax: 1 -> -1"], []),
        ("0.5", "0.75", [], ["constant of NonMaxSuppression: float32[]{0.5} -> float32[]{0.75}"]),
        ("overlap, least)", "least, overlap)", [], ["operands of NonMaxSuppression swapped"]),
        ("overlap, least)", "overlap)", [], ["NonMaxSuppression rewired"]),
        ("Softmax<axis = 1>", "Sigmoid", [], []),
    ],
)
def test_an_edited_setting_breaks_its_budget(offences, old, new, attributes, constants):
    models = parse(DETECTOR), parse(DETECTOR.replace(old, new))
    assert offences("attribute-changes", *models) == attributes
    assert offences("constant-changes", *models) == constants


@pytest.mark.parametrize("budget", ["attribute-changes", "constant-changes"])
def test_new_weights_of_any_size_break_neither(offences, budget):
    assert offences(budget, layers(2), layers(2, width=5, seed=1)) == []


def blocks(*forms):
    spelled = "k{i} = Transpose(x{i}) s{i} = MatMul(x{i}, k{i}) [soft{i}] p{i} = Softmax(s{i}) "
    spelled += "c{i} = Cast<to = 1>(p{i}) a{i} = MatMul(c{i}, x{i})"
    body = " ".join(
        (f"a{i} = {form}(x{i}, x{i}, x{i})" if form else spelled.format(i=i))
        + f" w{i} = Constant<value = float[9] {{{i}{', 0' * 8}}}>() x{i + 1} = Add(a{i}, w{i})"
        for i, form in enumerate(forms)
    )
    return parse(f"(float[N,9] x0) => (float[N,9] x{len(forms)}) {{ {body} }}", 23, domains=DOMAINS)


MULTI, GROUPED = "com.microsoft.MultiHeadAttention", "com.microsoft.GroupQueryAttention"


@pytest.mark.parametrize(
    ("old", "new", "places"),
    [
        ([MULTI] * 3, [MULTI, "", MULTI], ["soft1"]),
        (["Attention", GROUPED], ["", ""], ["soft0", "soft1"]),
        ([MULTI, ""], ["", MULTI], ["soft0"]),
        ([MULTI, MULTI], [MULTI], ["a1"]),
        ([MULTI, MULTI], [GROUPED, "Attention"], []),
        ([MULTI], [MULTI + "<unidirectional = 1>"], []),
        (["", MULTI], [MULTI, MULTI], []),
        ([MULTI], [MULTI, ""], []),
    ],
)
def test_lost_attention_is_counted_and_placed(offences, old, new, places):
    assert len(offences("lost-fusions", blocks(*old), blocks(*new))) == len(places)
    assert [c.at for c in changes(blocks(*old), blocks(*new)) if c.action == "lost"] == places


@pytest.mark.parametrize("target", ["onnx", "cpu"])
def test_attention_that_optimize_no_longer_finds(offences, target):
    model = parse(
        """(float[B,2,S,8] q, float[B,2,8,S] k, float[B,2,S,8] v) => (float[B,2,S,8] y) {
        s = MatMul(q, k) [soft] p = Softmax(s) y = MatMul(p, v) }""",
        23,
    )
    whole, kept = (
        graphopt.optimize(model, target=target, fuse="never", verify=False, keep=keep).model
        for keep in ((), "soft")
    )
    (offence,) = offences("lost-fusions", whole, kept)
    assert offence.startswith("attention lost: ") and offence.endswith("Attention")


def learnt(operator, **attributes):
    model = parse(f"(float[N,4] x) => (float[N,1] y) {{ y = {operator}(x) }}", domains=DOMAINS)
    model.graph.node[0].attribute.extend(helper.make_attribute(*a) for a in attributes.items())
    return model


@pytest.mark.parametrize(
    ("operator", "key", "old", "new", "kind"),
    [
        ("TreeEnsembleClassifier", "nodes_values", [0.5] * 99, [0.25] * 77, "weights"),
        ("TreeEnsembleClassifier", "nodes_modes", ["LEAF"], ["BRANCH_LEQ", "LEAF"], "weights"),
        ("TreeEnsembleClassifier", "class_weights", [1.0], [2.0], "weights"),
        ("TreeEnsembleClassifier", "classlabels_strings", ["a", "b"], ["b", "a"], "attributes"),
        ("TreeEnsembleRegressor", "post_transform", "NONE", "LOGISTIC", "attributes"),
        ("LinearRegressor", "intercepts", [1.0], [2.0], "weights"),
        ("LinearRegressor", "targets", 1, 2, "attributes"),
        ("SVMClassifier", "kernel_params", [0.5, 0.0, 3.0], [0.25, 0.0, 3.0], "weights"),
        ("SVMClassifier", "kernel_params", [0.5, 0.0, 3.0], [0.25, 0.0, 2.0], "attributes"),
        ("Scaler", "scale", [1.0], [2.0], "weights"),
        ("OneHotEncoder", "cats_strings", ["a"], ["a", "b"], "weights"),
        ("Binarizer", "threshold", 0.5, 0.75, "attributes"),
    ],
)
def test_what_training_sets_is_a_weight(operator, key, old, new, kind):
    models = (learnt(f"ai.onnx.ml.{operator}", **{key: value}) for value in (old, new))
    assert [change.kind for change in changes(*models)] == [kind]


@pytest.mark.parametrize("stored", [list, lambda items: numpy_helper.from_array(np.float64(items))])
def test_trained_attributes_say_how_far_they_moved(stored):
    old, new = (
        learnt("ai.onnx.ml.TreeEnsemble", leaf_weights=stored([3.0, 4.0] + [last] * 98))
        for last in (0.0, 0.5)
    )
    (change,) = changes(old, new)
    assert change.magnitude == (100, 98, 0.5, pytest.approx(98**0.5 * 0.5 / 5))


def test_a_long_list_is_shortened_around_its_first_difference():
    def summary(old, new):
        (change,) = changes(*(learnt("Odd", sizes=items) for items in (old, new)))
        return change.summary.removeprefix("sizes of Odd: ")

    long = list(range(30))
    assert summary([1, 2, 3, 4], [1, 2, 3, 5]) == "[1,2,3,4] -> [1,2,3,5]"
    assert summary(long, [*long[:9], 77, *long[10:]]) == (
        "[...,9,10,11,...] (30 items) -> [...,77,10,11,...] (30 items)"
    )
    assert summary(long, [*long, 5]) == "[...,29] (30 items) -> [...,29,5] (31 items)"
    assert summary(["a,b"] * 9, ["c"]) == '["a,b","a,b","a,b",...] (9 items) -> ["c"]'
    assert len(summary(long * 99, long * 98)) == len("#12345678 -> #12345678")
    (change,) = changes(learnt("Odd", sizes=long), learnt("Other", sizes=long))
    assert "- Odd(x, sizes=[0,1,2,...] (30 items))" in change.lines
