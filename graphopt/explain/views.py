"""What a person sees of `inspect`. Each function shows what `--json` would print."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click
from rich.filesize import decimal
from rich.table import Table

from graphopt.explain.record import Mention, RecordedRewrite
from graphopt.explain.terminal import Cell, facts, show, table, verdict
from graphopt.explain.wording import (
    account_rows,
    counted,
    fault_rows,
    padding_note,
    suggestion_note,
)
from graphopt.ir.text import printable, quoted

_DIFF_COLOURS = {"+": "green", "-": "red"}
_LIBRARY = {
    "present": "present",
    "missing": "missing: the model runs without its kernels",
    "damaged": "damaged: it is cut off, or is not a library",
    "stale": "stale: it was built for another model",
}


def _echo(lines: Iterable[str], colours: Mapping[str, str] | None = None) -> None:
    """There may be 100,000 lines, which is too many for rich."""
    for line in map(printable, lines):
        click.secho(line, fg=(colours or {}).get(line[:1]))


def _kernels(kernels: Sequence[Mapping[str, Any]]) -> Table:
    rows = ((k["uses"], k["name"], " ".join(k["operators"] or ())) for k in kernels)
    made = table((">Uses", "Kernel", "Operators"), sorted(rows, key=lambda row: -row[0]))
    made.columns[1].no_wrap = True
    return made


def show_model(found: Mapping[str, Any]) -> None:
    weights = found["weights"]
    by_type = ", ".join(f"{decimal(size)} of {name}" for name, size in weights["bytes"].items())
    opsets = ", ".join(f"{quoted(name)} {version}" for name, version in found["opsets"].items())
    rows: list[tuple[str, Cell]] = [
        ("Size", decimal(found["bytes"])),
        ("Producer", (found["producer"] or "not named") + ", optimised" * found["optimised"]),
        ("Opsets", f"{opsets}; IR version {found['ir_version']}"),
        *(account_rows(found["account"]) or [("Nodes", f"{found['nodes']:,}")]),
        ("Operators", ", ".join(f"{name} {n:,}" for name, n in found["operators"].items())),
        ("Constants", ": ".join(filter(None, (f"{weights['count']:,}", by_type)))),
    ]
    rows += [("Library", _LIBRARY[found["library"]])] if found["library"] else []
    ends = (
        (role[:-1], quoted(end["name"]), end["type"])
        for role in ("inputs", "outputs")
        for end in found[role]
    )
    show(facts(rows), "", table(("", "Name", "Type"), ends))
    if largest := [(decimal(w["bytes"]), w["type"], quoted(w["name"])) for w in weights["largest"]]:
        show("", table((">Size", "Type", "Largest constants"), largest))
    if kernels := found["kernels"] + found["cpu_kernels"] + found["gpu_kernels"]:
        show("", _kernels(kernels))
    if found["plan"] is not None:
        show("\nWhat `graphopt optimize` would do:\n")
        show_record(found["plan"])


def _not_attention(refusals: Sequence[Mapping[str, Any]]) -> Table:
    nodes: dict[str, list[Mention]] = {}
    for refusal in refusals:
        nodes.setdefault(refusal["reason"], []).append(Mention(**refusal["nodes"][0]))
    rows = ((len(some), reason, some[0]) for reason, some in nodes.items())
    return table((">Times", "Not taken as attention, because", "The first"), rows)


def show_record(found: Mapping[str, Any]) -> None:
    passes = found["passes"]
    rows = (
        (
            now["step"],
            now["name"],
            now["nodes"],
            f"{change:+,}" if (change := now["nodes"] - last["nodes"]) else "",
            now["rewrites"] or "",
            "" if now["seconds"] is None else f"{now['seconds'] * 1000:,.1f}",
        )
        for last, now in zip([passes[0], *passes], passes, strict=False)
    )
    show(table((">Step", "Pass", ">Nodes", ">Change", ">Rewrites", ">ms"), rows))
    if found["kernels"]:
        show("", _kernels(found["kernels"]))
    if found["account"]:
        show("", facts(account_rows(found["account"])))
    elif reasons := Counter(refusal["reason"] for refusal in found["refusals"]).most_common():
        show("", table((">Times", "Not fused, because"), (row[::-1] for row in reasons)))
    if found["not_attention"]:
        show("", _not_attention(found["not_attention"]))
    ending: list[tuple[str, Cell]] = [("Stopped by", found["error"])] if found["error"] else []
    ending += [("Padding", padding_note(each)) for each in found["padding"] or ()]
    ending += [("Faster with", suggestion_note(each)) for each in found["suggestions"] or ()]
    if found["verification"] and found["verification"]["status"] != "skipped":
        ending.append(("Verification", verdict(found["verification"])))
    ending += fault_rows(found["fault"]) if found["fault"] else []
    if ending:
        show("", facts(ending))


def _rewrite_lines(rewrites: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for each in rewrites:
        replaced = [Mention(**node) for node in each["replaced"]]
        yield from (
            f"  {line}" for line in RecordedRewrite(each["rule"], replaced, each["by"]).lines()
        )


def show_steps(found: Mapping[str, Any]) -> None:
    for index, step in enumerate(found["steps"]):
        title = f"{step['step']:03}-{step['pass']}: {counted(len(step['rewrites']), 'rewrite')}"
        _echo([*[""] * bool(index), title, *_rewrite_lines(step["rewrites"]), ""])
        _echo(step["diff"], _DIFF_COLOURS)


def show_fate(found: Mapping[str, Any]) -> None:
    for event in found["history"]:
        lines = [f"  {line}" for line in event["lines"]]
        done = [*_rewrite_lines(event["rewrites"]), *lines] or ["  nothing reads it any more"]
        _echo([f"{event['step']:03}-{event['pass']}", *done])
    _echo(["", f"{quoted(found['node'])} was {found['outcome']}"])
    if found["not_attention"] is not None:
        _echo([f"It was not taken as attention, because {found['not_attention']}"])


def show_why(found: Mapping[str, Any]) -> None:
    verb = "were fused" if found["fused"] else "were not fused"
    title = f"{' and '.join(map(quoted, found['nodes']))} {verb}:"
    _echo([title, *(f"  {reason}" for reason in found["reasons"])])


def show_listing(found: Mapping[str, Any]) -> None:
    _echo(found["listing"])
