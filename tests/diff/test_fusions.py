"""Fusions are compared by the nodes in them."""

import graphopt
from graphopt.diff import comparison
from graphopt.diff.budgets import Budget
from tests.diff.models import changes, disguised, layers, outline
from tests.helpers import parse

STEPS = ["Abs", "Exp", "Neg", "Sqrt", "Tanh"]


def fused(*runs, release="1a2b", steps=STEPS):
    """A chain as `optimize` writes it, with each run of more than one step in a function."""
    nodes, functions, done = [], [], 0
    for length in runs:
        body = " ".join(f"v{i + 1} = {steps[i]}(v{i})" for i in range(done, done + length))
        first, last, name = f"v{done}", f"v{done + length}", f"F{done}_{release}"
        if length > 1:
            header = f'<domain: "graphopt.k{release}", opset_import: ["": 18]>'
            functions.append(f"{header} {name} ({first}) => ({last}) {{ {body} }}")
            body = f"{last} = graphopt.k{release}.{name}({first})"
        nodes.append(body)
        done += length
    return parse(
        f"(float[N] v0) => (float[N] v5) {{ {' '.join(nodes)} }} {' '.join(functions)}",
        domains=f', "graphopt.k{release}": 1',
    )


def summaries(old, new):
    return [change.summary for change in changes(old, new)]


def lost(old, new):
    compared = comparison.compare(outline(old), outline(new), ["fusions"])
    return Budget.parse("lost-fusions").check(compared).value


def test_the_names_that_a_release_gives_them_do_not_count():
    assert summaries(fused(2, 3), fused(2, 3, release="9f8e")) == []


def test_gained_lost_split_and_merged():
    assert summaries(fused(2, 1, 1, 1), fused(2, 3)) == ["fusion gained: Neg Sqrt Tanh"]
    assert summaries(fused(2, 3), fused(1, 1, 3)) == ["fusion lost: Abs Exp"]
    assert summaries(fused(1, 4), fused(1, 2, 2)) == ["fusion split: Exp Neg Sqrt Tanh"]
    assert summaries(fused(2, 2, 1), fused(2, 3)) == ["fusion changed: Neg Sqrt"]


def test_the_budget_counts_only_fusions_that_came_apart():
    assert lost(fused(2, 3), fused(1, 1, 2, 1)) == 2
    assert lost(fused(2, 3), fused(5)) == 0


def test_an_edit_inside_a_fusion():
    edited = fused(2, 3, steps=["Abs", "Exp", "Neg", "Log", "Tanh"])
    assert summaries(fused(2, 3), edited) == [
        "Sqrt replaced by Log",
        "fusion changed: Neg Sqrt Tanh",
    ]
    assert lost(fused(2, 3), edited) == 0


def test_what_optimize_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no compiler"))  # the model is all that is needed
    options = {"target": "cpu", "fuse": "always", "verify": False, "skip": "fuse-products"}
    whole, kept = (graphopt.optimize(layers(3), keep=keep, **options) for keep in ((), "1/erf"))
    assert outline(whole.model).node_count == whole.stats["nodes"]["after"]
    assert len(outline(whole.model).fusions) == whole.stats["fusions"]
    assert changes(whole.model, disguised(whole.model)) == []
    assert {change.kind for change in changes(whole.model, kept.model)} == {"fusions"}
    assert lost(whole.model, kept.model) == 1
