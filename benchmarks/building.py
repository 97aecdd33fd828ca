"""Writing a model with random weights, one operator at a time."""

import numpy as np
from onnx import helper, numpy_helper


class Builder:
    def __init__(self, dtype):
        self.dtype, self.code = dtype, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)

    def op(self, kind, *operands, **attributes):
        """An operand is a value's name, an array, a list of integers, or a number."""
        names = [each if isinstance(each, str) else self.constant(each) for each in operands]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        array = np.asarray(value, self.dtype if type(value) is float else None)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape, mean=0, deviation=0.1):
        return (self.random.standard_normal(shape, np.float32) * deviation + mean).astype(
            self.dtype
        )

    def model(self, inputs, outputs):
        """`outputs` has a value and a shape for each name."""
        infos = []
        for name, (value, shape) in outputs.items():
            self.nodes.append(helper.make_node("Identity", [value], [name]))
            infos.append(helper.make_tensor_value_info(name, self.code, shape))
        graph = helper.make_graph(self.nodes, "model", inputs, infos, self.weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
