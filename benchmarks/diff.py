"""How the time of `graphopt diff` grows with the graph, and how it compares with loading.

python -m benchmarks.diff                    10,000 nodes against 100,000, deep and wide
python -m benchmarks.diff A.onnx B.onnx      the command, against a script that loads both
"""

import argparse
import contextlib
import gc
import io
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphopt.cli import main as graphopt

SIZES = (10_000, 100_000)
MOST_GROWTH, MOST_OF_LOADING = 12, 2
# Which of the layers get another operator, and whether every weight changes.
CASES = {
    "same": (lambda layer, count: False, False),
    "three edits": (lambda layer, count: layer in (count // 4, count // 2, count - 9), False),
    "edits throughout": (lambda layer, count: layer % 10 == 0, False),
    "retrained, edited": (lambda layer, count: layer in (count // 4, count // 2), True),
}


def generate(path, shape, nodes, is_edited, retrained):
    """Layers of four nodes, one after another, or side by side on one input."""
    body, weights, count = [], [], nodes // 4
    for i in range(count):
        x = f"y{i - 1}" if shape == "deep" and i else "x"
        weights.append(numpy_helper.from_array(np.full(16, i + retrained / 2, np.float32), f"w{i}"))
        body += [
            helper.make_node("Mul", [x, f"w{i}"], [f"a{i}"]),
            helper.make_node("Tanh" if is_edited(i, count) else "Erf", [f"a{i}"], [f"b{i}"]),
            helper.make_node("Neg", [f"b{i}"], [f"c{i}"]),
            helper.make_node("Add", [f"c{i}", x], [f"y{i}"]),
        ]
    ends = [f"y{i}" for i in range(count)]
    body.append(helper.make_node("Sum", ends[-1:] if shape == "deep" else ends, ["y"]))
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [16]) for name in "xy")
    graph = helper.make_graph(body, shape, [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)


def cpu_seconds(old, new):
    """Within this process, since the time to start Python would flatter the ratio."""
    gc.collect()
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        graphopt(["diff", str(old), str(new)], standalone_mode=False)
    return time.process_time() - start


def scaling(folder, repeats):
    print(f"| Graph | Change | {' | '.join(f'{size:,} nodes' for size in SIZES)} | Ratio |")
    print("|---" * 5 + "|")
    ratios = []
    for shape in ("deep", "wide"):
        for size in SIZES:
            generate(folder / f"{size}.onnx", shape, size, *CASES["same"])
        for name, case in CASES.items():
            times = []
            for size in SIZES:
                pair = folder / f"{size}.onnx", folder / "new.onnx"
                generate(pair[1], shape, size, *case)
                # The first run of all pays for the imports.
                runs = repeats + (not ratios and not times)
                times.append(min(cpu_seconds(*pair) for _ in range(runs)))
            ratios.append(times[1] / times[0])
            print(f"| {shape} | {name} | {times[0]:.2f} s | {times[1]:.2f} s | {ratios[-1]:.1f} |")
    return max(ratios) <= MOST_GROWTH


def timed(arguments):
    """The seconds that a Python process takes, by the clock and on the CPU."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode > 1:
        sys.exit(done.returncode)
    return time.perf_counter() - start, sum(after[:2]) - sum(before[:2])


def against_loading(paths, repeats):
    load = ["-c", "import onnx, sys; models = [onnx.load(path) for path in sys.argv[1:]]"]
    commands = {"onnx.load": load, "graphopt diff": ["-m", "graphopt", "diff"]}
    runs = [[timed([*words, *paths]) for words in commands.values()] for _ in range(repeats)]
    best = np.min(runs, axis=0)
    for name, (clock, cpu) in zip(commands, best, strict=True):
        print(f"{name:14} {clock:6.2f} s, {cpu:6.2f} s of CPU")
    ratio = best[1] / best[0]
    print(f"{'ratio':14} {ratio[0]:6.2f},   {ratio[1]:6.2f}")
    return ratio[0] < MOST_OF_LOADING


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if len(given.models) not in (0, 2):
        parser.error("give two models, or none")
    if given.models:
        sys.exit(not against_loading(given.models, given.repeats))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not scaling(Path(scratch), given.repeats))
