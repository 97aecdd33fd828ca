"""Two convolutional networks with random weights, whose BatchNorms are folded into their biases.

They have the layers of ResNet-50 and of MobileNetV2, and need no download.
"""

import numpy as np
from onnx import helper

from benchmarks.building import Builder

# For each stage: its channels, its blocks, and the stride of its first block.
_RESNET = ((256, 3, 1), (512, 4, 2), (1024, 6, 2), (2048, 3, 2))
_MOBILENET = ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))


class _Network(Builder):
    def convolved(self, x, inputs, outputs, taps=1, stride=1, groups=1, gain=2):
        depth = inputs // groups
        weight = self.weight(outputs, depth, taps, taps, deviation=(gain / depth) ** 0.5 / taps)
        form = {"strides": [stride] * 2, "pads": [taps // 2] * 4, "group": groups}
        return self.op("Conv", x, weight, self.weight(outputs), **form)

    def classifier(self, x, channels, size):
        pooled = self.op("Flatten", self.op("GlobalAveragePool", x))
        pixels = helper.make_tensor_value_info("pixels", self.code, ["batch", 3, size, size])
        return self.model([pixels], {"features": (pooled, ["batch", channels])})


def resnet(dtype, stages=None, size=224):
    g, channels = _Network(dtype), 64
    x = g.op("Relu", g.convolved("pixels", 3, channels, 7, 2))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks, first_stride in _RESNET[:stages]:
        for stride in [first_stride] + [1] * (blocks - 1):
            y = g.op("Relu", g.convolved(x, channels, width // 4))
            y = g.op("Relu", g.convolved(y, width // 4, width // 4, 3, stride))
            if channels != width:
                x = g.convolved(x, channels, width, stride=stride, gain=1)
            x = g.op("Relu", g.op("Add", g.convolved(y, width // 4, width, gain=0.2), x))
            channels = width
    return g.classifier(x, channels, size)


def mobilenet(dtype, stages=None, size=224):
    g, channels = _Network(dtype), 16

    def clipped(x):
        return g.op("Clip", x, 0.0, 6.0)

    x = clipped(g.convolved("pixels", 3, 32, 3, 2))
    x = g.convolved(clipped(g.convolved(x, 32, 32, 3, groups=32)), 32, channels, gain=1)
    for width, blocks, first_stride in _MOBILENET[:stages]:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = 6 * channels
            y = clipped(g.convolved(x, channels, wide))
            y = clipped(g.convolved(y, wide, wide, 3, stride, groups=wide))
            y = g.convolved(y, wide, width, gain=0.5)
            x, channels = g.op("Add", x, y) if channels == width else y, width
    return g.classifier(clipped(g.convolved(x, channels, 4 * channels)), 4 * channels, size)


NETWORKS = {"mobilenet": mobilenet, "resnet": resnet}


def images(batch, dtype, size=224):
    return {
        "pixels": np.random.default_rng(0).standard_normal((batch, 3, size, size)).astype(dtype)
    }
