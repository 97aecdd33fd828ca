"""Attention in the forms that exporters write, against the original, fully masked rows included."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

import graphopt
from graphopt.cli import main
from tests.devices import DEVICES, run_on
from tests.helpers import assert_same, draw, operators, parse, run

HEADS, DEPTH = 4, 8
WIDTH = HEADS * DEPTH
LOWEST = {"float": float(np.finfo(np.float32).min), "float16": -65504.0}

PROJECTED = """
    qp = MatMul(x, wq) qb = Add(bq, qp) q4 = Reshape(qb, by_head)
    q = Transpose<perm = [0, 2, 1, 3]>(q4)
    kp = MatMul(memory, wk) k4 = Reshape(kp, by_head) k = Transpose<perm = [0, 2, 1, 3]>(k4)
    vp = MatMul(memory, wv) v4 = Reshape(vp, by_head) v = Transpose<perm = [0, 2, 1, 3]>(v4)"""
GROUPED = """
    qp = MatMul(x, wq) q4 = Reshape(qp, by_head) q = Transpose<perm = [0, 2, 1, 3]>(q4)
    kp = MatMul(x, nk) k4 = Reshape(kp, by_pair) kn = Transpose<perm = [0, 2, 1, 3]>(k4)
    vp = MatMul(x, nv) v4 = Reshape(vp, by_pair) vn = Transpose<perm = [0, 2, 1, 3]>(v4)
    {cache}
    ku = Unsqueeze(keys, two) ke = Expand(ku, twice) k = Reshape(ke, all_heads)
    vu = Unsqueeze(values, two) ve = Expand(vu, twice) v = Reshape(ve, all_heads)"""
SCALED = "kt = Transpose<perm = [0, 1, 3, 2]>(k) raw = MatMul(q, kt) scores = Div(raw, root)"
# As torch.export has it: half the scale on each side, and the transpose between two Reshapes.
HALVED = """ks = Shape(k) length = Gather(ks, two) lead = Slice(ks, nought, two)
    flat = Concat<axis = 0>(minus_one, length, depth) k3 = Reshape(k, flat)
    k3t = Transpose<perm = [0, 2, 1]>(k3) back = Concat<axis = 0>(lead, depth, length)
    kt = Reshape(k3t, back) qh = Mul(q, half) kh = Mul(kt, half) scores = MatMul(qh, kh)"""
PLAIN = "p = Softmax<axis = -1>(logits)"
GUARDED = "s = Softmax<axis = -1>(logits) bad = IsNaN(s) p = Where(bad, zero, s)"
WIDENED = "w = Cast<to = 1>(logits) s = Softmax<axis = 3>(w) p = CastLike(s, logits)"
PADDING = """seen = Cast<to = 9>(mask) padding = Unsqueeze(seen, one_two)"""
CAUSAL = f"""{PADDING} xs = Shape(x) ms = Shape(mask) n = Gather(xs, i1) m = Gather(ms, i1)
    old = Sub(m, n) rows = Range(old, m, i1) columns = Range(i0, m, i1) row = Unsqueeze(rows, one)
    earlier = LessOrEqual(columns, row) visible = And(earlier, padding)"""
MASKS = {
    "none": "logits = Identity(scores)",
    "padding": f"""{PADDING} f = CastLike(padding, scores) g = Sub(unit, f) b = Mul(g, lowest)
        logits = Add(scores, b)""",
    "mild padding": f"{PADDING} b = Where(padding, zero, mild) logits = Add(b, scores)",
    "causal": f"{CAUSAL} b = Where(visible, zero, lowest) logits = Add(scores, b)",
    "causal, infinite": f"{CAUSAL} b = Where(visible, zero, never) logits = Add(scores, b)",
    "filled": f"{PADDING} hidden = Not(padding) logits = Where(hidden, mild, scores)",
    "filled with infinity": f"{CAUSAL} logits = Where(visible, scores, never)",
    "filled, then added": f"""{CAUSAL} c = Where(earlier, scores, lowest)
        b = Where(padding, zero, lowest) logits = Add(c, b)""",
    "a bias by head": f"""{CAUSAL} far = Sub(columns, row) d = CastLike(far, scores)
        bias = Mul(d, slopes) b = Where(padding, bias, lowest) logits = Add(scores, b)""",
    "filled twice": f"{CAUSAL} c = Where(earlier, scores, mild) logits = Where(padding, c, mild)",
    "added, then filled": f"""{CAUSAL} b = Where(earlier, zero, never) c = Add(scores, b)
        logits = Where(padding, c, lowest)""",
    "added twice": f"""{CAUSAL} a = Where(earlier, zero, never) b = Where(padding, zero, lowest)
        c = Add(scores, a) logits = Add(c, b)""",
    "floored": f"""{CAUSAL} a = Where(earlier, zero, lowest) b = Where(padding, zero, lowest)
        both = Add(a, b) c = Add(scores, both) logits = Max(c, lowest)""",
    "boosted": f"{PADDING} b = Where(padding, large, zero) logits = Add(scores, b)",
    "less its maximum": f"""{PADDING} c = Where(padding, scores, lowest)
        peak = ReduceMax(c, minus_one) logits = Sub(c, peak)""",
    "infinity subtracted": f"""{PADDING} top = Neg(never) b = Where(padding, zero, top)
        logits = Sub(scores, b)""",
    "subtracted": f"{PADDING} b = Where(padding, zero, large) logits = Sub(scores, b)",
}


def block(
    mask="padding",
    source="memory = Identity(x)" + PROJECTED,
    scores=SCALED,
    softmax=PLAIN,
    *,
    mixing="MatMul",
    inputs="",
    outputs="",
    type="float",
    opset=18,
):
    total = "T" if inputs else "S"
    model = parse(
        f"""({type}[B,S,{WIDTH}] x, int64[B,{total}] mask{inputs}) =>
        ({type}[B,S,{WIDTH}] y{outputs})
        <int64[4] by_head = {{0, 0, {HEADS}, {DEPTH}}}, int64[4] by_pair = {{0, 0, 2, {DEPTH}}},
        int64[4] all_heads = {{0, {HEADS}, -1, {DEPTH}}}, int64[3] joined = {{0, 0, {WIDTH}}},
        int64[5] twice = {{1, 1, 2, 1, 1}}, int64[2] one_two = {{1, 2}}, int64[1] nought = {{0}},
        int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] minus_one = {{-1}},
        int64[1] depth = {{{DEPTH}}}, int64 i0 = {{0}}, int64 i1 = {{1}}>
        {{ {source} {scores} {MASKS.get(mask, mask)} {softmax} mixed = {mixing}(p, v)
        t = Transpose<perm = [0, 2, 1, 3]>(mixed) y = Reshape(t, joined) }}""",
        opset,
    )
    random = np.random.default_rng(0)
    sizes = {"wq": WIDTH, "wk": WIDTH, "wv": WIDTH, "nk": 2 * DEPTH, "nv": 2 * DEPTH}
    weights = {name: random.normal(0, 0.2, (WIDTH, size)) for name, size in sizes.items()}
    weights |= {"bq": random.normal(0, 1, WIDTH), "slopes": random.random((HEADS, 1, 1))}
    weights |= {"zero": 0, "unit": 1, "root": DEPTH**0.5, "half": DEPTH**-0.25, "mild": -1e4}
    weights |= {"lowest": LOWEST[type], "large": -LOWEST[type], "never": -np.inf}
    for name, value in weights.items():
        array = np.asarray(value, {"float": np.float32, "float16": np.float16}[type])
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def feeds(model, batch, length, total=None):
    """The first sequence is padded on the left, the second wholly, and the third on the right."""
    random, total = np.random.default_rng(length), total or length
    mask = np.ones((batch, total), np.int64)
    mask[:1, : total // 2], mask[1:2], mask[2:, -1:] = 0, 0, 0
    sizes, found = {"B": batch, "S": length, "T": total, "P": total - length}, {}
    for info in model.graph.input:
        type = info.type.tensor_type
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(type.elem_type)
        found[info.name] = random.standard_normal(shape).astype(dtype)
    return found | {"mask": mask}


def rewritten(model, *sizes, tolerance=None, **options):
    """The result's operators, after checking it against the original."""
    result = graphopt.optimize(model, fuse="never", verify=False, **options).model
    onnx.checker.check_model(result, full_check=True)
    for each in sizes or [(3, 7), (1, 1), (3, 16)]:
        given = feeds(model, *each)
        assert_same(run(result, given), run(model, given), tolerance)
    return operators(result)


