"""`graphopt extract`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from graphopt.cli.common import FILE, Command, echo_json


@click.command(cls=Command)
@click.argument("model", type=FILE)
@click.option("-o", "--output", type=FILE, required=True, help="The part, as a model.")
@click.option(
    "--from",
    "inputs",
    multiple=True,
    metavar="NAME...",
    help="The tensors that become its inputs.  [default: the model's inputs]",
)
@click.option(
    "--to",
    "outputs",
    multiple=True,
    metavar="NAME...",
    help="The tensors that become its outputs.  [default: the model's outputs]",
)
@click.option("--external-data", is_flag=True, help="Put the weights in OUTPUT.data.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def extract(
    model: Path,
    output: Path,
    inputs: Sequence[str],
    outputs: Sequence[str],
    external_data: bool,
    as_json: bool,
) -> None:
    """Cut out the part of a model between some tensors, with their types inferred.

    A node's name stands for its outputs. An input of the model that the part still needs stays
    an input.
    """
    from graphopt.driver import api
    from graphopt.explain import terminal

    if not inputs and not outputs:
        raise click.UsageError("give --from, --to, or both")
    part = api.extract(model, inputs, outputs)
    files = part.save(output, external_data)
    if as_json:
        echo_json({**part.stats, "files": {role: str(path) for role, path in files.items()}})
    else:
        terminal.show_part(part.stats, files)
