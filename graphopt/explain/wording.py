"""Sentences that the terminal and the report both use."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from graphopt.explain.record import Mention
from graphopt.ir.text import quoted

_DEVICE_TITLES = {"cpu": "On a CPU", "cuda": "On CUDA"}
_LEAST_SHARE = 0.01  # that is worth a line in a summary


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def tuning_note(choices: Sequence[Mapping[str, Any]]) -> str:
    undone = sum(choice["tuning"] is None for choice in choices)
    changed = sum(bool(choice["tuning"] and choice["tuning"]["device"]) for choice in choices)
    cached = sum(choice["cached"] for choice in choices)
    kernels = f"{counted(len(choices), 'kernel')} timed ({cached} in an earlier run)"
    return f"{kernels}: {changed} rescheduled, {undone} left to onnxruntime"


def mention(stored: Mapping[str, Any]) -> str:
    return str(Mention(**stored))


def verdict_notes(found: Mapping[str, Any]) -> list[str]:
    notes = [found["detail"]] if found["detail"] else []
    if found["max_error"] is not None:
        notes.append(f"largest difference {found['max_error']:.1e}")
    if found.get("kernels_checked"):
        notes.append(f"{counted(found['kernels_checked'], 'kernel')} checked")
    return notes


def precision_notes(found: Mapping[str, Any]) -> list[str]:
    """What was narrowed and on what evidence, and then what was kept wider, a line to a reason."""
    converted = ", ".join(f"{count:,} in {name}" for name, count in found["converted"].items())
    notes = [f"{converted or 'nothing to convert'}; the budget is {' '.join(found['budget'])}"]
    if found["made_up_inputs"]:
        notes.append("chosen on made-up inputs alone: give real ones with --inputs")
    if not found["converted"].keys().isdisjoint(("int4", "int8")):
        notes.append("on a CPU it needs its library: without that, it is slower than the original")
    groups: dict[tuple[str | None, str], list[str]] = {}
    for each in found["kept"]:
        groups.setdefault((each["precision"], each["reason"]), []).append(quoted(each["name"]))
    for (precision, reason), (first, *others) in groups.items():
        names = f"{first} and {len(others)} more" if others else first
        notes.append(f"{f'in {precision}' if precision else 'unchanged'}: {names}; {reason}")
    return notes


def fault_rows(fault: Mapping[str, Any]) -> list[tuple[str, str]]:
    if fault["pass"] == "import":
        return [("At fault", "reading or writing the model: it is wrong with no pass at all")]
    is_converter = fault["pass"] == "opset"
    step = "the conversion of the opset" if is_converter else f"the pass {fault['pass']}"
    rows = [] if fault["kernels"] else [("At fault", step)]
    for kernel in fault["kernels"]:
        rows.append(("At fault", f"the fusion {kernel['name']}"))
        rows += [("", f"  {mention(node)}") for node in kernel["nodes"]]
    label = "Rewrite" if len(fault["rewrites"]) == 1 else "Suspect"
    rows += [(label, f"{each['rule']}, at {mention(each['node'])}") for each in fault["rewrites"]]
    if fault["tensor"] is not None:
        rows.append(("First wrong", f"%{quoted(fault['tensor'])}, after step {fault['step']}"))
    if is_converter:
        return [*rows, ("To avoid it", "leave out --opset, or export the model at that opset")]
    rows.append(("To avoid it", shlex.join(fault["advice"])))
    tried = "no longer fails" if fault["advice_verified"] else "still fails, for another reason"
    return [*rows, ("", f"(tried: with this added, verification {tried})")]


def padding_note(found: Mapping[str, Any]) -> str:
    if found["kernels"]:
        return (
            f"on a CPU, {counted(found['kernels'], 'call')} skip the unread rows of {found['rows']}"
        )
    return f"all rows of {found['rows']} are computed, because {found['reason']}"


def suggestion_note(advice: Mapping[str, str]) -> str:
    return f"{advice['option']} {shlex.quote(advice['value'])}, if {advice['if']}"


def _left_note(left: Mapping[str, Any]) -> str:
    note = f"{left['share']:4.0%} in {left['count']:,} {quoted(left['operator'])}"
    note += f": {left['reason']}" if left["reason"] else ""
    return f"{note} ({left['flag']} would take it)" if left["flag"] else note


def account_rows(account: Mapping[str, Any], most: int | None = None) -> list[tuple[str, str]]:
    """For each device, its kernels, and then what is left: all of it, or the `most` that matter."""
    rows = []
    for device, own in account.items():
        calls = f"{counted(own['calls'], 'call')} of {counted(own['kernels'], 'kernel')}"
        left = counted(sum(each["count"] for each in own["left"]), "node")
        title = f"{own['share']:.0%} of the work is in {calls}; onnxruntime keeps {left}"
        shown = [each for each in own["left"] if most is None or each["share"] >= _LEAST_SHARE]
        rows += [
            (_DEVICE_TITLES[device], title),
            *(("", _left_note(each)) for each in shown[:most]),
        ]
    return rows
