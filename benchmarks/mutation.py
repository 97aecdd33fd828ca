"""Plants faults in models, and counts those that `graphopt verify` sees with made-up inputs.

python -m benchmarks.mutation [FOLDER...] [--faults 20] [--seed 0]

Each folder holds model.onnx and one or more feeds*.npz. A fault counts if the model still runs on
those, and an output moves by more than a thousandth of its norm, and by twice as much as
onnxruntime's own optimisations move it.

Two more kinds are planted in a model of the script's own: a wrong kernel in a branch that made-up
inputs do not take, which `optimize` must fail, and a library that does not load, which
`verify --strict` must not pass.
"""

import argparse
import itertools
import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime

import graphopt
from graphopt.fusion.kernel import Kernel
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import CPU, RuntimeFailure
from graphopt.ir import dtypes
from graphopt.ir.hashing import digest
from graphopt.ir.node import Node, constant
from graphopt.library.build import build_library, library_id
from graphopt.optimization import Optimization, Options
from graphopt.verify.judging.reference import Criteria, Reference
from graphopt.verify.models import verify
from graphopt.verify.pair import verify_files
from graphopt.verify.running.trials import Runnable, trials
from graphopt.verify.running.worker import Allowance

LEAST_CHANGE, NOISE_MARGIN = 1e-3, 2
ALLOWANCE = Allowance(seconds=120, bytes=4 << 30)
SMALL_WEIGHT = 4096  # elements
SWAPS = dict(
    pair.split(">")
    for pair in """Add>Sub And>Or Ceil>Floor Cos>Sin Div>Mul Erf>Tanh Exp>Softplus Gelu>Relu
    GlobalAveragePool>GlobalMaxPool Greater>GreaterOrEqual GreaterOrEqual>Greater LeakyRelu>Elu
    Less>LessOrEqual LessOrEqual>Less Max>Min Min>Max Mul>Add Neg>Identity Pow>Mul
    ReduceMean>ReduceMax ReduceSum>ReduceMean Relu>Abs Sigmoid>HardSigmoid Sin>Cos Softmax>Hardmax
    Sqrt>Identity Sub>Add Tanh>Erf""".split()
)

# Only a long sound is cut into frames, and no usual trial size is a multiple of their length.
BRANCHING = """<ir_version: 8, opset_import: ["": 18]> g (float[B,N] x) => (float[?,?] y)
    <int64 short = {200000}, int64[3] frames = {0, -1, 441}, int64[1] last = {2}> {
    count = Size(x) is_long = Greater(count, short)
    y = If(is_long) <
        then_branch = long () => (float[?,?] energy) {
            framed = Reshape(x, frames) soft = Tanh(framed) power = Mul(soft, framed)
            energy = ReduceSum<keepdims = 0>(power, last) },
        else_branch = brief () => (float[?,?] gated) { gate = Erf(x) gated = Mul(gate, x) }> }"""


def changed(node, op=None, operands=None, **attributes):
    attributes = {**node.attributes, **attributes}
    op, operands = op or node.op, operands or node.operands
    return Node(op, operands, attributes, node.output_count, node.origin, omitted=node.omitted)


def with_constant(node, place, array):
    operands = list(node.operands)
    operands[place] = constant(np.asarray(array, operands[place].dtype.numpy))
    return changed(node, operands=operands)


# Each kind of fault yields (node, description, the values that stand for the node's outputs).


def operators(model, _):
    for node in model.graph.nodes:
        if (other := SWAPS.get(node.kind)) and model.operator(other).kind == other:
            yield node, f"as {other}", changed(node, model.operator(other)).outputs


def constants(model, chance):
    for node in model.graph.nodes:
        factor = chance.choice([0.5, 0.9, 1.1, 2])
        for name, value in node.attributes.items():
            if isinstance(value, float):
                new = value * (1000 if name == "epsilon" else factor)
                yield node, f"{name} = {new:g}", changed(node, **{name: new}).outputs
        for place, value in enumerate(node.inputs):
            if value.tensor is None or not 0 < value.tensor.size <= SMALL_WEIGHT:
                continue
            if value.dtype.is_float:
                with np.errstate(over="ignore"):
                    faulty = with_constant(node, place, value.tensor.array() * factor)
                yield node, f"operand {place} times {factor}", faulty.outputs
            elif value.dtype.is_integer and value.item is not None and abs(value.item) < 127:
                faulty = with_constant(node, place, value.tensor.array() + 1)
                yield node, f"operand {place} plus 1", faulty.outputs


