import json
import os
import shlex
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from click.testing import CliRunner
from huggingface_hub import hf_hub_download

from graphopt.cli import main
from tests.diff.models import disguised, insert_after, layers, node, set_weight

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def diff(tmp_path, monkeypatch):
    """Runs the command in a folder with a model, a copy with one more node, and a retrained one."""
    monkeypatch.chdir(tmp_path)
    grown = layers()
    insert_after(grown, "3/erf", "Relu")
    for name, model in {"old": layers(), "grown": grown, "retrained": layers(seed=1)}.items():
        onnx.save(model, f"{name}.onnx")
    return lambda words: CliRunner().invoke(
        main, ["diff", *shlex.split(words)], catch_exceptions=False
    )


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("old.onnx old.onnx", 0),
        ("old.onnx retrained.onnx", 1),
        ("old.onnx retrained.onnx --ignore metadata,weights", 0),
        ("old.onnx grown.onnx --ignore weights", 1),
        ("old.onnx retrained.onnx --budget nodes,weight-bytes,new-operators,interface-changes", 0),
        ("old.onnx grown.onnx --budget nodes", 1),
        ("old.onnx grown.onnx --budget nodes --ignore operators", 1),
        ("grown.onnx old.onnx --budget nodes --budget new-operators", 0),
        ("old.onnx grown.onnx --budget nodes=+1", 0),
        ("old.onnx grown.onnx --budget nodes=+1%", 0),
        ("old.onnx grown.onnx --budget nodes=+0.5%", 1),
        ("old.onnx grown.onnx --budget nodes=123", 0),
        ("old.onnx grown.onnx --budget nodes=122", 1),
        ("old.onnx grown.onnx --budget new-operators", 1),
        ("old.onnx grown.onnx --budget new-operators=1", 0),
    ],
)
def test_the_exit_code(diff, words, code):
    assert diff(words).exit_code == code


