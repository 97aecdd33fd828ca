"""Why the partitioner leaves a node to onnxruntime, or two groups apart."""

from __future__ import annotations

from enum import Enum

MAX_FUSED_NODES = 48
MAX_NESTS = 4
MAX_NODE_TENSORS = 64  # planning a node takes time quadratic in these
MAX_RANK = 12


class Reason(Enum):
    # Of a node, on any device.
    KEPT = "--keep names it"
    NO_RULE = "kernels do not hold this operator"
    TAKEN = "it is in another kernel"
    CONSTANT = "it does not depend on any input"
    SHAPE_ARITHMETIC = "it is shape arithmetic"
    TOO_MANY_TENSORS = f"it has more than {MAX_NODE_TENSORS} operands and results"
    UNKNOWN_RANK = f"a rank is unknown, or above {MAX_RANK}"
    EXOTIC_TYPE = "kernels do not compute with the type of one of its tensors"
    ROUNDING = "(a + b) - a measures the provider's rounding, and a kernel would round less"

    # Of a group.
    CYCLE = "one reaches the other through a node outside, so they would form a cycle"
    TOO_MANY_NODES = f"a fusion holds at most {MAX_FUSED_NODES} nodes"
    TOO_MANY_NESTS = f"a fusion makes at most {MAX_NESTS} passes over memory"
    NOTHING_SAVED = "it would save neither a launch nor a tensor"
    DEARER_TOGETHER = "it would move or recompute more than it saves"
    NO_GAIN = "by the cost model, one kernel would not beat onnxruntime"
    MEASURED_SLOWER = "--tune found the kernel slower than its nodes"

    # What onnxruntime would do with it.
    CONV_EPILOGUE = "onnxruntime fuses it into the Conv before it"
    BLOCKED_LAYOUT = "onnxruntime keeps it in the blocked layout of the Convs around it"
    QUANTISED_EPILOGUE = "onnxruntime fuses it into the integer product before it"
    QUANTISED = "onnxruntime fuses it into a quantised operator"
    FOLDED_OPERAND = "onnxruntime folds the scale or the transpose before it into the product"

    # On a GPU.
    GPU_LIBRARY = "on a GPU, it stays with cuBLAS, cuDNN or onnxruntime's own kernel"
    ON_HOST = "on a GPU, onnxruntime computes it on the host, where it is needed"
    NEEDS_COPY = "a kernel would need an operand copied between the host and a GPU"
    LANDS_ON_HOST = "on a GPU, onnxruntime would run the kernel on the host"

    # On a CPU.
    BY_LANE = "a CPU kernel would do it lane by lane, slower than onnxruntime"
    WASTED_DRAWS = "a CPU kernel would draw its random numbers out of order, or many times"
    UNTILED_ATTENTION = "its attention does not fit the CPU's tiles"
    FEW_CHANNELS = "it has too few channels for a kernel to beat onnxruntime"
    LOSING_REGION = (
        "its region is too narrow or too short to pay for its padding and its change of layout"
    )
    NOT_A_WEIGHT = "onnxruntime is as quick if the second operand is not a constant matrix"
    NOT_A_MATRIX = "its first operand is no matrix"
    SMALL_WEIGHT = "it is too small for a kernel to beat onnxruntime"
    HUGE_WEIGHT = "onnxruntime could not unpack a weight this large ahead of time"
    GROWING_WEIGHT = "its weight would grow by being packed"
    SHARED_WEIGHT = "its weight is needed in another layout too"

    def __str__(self) -> str:
        return self.value


# Those that are judgements of speed, which `--fuse always` overrules.
OVERRULED = frozenset(
    {
        Reason.BLOCKED_LAYOUT,
        Reason.BY_LANE,
        Reason.CONV_EPILOGUE,
        Reason.DEARER_TOGETHER,
        Reason.FEW_CHANNELS,
        Reason.FOLDED_OPERAND,
        Reason.GROWING_WEIGHT,
        Reason.LOSING_REGION,
        Reason.NO_GAIN,
        Reason.NOT_A_WEIGHT,
        Reason.NOTHING_SAVED,
        Reason.QUANTISED,
        Reason.QUANTISED_EPILOGUE,
        Reason.SMALL_WEIGHT,
    }
)
FOR_THE_CPU = frozenset({Reason.BLOCKED_LAYOUT, Reason.BY_LANE, Reason.CONV_EPILOGUE})
