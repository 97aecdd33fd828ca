import difflib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

import graphopt
from graphopt.explain.listings import _edits
from tests.explain.models import SMALL, chain
from tests.helpers import assert_same, draw, parse, run

FORMAT_1 = Path(__file__).parent / "dump-format-1"
QUICK = "--target onnx --no-verify --dump-dir dump"


def names(folder, pattern="*"):
    return sorted(path.name for path in Path(folder).glob(pattern))


def changes(model, folder, **options):
    """What plain diff says of the last two steps, less the pass's name."""
    graphopt.optimize(model, target="onnx", verify=False, dump_dir=folder, **options)
    before, after = (p.read_text().splitlines()[2:] for p in sorted(folder.glob("*.ir"))[-2:])
    return [line for line in difflib.ndiff(before, after) if line[0] in "+-"]


def test_each_pass_that_changed_something_has_a_listing_hashes_and_a_log(cli, save):
    save(SMALL)
    cli(f"optimize m.onnx {QUICK}")
    assert names("dump", "*.ir") == ["000-import.ir", "001-algebra.ir", "002-cse.ir"]
    first = Path("dump/000-import.ir").read_text()
    assert first.startswith("# graphopt dump, format 2\n")
    assert "%a: float32[B#0, 64] = Mul(%x, 1.0)  # scale\n" in first
    hashed = Path("dump/000-import.hashes").read_text().splitlines()
    assert hashed[3:] == (FORMAT_1 / "000-import.ir").read_text().splitlines()[3:]
    assert Path("dump/001-algebra.log").read_text().splitlines()[1:] == ["  - Mul scale", "  + %x"]


def test_a_rewrite_is_logged_with_all_the_nodes_that_it_replaced(cli, save):
    save(chain("Sin", "Neg", "Neg", "Cos"))
    cli(f"optimize m.onnx {QUICK}")
    log = Path("dump/001-algebra.log").read_text().splitlines()
    assert log == ["-(-x) = x", "  - Neg n1", "  - Neg n2", "  + %v1"]


def test_an_edit_does_not_show_downstream(tmp_path):
    assert changes(chain("Identity", *["Sin", "Cos"] * 20), tmp_path) == [
        "- %v1: float32[B#0, 4, 4] = Identity(%v0)  # n0",
        "- %v2: float32[B#0, 4, 4] = Sin(%v1)  # n1",
        "+ %v2: float32[B#0, 4, 4] = Sin(%v0)  # n1",
    ]


def test_unknown_sizes_keep_their_numbers(tmp_path):
    model = parse("""(float[N] x) => (int64[1,?] a, int64[1,?] b, int64[1,?] c) {
        a = NonZero(x) b = NonZero(x) s = Sin(x) c = NonZero(s) }""")
    assert changes(model, tmp_path) == [
        "- %b: int64[1, ?1] = NonZero(%x)  # b",
        "- return %a, %b, %c",
        "+ return %a, %a, %c",
    ]


def test_the_copies_of_an_unrolled_node_keep_their_names(tmp_path):
    model = parse("""(float[2] x) => (float[2] y, float[3,2] all) <int64 n = {3}> {
        y, all = Loop(n, , x) <body = b (int64 i, bool c, float[2] s) => (bool c, float[2] t,
            float[2] u) { t = Abs(x) u = Add(s, t) }> }""")
    model.graph.node[0].attribute[0].g.output[1].name = "u"
    found = changes(model, tmp_path, passes="control-flow,cse")
    assert [line.split(":")[0] for line in found if "Abs" in line] == ["- %t~2", "- %t~3"]
    assert not any("Unsqueeze" in line for line in found)


def test_an_edit_in_a_branch_shows_alone(tmp_path):
    model = parse("""(float[N] x, bool c) => (float[N] y) { y = If(c) <
        then_branch = t () => (float[N] b) { i = Identity(x) a = Sin(i) b = Cos(a) },
        else_branch = e () => (float[N] n) { n = Neg(x) }> }""")
    assert [line[:8] for line in changes(model, tmp_path)] == ["-     %i", "-     %a", "+     %a"]


def test_lines_keep_their_order_when_a_reader_is_rewired(tmp_path):
    model = parse("""(float[2] x) => (float[2] y) <bool no = {0}> {
        a = Sin(x) b = Cos(x) w = Where(no, a, b) y = Add(w, a) }""")
    assert not any("Sin" in line or "Cos" in line for line in changes(model, tmp_path))


def test_a_long_formula_is_spelled_once(cli, save):
    save("(float[height] a, float[columns] b) => (float[?] y) { c = Add(a, b) y = Sin(c) }")
    lines = cli("inspect m.onnx --ir").stdout.splitlines()
    assert lines[2:4] == [
        "dim $0 = broadcast(columns#1, height#0)",
        "%c: float32[$0] = Add(%a, %b)  # c",
    ]


