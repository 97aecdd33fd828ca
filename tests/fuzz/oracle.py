"""Whether a result is right, with no fixed tolerance.

A result that has the original's bits is right. Otherwise the original is run again, node by node:
in wider types, and with every rounding shaken by a few units in the last place. An element may be
off by a small multiple of what that moves it, so one that nothing rounds must be exact.
"""

from contextlib import suppress
from functools import cached_property, partial

import numpy as np
from onnx import helper

from graphopt.io.runtime import RuntimeFailure, Session
from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from tests.fuzz.steps import interpret, reads, step

_SHAKEN_RUNS, _MARGIN, _SHAKE_ULPS = 24, 3, 4
_EPSILON = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}
_FLUSHED = 2**-125  # a float32 Softmax may give 0 below this, as docs/optimisations.md says

_EXACT = {*ops.VIEWS, *ops.COMPARISONS} | set(
    """Abs Cast CastLike Ceil Concat ConcatFromSequence Constant ConstantOfShape DepthToSpace
    Dropout Expand Floor Gather GatherElements Neg Pad Round SequenceAt Slice SpaceToDepth Split
    Tile Transpose Trilu""".split()
)
# The standard leaves the sign of a zero result open, or onnxruntime loses it.
_SELECTING = set("Clip GlobalMaxPool Max MaxPool Min ReduceMax ReduceMin Relu Sign Where".split())
_CORRECTLY_ROUNDED = {"Add", "Div", "Mul", "Reciprocal", "Sqrt", "Sub"}
# onnxruntime's error in these does not shrink with the result, as in 1 + erf(x).
_ABSOLUTE_ERROR = set(
    """Acos Celu Cos Elu Erf Gelu HardSigmoid HardSwish Log LogSoftmax Mish ReduceLogSumExp Selu
    Sigmoid Sin Softplus Swish Tanh""".split()
)
_CENTRING = {f"{name}Normalization" for name in "Batch Group Instance Layer MeanVariance".split()}
# With the sign of what wins.
_DROPS_NAN = {"GlobalMaxPool": 1, "MaxPool": 1, "ReduceMax": 1, "ReduceMin": -1}
_THROUGH_DOUBLES = {*ops.REDUCTIONS, "MatMul", "Mod", "Pow", "Shrink"} - set(_DROPS_NAN)


def is_float(array):
    return array.dtype.name in _EPSILON


def _fits(numbers, dtype):
    low, high = dtypes.from_numpy(dtype).limits
    return bool(((numbers > max(low, -(2**52)) - 1) & (numbers < min(high, 2**52) + 1)).all())


def is_undefined(node, operands, dtype=None):
    """Whether the standard gives no result, or onnxruntime's is known to depart from it.

    `dtype` is that of the result. Without it, only what would crash onnxruntime is looked for.
    """
    kind = node.op_type
    if kind in ("Div", "Mod") and not is_float(operands[0]):
        low = dtypes.from_numpy(operands[0].dtype).limits[0]
        return not operands[1].all() or (low < 0 and low in operands[0] and -1 in operands[1])
    if kind in ("Concat", "ConcatFromSequence"):  # an empty operand must fit too
        given = {a.name: a.i for a in node.attribute}
        shapes = [list(x.shape) for x in operands]
        for shape in shapes if not given.get("new_axis") else ():
            shape[given["axis"]] = 0
        return any(shape != shapes[0] for shape in shapes)
    if kind == "PRelu":  # only the slope may be broadcast
        x, slope = (operand.shape for operand in operands)
        return len(slope) > len(x) or any(
            b not in (1, a) for a, b in zip(x[::-1], slope[::-1], strict=False)
        )
    if dtype is not None and operands and is_float(operands[0]):
        x = operands[0].astype(float)
        if kind == "ReduceLogSumExp" and np.isnan(x).any():
            return True
        if kind == "LogSoftmax" and operands[0].itemsize == 8 and not (x < np.inf).all():
            return True
        if kind in ("GlobalMaxPool", "MaxPool") and (x == -np.inf).any():
            return True
        if kind == "Shrink" and operands[0].itemsize == 8 and (x != np.float32(x))[x == x].any():
            return True
        if kind == "LayerNormalization" and len(node.output) > 1 and np.isinf(x).any():
            return True
    if dtype is None or dtype.kind not in "iu" or not operands:
        return False
    x = operands[0].astype(float)
    if kind in ("Cast", "CastLike"):
        return is_float(operands[0]) and not _fits(x, dtype)
    if kind == "Pow":
        return not _fits(x ** operands[1].astype(float), dtype)
    if kind == "BitShift":
        return bool((operands[1] >= 8 * dtype.itemsize).any() or (operands[1] < 0).any())
    if kind in ("ReduceLogSum", "ReduceLogSumExp") and not (x.size and (x > 0).all()):
        return True
    if kind == "ReduceProd":
        return not _fits(np.prod(np.maximum(abs(x), 1)), dtype)
    return kind in _THROUGH_DOUBLES and not _fits((x * x).sum(), dtype)


