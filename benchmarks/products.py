"""Times products by a constant matrix beside onnxruntime's, over rows and shapes.

python -m benchmarks.products [--rows 1 128] [--shapes 768x3072] [--weights bfloat16] [--cold]

With --cold, a run has so many layers that its weights come from memory, as a large model's do.
"""

import argparse
import statistics

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import graphopt
from graphopt.ir import dtypes
from graphopt.timing.stopwatch import Setup, Stopwatch, race

ROWS = (1, 2, 3, 7, 12, 37, 128, 500, 4096)
SHAPES = ("64x64", "127x131", "384x384", "576x960", "769x3067", "3072x768", "1024x1024", "4099x509")
WARM_TERMS, COLD_BYTES, MOST_LAYERS = 1 << 22, 256 << 20, 256
TYPES = {each.name: each for each in (dtypes.FLOAT32, dtypes.BFLOAT16, dtypes.FLOAT16)}


def model_of(depth, width, layers, stored):
    random = np.random.default_rng(0)
    weights = (random.standard_normal((depth, width), np.float32) for _ in range(layers))
    tensors = [
        numpy_helper.from_array(weight.astype(stored.numpy).astype(np.float32), f"w{layer}")
        for layer, weight in enumerate(weights)
    ]
    nodes = [helper.make_node("MatMul", ["x", f"w{i}"], [f"y{i}"]) for i in range(layers)]
    given = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", depth])
    results = [
        helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, ["rows", width])
        for i in range(layers)
    ]
    graph = helper.make_graph(nodes, "products", [given], results, tensors)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def measure(depth, width, options):
    """For each count of rows: the rate in 10^9 multiply-adds a second, and the speed-up."""
    wanted = COLD_BYTES // 4 if options.cold else min(WARM_TERMS // 16, 16 * depth * width)
    layers = min(max(wanted // (depth * width), 1), MOST_LAYERS)
    model = model_of(depth, width, layers, TYPES[options.weights])
    result = graphopt.optimize(model, target="cpu", skip="merge-products", verify=False)
    sides = ((model, None), (result.model, result.library))
    setup, feeds = Setup(threads=options.threads), {"x": np.zeros((1, depth), np.float32)}
    watches = [
        Stopwatch(each.SerializeToString(), library, feeds, setup) for each, library in sides
    ]
    for rows in options.rows:
        x = np.random.default_rng(rows).standard_normal((rows, depth), np.float32)
        for watch in watches:
            watch.warm_up({"x": x})
        stock, ours = map(min, race(watches, options.seconds))
        np.testing.assert_allclose(*(w.outputs()[-1] for w in watches), atol=depth**0.5 * 1e-4)
        yield rows * depth * width * layers / ours / 1e9, stock / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="each as DEPTHxWIDTH")
    parser.add_argument("--weights", choices=TYPES, default="float32", help="what they fit in")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0.3)
    options = parser.parse_args()
    print(f"{'rows':10}", *(f"{rows:>11}" for rows in options.rows))
    gains = []
    for shape in options.shapes:
        cells = list(measure(*map(int, shape.split("x")), options))
        print(f"{shape:10}", *(f"{rate:5.0f} {gain:4.2f}x" for rate, gain in cells), flush=True)
        gains += [gain for _, gain in cells]
    print("Each cell is 10^9 multiply-adds a second, and the speed-up over onnxruntime.")
    print(f"Geometric mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x")


if __name__ == "__main__":
    main()
