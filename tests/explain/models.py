"""Models that the tests of this folder share."""

from tests.helpers import parse

SMALL = """(float[B,64] x) => (float[B,64] y) <float one = {1}> {
    ["scale"] a = Mul(x, one) ["first"] b = Abs(a) ["again"] b2 = Abs(a)
    ["the sum"] s = Add(b, b2) ["second"] c = Exp(s) ["kept"] y = Tanh(c) }"""

HOSTILE = '</script><img src=x onerror="window.hit=1"> \x1b[31m[red]$(x)\n\'*, é'


def chain(*kinds, name="n{}"):
    """Unary operators in a row, with the values v0, v1, ... MatMul squares its operand."""
    nodes = (
        f"v{i + 1} = {kind}({', '.join([f'v{i}'] * (1 + (kind == 'MatMul')))})"
        for i, kind in enumerate(kinds)
    )
    model = parse(f"(float[B,4,4] v0) => (float[B,4,4] v{len(kinds)}) {{ {' '.join(nodes)} }}")
    for index, node in enumerate(model.graph.node):
        node.name = name.format(index)
    return model


def hostile():
    """Every name in it would do harm as markup, as an escape sequence or in a shell."""
    model = parse(SMALL)
    model.graph.name = model.producer_name = HOSTILE
    for node in model.graph.node:
        node.name = f"{node.name}{HOSTILE}"
        node.input[:], node.output[:] = (
            [HOSTILE + n for n in ns] for ns in (node.input, node.output)
        )
    for each in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        each.name = HOSTILE + each.name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    return model
