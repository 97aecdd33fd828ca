"""How the time of `optimize` and of `diff` grows with the number of nodes.

python -m benchmarks.scale optimize [SHAPE ...]
python -m benchmarks.scale diff [SHAPE ...]

Each graph is tried at one size and at ten times that size, in turns. A time is the least CPU time
of a fresh process, without the imports, and with the kernels already in the cache. Exits 1 if a
ratio is above 12.
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import graphopt.diff.render
import graphopt.driver.api
import graphopt.explain.terminal
from graphopt.cli import main as command

FACTOR, ALLOWED_RATIO = 10, 12
WIDTH = 8


class Builder:
    def __init__(self, seed):
        self.nodes, self.weights, self.inputs = [], [], []
        self.random = np.random.default_rng(seed)

    def input(self):
        name = f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, 1, ["rows", WIDTH]))
        return name

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(self.random.standard_normal(shape, np.float32))

    def __call__(self, op, *operands, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, operands, [name], name, **attributes))
        return name

    def model(self, outputs):
        ends = [helper.make_tensor_value_info(name, 1, [None, None]) for name in outputs]
        graph = helper.make_graph(self.nodes, "scale", self.inputs, ends, self.weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def layer(add, x):
    """A residual layer as an exporter writes it, with shape arithmetic and a no-op to remove."""
    rows = add("Gather", add("Shape", x), add.constant([0]))
    h = add("Add", add("MatMul", x, add.weight(WIDTH, WIDTH)), add.weight(WIDTH))
    h = add("Reshape", h, add("Concat", rows, add.constant([WIDTH]), axis=0))
    return add("Add", x, add("Erf", add("Mul", h, add.constant(np.float32(1)))))


def deep(add, nodes):
    x = add.input()
    while len(add.nodes) < nodes:
        x = layer(add, x)
    return [x]


def chain(add, nodes):
    """Nothing but operators that can be fused."""
    x = add.input()
    while len(add.nodes) < nodes:
        x = add("Tanh", add("Add", x, add.weight(WIDTH)))
    return [x]


def wide(add, nodes):
    """Branches that share one input, and meet in one Concat."""
    x, branches = add.input(), []
    while len(add.nodes) < nodes:
        branches.append(layer(add, x))
    return [add("Concat", *branches, axis=1)]


def apart(add, nodes):
    """Branches that each have an input and an output."""
    outputs = []
    while len(add.nodes) < nodes:
        outputs.append(layer(add, add.input()))
    return outputs


def skips(add, nodes):
    """A U: each layer on the way up also reads one from the way down."""
    down = [add.input()]
    while len(add.nodes) < nodes / 2:
        down.append(layer(add, down[-1]))
    x = down.pop()
    while down:
        x = layer(add, add("Sub", x, down.pop()))
    return [x]


SHAPES = {shape.__name__: shape for shape in (deep, chain, wide, apart, skips)}


# How many of a graph's activations get another operator, and whether every weight changes.
CHANGES = {
    "same": (lambda count: 0, False),
    "three edits": (lambda count: 3, False),
    "edits throughout": (lambda count: count // 10, False),
    "retrained, edited": (lambda count: 3, True),
}


def write(path, shape, nodes, change="same"):
    edits, is_retrained = CHANGES[change]
    add = Builder(seed=int(is_retrained))
    outputs = SHAPES[shape](add, nodes)
    activations = [node for node in add.nodes if node.op_type in ("Erf", "Tanh")]
    for index in np.linspace(0, len(activations) - 1, edits(len(activations)), dtype=int):
        activations[index].op_type = "Sigmoid"
    onnx.save(add.model(outputs), path)
    return str(path)


def measure(words):
    """CPU seconds, and peak bytes of memory."""
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        command(words, standalone_mode=False)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def in_fresh_process(words):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(measure, words).result()


def command_lines(options, shape, nodes, folder):
    """By the name of each case."""
    model = write(folder / f"{nodes}.onnx", shape, nodes)
    if options.command == "optimize":
        return {"": ["optimize", model, "--target", options.target, "--no-verify"]}
    return {
        name: ["diff", model, write(folder / f"{nodes} {name}.onnx", shape, nodes, name)]
        for name in CHANGES
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["optimize", "diff"])
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--repeats", type=int, default=2)
    options, ratios = parser.parse_args(), []
    sizes = options.nodes, options.nodes * FACTOR
    print(f"graphopt {graphopt.__version__:17}{sizes[0]:>10,}{sizes[1]:>10,}     ratio    memory")
    for shape in options.shapes or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            few, many = (command_lines(options, shape, size, Path(folder)) for size in sizes)
            in_fresh_process(next(iter(few.values())))  # fills the cache
            for case in few:
                turns = [few[case], many[case]] * options.repeats
                runs = list(map(in_fresh_process, turns))
                (small, _), (large, memory) = min(runs[::2]), min(runs[1::2])
                ratios.append(large / small)
                times = f"{small:8.1f} s{large:8.1f} s{ratios[-1]:9.1f}x"
                print(f"{shape:8}{case:18}{times}{memory / 1e6:7.0f} MB", flush=True)
    sys.exit(max(ratios) > ALLOWED_RATIO)


if __name__ == "__main__":
    main()