def _shaken(array, random, ulps, floor=0):
    """Zeros, infinities and NaN stay, unless the error has a `floor`."""
    if not is_float(array):
        return array
    wide = array.astype(float)
    tiniest = 2**-14 if array.dtype == np.float16 else 0
    size = np.maximum(abs(wide), np.where(wide == 0, floor, max(floor, tiniest)))
    noise = size * _EPSILON[array.dtype.name] * ulps * random.uniform(-1, 1, array.shape)
    return np.where(np.isfinite(wide) & (size > 0), wide + noise, wide).astype(array.dtype)


def _either_zero(array, random):
    flipped = (array == 0) & (random.random(array.shape) < 0.5)
    return np.where(flipped, -array, array) if is_float(array) else array


def _normalised(random, ulps, node, values):
    """By the standard's formula. onnxruntime's own cancel more, and one of them has no epsilon."""
    kind, given = node.op_type, {a.name: helper.get_attribute_value(a) for a in node.attribute}
    first = values[node.input[0]]
    x, *weights = (values[name].astype(float) for name in node.input)
    if kind != "LayerNormalization":
        weights = [w.reshape(-1, *[1] * (x.ndim - 2)) for w in weights]
    axes = {
        "LayerNormalization": range(given.get("axis", -1) % x.ndim, x.ndim),
        "MeanVarianceNormalization": given.get("axes", (0, 2, 3)),
    }.get(kind, range(2, x.ndim))
    if kind == "GroupNormalization":
        x, axes = x.reshape(len(x), given["num_groups"], -1), [2]
    mean, variance = weights[2:] or (f(x, tuple(axes), keepdims=True) for f in (np.mean, np.var))
    summed_in = np.promote_types(first.dtype, np.float32)
    mean, variance = (_shaken(each.astype(summed_in), random, ulps) for each in (mean, variance))
    centred = x - mean
    if not weights:
        return (centred / (np.sqrt(variance) + 1e-9)).astype(first.dtype)
    normal = (centred / np.sqrt(variance + given.get("epsilon", 1e-5))).reshape(first.shape)
    return (normal * weights[0] + sum(weights[1:2])).astype(first.dtype)


def _may_leave_range(node, lists, values, opset):
    """Which of a ReduceProd's results overflow or underflow on the way, in some order."""
    x = values[node.input[0]]
    sizes = abs(x.astype(float))
    sizes = np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1)
    (highest,), (lowest,) = (
        step(node, lists, values | {node.input[0]: part(sizes, 1)}, opset)
        for part in (np.maximum, np.minimum)
    )
    limits = np.finfo(np.float64 if x.itemsize == 8 else np.float32)
    return (highest > limits.max) | (lowest < limits.tiny)


def _as_by_winograd(random, result, node, lists, operands, opset):
    """It errs in proportion to a window's terms, however they cancel."""
    (sizes,) = step(node, lists, {name: abs(x) for name, x in operands.items()}, opset)
    noise = np.nan_to_num(sizes, posinf=0) * random.uniform(-1, 1, sizes.shape)
    return (result + noise * _EPSILON["float32"] * _SHAKE_ULPS).astype(result.dtype)


def _shaken_step(random, node, lists, values, opset):
    kind = node.op_type
    if kind in _EXACT:
        return step(node, lists, values, opset)
    if kind in _CORRECTLY_ROUNDED:
        return [_shaken(y, random, 1.5) for y in step(node, lists, values, opset)]
    if kind in _SELECTING:
        (y,), x = step(node, lists, values, opset), values[node.input[0]]
        if kind in _DROPS_NAN and is_float(x):
            marks = np.asarray((x != x) * _DROPS_NAN[kind]).astype(x.dtype)
            (found,) = step(node, lists, values | {node.input[0]: marks}, opset)
            y = np.where(found == _DROPS_NAN[kind], np.array(np.nan, y.dtype), y)
        return [_either_zero(y, random)]
    # Shaking the operands stands for the cancellation inside a sum or a normalisation.
    data = node.input[:1] if kind == "Resize" else reads(node)  # its scales decide a shape
    given = {name: _shaken(values[name], random, 2) for name in data if name in values}
    terms = 1 if kind in ops.UNARY else max([1, *(x.size for x in given.values())])
    if kind == "Gelu" and given[node.input[0]].dtype == np.float64:  # its constants are float32's
        return [_shaken(y, random, 2**29, 1) for y in step(node, lists, values, opset)]
    ulps, floor = _SHAKE_ULPS * max(1, terms**0.5 / 8), float(kind in _ABSOLUTE_ERROR)
    results = step(node, lists, values | given, opset)
    if kind == "Softmax" and results[0].itemsize == 4 and random.random() < 0.5:
        results[0] = np.where(results[0] < _FLUSHED, np.float32(0), results[0])
    if kind == "ReduceProd" and is_float(results[0]) and random.random() < 0.5:
        open_ended = _may_leave_range(node, lists, values, opset)
        results[0] = np.where(open_ended, np.array(np.nan, results[0].dtype), results[0])
    if kind == "Conv":
        results[0] = _as_by_winograd(random, results[0], node, lists, given, opset)
    if kind in _CENTRING and results[0].size and random.random() < 0.5:
        results[0] = _normalised(random, ulps, node, values)
    return [
        _either_zero(_shaken(y, random, ulps if y.itemsize > 2 else 1.5, floor), random)
        for y in results
    ]


