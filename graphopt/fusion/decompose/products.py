"""Matrix products: a sum, over the depth, of the products of two operands' elements."""

from __future__ import annotations

from graphopt.fusion.decompose import reducers
from graphopt.fusion.decompose.primitives import Formula, Index, Refusal
from graphopt.fusion.decompose.quantised import product_of_bytes
from graphopt.fusion.decompose.registry import CPU_DECOMPOSITIONS, Site
from graphopt.ir import scalar as sc
from graphopt.ir.quantisation import multiplies_bytes
from graphopt.ir.scalar import Expr
from graphopt.ir.types import broadcast_shapes

rule = CPU_DECOMPOSITIONS.on


def transposed(matrix: Formula) -> Formula:
    *batch, rows, columns = matrix.shape
    return matrix.moved((*batch, columns, rows), lambda i: (*i[:-2], i[-1], i[-2]))


def terms(left: Formula, right: Formula) -> Formula:
    """[..., rows, columns, depth], of [..., rows, depth] and [..., depth, columns]."""
    if not left.dtype.is_float:
        raise Refusal("kernels multiply matrices of floats only")
    program, (rows, own), (depth, columns) = left.program, left.shape[-2:], right.shape[-2:]
    program.require(sc.eq(own, depth), "the matrices of a product do not fit")
    depth = own if own.is_const else depth
    batch = broadcast_shapes([left.shape[:-2], right.shape[:-2]])
    left = left.broadcast((*batch, *left.shape[-2:]))
    right = right.broadcast((*batch, *right.shape[-2:]))

    def term(index: Index, guard: Expr) -> Expr:
        *outer, row, column, step = index
        return left.at((*outer, row, step), guard) * right.at((*outer, step, column), guard)

    return Formula(program, left.dtype, (*batch, rows, columns, depth), term)


def product(left: Formula, right: Formula) -> Formula:
    """Their leading axes broadcast."""
    products = terms(left, right)
    return products.reduce(reducers.MMA, [len(products.shape) - 1]).view(products.shape[:-1])


@rule("MatMul")
def _matmul(site: Site) -> Formula:
    if multiplies_bytes(site.node):
        return product_of_bytes(site, lambda weight: weight)
    left, right = site.operands
    left = left.view((sc.ONE, *left.shape)) if len(left.shape) == 1 else left
    right = right.view((*right.shape, sc.ONE)) if len(right.shape) == 1 else right
    return product(left, right)


@rule("Gemm")
def _gemm(site: Site) -> Formula:
    node = site.node

    def oriented(matrix: Formula, flag: str = "transB") -> Formula:
        return transposed(matrix) if node.attribute(flag) else matrix

    if multiplies_bytes(node):
        sums = product_of_bytes(site, oriented)
    else:
        sums = product(oriented(site[0], "transA"), oriented(site[1]))
    result = sums.map(lambda total: total * node.attribute("alpha", 1.0))
    bias, beta = site.optional(2), node.attribute("beta", 1.0)
    if bias is None or beta == 0:  # onnxruntime does not read it then, so no NaN comes through
        return result
    return site.program.pointwise(lambda y, c: y + c * beta, result, bias.broadcast(result.shape))