@pytest.mark.parametrize("softmax", [PLAIN, GUARDED], ids=["plain", "guarded"])
@pytest.mark.parametrize("mask", MASKS)
def test_each_mask_keeps_its_result_on_fully_masked_rows(mask, softmax):
    # Scores beside -10000 keep three decimals, and the last may round either way.
    left = rewritten(block(mask, softmax=softmax), tolerance=2e-3 if "mild" in mask else None)
    assert (left["MultiHeadAttention"], left["Softmax"], left["MatMul"]) == (1, 0, 1)


@pytest.mark.parametrize("softmax", [PLAIN, GUARDED, WIDENED], ids=["plain", "guarded", "widened"])
@pytest.mark.parametrize(
    "mask", ["none", "causal", "causal, infinite", "filled twice", "added twice"]
)
def test_float16(mask, softmax):
    model = block(mask, scores=HALVED, softmax=softmax, type="float16")
    assert rewritten(model, tolerance=2e-2)["MultiHeadAttention"] == 1


@pytest.mark.parametrize("softmax", [PLAIN, GUARDED], ids=["plain", "guarded"])
@pytest.mark.parametrize(
    ("mask", "recognised"),
    [
        ("c = Where(padding, scores, lowest)", 0),
        ("b = Where(padding, zero, lowest) c = Add(scores, b)", 1),
    ],
    ids=["filled", "added"],
)
def test_a_scale_after_the_mask_may_take_it_to_infinity(mask, recognised, softmax):
    model = block(f"{PADDING} {mask} logits = Mul(c, root)", softmax=softmax)
    assert rewritten(model)["MultiHeadAttention"] == recognised