def _wide_step(dtype, run, node, lists, values, opset):
    """Floats are not rounded to less than `dtype`, unless onnxruntime has no such kernel."""

    def converted(array, to):
        return array.astype(to) if is_float(array) else array

    def widened(array):
        return converted(array, dtype) if array.itemsize < np.dtype(dtype).itemsize else array

    for change in (widened, *(partial(converted, to=t) for t in (np.float32, np.float16))):
        with suppress(RuntimeFailure):
            return run(node, lists, {name: change(a) for name, a in values.items()}, opset)
    return run(node, lists, values, opset)


def _same_bits(a, b):
    if not is_float(b):
        return a == b
    return np.where(b != b, a != a, (a == b) & (np.signbit(a) == np.signbit(b)))


class Oracle:
    """What a model gives on one set of feeds. It raises RuntimeFailure if the model is invalid."""

    def __init__(self, model, feeds, session):
        self.model, self.feeds = model, feeds
        self.want = session.run(feeds)
        self.excused = 0  # elements that no rounding settles, so that any value was accepted

    @staticmethod
    def for_each(model, feeds):
        session = Session(model.SerializeToString(), threads=1)
        return [Oracle(model, each, session) for each in feeds]

    def _others(self):
        """The outputs of runs that are as right as the original."""
        shaken = partial(_shaken_step, np.random.default_rng(0))
        runs = [partial(_wide_step, dtype, step) for dtype in (np.float32, np.float64)]
        runs += [shaken, shaken, partial(_wide_step, np.float32, shaken)] * (_SHAKEN_RUNS // 3)
        for run in runs:
            with suppress(RuntimeFailure):  # a shaken index can be out of range
                values = interpret(self.model, self.feeds, run)
                yield [values[info.name] for info in self.model.graph.output]

    @cached_property
    def _verdicts(self):
        return _Evidence(self.want, self._others())

    def complaint(self, got, may_lose_nan=False):
        """What is wrong with these outputs, if anything."""
        for index, (a, b) in enumerate(zip(got, self.want, strict=True)):
            name = self.model.graph.output[index].name
            if (a.dtype, a.shape) != (b.dtype, b.shape):
                return f"{name} is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
            with np.errstate(all="ignore"):
                wrong = ~_same_bits(a, b) & ((b == b) | (not may_lose_nan))
                if wrong.any():
                    wrong = self._verdicts.unexplained(index, a, wrong)
                    self.excused += int((self._verdicts.open[index] & ~_same_bits(a, b)).sum())
            if wrong.any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                return f"{name}{list(at)} is {a[at]}, not {b[at]} ({wrong.sum()} of {a.size})"
        return None


class _Evidence:
    """How far each element moves in the other runs, of which it makes no more than it needs."""

    def __init__(self, want, others):
        self.want, self.others = want, others
        self.reach = [np.zeros(b.shape) for b in want]
        self.open = [np.zeros(b.shape, bool) for b in want]
        self.either_sign = [np.zeros(b.shape, bool) for b in want]

    def _learn(self, outputs):
        for index, (other, b) in enumerate(zip(outputs, self.want, strict=True)):
            if other.shape != b.shape:
                continue
            a = other.astype(b.dtype)
            differs = ~_same_bits(a, b)
            gap = abs(a.astype(float) - b.astype(float)) if is_float(b) else np.inf
            self.open[index] |= differs & ~np.isfinite(gap)
            self.reach[index] = np.maximum(self.reach[index], np.where(np.isfinite(gap), gap, 0))
            self.either_sign[index] |= differs

    def unexplained(self, index, a, differs):
        gap = abs(a.astype(float) - self.want[index].astype(float))
        while True:
            near = self.either_sign[index] & (gap <= _MARGIN * self.reach[index])
            wrong = differs & ~near & ~self.open[index]
            if not wrong.any() or (outputs := next(self.others, None)) is None:
                return wrong
            self._learn(outputs)