def test_each_step_is_a_model_and_a_weight_is_stored_once(cli, save):
    model = parse("""(float[B,64] x) => (float[B,64] y) <float two = {2}> {
        i = Identity(x) a = MatMul(i, v) b = MatMul(a, w) c = Mul(b, two)
        d = Abs(c) y = Exp(d) }""")
    weights = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32) / 16
    model.graph.initializer.extend(map(numpy_helper.from_array, weights, "vw"))
    save(model)
    cli("optimize m.onnx --target cpu --no-verify --dump-dir dump --dump-onnx")
    steps, feeds = sorted(Path("dump").glob("*.onnx")), draw(model)
    assert [path.stem for path in steps] == [name[:-3] for name in names("dump", "*.ir")]
    for path in steps:
        onnx.checker.check_model(path, full_check=True)
        assert_same(run(path, feeds), run(model, feeds))
    stored = sum(path.stat().st_size for path in Path("dump").glob("*.data"))
    assert stored == 5 * weights[0].nbytes  # v, w, w scaled, and the two in panels


def test_a_fusion_has_its_nodes_domains_loops_source_and_resources(cli, save):
    save('(float[N,512] x) => (float[N,512] y) { ["e"] a = Abs(x) ["s"] y = Softmax(a) }')
    cli("optimize m.onnx --arch sm_80 --no-verify --dump-dir dump")
    (folder,) = Path("dump/fusions").iterdir()
    texts = {path.name: path.read_text() for path in folder.iterdir()}
    assert "= Softmax(%a)  # s" in texts["nodes.ir"]
    for device, source in (("cpu", "cpu.cc"), ("cuda", "cuda.cu")):
        for fact in ("before rfactor:", "after rfactor, producer 1", "the last consumer"):
            assert fact in texts[f"{device}.domains"]
        functions = [x[:-1] for x in texts[f"{device}.loops"].splitlines() if x[:1].isalpha()]
        assert functions and all(f"{name}(" in texts[source] for name in functions)
        assert "y0[" in texts[f"{device}.loops"]
    used = json.loads(Path("m.opt.kernels/manifest.json").read_text())["kernels"][0]["cuda"][
        "sm_80"
    ]
    assert f"sm_80: {used[functions[0]]['registers']} registers" in texts["cuda.resources"]
    assert "shared memory: " in texts["cuda.resources"]


def test_an_earlier_dump_goes_and_the_users_files_stay(cli, save):
    save(SMALL)
    shutil.copytree(FORMAT_1, "dump")
    cli("optimize m.onnx --target cpu --no-verify --dump-dir dump --dump-onnx --skip cse")
    assert names("dump", "*.ir") == ["000-import.ir", "001-algebra.ir", "002-fuse.ir"]
    (fusion,) = Path("dump/fusions").iterdir()
    mine = [Path("dump/007-notes.log"), Path("dump/001-algebra-copy.ir"), fusion / "mine.cu"]
    for path in mine:
        shutil.copy("dump/001-algebra.ir", path)
    with Path("dump/.graphopt-files").open("a") as ledger:
        print("../m.onnx", file=ledger)
    cli(f"optimize m.onnx {QUICK} --passes cse")
    left = {path for path in Path("dump").rglob("*") if path.is_file()}
    assert {path.stem for path in left - {*mine}} == {
        "000-import",
        "001-cse",
        "dump",
        ".graphopt-files",
    }
    assert left >= {*mine} and Path("m.onnx").exists()


def test_a_file_in_the_way_is_not_overwritten(cli, save):
    save(SMALL)
    Path("dump").mkdir()
    Path("dump/dump.json").write_text("mine")
    assert "dump.json is in the way" in cli(f"optimize m.onnx {QUICK}", 2).stderr
    assert Path("dump/dump.json").read_text() == "mine"


def test_a_step_that_is_being_optimised_is_not_cleared(cli, save):
    save(SMALL)
    cli(f"optimize m.onnx {QUICK} --dump-onnx")
    assert "would remove" in cli(f"optimize dump/001-algebra.onnx {QUICK}", 2).stderr
    assert Path("dump/001-algebra.onnx").exists()


def test_a_pass_that_crashes_leaves_a_dump_and_a_report(cli, save, wrong_rule):
    save(chain("Identity", "Sin"))
    wrong_rule("Sin", lambda node, _: 1 / 0)
    cli(f"optimize m.onnx {QUICK} --report r.html", 2)
    assert "The pass 'algebra' failed" in cli("inspect dump").stdout
    assert "division by zero" in Path("r.html").read_text()


@given(*[st.lists(st.sampled_from("abcde"), max_size=12)] * 2)
def test_a_diff_holds_both_listings(before, after):
    edits = list(_edits(before, after))
    assert [line[1:] for line in edits if line[0] != "+"] == before
    assert [line[1:] for line in edits if line[0] != "-"] == after
