"""The shapes after onnxruntime's own operators, against what it really produces."""

import numpy as np
import pytest

import graphopt
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.ir import scalar as sc
from graphopt.ir.infer.registry import TYPE_RULES
from tests.helpers import assert_same, draw, operators, parse, run

X, GAIN = "float[B,S,32] x", "float[32] g"
PACKED = "uint8[24,1,16] w, float[24,1] scales"
CACHED = ', "", "", lengths, total'
LENGTHS = """s = Shape(x) n = Gather(s, one) total = Cast<to = 6>(n) last = Sub(total, unit)
    b = Gather(s, first) lengths = Expand(last, b)"""
# The inputs, and nodes whose last is the operator. Each of its outputs y... is checked.
CASES = [
    (X, "y = com.microsoft.Gelu(x)"),
    (X, "y = com.microsoft.QuickGelu(x)"),
    (f"{X}, {GAIN}", "y = com.microsoft.FastGelu(x, g)"),
    (f"{X}, {GAIN}", "y = com.microsoft.BiasGelu(x, g)"),
    (f"{X}, {GAIN}", "y = SimplifiedLayerNormalization(x, g)"),
    (f"{X}, {GAIN}, float[1,S,32] k", "y = com.microsoft.SkipLayerNormalization(x, k, g)"),
    (f"{X}, {GAIN}", 'y, "", "", y2 = com.microsoft.SkipLayerNormalization(x, x, g, g)'),
    (f"{X}, {GAIN}", 'y, "", "", y2 = com.microsoft.SkipSimplifiedLayerNormalization(x, x, g)'),
    (f"{X}, float[9,4] c", "y = com.microsoft.RotaryEmbedding(x, first, c, c)"),
    (
        f"int32[B,S] ids, float[19,32] t, {GAIN}",
        'i = Abs(ids) y, m, y2 = com.microsoft.EmbedLayerNormalization(i, "", t, t, "", g, g)',
    ),
    (
        "uint8[19,16] t, int64[B,S] i, float16[19,1] scales",
        "y = com.microsoft.GatherBlockQuantized<block_size = 32>(t, i, scales)",
    ),
    (
        "uint8[19,32] t, int64[B,S] i, float[19,1] scales",
        "y = com.microsoft.GatherBlockQuantized<bits = 8, block_size = 32>(t, i, scales)",
    ),
    (
        "float[16,19] f, int64[B,S] i, float[1,19] scales",
        """t = Cast<to = 22>(f) y = com.microsoft.GatherBlockQuantized
            <gather_axis = -1, quantize_axis = 0, block_size = 16>(t, i, scales)""",
    ),
    (
        f"{X}, {PACKED}",
        "y = com.microsoft.MatMulNBits<K = 32, N = 24, bits = 4, block_size = 32>(x, w, scales)",
    ),
    (f"{X}, float[7,32] w", "y = com.microsoft.FusedMatMul<transB = 1>(x, w)"),
    (f"{X}, float[4,1,S,7] w", "y = com.microsoft.FusedMatMul<transA = 1>(x, w)"),
    (f"{X}, float[32,48] w, float[48] b", "y = com.microsoft.Attention<num_heads = 2>(x, w, b)"),
    (
        f"{X}, float[32,56] w, float[56] b",
        "y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [16, 16, 24]>(x, w, b)",
    ),
    (
        f"{X}, float[B,7,32] k, float[B,7,48] v",
        "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, k, v)",
    ),
    (f"{X}, float[B,2,7,16] k", "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, k, k)"),
    (
        f"{X}, float[B,S,16] k",
        f"""{LENGTHS} y, pk, pv = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1>(x, k, k{CACHED})""",
    ),
    (
        X,
        f"""{LENGTHS} y, pk, pv = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1>(x, "", ""{CACHED})""",
    ),
]


def model_of(inputs, body, outputs="y"):
    constants = "<int64 one = {1}, int64[1] first = {0}, int32 unit = {1}>"
    text = f"({inputs}) => ({outputs}) {constants} {{ {body} }}"
    return parse(text, 21, domains=', "com.microsoft": 1')


@pytest.mark.parametrize(("inputs", "body"), CASES)
def test_inferred_types_are_the_real_ones(inputs, body):
    model = model_of(inputs, body, "y, y2" if "y2" in body else "y")
    graph = import_model(Source(model)).graph
    for sizes in ({"B": 1, "S": 1}, {"B": 3, "S": 5}):
        feeds = draw(model, **sizes)
        known = {
            dim: size
            for value in graph.inputs
            for dim, size in zip(value.shape, feeds[value.name].shape, strict=True)
        }
        for value, real in zip(graph.outputs, run(model, feeds), strict=True):
            assert tuple(sc.evaluate(dim, known) for dim in value.shape) == real.shape
            assert value.dtype.numpy == real.dtype


def test_every_rule_has_a_case():
    covered = {model_of(*case).graph.node[-1].op_type for case in CASES}
    assert covered == {kind.partition("::")[2] for kind in TYPE_RULES if "::" in kind}


@pytest.mark.parametrize(
    "node",
    [
        'MatMulNBits<N = "24">(x, x)',
        "MatMulNBits(x, x)",
        "GatherBlockQuantized<gather_axis = 0.5>(x, x)",
        "Attention<qkv_hidden_sizes = [1]>(x, x)",
        "Attention(x, x)",
        "GroupQueryAttention<num_heads = 0>(x)",
        "SkipLayerNormalization()",
    ],
)
def test_a_malformed_node_has_no_known_shape(node):
    (y,) = import_model(Source(model_of(X, f"y = com.microsoft.{node}"))).graph.outputs
    assert y.shape is None


def test_a_model_with_four_bit_weights_is_fused_on_both_sides_of_them():
    model = model_of(
        f"{X}, {PACKED}",
        """t = Tanh(x) a = Mul(t, x) m = com.microsoft.MatMulNBits
            <K = 32, N = 24, bits = 4, block_size = 32>(a, w, scales)
        shape = Shape(m) r = Reshape(m, shape) e = Abs(r) y = Sqrt(e)""",
        "float[B,S,24] y",
    )
    result = graphopt.optimize(model, target="cpu")
    assert len(result.model.functions) == 2
    assert not operators(result.model).keys() & {"Shape", "Reshape", "Sqrt"}
    feeds = draw(model)
    got, want = run(result.model, feeds, result.library), run(model, feeds)
    assert_same([np.square(y) for y in got], [np.square(y) for y in want], 1e-3)
