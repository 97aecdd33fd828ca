"""`graphopt optimize`."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from graphopt.cli.common import (
    FILE,
    TARGETS,
    Command,
    check_options,
    echo_json,
    parse_axes,
    reading_options,
    size_options,
    warn,
)
from graphopt.errors import InputError, VerificationError
from graphopt.platforms import PLATFORMS


@click.command(cls=Command)
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="The optimised model or folder.  [default: MODEL.opt.onnx, or FOLDER.opt]",
)
@click.option(
    "--external-data",
    is_flag=True,
    help="Put the weights in OUTPUT.data, which onnxruntime maps and does not copy.",
)
@click.option(
    "--target",
    type=TARGETS,
    default="all",
    show_default=True,
    help="The devices to plan for. onnx: standard operators only, and no library.",
)
@click.option(
    "--fuse",
    type=click.Choice(["auto", "always", "never"]),
    default="auto",
    show_default=True,
    help="always: ignore the cost model.",
)
@click.option(
    "--precision",
    type=click.Choice(["fp16", "bf16", "int8", "int4"]),
    help="Use fewer bits wherever the budget allows: --max-error and its like, or a default.",
)
@click.option(
    "--keep",
    multiple=True,
    metavar="GLOB",
    help="Leave these nodes out of every fusion, and at their precision.",
)
@click.option(
    "--arch",
    multiple=True,
    metavar="sm_NN...",
    help="CUDA architectures.  [default: the GPUs present, else sm_75, sm_80 and sm_90]",
)
@click.option(
    "--platform",
    multiple=True,
    metavar="NAME...",
    help=f"Build a library for each of: {', '.join(PLATFORMS)}.  [default: this machine's]",
)
@click.option("--opset", type=int, metavar="N", help="Convert the model to this opset first.")
@click.option(
    "--dynamic",
    multiple=True,
    callback=parse_axes,
    metavar="[INPUT:]0=batch...",
    help="Free a batch that is fixed, in this input or in all of them.",
)
@reading_options
@size_options("Fix an input's shape.", "Fix a named dim.")
@click.option(
    "--tune", is_flag=True, help="Time each kernel's schedules on this machine; keep the fastest."
)
@click.option("--verify/--no-verify", default=True, help="Check the result against the original.")
@check_options
@click.option("--passes", metavar="A,B", help="Run only these passes.")
@click.option("--skip", multiple=True, metavar="A,B", help="Leave these passes out.")
@click.option(
    "--dump-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the IR here after each pass that changes it, and each fusion's loops.",
)
@click.option("--dump-onnx", is_flag=True, help="With --dump-dir, write each step as a model too.")
@click.option("--report", type=FILE, metavar="FILE.html", help="Write a page about the run.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def optimize(
    model: Path, output: Path | None, as_json: bool, external_data: bool, **options: Any
) -> None:
    """Write a smaller model, and a library of fused kernels beside it.

    MODEL may be a folder: its models then share one library, and its other files are copied.

    Exits 0 on success, 1 if the result fails verification, and 2 on bad usage or input. An
    inconclusive check exits 0, or 1 with --strict.
    """
    # A graph is many small objects, and few of them are garbage: least of all the older ones.
    gc.set_threshold(200_000, 1000)
    from graphopt.driver import api
    from graphopt.explain import terminal
    from graphopt.results.folder import default_folder, refuse_replacing
    from graphopt.results.model import default_output, paths_of, refuse_overwriting

    extras = {"report": options["report"], "dumps": options["dump_dir"]}
    explained = {role: path for role, path in extras.items() if path is not None}
    if model.is_dir():
        output = output or default_folder(model)
        refuse_replacing(output, model)
        for path in explained.values():
            if path.resolve().is_relative_to(output.resolve()):
                raise InputError(f"{path} cannot be inside {output}, which is replaced whole")
        if report := explained.get("report"):  # each model has its own
            explained["report"] = report.with_stem(f"{report.stem}.*")
    else:
        output = output or default_output(model)
        refuse_overwriting(output, [model])
    taken = dict.fromkeys(options["inputs"], "the file of inputs")
    taken |= dict.fromkeys(options["custom_ops"], "the library of custom operators")
    for path in paths_of(output):
        if path.resolve() in (each.resolve() for each in options["custom_ops"]):
            raise InputError(f"writing {path} would overwrite the library of custom operators")
    taken |= dict.fromkeys(paths_of(output), "the output")
    for path, role in taken.items():
        if path.resolve() in (each.resolve() for each in explained.values()):
            raise InputError(f"{path} is {role}, and cannot be anything else as well")
    try:
        with terminal.progress_display() as progress:
            optimised = api.optimize(model, progress=progress, **options)
            progress("Writing", None)
            files = explained | optimised.save(output, external_data)
    except VerificationError as error:
        is_wrong = error.stats["verification"]["status"] == "failed"
        rows = _reproduced(error, output.with_suffix(".repro"), explained) if is_wrong else []
        rows += [(role.title(), str(path)) for role, path in explained.items() if role in extras]
        if as_json:
            _echo_stats(error.stats, explained)
        message = terminal.failure_text(error, error.stats["fault"], rows)
        raise click.ClickException(message) from None
    warn(optimised.stats["warnings"])
    (_echo_stats if as_json else terminal.show_summary)(optimised.stats, files)
    advice = "The result is not known to be right. With --strict, it would not be written."
    terminal.warn_if_inconclusive(optimised.stats["verification"], advice)


def _echo_stats(stats: Mapping[str, Any], files: Mapping[str, Path]) -> None:
    echo_json({**stats, "files": {role: str(path) for role, path in files.items()}})


def _reproduced(
    error: VerificationError, folder: Path, files: dict[str, Path]
) -> list[tuple[str, str]]:
    """Save the reproducer, add it to the files, and say what to tell the user."""
    from graphopt.explain.wording import counted

    if error.reproducer is None:
        return [("Reproducer", "none was found")]
    try:
        command = error.reproducer.save(folder)
    except (InputError, OSError) as trouble:  # the failed check matters more
        return [("Reproducer", f"not written: {trouble}")]
    files["reproducer"] = folder
    size = counted(error.reproducer.nodes, "node")
    return [("Reproducer", f"{folder}, a model of {size}. This fails on it:"), ("", command)]
