"""The elementwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from graphopt.fusion.decompose.primitives import Formula, Refusal, check
from graphopt.fusion.decompose.registry import DECOMPOSITIONS, Site
from graphopt.ir import dtypes
from graphopt.ir import scalar as sc
from graphopt.ir.node import Node, Value
from graphopt.ir.scalar import Expr, call, where

rule = DECOMPOSITIONS.on
_CASTS = ("Cast", "CastLike")


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + call("exp", -x))


def _softplus(x: Expr) -> Expr:
    return sc.maximum(x, 0) + call("log1p", call("exp", -call("abs", x)))


def _gelu(x: Expr, node: Node) -> Expr:
    if node.attribute("approximate") == b"tanh":
        return x * 0.5 * (1 + call("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + call("erf", x * math.sqrt(0.5)))


def _swish(x: Expr, node: Node) -> Expr:
    return x * _sigmoid(x * node.attribute("alpha", 1.0))


def _selu(x: Expr, node: Node) -> Expr:
    alpha = node.attribute("alpha", 1.67326319217681884765625)
    gamma: float = node.attribute("gamma", 1.05070102214813232421875)
    return where(x > 0, x, call("expm1", x) * alpha) * gamma


def _celu(x: Expr, node: Node) -> Expr:
    alpha = node.attribute("alpha", 1.0)
    return sc.maximum(x, 0) + sc.minimum(call("expm1", x / alpha) * alpha, 0)


def _shrink(x: Expr, node: Node) -> Expr:
    wide = x if x.dtype.is_float else sc.cast(x, dtypes.FLOAT32)
    limit, bias = node.attribute("lambd", 0.5), node.attribute("bias", 0.0)
    return sc.cast(where(wide < -limit, wide + bias, where(wide > limit, wide - bias, 0)), x.dtype)


def _rounded(x: Expr, dtype: dtypes.DType) -> Expr:
    return sc.cast(sc.cast(x, dtype), dtype.computed_as)


def _overflowed(x: Expr, value: Value) -> Expr:
    """An element of `value`, infinite if it is too large for the 16-bit type that it came from."""
    while value.dtype.is_float and value.dtype is value.dtype.computed_as:
        if value.kind not in _CASTS:
            return x
        value = value.node.operand(0)
    return sc.cast(_rounded(x, value.dtype), x.dtype) if value.dtype.is_float else x


def _is_inf(x: Expr, node: Node) -> Expr:
    x = _overflowed(x, node.operand(0))
    signs = (("detect_positive", math.inf), ("detect_negative", -math.inf))
    return sc.or_(*(sc.eq(x, bound) for flag, bound in signs if node.attribute(flag, 1)))


def _sign(x: Expr) -> Expr:
    one = sc.const(1, x.dtype)
    return where(x > 0, one, where(x < 0, -one, x + 0))


def _of_floats(function: str, x: Expr) -> Expr:
    if not x.dtype.is_float:  # as Erf's may be, before opset 13
        raise Refusal(f"kernels have no {function} of integers")
    return call(function, x)


_PLAIN: dict[str, Callable[..., Expr]] = {
    "Abs": partial(call, "abs"),
    "Add": sc.add,
    "And": sc.and_,
    "BitwiseAnd": partial(call, "bit_and"),
    "BitwiseNot": partial(call, "bit_not"),
    "BitwiseOr": partial(call, "bit_or"),
    "BitwiseXor": partial(call, "bit_xor"),
    "HardSwish": lambda x: x * sc.clamp(x * (1 / 6) + 0.5, 0, 1),
    "IsNaN": lambda x: ~sc.eq(x, x),
    "Max": lambda *items: reduce(sc.maximum, items),
    "Mean": lambda *items: reduce(sc.add, items) / len(items),
    "Min": lambda *items: reduce(sc.minimum, items),
    "Mish": lambda x: x * call("tanh", _softplus(x)),
    "Mul": sc.mul,
    "Neg": Expr.__neg__,
    "Not": Expr.__invert__,
    "Or": sc.or_,
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: sc.maximum(x, 0),
    "Sigmoid": _sigmoid,
    "Sign": _sign,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + call("abs", x)),
    "Sub": Expr.__sub__,
    "Sum": lambda *items: reduce(sc.add, items),
    "Where": where,
    "Xor": lambda a, b: ~sc.eq(a, b),
}
_LIBRARY = """
    Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Round Sin Sinh Sqrt
    Tan Tanh
