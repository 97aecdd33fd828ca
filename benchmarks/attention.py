"""Times each of onnxruntime's attention operators beside the exported nodes and graphopt's choice.

python -m benchmarks.attention [--device cuda] [--dtype float16] [--causal]

The mask is an input, or with --causal a constant, which each operator may replace with its own.
"""

import argparse
from dataclasses import astuple, dataclass

import numpy as np
import onnx.parser
from onnx import numpy_helper

import graphopt
from graphopt.io.runtime import RuntimeFailure
from graphopt.timing.stopwatch import Setup, Stopwatch, race

SECONDS = 1.5
FORMS = ("as exported", "MultiHeadAttention", "GroupQueryAttention", "Attention", "graphopt")


@dataclass(frozen=True)
class Case:
    batch: int
    queries: int
    past: int
    heads: int
    key_heads: int
    depth: int


CASES = {
    "12 heads of 32, 1x128": Case(1, 128, 0, 12, 12, 32),
    "12 heads of 64, 4x512": Case(4, 512, 0, 12, 12, 64),
    "9 heads on 3, 1x128": Case(1, 128, 0, 9, 3, 64),
    "9 on 3, 1 after 127": Case(1, 1, 127, 9, 3, 64),
    "9 on 3, 1 after 2047": Case(1, 1, 2047, 9, 3, 64),
    "12 heads, 1 after 511": Case(1, 1, 511, 12, 12, 64),
}


def shaped(result, source, *shape):
    return f"{result}_to = Constant<value_ints = {list(shape)}>() " + (
        f"{result} = Reshape({source}, {result}_to) "
    )


def by_head(name, heads, case):
    """Splits q, k or v into heads, extends its cache and repeats its heads, as exports do."""
    nodes = shaped(f"{name}4", name, case.batch, case.queries, heads, case.depth)
    nodes += f"{name}_new = Transpose<perm = [0, 2, 1, 3]>({name}4) "
    joined = f"Concat<axis = 2>({name}_past, {name}_new)" if case.past and name != "q" else ""
    nodes += f"{name}_all = {joined or f'Identity({name}_new)'} "
    if heads == case.heads:
        return nodes + f"{name}_heads = Identity({name}_all) "
    nodes += shaped(f"{name}5", f"{name}_all", case.batch, heads, 1, -1, case.depth)
    nodes += f"{name}_times = Constant<value_ints = [{case.heads // heads}, 1, 1]>() "
    nodes += f"{name}_wide = Expand({name}5, {name}_times) "
    return nodes + shaped(f"{name}_heads", f"{name}_wide", case.batch, case.heads, -1, case.depth)


def forms(case, causal):
    total = case.past + case.queries
    keys = by_head("k", case.key_heads, case) + by_head("v", case.key_heads, case)
    past = "k_past, v_past" if case.past else '"", ""'
    counts = f"scale = 1.0, kv_num_heads = {case.key_heads}"
    last = ", ".join([str(total - 1)] * case.batch)
    # Without a cache among their operands, these two align a causal mask with the first key.
    is_square = causal and not case.past
    bias, flags = (
        ('""', ("unidirectional = 1,", "is_causal = 1,")) if is_square else ("bias", ("", ""))
    )
    return {
        "as exported": f"""{keys} {by_head("q", case.heads, case)}
            kt = Transpose<perm = [0, 1, 3, 2]>(k_heads) scores = MatMul(q_heads, kt)
            logits = Add(scores, bias) weights = Softmax(logits) mixed = MatMul(weights, v_heads)
            y4 = Transpose<perm = [0, 2, 1, 3]>(mixed) {shaped("y", "y4", 0, 0, -1)}""",
        "MultiHeadAttention": f"""{keys} y = com.microsoft.MultiHeadAttention
            <{flags[0]} scale = 1.0, num_heads = {case.heads}>
            (q, k_heads, v_heads, "", "", {bias})""",
        "GroupQueryAttention": f"""last = Constant<value = int32[{case.batch}] {{{last}}}>()
            total = Constant<value = int32 {{{total}}}>()
            y, k_all, v_all = com.microsoft.GroupQueryAttention<{counts}, num_heads = {case.heads}>
            (q, k, v, {past}, last, total {"" if causal else ', "", "", "", bias'})""",
        "Attention": f"""y {", k_all, v_all" * bool(case.past)} = Attention
            <{flags[1]} {counts}, q_num_heads = {case.heads}>
            (q, k, v, {bias} {f", {past}" * bool(case.past)})""",
    }


def measure(case, options):
    """Microseconds by form. One that the provider does not have is left out."""
    batch, queries, past, heads, key_heads, depth = astuple(case)
    shapes = {"q": [batch, queries, heads * depth], "bias": [batch, 1, queries, past + queries]}
    shapes |= {name: [batch, queries, key_heads * depth] for name in "kv"}
    shapes |= {f"{name}_past": [batch, key_heads, past, depth] for name in "kv" if past}
    random, type = np.random.default_rng(0), {"float32": "float"}.get(options.dtype, options.dtype)
    feeds = {k: random.normal(0, 0.3, shape).astype(options.dtype) for k, shape in shapes.items()}
    # Keys that are inputs may be large enough to outweigh -10,000, so that mask is not causal.
    hidden = np.finfo(options.dtype).min if options.causal else -1e4
    feeds["bias"][:] = np.triu(np.full(shapes["bias"][2:], hidden), past + 1)
    constants = [numpy_helper.from_array(feeds.pop("bias")[:1], "bias")] if options.causal else []
    inputs = ", ".join(f"{type}{shapes[name]} {name}" for name in feeds)
    outputs = f"{type}[?,?,?] y" + f", {type}[?,?,?,?] k_all, {type}[?,?,?,?] v_all" * bool(past)
    header = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>'
    sides = {
        name: (onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{{nodes}}}"), None)
        for name, nodes in forms(case, options.causal).items()
    }
    for model, _ in sides.values():
        model.graph.initializer.extend(constants)
    result = graphopt.optimize(sides["as exported"][0], arch="sm_80" * (options.device == "cpu"))
    sides["graphopt"], rivals = (result.model, result.library), {}
    for name, (model, library) in sides.items():
        try:
            rivals[name] = Stopwatch(
                model.SerializeToString(), library, feeds, Setup(options.device)
            )
        except RuntimeFailure:
            continue
        np.testing.assert_allclose(*(rivals[n].outputs()[0] for n in (name, FORMS[0])), atol=2e-3)
    return dict(zip(rivals, np.min(race(list(rivals.values()), SECONDS), 1) * 1e6, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32")
    parser.add_argument("--causal", action="store_true")
    options = parser.parse_args()
    print(f"{'microseconds':24}", *(f"{form:>20}" for form in FORMS))
    for name, case in CASES.items():
        times = measure(case, options)
        print(f"{name:24}", *(f"{times.get(form, np.nan):20.0f}" for form in FORMS), flush=True)


if __name__ == "__main__":
    main()