@pytest.mark.parametrize("mask", ["none", "causal"])
def test_empty_inputs(mask):
    assert rewritten(block(mask), (0, 5), (2, 0))["MultiHeadAttention"] == 1


def test_one_mask_may_serve_the_whole_batch():
    model = block()
    given = feeds(model, 3, 7) | {"mask": np.array([[1, 1, 0, 1, 1, 0, 0]])}
    result = graphopt.optimize(model, fuse="never", verify=False).model
    assert_same(run(result, given), run(model, given))


@pytest.mark.parametrize(
    "names", [("B", "S"), ("N", "S"), ("", "")], ids=["alike", "other", "none"]
)
def test_a_mask_may_widen_the_batch(names):
    model, original = block(), named_alike(block(), "")
    given = [feeds(model, 3, 7), feeds(model, 3, 7) | {"x": feeds(model, 1, 7)["x"]}]
    for dim, name in zip(model.graph.input[1].type.tensor_type.shape.dim, names, strict=True):
        dim.dim_param = name
    result = graphopt.optimize(model, fuse="never", verify=False).model
    assert operators(result)["MultiHeadAttention"] == 1
    for each in given:
        assert_same(run(result, each), run(original, each))


def bare(body, inputs, outputs="float[?,2,?,8] y"):
    """With q, k and v as inputs. `body` makes the logits of the scores."""
    return parse(f"""(float[B,2,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v, {inputs}) => ({outputs})
        <float lowest = {{{LOWEST["float"]}}}> {{
        kt = Transpose<perm = [0, 1, 3, 2]>(k) scores = MatMul(q, kt) {body}
        p = Softmax(logits) y = MatMul(p, v) }}""")


def with_projections(model):
    """Its keys and values come from one input of `rows`, each by a weight of small integers."""
    model.graph.input[1].name = "rows"
    del model.graph.input[2]
    for seed, name in enumerate("kv"):
        weight = np.random.default_rng(seed).integers(-1, 2, (8, 8)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, f"w{name}"))
        model.graph.node.insert(0, onnx.helper.make_node("MatMul", ["rows", f"w{name}"], [name]))
    return model


def named_alike(model, name):
    """With no name, onnxruntime itself assumes nothing of the sizes."""
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = name
    return model