"""
_PLAIN |= {name: partial(_of_floats, name.lower()) for name in _LIBRARY.split()}
_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Equal": sc.eq,
    "Greater": Expr.__gt__,
    "GreaterOrEqual": Expr.__ge__,
    "Less": Expr.__lt__,
    "LessOrEqual": Expr.__le__,
}

# These take the node last, for its attributes.
_CONFIGURED: dict[str, Callable[..., Expr]] = {
    "BitShift": lambda x, n, node: call(
        "shift_left" if node.attribute("direction") == b"LEFT" else "shift_right", x, n
    ),
    "Celu": _celu,
    "Elu": lambda x, node: where(x < 0, call("expm1", x) * node.attribute("alpha", 1.0), x),
    "GeGLU": lambda gate, x, node: _gelu(gate, node) * x,
    "Gelu": _gelu,
    "HardSigmoid": lambda x, node: sc.clamp(
        x * node.attribute("alpha", 0.2) + node.attribute("beta", 0.5), 0, 1
    ),
    "IsInf": _is_inf,
    "LeakyRelu": lambda x, node: where(x < 0, x * node.attribute("alpha", 0.01), x),
    "Selu": _selu,
    "Shrink": _shrink,
    "SwiGLU": lambda gate, x, node: _swish(gate, node) * x,
    "Swish": _swish,
    "ThresholdedRelu": lambda x, node: where(x > node.attribute("alpha", 1.0), x, 0),
}


@rule(*_PLAIN)
def _plain(site: Site) -> Formula:
    return site.program.pointwise(_PLAIN[site.node.kind], *site.operands, dtype=site.node.out.dtype)


@rule(*_CONFIGURED)
def _configured(site: Site) -> Formula:
    function = partial(_CONFIGURED[site.node.kind], node=site.node)
    return site.program.pointwise(function, *site.operands, dtype=site.node.out.dtype)


@rule(*_COMPARISONS)
def _comparison(site: Site) -> Formula:
    def compare(*sides: Expr) -> Expr:
        if any(side.is_const and math.isinf(side.number) for side in sides):
            sides = tuple(map(_overflowed, sides, site.node.operands))
        return _COMPARISONS[site.node.kind](*sides)

    return site.program.pointwise(compare, *site.operands, dtype=dtypes.BOOL)


def converted(tensor: Formula, dtype: dtypes.DType) -> Formula:
    """A cast to a 16-bit float does round, although arithmetic on one does not."""
    if tensor.dtype is dtype:
        return tensor
    return tensor.map(partial(_rounded, dtype=dtype), dtype)


@rule(*_CASTS)
def _cast(site: Site) -> Formula:
    return converted(site[0], site.node.out.dtype)


@rule("Div", "Mod")
def _divide(site: Site) -> Formula:
    def divide(a: Expr, b: Expr, guard: Expr) -> Expr:
        if site.node.kind == "Div":
            result = a / b
        else:
            result = call("truncated_mod" if site.node.attribute("fmod") else "floored_mod", a, b)
        return result if a.dtype.is_float else where(check(~sc.eq(b, 0), guard), result, 0)

    return site.program.pointwise(divide, *site.operands, guarded=True)


def _power(x: Expr, y: Expr) -> Expr:
    exponent = y.number if y.is_const else None
    if exponent in (0, 1, 2, 3) or (x.dtype.is_float and exponent == 4):
        return reduce(sc.mul, [x] * int(y.number), sc.const(1, x.dtype))
    if x.dtype.is_float and exponent in (-1, -0.5):
        return 1 / _power(x, -y)
    if x.dtype.is_float and exponent == 0.5:
        return where(sc.eq(x, -math.inf), math.inf, call("sqrt", x) + 0)
    wide = x.dtype if x.dtype is y.dtype is dtypes.FLOAT32 else dtypes.FLOAT64
    if not x.dtype.is_float and not y.dtype.is_float:
        return call("integer_power", x, sc.cast(y, dtypes.INT64))
    return sc.cast(call("pow", sc.cast(x, wide), sc.cast(y, wide)), x.dtype)


@rule("Pow")
def _pow(site: Site) -> Formula:
    return site.program.pointwise(_power, *site.operands)


@rule("Clip")
def _clip(site: Site) -> Formula:
    x = site[0]
    defaults = (-x.dtype.largest, x.dtype.largest) if x.dtype.is_float else x.dtype.limits
    bounds = [
        site.program.full(x.dtype, (), sc.const(site.node.attribute(name, default), x.dtype))
        if (given := site.optional(index)) is None
        else given.view(())
        for index, name, default in zip((1, 2), ("min", "max"), defaults, strict=True)
    ]

    def clip(x: Expr, low: Expr, high: Expr) -> Expr:
        raised = where(x < low, low, x)
        return where(high < raised, high, raised)

    return site.program.pointwise(clip, x, *bounds)