def test_a_wider_model_breaks_the_budgets_on_its_size_and_interface(diff):
    onnx.save(layers(width=5), "wide.onnx")
    found = json.loads(
        diff("old.onnx wide.onnx --budget weight-bytes,interface-changes --json").stdout
    )
    assert [(b["value"], b["limit"], b["held"]) for b in found["budgets"]] == [
        (24 * 100 + 4, 24 * 64 + 4, False),
        (2, 0, False),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("old.onnx missing.onnx", "missing.onnx, a model or a snapshot, is missing"),
        ("notes.txt old.onnx", "notes.txt is cut off, or is not an ONNX model"),
        ("old.onnx broken.onnx", "broken.onnx: the value 'nowhere'"),
        ("old.onnx old.onnx --ignore wieghts", "not 'wieghts'"),
        ("old.onnx old.onnx --budget edges", "there is no budget 'edges'"),
        ("old.onnx old.onnx --budget nodes=5%", "is not like nodes=500"),
        ("old.onnx old.onnx --json --markdown", "not both"),
        ("old.onnx grown.onnx --update", "name the snapshot first"),
        ("notes.txt old.onnx --update", "would overwrite notes.txt"),
        ("newer.snapshot old.onnx --update", "upgrade graphopt"),
    ],
)
def test_trouble_exits_2_and_changes_nothing(diff, words, message):
    Path("notes.txt").write_text("some notes")
    Path("newer.snapshot").write_text("graphopt snapshot 3\n")
    broken = layers(1)
    node(broken, "0/erf").input[0] = "nowhere"
    onnx.save(broken, "broken.onnx")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = diff(words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_snapshot_is_made_checked_and_updated(diff):
    assert diff("ci/m.snapshot old.onnx --update").exit_code == 0
    assert diff("ci/m.snapshot old.onnx").stdout == "No changes.\n"
    assert diff("ci/m.snapshot grown.onnx --update --budget nodes").exit_code == 1
    assert diff("ci/m.snapshot grown.onnx").exit_code == 1
    updated = diff("ci/m.snapshot grown.onnx --update")
    assert (updated.exit_code, "Relu added" in updated.stdout) == (0, True)
    assert diff("ci/m.snapshot grown.onnx").exit_code == 0
    Path("ci/m.snapshot").write_text("graphopt snapshot 1\n<<<<<<< HEAD\n")
    assert diff("ci/m.snapshot old.onnx --update").exit_code == 0
    assert diff("old.onnx ci/m.snapshot").exit_code == 0


def test_an_edit_is_shown_with_its_context(diff):
    assert diff("old.onnx grown.onnx").stdout.splitlines()[:6] == [
        "Operators",
        "  Relu added",
        '    at "3/erf/new"',
        "      Erf(Div)",
        "+     Relu(Erf)",
        "      Mul(Relu, MatMul)",
    ]


def test_a_retrained_model_takes_a_few_lines_unless_all_are_asked_for(diff):
    brief = diff("old.onnx retrained.onnx").stdout
    assert "float32[4,4] of MatMul  (24 times)" in brief
    assert len(brief.splitlines()) < 8
    assert diff("old.onnx retrained.onnx --all").stdout.count("16 of 16 elements") == 24


def test_json_has_every_change_and_no_infinity(diff):
    broken = layers()
    set_weight(broken, "u3", np.full((4, 4), np.nan, np.float32))
    onnx.save(broken, "nan.onnx")
    text = diff("grown.onnx nan.onnx --json --ignore operators").stdout
    found = json.loads(text, parse_constant=pytest.fail)
    assert (found["format"], found["same"], found["ignored"]) == (1, False, {"operators": 1})
    assert (found["old"]["nodes"], found["new"]["nodes"]) == (123, 122)
    (change,) = found["changes"]
    assert (change["kind"], change["at"]) == ("weights", "u3")
    assert change["magnitude"] == {"elements": 16, "changed": 16, "largest": None, "relative": None}


def test_names_stay_text(diff):
    hostile, model = "\n```\n<img src=x> @team [red]\x1b[2J\u202e", layers()
    edited = node(model, "3/erf")
    edited.name = edited.op_type = model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = (
        hostile
    )
    model.metadata_props.add(key=hostile, value=hostile)
    onnx.save(model, "hostile.onnx")
    shown = diff("old.onnx hostile.onnx --budget new-operators").stdout
    assert "[red]" in shown
    assert shown.replace("\n", "").isprintable()
    outside = diff("old.onnx hostile.onnx --markdown --budget new-operators").stdout.split("\n```")[
        ::2
    ]
    assert all(line[:1] in ("", "#", "*") for part in outside for line in part.splitlines())
    assert "<" not in "".join(outside)
    diff("s hostile.onnx --update")
    assert diff("s hostile.onnx").exit_code == 0


def test_weights_are_never_all_in_memory(diff):
    for seed in (0, 1):
        onnx.save(layers(24, width=512, seed=seed), f"{seed}.onnx")
    diff("old.onnx retrained.onnx")  # so that imports are not counted
    tracemalloc.start()
    try:
        assert diff("0.onnx 1.onnx").exit_code == 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < Path("0.onnx").stat().st_size / 4


@pytest.mark.hub
def test_minilm(diff):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = disguised(onnx.load(path))
    onnx.save(model, "renamed.onnx")
    assert diff(f"{shlex.quote(path)} renamed.onnx").exit_code == 0
    next(node for node in model.graph.node if node.op_type == "Erf").op_type = "Tanh"
    onnx.save(model, "edited.onnx")
    result = diff(f"{shlex.quote(path)} edited.onnx")
    lines = result.stdout.splitlines()
    assert (result.exit_code, lines[1], lines[-1]) == (1, "  Erf replaced by Tanh", "1 change.")
    assert len(lines) < 40


def test_the_example_workflow_passes_until_a_budget_is_broken(tmp_path):
    workflow = yaml.safe_load((EXAMPLES / "model-check.yml").read_text())
    steps = {
        step["name"]: step["run"] for step in workflow["jobs"]["check"]["steps"] if "run" in step
    }
    del steps["Install"]
    (tmp_path / "graphopt").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m graphopt "$@"\n')
    (tmp_path / "graphopt").chmod(0o755)
    summary = tmp_path / "summary.md"
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    # Without a compiler the model is the same, and the test is much quicker.
    variables = {"PATH": path, "GITHUB_STEP_SUMMARY": str(summary), "CXX": "no-such-compiler"}

    def run(script):
        command = ["bash", "-eo", "pipefail", "-c", script]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables).returncode

    (tmp_path / "export.py").write_text((EXAMPLES / "transformer_block.py").read_text())
    assert [run(steps["Export"]), run(steps["Optimise"])] == [0, 0]
    comments = (EXAMPLES / "model-check.yml").read_text().splitlines()
    (update,) = (line.lstrip("# ") for line in comments if "--update" in line)
    assert [run(update), run(steps["Compare"])] == [0, 0]
    assert "No changes" in summary.read_text()
    assert [run(f"{steps['Optimise']} --keep e"), run(steps["Compare"])] == [0, 1]
    assert "- exceeded  lost-fusions" in summary.read_text()
    for old, new, budget in (("1e-5", "1e-6", "constant"), ("= [-1]", "= [2]", "attribute")):
        script = (EXAMPLES / "transformer_block.py").read_text().replace(old, new)
        (tmp_path / "export.py").write_text(script)
        summary.unlink()
        assert [run(steps[name]) for name in ("Export", "Optimise", "Compare")] == [0, 0, 1]
        assert f"- exceeded  {budget}-changes" in summary.read_text()
