"""Builds one transformer block as an exporter would write it, optimises it, and checks the result.

python examples/transformer_block.py block.onnx    only writes the model, for `graphopt optimize`
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import graphopt

WIDTH, HEADS = 128, 4


def linear(x, name):
    return f"{name}_product = MatMul({x}, {name}_w)  {name} = Add({name}_product, {name}_b)\n"


def heads(name, order):
    return f"""{name}_split = Reshape({name}, head_shape)
        {name}_heads = Transpose<perm = {order}>({name}_split)\n"""


def add_and_normalise(x, residual, y):
    return f"""{y}_sum = Add({x}, {residual})  {y}_mean = ReduceMean<axes = [-1]>({y}_sum)
        {y}_centred = Sub({y}_sum, {y}_mean)  {y}_square = Pow({y}_centred, two)
        {y}_variance = ReduceMean<axes = [-1]>({y}_square)  {y}_safe = Add({y}_variance, epsilon)
        {y}_deviation = Sqrt({y}_safe)  {y}_normal = Div({y}_centred, {y}_deviation)
        {y}_scaled = Mul({y}_normal, {y}_gain)  {y} = Add({y}_scaled, {y}_b)\n"""


def build():
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 14]>
    block (float[batch, length, {WIDTH}] x, float[batch, 1, 1, length] mask)
        => (float[batch, length, {WIDTH}] y)
    <float one = {{1}}, float two = {{2}}, float half = {{0.5}}, float root2 = {{1.4142135}},
     float epsilon = {{1e-5}}, float scale = {{{(WIDTH // HEADS) ** 0.5}}},
     int64[2] leading = {{0, 1}}, int64[2] by_head = {{{HEADS}, {WIDTH // HEADS}}}> {{
        shape = Shape(x)  rows = Gather(shape, leading)
        head_shape = Concat<axis = 0>(rows, by_head)
        {linear("x", "q")}{heads("q", [0, 2, 1, 3])}
        {linear("x", "k")}{heads("k", [0, 2, 3, 1])}
        {linear("x", "v")}{heads("v", [0, 2, 1, 3])}
        scores = MatMul(q_heads, k_heads)  scaled = Div(scores, scale)  masked = Add(scaled, mask)
        weights = Softmax(masked)  mixed = MatMul(weights, v_heads)
        joined = Transpose<perm = [0, 2, 1, 3]>(mixed)  context = Reshape(joined, shape)
        {linear("context", "out")}{add_and_normalise("out", "x", "h")}
        {linear("h", "up")}
        z = Div(up, root2)  e = Erf(z)  gate = Add(e, one)  gated = Mul(up, gate)
        gelu = Mul(gated, half)
        {linear("gelu", "down")}{add_and_normalise("down", "h", "y")}
    }}""")
    sizes = dict.fromkeys(["q", "k", "v", "out"], (WIDTH, WIDTH))
    sizes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    shapes = {f"{name}_w": size for name, size in sizes.items()}
    shapes |= {f"{name}_b": size[1:] for name, size in sizes.items()}
    shapes |= dict.fromkeys(["h_gain", "h_b", "y_gain", "y_b"], (WIDTH,))
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = random.normal(name.endswith("gain"), 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def feeds(batch, length):
    x = np.random.default_rng(1).standard_normal((batch, length, WIDTH), np.float32)
    mask = np.zeros((batch, 1, 1, length), np.float32)
    mask[..., -2:] = -1e4
    return {"x": x, "mask": mask}


def main(folder):
    onnx.save(build(), folder / "block.onnx")
    result = graphopt.optimize(folder / "block.onnx")
    result.save(folder / "block.opt.onnx")
    print("nodes:", result.stats["nodes"])
    for kernel in result.stats["kernels"]:
        print(f"{kernel['uses']} x", *kernel["operators"])

    cpu = ["CPUExecutionProvider"]
    original = onnxruntime.InferenceSession(folder / "block.onnx", providers=cpu)
    optimised = graphopt.load(folder / "block.opt.onnx", providers=cpu)
    for inputs in (feeds(1, 16), feeds(3, 37)):
        np.testing.assert_allclose(
            optimised.run(None, inputs), original.run(None, inputs), atol=1e-4
        )
    print("The optimised block matches the original.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        onnx.save(build(), sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
