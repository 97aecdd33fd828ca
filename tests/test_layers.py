"""Imports point one way."""

import ast
from pathlib import Path

import graphopt

LAYERS = """errors version files | ir | io | passes fusion serving | cpu gpu | library
    | verify figures result | timing | run | explain | diff pipeline | cli | __init__ __main__"""


def imported(node):
    """The parts of graphopt that the code imports when it runs."""
    if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "graphopt":
        yield from node.module.split(".")[1:2] or (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def test_no_package_imports_from_its_own_layer_or_a_higher_one():
    layers = [layer.split() for layer in LAYERS.split("|")]
    height = {name: number for number, layer in enumerate(layers) for name in layer}
    root, upward = Path(graphopt.__file__).parent, set()
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for name in imported(ast.parse(path.read_text())):
            if name != own and height[name] >= height[own]:
                upward.add((own, name))
    assert not upward
