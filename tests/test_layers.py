"""Imports point one way, and a name stands for one class."""

import ast
from collections import Counter
from pathlib import Path

import graphopt

LAYERS = """errors version files | ledger platforms | ir | io | passes fusion editing
    | cpu gpu | partition library | padding
    | serving | verify results | precision timing | optimization | explain | diff | driver
    | cli | __init__ __main__"""


def imported(node):
    """The parts of graphopt that the code imports."""
    if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "graphopt":
        yield from node.module.split(".")[1:2] or (alias.name for alias in node.names)
    else:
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


def test_the_compilers_rooms_import_only_from_earlier_steps():
    rooms = ["decompose", "plan", "schedule", "loops", "emit"]
    for number, room in enumerate(rooms):
        for path in (Path(graphopt.__file__).parent / "fusion" / room).glob("*.py"):
            later = (*rooms[number + 1 :], "kernel")
            assert not [name for name in later if f"graphopt.fusion.{name}" in path.read_text()]


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in Path(graphopt.__file__).parent.rglob("*.py"))
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]