def axes(model, chance):
    for node in model.graph.nodes:
        rank = node.operand(0).type.rank or 0
        if rank < 2 or node.bodies:
            continue
        other = -chance.randint(1, rank)
        if node.kind in ("Softmax", "LayerNormalization") or "axis" in node.attributes:
            yield node, f"axis = {other}", changed(node, axis=other).outputs
        elif "axes" in node.attributes:
            yield node, f"axes = {other}", changed(node, axes=(other,)).outputs
        elif node.kind.startswith("Reduce") and node.operand(1).tensor is not None:
            yield node, f"axes = {other}", with_constant(node, 1, [other]).outputs
        elif node.kind == "Transpose":
            order = tuple(chance.sample(range(rank), rank))
            yield node, f"perm = {order}", changed(node, perm=order).outputs
        elif any(pads := node.attribute("pads", ())) and pads[0]:  # a window off by one
            half = len(pads) // 2
            moved = (pads[0] - 1, *pads[1:half], pads[half] + 1, *pads[half + 1 :])
            yield node, f"pads = {moved}", changed(node, pads=moved).outputs


def masks(model, _):
    """A mask comes from an integer input or a comparison, and from no weight or float input."""
    data, masking = set(), set()
    for node in model.graph.nodes:
        sources = {value.node for value in node.operands if node.kind not in ("Shape", "Size")}
        dtype, is_scalar = node.out.dtype, node.out.item is not None
        is_number = dtype.is_float or dtype in (dtypes.INT8, dtypes.UINT8)
        if sources & data or (node.is_leaf and is_number and not is_scalar):
            data.add(node)
        elif dtype is dtypes.BOOL or sources & masking or node.out in model.graph.inputs:
            masking.add(node)
        if node.kind == "Where" and node.operand(0).node in masking and node.out.dtype.is_float:
            for place in (1, 2):
                yield node, f"always operand {place}", [node.operand(place)]
        elif node.kind in ("Add", "And", "Mul"):
            for mask, kept in itertools.permutations(node.operands):
                if mask.node in masking and (kept.node in data or node.kind == "And"):
                    yield node, f"without {mask.name}", [kept]


KINDS = {"operator": operators, "constant": constants, "axis": axes, "mask": masks}


def change(got, want):
    """The most that any output moves, over its norm."""

    def of_one(a, b):
        if a.shape != b.shape or not np.array_equal(np.isfinite(a), np.isfinite(b)):
            return np.inf
        a, b = (x[np.isfinite(b)].astype(float) for x in (a, b))
        return np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)

    return max(map(of_one, got, want))


class RealInputs:
    def __init__(self, folder, original, bench):
        self.feeds = [dict(np.load(path)) for path in sorted(folder.glob("feeds*.npz"))]
        self.feeds.sort(key=lambda feeds: sum(array.size for array in feeds.values()))
        self.bench, session = bench, bench.session(original)
        self.wanted = [session.run(feeds) for feeds in self.feeds]
        stock = onnxruntime.InferenceSession(original.source, providers=[CPU])
        noise = max(map(change, (stock.run(None, feeds) for feeds in self.feeds), self.wanted))
        self.threshold = max(LEAST_CHANGE, NOISE_MARGIN * noise)

    def effect(self, mutant):
        """The first change that counts, or None."""
        try:
            session = self.bench.session(mutant)
            changes = map(change, (session.run(f, ALLOWANCE) for f in self.feeds), self.wanted)
            return next((each for each in changes if each > self.threshold), None)
        except RuntimeFailure:
            return None


def with_results(graph, node, results):
    return graph.transform(lambda old, _: results if old is node else None)


def mutants(model, sites, real):
    for node, description, results in sites:
        mutant = Runnable(replace(model, graph=with_results(model.graph, node, results)))
        if (effect := real.effect(mutant)) is not None:
            yield f"{node}: {description}", effect, mutant


