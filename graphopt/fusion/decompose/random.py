"""The random operators. A draw is a function of the run, the operator and the element's index."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphopt.fusion.decompose.primitives import Buffer, Formula, Index, Refusal, linear, load
from graphopt.fusion.decompose.registry import DECOMPOSITIONS, Site
from graphopt.ir import scalar as sc
from graphopt.ir.dtypes import BOOL, FLOAT32, UINT64
from graphopt.ir.node import Node
from graphopt.ir.operators import is_random
from graphopt.ir.scalar import Expr

rule = DECOMPOSITIONS.on
DRAWS = Buffer(sc.symbol("draws", UINT64), sc.const(3))  # the key, the run's number and a mask
_OLDEST_OPSET = 9  # in which verification can hand the nodes their draws


def reason_to_leave(node: Node) -> str | None:
    """Why no kernel ever draws for this random node, whatever its neighbours."""
    if node.kind not in DECOMPOSITIONS or node.op.version < _OLDEST_OPSET:
        return f"kernels have no {node.op.name} of opset {node.op.version}"
    if "seed" in node.attributes:
        return "it has a seed, and only onnxruntime can give the numbers that follow from it"
    drawn = node.operand(0) if node.kind == "Bernoulli" else node.out
    if drawn.dtype.computed_as is not FLOAT32:
        return f"kernels draw no {drawn.dtype}"
    return None


def _uniforms(site: Site) -> tuple[Formula, Formula]:
    """Two tensors of draws in [0, 1). Each takes the program's next place in the counter."""
    if reason := reason_to_leave(site.node):
        raise Refusal(reason)
    program, shape = site.program, site.shape
    if not program.places:
        program.inputs.append(DRAWS)
    program.places += 2
    state = [load(DRAWS.symbol, sc.const(word)) for word in range(int(DRAWS.size))]

    def at_place(place: int) -> Formula:
        def element(index: Index, _: Expr) -> Expr:
            return sc.call("uniform", *state, sc.const(place), linear(index, shape))

        return Formula(program, FLOAT32, shape, element)

    return at_place(program.places - 2), at_place(program.places - 1)


def _drawn(site: Site, function: Callable[..., Expr], *uniforms: Formula) -> Formula:
    """Rounded to the node's type, so that its readers see one draw, in this kernel or outside."""
    dtype = site.node.out.dtype

    def rounded(*numbers: Expr) -> Expr:
        return sc.cast(sc.cast(function(*numbers), dtype), FLOAT32)

    return site.program.pointwise(rounded, *uniforms, dtype=dtype)


@rule("RandomUniform", "RandomUniformLike")
def _random_uniform(site: Site) -> Formula:
    low, high = site.node.attribute("low", 0.0), site.node.attribute("high", 1.0)
    return _drawn(site, lambda u: u * (high - low) + low, _uniforms(site)[0])


@rule("RandomNormal", "RandomNormalLike")
def _random_normal(site: Site) -> Formula:
    mean: float = site.node.attribute("mean", 0.0)
    scale: float = site.node.attribute("scale", 1.0)

    def box_muller(u: Expr, v: Expr) -> Expr:
        radius = sc.call("sqrt", sc.call("log", 1 - u) * -2)
        return radius * sc.call("cos", v * math.tau) * scale + mean

    return _drawn(site, box_muller, *_uniforms(site))


@rule("Bernoulli")
def _bernoulli(site: Site) -> Formula:
    """As the operator's function in the standard, which onnxruntime runs: p is the chance of 0."""
    dtype = site.node.out.dtype
    return site.program.pointwise(
        lambda u, p: sc.cast(u > p, dtype.computed_as), _uniforms(site)[0], site[0], dtype=dtype
    )


@rule("Dropout")
def _dropout(site: Site) -> list[Formula]:
    node = site.node
    ratio = node.operand(1).item if node.operand(1).present else 0.5
    if not is_random(node) or node.operand(2).item is None:
        raise Refusal("it is not known to be training")
    if ratio is None or not 0 <= ratio < 1:
        raise Refusal("its ratio is not a constant in [0, 1)")
    kept = _uniforms(site)[0].map(lambda u: u >= ratio, BOOL)
    gain = sc.const(1 / (1 - ratio), FLOAT32)
    return [site.program.pointwise(lambda x, k: x * sc.where(k, gain, 0), site[0], kept), kept]
