"""`graphopt inspect`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphopt.cli.common import TARGETS, Command, echo_json
from graphopt.version import FORMAT_VERSION

if TYPE_CHECKING:
    from graphopt.passes.context import TargetOption


@click.command(cls=Command)
@click.argument("path", metavar="MODEL|DUMP_DIR", type=click.Path(exists=True, path_type=Path))
@click.option("--ir", is_flag=True, help="List the IR: a model's, or a dump's at its last step.")
@click.option("--hashes", is_flag=True, help="List a model's IR with each node's Merkle hashes.")
@click.option("--pass", "step", metavar="STEP", help="Show a pass's diff, by its number or name.")
@click.option("--node", metavar="NAME", help="Show what became of a node or a value.")
@click.option("--why", nargs=2, metavar="NAME NAME", help="Say why two nodes were not fused.")
@click.option(
    "--plan/--no-plan",
    default=True,
    help="Sum up what `optimize` would do with a model that is not optimised yet.",
)
@click.option(
    "--target", type=TARGETS, default="all", show_default=True, help="The devices to plan for."
)
@click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
def inspect(
    path: Path,
    ir: bool,
    hashes: bool,
    step: str | None,
    node: str | None,
    why: tuple[str, str] | None,
    plan: bool,
    target: TargetOption,
    as_json: bool,
) -> None:
    """Describe a model, or a folder that `optimize --dump-dir` wrote.

    Asked about a model's passes or nodes, it runs the passes first. It writes nothing.
    """
    if sum((ir or hashes, step is not None, node is not None, why is not None)) > 1:
        raise click.UsageError("give only one of --ir, --pass, --node and --why")
    if hashes and path.is_dir():
        raise click.UsageError("a dump has its hashes in its .hashes files")
    from graphopt.explain import questions, summaries, views
    from graphopt.explain.dumps import read_dump
    from graphopt.explain.record import Record

    def record() -> Record:
        return read_dump(path) if path.is_dir() else summaries.planned(path, target)

    show: Callable[[Mapping[str, Any]], None]
    found: dict[str, Any]
    if step is not None:
        show, found = views.show_steps, {"steps": questions.step(record(), step)}
    elif node is not None:
        show, found = views.show_fate, questions.fate(record(), node)
    elif why is not None:
        show, found = views.show_why, questions.why_apart(record(), *why)
    elif path.is_dir() and ir:
        show, found = views.show_listing, {"listing": record().stages[-1].listing}
    elif path.is_dir():
        show, found = views.show_record, summaries.of_record(record())
    elif ir or hashes:
        show, found = views.show_listing, {"listing": summaries.model_listing(path, hashes)}
    else:
        show, found = views.show_model, summaries.of_model(path)
        found["plan"] = summaries.of_record(record()) if plan and not found["optimised"] else None
    if as_json:
        echo_json({"format": FORMAT_VERSION, **found})
    else:
        show(found)