@pytest.mark.parametrize("name", ["?", "None", "dim"])
def test_one_name_on_every_dim_says_nothing(name):
    model = named_alike(bare("logits = Add(scores, m)", "float[B,1,S,S] m"), name)
    result = graphopt.optimize(model, fuse="never", verify=False).model
    assert operators(result)["MultiHeadAttention"] == 1
    for (a, queries), (b, keys), mask in [
        ((2, 5), (2, 5), (2, 1, 1, 5)),
        ((2, 5), (2, 5), (1, 1, 5, 1)),
        ((2, 8), (2, 3), (2, 1, 8, 3)),
        ((3, 4), (1, 6), (1, 1, 1, 6)),
        ((1, 4), (3, 6), (1, 1, 1, 1)),
        ((1, 1), (1, 6), (3, 1, 4, 6)),
    ]:
        given = draw(model, q=(a, 2, queries, 8), k=(b, 2, keys, 8), v=(b, 2, keys, 8), m=mask)
        assert_same(run(result, given), run(model, given))


@pytest.mark.parametrize("name", ["?", "S"])
def test_layers_with_one_mask_and_one_name_may_have_other_lengths(name):
    body = "logits = Add(scores, m) s = MatMul(r, kt) t = Add(s, m) w = Softmax(t) z = MatMul(w, v)"
    model = bare(body, "float[B,1,1,S] m, float[B,2,S,8] r", "float[?,2,?,8] y, float[?,2,?,8] z")
    model = model if name == "S" else named_alike(model, name)
    result = graphopt.optimize(model, fuse="never", verify=False).model
    given = draw(model, r=(3, 2, 7, 8))
    assert operators(result)["MultiHeadAttention"] == 2
    assert_same(run(result, given), run(named_alike(model, ""), given))


def test_a_reshape_between_sizes_of_one_name_is_not_taken_for_a_regrouping():
    model = parse("""(float[N,2,N,8] q, float[N,2,N,8] k) => (float[?,2,?,8] y)
        <int64[4] order = {2, 1, 0, 3}> {
        s = Shape(k) other = Gather(s, order) r = Reshape(k, other)
        kt = Transpose<perm = [0, 1, 3, 2]>(r) scores = MatMul(q, kt) p = Softmax(scores)
        y = MatMul(p, r) }""")
    given = draw(model, q=(3, 2, 4, 8), k=(5, 2, 3, 8))
    result = graphopt.optimize(model, fuse="never", verify=False).model
    assert_same(run(result, given), run(model, given))


@pytest.mark.parametrize("fill", [False, True], ids=["alone", "beside a fill"])
@pytest.mark.parametrize("number", [-1e4, -1e5, -1e6, -1e7, -1e8, -1e9, -1e12, -1e35, 1e7, 1e20])
def test_a_fully_masked_row_loses_the_digits_that_the_original_loses(number, fill):
    added = "a = Add(scores, m) logits = " + ("Where(seen, a, lowest)" if fill else "Identity(a)")
    model = with_projections(bare(added, "float[B,1,1,S] m, bool[S] seen"))
    given = draw(model, B=2, S=6) | {"seen": np.arange(6) > 0}
    given["m"][1], given["q"] = number, given["q"] * 4
    # With few digits in them, the products are exact in whatever order they are summed.
    given |= {name: np.round(given[name] * 16) / 16 for name in ("q", "rows")}
    result = graphopt.optimize(model, fuse="never", verify=False).model
    assert operators(result)["MultiHeadAttention"] == 1
    assert_same(run(result, given), run(model, given))


@pytest.mark.parametrize("mark", [np.nan, np.inf, 1e20, -1e33])
@pytest.mark.parametrize("operand", ["q", "rows"])
def test_a_fill_hides_whatever_padding_holds(operand, mark):
    model = with_projections(bare("logits = Where(seen, scores, lowest)", "bool[B,1,S,S] seen"))
    real = np.arange(6) < 4
    given = draw(model, B=2, S=6) | {"seen": np.tile(real & real[:, None], (2, 1, 1, 1))}
    given["q"][0, :, 4:] *= 1e20
    given[operand][0, :, 4:] = mark
    result = graphopt.optimize(model, fuse="never", verify=False).model
    assert operators(result)["MultiHeadAttention"] == 1
    assert_same(run(result, given), run(model, given))


