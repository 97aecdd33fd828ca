"""A list that a TorchScript export builds in a loop becomes one variadic Concat.

outputs = []
for i in range(x.size(0)):
    outputs.append(torch.tanh(x[i]) * i)
return torch.stack(outputs, 1)
"""

import numpy as np
import onnx.parser
import onnx.printer
import onnxruntime

import graphopt


def build(steps=4):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
    steps (float[{steps}, batch, 8] x) => (float[batch, {steps}, 8] y) {{
        zero = Constant<value = int64 {{0}}>()
        forever = Constant<value = bool {{1}}>()
        empty = SequenceEmpty<dtype = 1>()
        shape = Shape(x)
        count = Gather(shape, zero)
        outputs = Loop(count, forever, empty) <
            body = step (int64 i, bool going, seq(float[?, 8]) before)
                => (bool still_going, seq(float[?, 8]) after) {{
                row = Gather(x, i)
                squashed = Tanh(row)
                weight = Cast<to = 1>(i)
                item = Mul(squashed, weight)
                after = SequenceInsert(before, item)
                still_going = Identity(going)
            }}>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(outputs)
    }}""")


def main():
    model = graphopt.optimize(build(), target="onnx").model
    print(onnx.printer.to_text(model.graph))
    operators = [node.op_type for node in model.graph.node]
    assert operators[-1] == "Concat"
    assert not any("Sequence" in name or name == "Loop" for name in operators)

    x = np.random.default_rng(0).standard_normal((4, 3, 8), np.float32)
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(y, np.stack([np.tanh(x[i]) * i for i in range(4)], 1), atol=1e-5)
    print("No list and no loop is left, and the result is the same.")


if __name__ == "__main__":
    main()
