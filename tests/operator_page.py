"""Writes docs/operators.md from the tables in the code: `python -m tests.operator_page`."""

import importlib
import pkgutil
from collections import defaultdict
from pathlib import Path

import graphopt.passes
from graphopt.fusion.decompose import CPU_DECOMPOSITIONS, DECOMPOSITIONS
from graphopt.ir.composites import NOTES
from graphopt.ir.infer.registry import TYPE_RULES
from graphopt.ir.operators import NEWEST_OPSET, OLDEST_OPSET

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
_HEAD = f"""\
# Operators

A model may hold any operator. These are the ones that graphopt has code of its own for, in opsets
{OLDEST_OPSET} to {NEWEST_OPSET}. `python -m tests.operator_page` writes this page from that code.
To see those of your model:

```sh
graphopt inspect model.onnx --no-plan
```

- **Fused:** it can be part of a [kernel](optimisations.md#fusions), on one device or both.
- **Shapes:** graphopt has a rule for its result's symbolic dims. Other standard operators get what
  onnx's own inference gives.
- **Rules:** the [passes](optimisations.md#passes) whose rule tables have an entry for it.
  Passes that look at the whole graph, such as `cse`, are not listed.

| Operator | Fused | Shapes | Rules |
|---|---|---|---|
"""


def passes_by_operator():
    found = defaultdict(set)
    for entry in pkgutil.walk_packages(graphopt.passes.__path__, "graphopt.passes."):
        module = importlib.import_module(entry.name)
        if hasattr(module, "RULES"):
            owner = (
                module if hasattr(module, "PASS") else importlib.import_module(module.__package__)
            )
            for kind in module.RULES._by_kind:
                found[kind].add(owner.PASS.name)
    return dict(found)


def page():
    passes, rows = passes_by_operator(), []
    kinds = {*DECOMPOSITIONS, *CPU_DECOMPOSITIONS, *TYPE_RULES, *passes} - {"TensorList", *NOTES}
    for kind in sorted(kinds, key=lambda kind: ("::" in kind, kind.lower())):
        fused = "yes" if kind in DECOMPOSITIONS else "CPU" * (kind in CPU_DECOMPOSITIONS)
        marks = (fused, "yes" * (kind in TYPE_RULES))
        names = ", ".join(f"`{name}`" for name in sorted(passes.get(kind, ())))
        rows.append(f"| {' | '.join([kind.removeprefix('::'), *marks, names])} |\n")
    return _HEAD + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