@pytest.mark.parametrize(
    ("norm", "is_taken"),
    [("Identity(length)", False), ("Add(length, unit)", True), ("Max(length, unit)", True)],
)
def test_a_fill_may_hide_a_nan_that_the_model_makes_of_a_key(norm, is_taken):
    source = f"""memory = Identity(x) {PROJECTED.replace(" k = ", " long = ")}
        length = ReduceL2(long, minus_one) norm = {norm} k = Div(long, norm)"""
    model = block("filled", source)
    given = feeds(model, 3, 7)
    given["x"] *= given["mask"][..., None]
    result = graphopt.optimize(model, fuse="never", verify=False).model
    assert operators(result)["MultiHeadAttention"] == is_taken
    assert_same(run(result, given), run(model, given))


@pytest.mark.parametrize("names", ["qk", "qv", "kv", "q", "m", "qkv"])
def test_inputs_whose_batches_share_a_name_still_broadcast(names):
    model = bare("logits = Add(scores, m)", "float[B,1,1,S] m")
    given = draw(model) | {name: draw(model, B=1)[name] for name in names}
    result = graphopt.optimize(model, fuse="never", verify=False).model
    assert operators(result)["MultiHeadAttention"] == 1
    assert_same(run(result, given), run(named_alike(model, ""), given))


def test_layers_of_two_types_do_not_share_a_bias():
    layer = """x{n} = MatMul({x}, {x}) t{n} = Transpose<perm = [0, 1, 3, 2]>(x{n})
        s{n} = MatMul({x}, t{n}) m{n} = Where(seen, s{n}, never{n}) p{n} = Softmax(m{n})
        y{n} = MatMul(p{n}, x{n})"""
    model = parse(f"""(float[1,2,4,4] x, bool[4,4] seen) => (float[1,2,4,4] y1, float16[1,2,4,4] y2)
        <float never1 = {{-inf}}> {{ h = Cast<to = 10>(x) never2 = Cast<to = 10>(never1)
        {layer.format(n=1, x="x")} {layer.format(n=2, x="h")} }}""")
    result = graphopt.optimize(model, fuse="never").model
    assert operators(result)["MultiHeadAttention"] == 2


CROSS = {"source": PROJECTED, "inputs": f", float[B,T,{WIDTH}] memory"}
CACHE = {
    "source": GROUPED.format(
        cache="keys = Concat<axis = 2>(old_keys, kn) values = Concat<axis = 2>(old_values, vn)"
    ),
    "inputs": f", float[B,2,P,{DEPTH}] old_keys, float[B,2,P,{DEPTH}] old_values",
    "outputs": f", float[B,2,T,{DEPTH}] keys, float[B,2,T,{DEPTH}] values",
}
STORED = {
    "source": PROJECTED.split("kp =")[0],
    "inputs": f", float[B,{HEADS},T,{DEPTH}] k, float[B,{HEADS},T,{DEPTH}] v",
}
UNCACHED = {"source": GROUPED.format(cache="keys = Identity(kn) values = Identity(vn)")}
UNEVEN = [(3, 1, 9), (3, 8, 13), (3, 8, 16), (1, 5, 5)]


@pytest.mark.parametrize("target", ["cpu", "all"])
@pytest.mark.parametrize("mask", ["none", "padding", "causal, infinite"])
def test_cross_attention(mask, target):
    left = rewritten(block(mask, **CROSS), *UNEVEN, target=target)
    assert left["MultiHeadAttention"] == 1
    assert bool(left["Pad"]) == (target == "all" and mask != "none")


def test_cuda_never_gets_aligned_queries_with_a_ragged_bias():
    model = block(**CROSS)
    result = graphopt.optimize(model, fuse="never", verify=False).model
    (node,) = (node for node in result.graph.node if node.op_type == "MultiHeadAttention")
    result.graph.output.add(name=node.input[5])
    for sizes, rows in (((8, 13), 9), ((16, 4), 17), ((8, 16), 8), ((5, 13), 5)):
        assert run(result, feeds(model, 1, *sizes))[1].shape[2:] == (rows, sizes[1])


