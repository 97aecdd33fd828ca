"""Nodes, time and peak memory of `--target onnx`, beside onnxsim and onnxslim where installed.

python -m benchmarks.simplify [MODEL.onnx ...]     a list-building loop is always included
python -m benchmarks.simplify --huge 6             a generated model with 6 GB of external weights
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
from onnx import helper

from examples import list_and_concat
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.results.figures import node_count

TOOLS = {
    "graphopt": "graphopt optimize {input} -o {output} --target onnx --no-verify",
    "onnxsim": "onnxsim {input} {output}",
    "onnxslim": "onnxslim {input} {output}",
}
SIDE = 4096
# A child's peak memory starts at its parent's, so a small process stands in between.
METER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def generate(path, gigabytes):
    """Layers of Transpose, MatMul and Mul, so that every weight is rewritten, not just copied."""
    nodes, weights, size = [], [], 4 * SIDE * SIDE
    layers = -(-int(gigabytes * 1e9) // size)
    with path.with_name("weights.bin").open("wb") as file:
        for i in range(layers):
            weight = onnx.TensorProto(name=f"w{i}", data_type=1, dims=[SIDE, SIDE], data_location=1)
            for key, value in (("location", "weights.bin"), ("offset", i * size), ("length", size)):
                weight.external_data.add(key=key, value=str(value))
            for _ in range(SIDE):
                file.write(bytes([i % 256, i // 256, 0, 60]) * SIDE)
            weights.append(weight)
            nodes += [
                helper.make_node("Transpose", [f"w{i}"], [f"t{i}"]),
                helper.make_node("MatMul", [f"x{i}", f"t{i}"], [f"p{i}"]),
                helper.make_node("Mul", [f"p{i}", "scale"], [f"s{i}"]),
                helper.make_node("Tanh", [f"s{i}"], [f"x{i + 1}"]),
            ]
    weights.append(helper.make_tensor("scale", 1, [], [0.25]))
    ends = ([helper.make_tensor_value_info(f"x{i}", 1, ["rows", SIDE])] for i in (0, layers))
    graph = helper.make_graph(nodes, "huge", *ends, weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    path.write_bytes(model.SerializeToString())


def describe(path):
    source = Source(path)
    return node_count(import_model(source).graph), source.size


def run(command, model):
    """Nodes, bytes, seconds and peak bytes of memory; None if the tool fails."""
    with tempfile.TemporaryDirectory() as folder:
        output, start = Path(folder, "out.onnx"), time.perf_counter()
        words = [word.format(input=model, output=output) for word in command.split()]
        done = subprocess.run([sys.executable, "-S", "-c", METER, *words], capture_output=True)
        seconds = time.perf_counter() - start
        return None if done.returncode else (*describe(output), seconds, int(done.stdout) * 1024)


def compare(models, tools):
    shares = []
    for model in models:
        nodes, size = describe(model)
        print(f"{model.parent.name}/{model.name}: {nodes} nodes, {size / 1e6:.1f} MB")
        results = {tool: run(TOOLS[tool], model) for tool in tools}
        for tool, result in results.items():
            row = "failed"
            if result:
                row = f"{result[0]:6} nodes {result[1] / size:7.3f}x the size"
                row += f" {result[2]:7.1f} s {result[3] / 1e6:7.0f} MB of memory"
            print(f"  {tool:10}{row}", flush=True)
        if (ours := results.pop("graphopt")) is None:
            sys.exit(1)
        if peers := list(filter(None, results.values())):
            shares.append([ours[k] / min(peer[k] for peer in peers) for k in (0, 2)])
    if shares:
        nodes, seconds = map(statistics.geometric_mean, zip(*shares, strict=True))
        print(f"over the better peer's, geometric mean: nodes {nodes:.2f}, time {seconds:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--huge", type=float, metavar="GB")
    options = parser.parse_args()
    tools = [tool for tool in TOOLS if shutil.which(tool)]
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder, "generated", "huge.onnx" if options.huge else "list-in-a-loop.onnx")
        made.parent.mkdir()
        if options.huge:
            generate(made, options.huge)
            compare([made], ["graphopt"])
        else:
            onnx.save(list_and_concat.build(steps=16), made)
            compare([made], tools)
            compare(options.models, tools)


if __name__ == "__main__":
    main()
