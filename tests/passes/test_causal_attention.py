"""Masks that are proved causal, those that only look so, and the kernels that CUDA picks."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphopt
from tests.devices import DEVICES, run_on
from tests.helpers import assert_same, draw, operators, parse, run
from tests.passes.test_attention import (
    DEPTH,
    GUARDED,
    HEADS,
    PLAIN,
    PROJECTED,
    UNCACHED,
    block,
    feeds,
    named_alike,
    projected,
)

# There are n queries, and m keys, of which the first `old` are cached.
SIZES = """xs = Shape(x) b = Gather(xs, i0) n = Gather(xs, i1) n1 = Unsqueeze(n, nought)
    all = Shape(k) m = Gather(all, i2) m1 = Unsqueeze(m, nought) old = Sub(m, n)
    old1 = Unsqueeze(old, nought) both = Concat<axis = 0>(n1, m1)
    rows = Range(old, m, i1) columns = Range(i0, m, i1) row = Unsqueeze(rows, one)"""
ADDED = "bias = Where(seen, zero, lowest) logits = Add(scores, bias)"
CAUSAL = {
    "compared": f"seen = LessOrEqual(columns, row) {ADDED}",
    "filled": "later = Greater(columns, row) logits = Where(later, mild, scores)",
    "arithmetic": """next = Add(row, i1) seen = Less(columns, next) f = CastLike(seen, scores)
        g = Sub(unit, f) bias = Mul(g, lowest) logits = Add(bias, scores)""",
    "lower triangle": """ones = Expand(unit, both) t3 = Trilu<upper = 0>(ones, old)
        later = Equal(t3, zero) bias = Where(later, never, zero) logits = Add(scores, bias)""",
    "upper triangle": """full = Expand(lowest, both) first = Add(old, i1) bias = Trilu(full, first)
        logits = Add(scores, bias)""",
    "a table": """from = Concat<axis = 0>(old1, nought) to = Concat<axis = 0>(m1, m1)
        cut = Slice(table, from, to) seen = Cast<to = 9>(cut)
        logits = Where(seen, scores, lowest)""",
    "zeros for the cache": """new = Range(i0, n, i1) new_row = Unsqueeze(new, one)
        seen = LessOrEqual(new, new_row) square = Where(seen, zero, lowest)
        wide = Concat<axis = 0>(n1, old1) zeros = Expand(zero, wide)
        bias = Concat<axis = 1>(zeros, square) logits = Add(scores, bias)""",
}
# As Hugging Face has it without an attention mask: a jump in the positions starts a new sequence.
PACKED = f"""head = Slice(columns, nought, one) before = Sub(head, i1)
    longer = Concat<axis = 0>(before, columns) end = Add(n1, one) late = Slice(longer, one, end)
    early = Slice(longer, nought, n1) step = Sub(late, early) steady = Equal(step, {{step}})
    jump = Not(steady) jumps = Cast<to = 7>(jump) sequence = CumSum(jumps, i0)
    own = GatherND(sequence, row) own_row = Unsqueeze(own, one) same = Equal(own_row, sequence)
    earlier = LessOrEqual(columns, row) seen = And(earlier, same) {ADDED}"""
NOT_CAUSAL = {
    "without the diagonal": f"seen = Less(columns, row) {ADDED}",
    "one ahead": f"next = Add(row, i1) seen = LessOrEqual(columns, next) {ADDED}",
    "backwards": f"seen = GreaterOrEqual(columns, row) {ADDED}",
    "only far ahead": f"""far = Add(row, i12) a = LessOrEqual(columns, row)
        z = Greater(columns, far) seen = Or(a, z) {ADDED}""",
    "too mild": """seen = LessOrEqual(columns, row) less = Neg(root) bias = Where(seen, zero, less)
        logits = Add(scores, bias)""",
    "a table with a hole": CAUSAL["a table"].replace("table", "holed"),
    "jumps everywhere": PACKED.format(step="i2").replace("And(", "Xor("),
}
WINDOW = f"""start = Sub(row, i2) a = LessOrEqual(columns, row) z = Greater(columns, start)
    seen = And(a, z) {ADDED}"""
PADDED = """real = Cast<to = 9>(mask) padding = Unsqueeze(real, one_two)
    earlier = LessOrEqual(columns, row) seen = And(earlier, padding)"""
CACHED = {
    "source": "memory = Identity(x)"
    + PROJECTED.replace(" k = ", " kn = ").replace(" v = ", " vn = ")
    + " k = Concat<axis = 2>(old_keys, kn) v = Concat<axis = 2>(old_values, vn)",
    "inputs": f", float[B,{HEADS},P,{DEPTH}] old_keys, float[B,{HEADS},P,{DEPTH}] old_values",
    "outputs": f", float[B,{HEADS},T,{DEPTH}] k, float[B,{HEADS},T,{DEPTH}] v",
}
WITH_A_CACHE = [(2, 1, 9), (2, 5, 5), (1, 3, 14), (2, 1, 1)]


def decoder(mask, **form):
    model, holed = block(f"{SIZES} {mask}", **form), np.tri(32, dtype=np.uint8)
    holed[13, 15] = 1
    constants = {"i2": 2, "i12": 12, "table": np.tri(32, dtype=np.uint8), "holed": holed}
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def form_of(model, sizes=((3, 7), (1, 1), (3, 16), (2, 0)), **options):
    """Whether the one operator has a bias and is causal, after checking the result."""
    result = graphopt.optimize(model, fuse="never", verify=False, **options).model
    onnx.checker.check_model(result, full_check=True)
    for given in (feeds(model, *each) for each in sizes):
        assert_same(
            run(result, given), run(model, given), 2e-2 if given["x"].itemsize < 4 else None
        )
    (node,) = (node for node in result.graph.node if node.op_type.endswith("Attention"))
    has_bias = any(node.input[3:6])
    return has_bias, any(each.name in ("unidirectional", "is_causal") for each in node.attribute)


@pytest.mark.parametrize("type", ["float", "float16"])
@pytest.mark.parametrize("mask", [*CAUSAL.values(), PACKED.format(step="i1")], ids=[*CAUSAL, "HF"])
def test_a_causal_mask_needs_no_bias(mask, type):
    assert form_of(decoder(mask, softmax=GUARDED, type=type)) == (False, True)


@pytest.mark.parametrize("mask", CAUSAL.values(), ids=list(CAUSAL))
def test_nor_does_it_at_fixed_sizes(mask):
    assert form_of(decoder(mask), [(2, 30)], dims={"B": 2, "S": 30}) == (False, True)


@pytest.mark.parametrize("name", [name for name in CAUSAL if name not in ("a table", "filled")])
def test_nor_with_a_cache_which_the_operator_extends(name):
    model = decoder(CAUSAL[name], **CACHED)
    assert form_of(model, WITH_A_CACHE) == (False, True)
    assert not operators(graphopt.optimize(model, fuse="never", verify=False).model)["Concat"]


def test_grouped_heads_and_the_standard_operator():
    assert form_of(decoder(CAUSAL["compared"], **UNCACHED)) == (False, True)
    standard = {"sizes": [(3, 7), (1, 1)], "target": "onnx"}
    assert form_of(decoder(CAUSAL["compared"], opset=23), **standard) == (False, True)
    cached = decoder(CAUSAL["compared"], opset=23, **CACHED)
    assert form_of(cached, WITH_A_CACHE, target="onnx") == (True, False)


@pytest.mark.parametrize("mask", NOT_CAUSAL.values(), ids=list(NOT_CAUSAL))
def test_a_near_miss_keeps_its_bias(mask):
    assert form_of(decoder(mask), target="cuda") == (True, False)


def test_a_cache_under_a_mask_that_starts_at_the_top_left_keeps_its_bias():
    mask = CAUSAL["lower triangle"].replace("ones, old", "ones")
    assert form_of(decoder(mask, **CACHED), WITH_A_CACHE, target="cuda") == (True, False)


def test_a_mask_that_hides_nothing_goes():
    mask = f"seen = GreaterOrEqual(row, i0) {ADDED}"
    assert form_of(decoder(mask)) == (False, False)


@pytest.mark.parametrize("softmax", [PLAIN, GUARDED], ids=["plain", "guarded"])
@pytest.mark.parametrize(
    ("mask", "is_causal"),
    [
        (WINDOW, True),
        (f"{PADDED} bias = Where(seen, zero, never) logits = Add(scores, bias)", True),
        (f"{PADDED} logits = Where(seen, scores, never)", True),
        # A row of left padding attends to every key.
        (f"{PADDED} {ADDED}", False),
        (f"{PADDED} logits = Where(seen, scores, lowest)", False),
    ],
    ids=["window", "-inf added", "-inf filled", "lowest added", "lowest filled"],
)
def test_beside_a_bias_a_gpu_skips_the_future_if_no_row_sees_it(mask, is_causal, softmax):
    half, full = (decoder(mask, softmax=softmax, type=type) for type in ("float16", "float"))
    assert form_of(half) == (True, is_causal)
    assert form_of(full) == form_of(half, target="cpu") == (True, False)
    # In float32, no length is padded to the multiple of 16 that the kernel for a bias needs.
    assert form_of(full, target="cuda") == (True, False)
    for length in (24, 32):
        form = form_of(full, [(3, length)], target="cuda", dims={"S": length})
        assert form == (True, is_causal and length == 32)


def spelled(depth, fill):
    return parse(f"""(float[B,2,S,{depth}] q, float[B,2,S,{depth}] k, float[B,2,S,{depth}] v)
        => (float[?,2,?,{depth}] y) <int64 one = {{1}}, float fill = {{{fill}}}> {{
        n = Shape<start = 2, end = 3>(q) both = Concat<axis = 0>(n, n) full = Expand(fill, both)
        bias = Trilu(full, one) kt = Transpose<perm = [0, 1, 3, 2]>(k) scores = MatMul(q, kt)
        logits = Add(scores, bias) p = Softmax(logits) y = MatMul(p, v) }}""")


@pytest.mark.parametrize("target", ["all", "cuda", "cpu"])
@pytest.mark.parametrize("depth", [12, 16, 1032])
def test_cuda_is_told_of_the_future_only_for_heads_that_take_one_launch(depth, target):
    """Its other kernels fail on a long causal block."""
    model = spelled(depth, "-inf")
    result = graphopt.optimize(model, target=target, fuse="never", verify=False).model
    assert ("unidirectional" in str(result.graph)) == (depth == 16 or target == "cpu")
    assert_same(run(result, draw(model, S=5)), run(model, draw(model, S=5)), 1e-4)


@pytest.mark.parametrize("fill", [-1e4, -1e9, -1e30])
def test_a_mark_in_a_key_comes_through_a_mild_mask_as_it_did(fill):
    model = spelled(8, fill)
    given = draw(model, S=5)
    given["k"][:, :, -1] = 1e20
    result = graphopt.optimize(model, fuse="never", verify=False).model
    assert_same(run(result, given), run(model, given))


@pytest.mark.parametrize(("columns", "is_causal"), [("q", True), ("k", False)])
def test_names_prove_nothing(columns, is_causal):
    model = parse(f"""(float[B,2,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v) => (float[?,2,?,8] y)
        <int64 one = {{1}}, float never = {{-inf}}> {{
        n = Shape<start = 2, end = 3>(q) m = Shape<start = 2, end = 3>({columns})
        both = Concat<axis = 0>(n, m) full = Expand(never, both) bias = Trilu(full, one)
        kt = Transpose<perm = [0, 1, 3, 2]>(k) scores = MatMul(q, kt) logits = Add(scores, bias)
        p = Softmax(logits) y = MatMul(p, v) }}""")
    result = graphopt.optimize(model, target="cuda", fuse="never", verify=False).model
    assert ("unidirectional" in str(result.graph)) == is_causal
    for queries, keys in [(4, 4), (1, 5), *[(3, 5), (5, 3)] * (not is_causal)]:
        given = draw(model, q=(2, 2, queries, 8), k=(2, 2, keys, 8), v=(2, 2, keys, 8))
        assert_same(run(result, given), run(model, given))
    assert form_of(named_alike(decoder(CAUSAL["compared"]), "?"), []) == (False, True)


FORMS = {
    "causal": (decoder(CAUSAL["compared"], type="float16"), "FLASH_ATTENTION"),
    "padded": (projected(block("padding", type="float16")), "EFFICIENT_ATTENTION"),
    "causal and padded": (projected(block("causal", type="float16")), "EFFICIENT_ATTENTION"),
    "window": (decoder(WINDOW, type="float16"), "EFFICIENT_ATTENTION"),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["causal and padded", "cached"])
def test_with_the_kernels_around_it(form, device, compiled):
    model = FORMS[form][0] if form in FORMS else decoder(CAUSAL["compared"], **CACHED)
    given = [feeds(model, *each) for each in ([(3, 13), (3, 8)] if form in FORMS else WITH_A_CACHE)]
    for got, each in zip(run_on(device, compiled(model, fuse="auto"), given), given, strict=True):
        assert_same(got, run(model, each), 2e-2 if form in FORMS else 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "kernel"), FORMS.values(), ids=list(FORMS))
def test_cuda_serves_a_ragged_length_with_one_launch(model, kernel, compiled, monkeypatch):
    path = compiled(model, fuse="auto")
    np.savez(path.with_suffix(".npz"), **feeds(model, 3, 13))
    monkeypatch.setenv("ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO", "1")
    code = (
        "import graphopt, numpy; graphopt.load('model.onnx').run(None, {**numpy.load('model.npz')})"
    )
    said = subprocess.check_output([sys.executable, "-c", code], cwd=path.parent, text=True)
    assert re.findall(r"SdpaKernel=(\w+)", said) == [kernel]