@pytest.mark.parametrize("mask", ["padding", "causal", "a bias by head"])
@pytest.mark.parametrize(("target", "lengths"), [("all", [8, 8, 16]), ("cpu", [1, 8, 13])])
def test_float16_lengths_are_aligned_for_cuda(mask, target, lengths):
    model = block(mask, type="float16")
    rewritten(model, (3, 1), (3, 8), (3, 13), (2, 0), tolerance=2e-2, target=target)
    result = graphopt.optimize(model, fuse="never", verify=False, target=target).model
    (node,) = (node for node in result.graph.node if node.op_type == "MultiHeadAttention")
    result.graph.output.add(name=node.input[5])
    biases = (run(result, feeds(model, 3, length))[1] for length in (1, 8, 13))
    assert [bias.shape[2:] for bias in biases] == [(n, n) for n in lengths]


def projected(model):
    """With the output projection, and a residual."""
    model.graph.node[-1].output[0] = "joined_heads"
    make = onnx.helper.make_node
    model.graph.node.extend(
        [make("MatMul", ["joined_heads", "wq"], ["out"]), make("Add", ["out", "x"], ["y"])]
    )
    return model


@pytest.mark.parametrize("form", [{"type": "float16"}, CROSS], ids=["aligned", "cross"])
def test_spare_rows_are_dropped_after_the_projection(form):
    model = projected(block(**form))
    rewritten(model, *(UNEVEN if "inputs" in form else ()), tolerance=2e-2)
    nodes = graphopt.optimize(model, fuse="never", verify=False).model.graph.node
    (mixed,) = (node.output[0] for node in nodes if node.op_type == "MultiHeadAttention")
    assert {node.op_type for node in nodes if mixed in node.input} - {"Shape"} == {"MatMul"}


@pytest.mark.parametrize("scores", [SCALED, HALVED], ids=["scaled", "halved"])
def test_grouped_heads(scores):
    assert rewritten(block("causal", scores=scores, **UNCACHED))["MultiHeadAttention"] == 1


@pytest.mark.parametrize("target", ["all", "onnx"])
@pytest.mark.parametrize("scores", [SCALED, HALVED], ids=["scaled", "halved"])
def test_a_grouped_cache_is_not_repeated(scores, target):
    model = block("causal, infinite", scores=scores, softmax=GUARDED, **CACHE)
    assert not rewritten(model, *UNEVEN, target=target)["Expand"]


@pytest.mark.parametrize("form", [{}, CROSS, CACHE], ids=["self", "cross", "cache"])
def test_standard_operators_only_for_the_onnx_target(form):
    for opset, count in ((22, 0), (23, 1)):
        model = block("causal", opset=opset, **form)
        left = rewritten(model, *(UNEVEN if form else ()), target="onnx")
        assert (left["Attention"], left["MultiHeadAttention"]) == (count, 0)


STACKED = """ks = Shape(k) length = Gather(ks, two)
    flat = Concat<axis = 0>(minus_one, length, depth)
    q3 = Reshape(q, flat) k3 = Reshape(k, flat) v3 = Reshape(v, flat)
    kt = Transpose<perm = [0, 2, 1]>(k3) scores3 = MatMul(q3, kt)
    lead = Slice(ks, nought, two) square = Concat<axis = 0>(lead, length, length)
    stack = Concat<axis = 0>(minus_one, length, length) scores = Reshape(scores3, square)"""


@pytest.mark.parametrize("mask", ["none", "causal"])
def test_batch_and_heads_as_one_axis(mask):
    model = block(mask, scores=STACKED, softmax="l3 = Reshape(logits, stack) p = Softmax(l3)")
    (mixing,) = (node for node in model.graph.node if node.output == ["mixed"])
    mixing.input[1], mixing.output[0] = "v3", "mixed3"
    model.graph.node.insert(
        len(model.graph.node) - 2, onnx.helper.make_node("Reshape", ["mixed3", "ks"], ["mixed"])
    )
    assert rewritten(model)["MultiHeadAttention"] == 1


