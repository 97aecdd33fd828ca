"""Einsums that are matrix products, and some that are not."""

import pytest
from onnx import shape_inference

from tests.helpers import draw, operators, parse, simplify


def einsum(equation, left, right):
    node = f'y = Einsum<equation = "{equation}">(a, b)'
    return parse(f"(float[{left}] a, float[{right}] b) => (float[] y) {{ {node} }}")


def left_of(model, *feeds):
    model.graph.output[0].CopyFrom(shape_inference.infer_shapes(model).graph.output[0])
    return operators(simplify(model, *feeds))


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("ij,jk->ik", "N,4", "4,M"),
        ("ji,kj", "4,N", "M,4"),
        ("b n c, c h d -> b h n d", "B,N,4", "4,2,5"),
        ("bnhd,hdc->bnc", "B,N,2,5", "2,5,4"),
        ("bxyd,bkd->kbxy", "B,N,2,4", "B,M,4"),
        ("...id,...jd->...ij", "B,1,N,4", "B,2,M,4"),
        ("z...c,bc", "N,2,3,4", "M,4"),
    ],
)
def test_a_product_becomes_a_matmul(equation, left, right):
    found = left_of(einsum(equation, left, right))
    assert (found["Einsum"], found["MatMul"]) == (0, 1)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("i,j->ij", "N", "M"),
        ("iij,jk->ik", "N,N,4", "4,M"),
        ("ijx,jk->ik", "N,4,2", "4,M"),
        ("ij,jk->ik", "N,4", "1,M"),
        ("ij,jxy->ixy", "N,4", "4,B,M"),
    ],
)
def test_any_other_stays(equation, left, right):
    assert left_of(einsum(equation, left, right)) == {"Einsum": 1}


def test_a_summed_size_may_be_broadcast_whatever_its_name():
    model = einsum("ij,jk->ik", "2,N", "N,3")
    assert left_of(model, draw(model, a=[2, 4], b=[1, 3])) == {"Einsum": 1}