def verdicts(folder, count, seed):
    """The kinds take turns, for as long as each has a place left."""
    path, chance = folder / "model.onnx", random.Random(f"{seed} {folder.name}")
    model = import_model(Source(path))
    with trials() as bench:
        real = RealInputs(folder, Runnable(model, path), bench)
        reference = Reference(Runnable(model, path), bench, (), Criteria())
        print(f"{folder.name}: a change above {real.threshold:.1e} counts", flush=True)
        streams = {}
        for kind, find in KINDS.items():
            sites = list(find(model, chance))
            streams[kind] = mutants(model, chance.sample(sites, len(sites)), real)
        turns = ((kind, next(streams[kind], None)) for kind in list(KINDS) * count)
        planted = ((kind, *fault) for kind, fault in turns if fault)
        for kind, description, effect, mutant in itertools.islice(planted, count):
            status = reference.verdict(mutant, [CPU]).status
            print(f"  {status:14}{kind:10}{effect:9.1e}  {description}", flush=True)
            yield kind, status


def wrong_kernels(kernel, model):
    """Each has the kernel's name, and one operator swapped."""
    for node, description, results in operators(replace(model, graph=kernel.body), None):
        wrong = Kernel(with_results(kernel.body, node, results), kernel.likely, kernel.device)
        wrong.name, wrong.key = kernel.name, digest(wrong.key, kernel.name)[:16]
        yield f"{node}: {description}", wrong


def branch_verdicts():
    """The model is right, and so is its library but for one kernel."""
    source = Source(onnx.parser.parse_model(BRANCHING))
    run = Optimization(source, import_model(source), Options(target="cpu", fuse="always"))
    run.plan()
    run.compile()
    run.verify()
    if run.verdict.status != "passed":
        raise RuntimeError("the check does not pass with the right kernels")
    for kernel in run.kernels:
        for description, wrong in wrong_kernels(kernel, run.optimised):
            kernels = [wrong if each is kernel else each for each in run.kernels]
            model = replace(run.optimised, library_id=library_id(kernels))
            build = build_library(kernels, model.call_domain, with_cuda=False)
            subject = replace(run.subject, optimised=model, build=build)
            with run.reference() as reference:
                yield description, verify(subject, reference).status


def library_verdicts():
    """The model is right, and the inputs reach every kernel."""
    model = onnx.parser.parse_model(BRANCHING)
    with tempfile.TemporaryDirectory() as name:
        folder, chance = Path(name), np.random.default_rng(0)
        onnx.save(model, original := folder / "model.onnx")
        inputs = [folder / "short.npz", folder / "long.npz"]
        for path, length in zip(inputs, (50, 441_000), strict=True):
            np.savez(path, x=chance.standard_normal((1, length), np.float32))
        files = graphopt.optimize(model, target="cpu", fuse="always").save(folder / "fused.onnx")

        def status():
            return verify_files(original, files["model"], inputs, Criteria(), strict=True)["status"]

        if status() != "passed":
            raise RuntimeError("the check does not pass with the right library")
        code = files["library"].read_bytes()
        faults = {
            "cut off": code[: len(code) // 2],
            "built for another model": code.replace(b"graphopt.", b"graphopt_"),
            "without its entry point": code.replace(b"RegisterCustomOps", b"RegisterCustomOp_"),
        }
        for description, damaged in faults.items():
            files["library"].write_bytes(damaged)
            try:
                yield description, status()
            except graphopt.InputError:
                yield description, "refused"
        files["library"].unlink()
        yield "missing", status()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--faults", type=int, default=20, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    planted, seen = Counter(), Counter()
    for folder in options.folders:
        for kind, status in verdicts(folder, options.faults, options.seed):
            planted.update([folder.name, kind, "all"])
            seen.update([folder.name, kind, "all"] * (status == "failed"))
    for kind, found in (("branch", branch_verdicts()), ("library", library_verdicts())):
        for description, status in found:
            print(f"  {status:14}{kind:21}{description}", flush=True)
            planted[kind] += 1
            seen[kind] += status == "failed" if kind == "branch" else status != "passed"
    for name in [*(folder.name for folder in options.folders), *KINDS, "all", "branch", "library"]:
        if planted[name]:
            print(f"{name:18}{seen[name]:5} of {planted[name]:3} seen")


if __name__ == "__main__":
    main()