EINSUMS = {
    "scores": 'raw = Einsum<equation = "bqhd,bkhd->bhqk">(q4, k4) scores = Div(raw, root)',
    "mixing": 'Einsum<equation = "...qk,...kd->...qd">',
}


@pytest.mark.parametrize("mask", ["none", "causal"])
def test_products_that_are_written_as_einsum(mask):
    left = rewritten(block(mask, **EINSUMS))
    assert (left["MultiHeadAttention"], left["Einsum"], left["Softmax"]) == (1, 0, 0)


NOT_ATTENTION = {
    "something else reads its weights": {"outputs": f", float[B,{HEADS},S,S] p"},
    "something else reads its scores": {"outputs": f", float[B,{HEADS},S,S] scores"},
    "not along the last axis": {"softmax": "p = Softmax<axis = 2>(logits)"},
    "reach the Softmax through Tanh": {
        "mask": f"{PADDING} b = Where(padding, zero, mild) c = Tanh(scores) logits = Add(b, c)"
    },
    "filled or floored with 0": {"mask": f"{PADDING} logits = Where(padding, scores, zero)"},
    "reach the product through Where": {
        "softmax": GUARDED.replace("zero", "unit"),
        "mask": "causal, infinite",
    },
    "a bias comes from a matrix product": {
        "mask": "vt = Transpose<perm = [0, 1, 3, 2]>(v) b = MatMul(q, vt) logits = Add(scores, b)"
    },
    "reach the Softmax through Einsum": {
        "scores": 'scores = Einsum<equation = "bhqd,bhke->bhqk">(q, k)'
    },
    "grouped heads read a cache": CACHE,
    "may hide a NaN in a key": {"mask": "filled", **STORED},
    "gives zeros for a NaN in a query": {"softmax": GUARDED, **CROSS},
    "too long to copy": STORED,
}


@pytest.mark.parametrize(("reason", "form"), NOT_ATTENTION.items(), ids=list(NOT_ATTENTION))
def test_what_only_looks_like_attention_stays_and_inspect_says_why(reason, form, tmp_path):
    assert rewritten(block(**form))["Softmax"] == 1
    onnx.save(block(**form), tmp_path / "m.onnx")
    (refusal,) = json.loads(inspect(tmp_path / "m.onnx", "--json"))["plan"]["not_attention"]
    assert refusal["nodes"][0]["op"] == "Softmax" and reason in refusal["reason"]


def inspect(*words):
    return CliRunner().invoke(main, ["inspect", *map(str, words)], catch_exceptions=False).stdout


def test_a_dump_keeps_the_reason_and_attention_needs_none(tmp_path):
    options = {"target": "onnx", "verify": False, "dump_dir": tmp_path}
    graphopt.optimize(block(), **options)
    for words in ([], ["--node", "p"]):
        said = inspect(tmp_path, *words)
        assert "taken as attention, because" in said and "needs opset 23" in said
    graphopt.optimize(block(opset=23), **options)
    assert "taken as attention" not in inspect(tmp_path)


@pytest.mark.parametrize("kept", ["raw", "p", "mixed"])
def test_keep_leaves_the_block_as_it_is(kept):
    assert rewritten(block(), keep=kept)["Softmax"] == 1


def test_layers_share_one_bias():
    model = block("causal")
    again = block("causal")
    model = onnx.compose.merge_models(
        model, onnx.compose.add_prefix(again, "next/"), [("y", "next/x")]
    )
    del model.graph.input[2:]
    for node in model.graph.node:
        node.input[:] = ["mask" if name == "next/mask" else name for name in node.input]
    left = rewritten(model)
    assert (left["MultiHeadAttention"], left["ReduceMax"]) == (2, 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "form",
    [CROSS, CACHE, UNCACHED, {"type": "float16"}],
    ids=["cross", "cache", "grouped", "float16"],
)
def test_with_the_kernels_around_it(form, device, compiled):
    model = block("causal, infinite", softmax=GUARDED, **form)
    given = [feeds(model, *sizes) for sizes in (UNEVEN if "inputs" in form else [(3, 7), (2, 8)])]
    for got, each in zip(run_on(device, compiled(model, fuse="auto"), given), given, strict=True):
        assert_same(got, run(model, each), 2e-2 if "type" in form else 1e-4)
