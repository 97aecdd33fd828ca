"""Reductions, and the softmaxes and normalisations that are built on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import Formula, Refusal
from graphopt.fusion.decompose.registry import CPU_DECOMPOSITIONS, DECOMPOSITIONS, Site
from graphopt.ir import dtypes
from graphopt.ir import operators as ops
from graphopt.ir import scalar as sc
from graphopt.ir.scalar import Expr, call

rule = DECOMPOSITIONS.on
Axes = Sequence[int]


def _each(function: Callable[..., Expr], *operands: Formula) -> Formula:
    return operands[0].program.pointwise(function, *operands)


def _as(x: Formula, dtype: dtypes.DType) -> Formula:
    return x.map(lambda item: sc.cast(item, dtype.computed_as), dtype)


def _sum(x: Formula, axes: Axes) -> Formula:
    return x.reduce(reducers.SUM, axes)


def _sum_of_squares(x: Formula, axes: Axes) -> Formula:
    return _sum(x.map(lambda item: item * item), axes)


def _averaged(total: Formula, x: Formula, axes: Axes) -> Formula:
    count = sc.maximum(sc.product(x.shape[axis] for axis in axes), 1)  # nothing averages to 0
    return total.map(lambda item: item / sc.cast(count, item.dtype))


def _mean(x: Formula, axes: Axes) -> Formula:
    return _averaged(_sum(x, axes), x, axes)


def _mean_square(x: Formula, axes: Axes) -> Formula:
    return _averaged(_sum_of_squares(x, axes), x, axes)


def _apply(function: str, x: Formula) -> Formula:
    return x.map(lambda item: call(function, item))


def _log_sum_exp(x: Formula, axes: Axes) -> Formula:
    top = x.reduce(reducers.MAX, axes).map(lambda m: sc.where(call("abs", m) < math.inf, m, 0))
    total = _sum(_each(lambda item, m: call("exp", item - m), x, top), axes)
    return _each(lambda s, m: call("log", s) + m, total, top)


_REDUCE: dict[str, Callable[[Formula, Axes], Formula]] = {
    "ReduceL1": lambda x, axes: _sum(_apply("abs", x), axes),
    "ReduceL2": lambda x, axes: _apply("sqrt", _sum_of_squares(x, axes)),
    "ReduceLogSum": lambda x, axes: _apply("log", _sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: x.reduce(reducers.MAX, axes),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: x.reduce(reducers.MIN, axes),
    "ReduceProd": lambda x, axes: x.reduce(reducers.PRODUCT, axes),
    "ReduceSum": _sum,
    "ReduceSumSquare": _sum_of_squares,
}
_REAL_VALUED = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean")


@rule(*_REDUCE)
def _reduce(site: Site) -> Formula:
    x, kind = site[0], site.node.kind
    wide = _as(x, dtypes.FLOAT64) if kind in _REAL_VALUED and not x.dtype.is_float else x
    return _as(_REDUCE[kind](wide, ops.reduced_axes(site.node)), x.dtype)


@rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(site: Site) -> Formula:
    kind = "ReduceMean" if site.node.kind == "GlobalAveragePool" else "ReduceMax"
    return _REDUCE[kind](site[0], range(2, len(site[0].shape)))


@rule("Softmax", "LogSoftmax")
def _softmax(site: Site) -> Formula:
    return softmax(site[0], ops.softmax_axes(site.node), site.node.kind == "LogSoftmax")


def softmax(x: Formula, axes: Axes, logarithm: bool = False) -> Formula:
    shifted = _each(Expr.__sub__, x, x.reduce(reducers.MAX, axes))
    powers = shifted.map(reducers.softmax_exp)
    total = _sum(powers, axes)
    if not logarithm:
        return _each(lambda power, s: power * (1 / s), powers, total)
    return _each(lambda item, s: item - call("log", s), shifted, total)


def _inverse_root(square: Formula, site: Site) -> Formula:
    epsilon = site.node.attribute("epsilon", 1e-12 if "Skip" in site.node.kind else 1e-5)
    return square.map(lambda item: 1 / call("sqrt", item + epsilon))


def _standardised(x: Formula, axes: Axes, site: Site) -> tuple[Formula, Formula, Formula]:
    """(x - mean) / deviation, the mean, and 1 / deviation."""
    mean = _mean(x, axes)
    centred = _each(Expr.__sub__, x, mean)
    inverse = _inverse_root(_mean_square(centred, axes), site)
    return _each(sc.mul, centred, inverse), mean, inverse


def _affine(x: Formula, scale: Formula, bias: Formula | None) -> Formula:
    scaled = _each(sc.mul, _as(x, scale.dtype), scale.broadcast(x.shape))
    return scaled if bias is None else _each(sc.add, scaled, bias.broadcast(x.shape))


def _by_channel(vector: Formula, x: Formula) -> Formula:
    if len(x.shape) < 2:
        raise Refusal("a normalisation by channel has no channels")
    shape = (x.shape[1], *[sc.ONE] * (len(x.shape) - 2))
    return _as(vector, x.dtype).view(shape)


def _trailing_axes(site: Site) -> Axes:
    return range(ops.axis_of(site.node, -1), len(site[0].shape))


@rule("LayerNormalization")
def _layer_norm(site: Site) -> Sequence[Formula]:
    normal, *statistics = _standardised(site[0], _trailing_axes(site), site)
    stash = dtypes.from_code(site.node.attribute("stash_type", 1))
    return _affine(normal, site[1], site.optional(2)), *(_as(s, stash) for s in statistics)


@CPU_DECOMPOSITIONS.on("com.microsoft::SkipLayerNormalization")
@CPU_DECOMPOSITIONS.on("com.microsoft::SkipSimplifiedLayerNormalization")
def _skip_norm(site: Site) -> Sequence[Formula]:
    site.refuse_outputs(1, 2)
    x, is_centred = site[0], "Simplified" not in site.node.kind
    total, last = _each(sc.add, x, site[1].broadcast(x.shape)), [len(x.shape) - 1]
    if (bias := site.optional(3 + is_centred)) is not None:
        total = _each(sc.add, total, bias.broadcast(x.shape))
    if is_centred:
        result = _affine(_standardised(total, last, site)[0], site[2], site.optional(3))
    else:
        inverse = _inverse_root(_mean_square(total, last), site)
        result = _affine(_each(sc.mul, total, inverse), site[2], None)
    return result, total, total, total


@CPU_DECOMPOSITIONS.on("::SimplifiedLayerNormalization")
@rule("RMSNormalization")
def _rms_norm(site: Site) -> Formula:
    site.refuse_outputs(1)
    inverse = _inverse_root(_mean_square(site[0], _trailing_axes(site)), site)
    return _affine(_each(sc.mul, site[0], inverse), site[1], None)


@rule("InstanceNormalization")
def _instance_norm(site: Site) -> Formula:
    x = site[0]
    normal = _standardised(x, range(2, len(x.shape)), site)[0]
    return _affine(normal, _by_channel(site[1], x), _by_channel(site[2], x))


@rule("GroupNormalization")
def _group_norm(site: Site) -> Formula:
    x, groups = site[0], site.node.attribute("num_groups")
    if groups < 1 or len(x.shape) < 2:
        raise Refusal("a GroupNormalization has no groups")
    grouped = x.view((x.shape[0], sc.const(groups), x.shape[1] // groups, *x.shape[2:]))
    normal = _standardised(grouped, range(2, len(grouped.shape)), site)[0]
    if site.node.op.version >= 21:  # before, the scale and the bias were by group
        normal = normal.view(x.shape)
    return _affine(normal, _by_channel(site[1], normal), _by_channel(site[2], normal))


@rule("BatchNormalization")
def _batch_norm(site: Site) -> Formula:
    node = site.node
    if node.output_count > 1 or node.attribute("training_mode") or not node.attribute("spatial", 1):
        raise Refusal("a BatchNormalization is training")
    x = site[0]
    gain, shift, mean, variance = (_by_channel(site[index], x) for index in range(1, 5))
    scale = _each(sc.mul, gain, _inverse_root(variance, site))
    return _affine(_each(Expr.__sub__, x, mean), scale, shift)


@rule("LpNormalization")
def _lp_norm(site: Site) -> Formula:
    kind = "ReduceL1" if site.node.attribute("p", 2) == 1 else "ReduceL2"
    norm = _REDUCE[kind](site[0], [ops.axis_of(site.node, -1)])
    return _each(lambda item, n: sc.where(sc.eq(n, 0), 0, item / n), site[0], norm)


@rule("MeanVarianceNormalization")
def _mean_variance_norm(site: Site) -> Formula:
    x, epsilon = site[0], site.node.attribute("epsilon", 1e-9)
    if x.dtype is not dtypes.FLOAT32:  # onnx infers its type from a body with float32 constants
        raise Refusal("in a function, a MeanVarianceNormalization loads in float32 only")
    listed = site.node.attribute("axes", (0, 2, 3)) or range(len(x.shape))
    axes = sorted({ops.wrap(axis, len(x.shape)) for axis in listed})
    centred = _each(Expr.__sub__, x, _mean(x, axes))
    return _each(lambda c, v: c / (call("sqrt", v) + epsilon), centred, _mean_square(centred, axes))
