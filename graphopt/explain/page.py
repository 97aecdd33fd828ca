"""`--report`: one page that needs no other file. Its script builds it from JSON, as text."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from graphopt.explain.listings import difference
from graphopt.explain.record import Record, by_reason
from graphopt.explain.wording import account_rows, fault_rows, precision_notes, verdict_notes
from graphopt.ir.graph import Graph
from graphopt.ir.text import Lister, quoted
from graphopt.optimization import Optimization
from graphopt.results.figures import calls_by_kernel, interface, operator_counts

_SUPPORT = Path(__file__).parent / "support"


def _drawing(body: Graph) -> list[dict[str, Any]]:
    """The boxes of a fusion, each after those that it reads. A small constant is a caption."""
    lister = Lister()
    lister.lines(body)
    nodes = [node for node in body.nodes if node.tensor is None]
    index = {node: position for position, node in enumerate(nodes)}
    boxes = [
        {
            "role": "input" if node.is_leaf else "node",
            "label": node.out.name if node.is_leaf else node.op.name,
            "caption": str(node.out.type)
            if node.is_leaf
            else ", ".join(lister.names[value] for value in node.operands if value.tensor),
            "title": " ".join(map(quoted, node.origin.names)) + f": {node.out.type}",
            "reads": [index[value.node] for value in node.operands if value.node in index],
        }
        for node in nodes
    ]
    for position, value in enumerate(body.outputs):
        label, type = f"y{position}", str(value.type)
        end = {"role": "output", "label": label, "caption": type, "title": f"{label}: {type}"}
        boxes.append({**end, "reads": [index[value.node]]})
    return boxes


def _passes(record: Record) -> list[dict[str, Any]]:
    earlier: Sequence[Sequence[str] | None] = [None, *(stage.listing for stage in record.stages)]
    return [
        {
            "name": stage.name,
            "nodes": stage.nodes,
            "seconds": stage.seconds,
            "rewrites": len(stage.rewrites),
            "log": [line for rewrite in stage.rewrites for line in rewrite.lines()],
            "diff": [] if before is None else difference(before, stage.listing),
        }
        for before, stage in zip(earlier, record.stages, strict=False)
    ]


def _data(
    run: Optimization, record: Record, texts: Mapping[str, Mapping[str, str]]
) -> dict[str, Any]:
    stats, calls = record.stats, calls_by_kernel(run.optimised.graph)
    before, after = operator_counts(run.original.graph), operator_counts(run.optimised.graph)
    kernels = [
        {
            "name": kernel.name,
            "uses": len(calls[kernel.name]),
            "boxes": _drawing(calls[kernel.name][0].function),
            "texts": texts[kernel.name],
        }
        for kernel in sorted(run.kernels, key=lambda kernel: -len(calls[kernel.name]))
    ]
    operators = [(op, before.get(op, 0), after.get(op, 0)) for op in before | after]
    narrowed = precision_notes(stats["precision"]) if "precision" in stats else []
    stopped = [("Stopped by", stats["error"])] if "error" in stats else []
    return {
        "model": run.source.path.name if run.source.path else run.original.graph.shell.name,
        **{key: stats[key] for key in ("graphopt", "target", "nodes", "bytes", "fusions")},
        "status": "stopped" if stopped else stats["verification"]["status"],
        "account": account_rows(stats["account"]),
        "notes": [*verdict_notes(stats["verification"]), *narrowed, *stats["warnings"]],
        "fault": fault_rows(stats["fault"]) if stats.get("fault") else stopped,
        **interface(run.original),
        "operators": sorted(operators, key=lambda row: -max(row[1:])),
        "passes": _passes(record),
        "listings": {"After": record.stages[-1].listing, "Before": record.stages[0].listing},
        "kernels": kernels,
        "refusals": [
            (reason, list(map(str, refusals)))
            for reason, refusals in by_reason(record.refusals).items()
        ],
    }


def _allowing(code: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"


def page(run: Optimization, record: Record, texts: Mapping[str, Mapping[str, str]]) -> str:
    """`texts` are each kernel's. The policy lets nothing run or load but the page's own code."""
    html, style, drawing, script = (
        (_SUPPORT / name).read_text(encoding="utf-8")
        for name in ("report.html", "report.css", "drawing.js", "report.js")
    )
    script = drawing + script
    return Template(html).substitute(
        policy=f"default-src 'none'; style-src {_allowing(style)}; script-src {_allowing(script)}",
        style=style,
        script=script,
        data=json.dumps(_data(run, record, texts)).replace("<", "\\u003c"),
    )
