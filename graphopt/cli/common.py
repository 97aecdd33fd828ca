"""What the commands share: exit codes, and the spelling of shapes and lists."""

from __future__ import annotations

import json
import math
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from graphopt.errors import GraphoptError
from graphopt.platforms import PLATFORMS

_SHAPE = re.compile(r"(?:(.*):)?\[?(\d+(?:, ?\d+)*)?\]?", re.DOTALL)
_AXIS = re.compile(r"(?:(.*):)?(\d+)=(.+)", re.DOTALL)
_LISTS = {
    "--arch": r"sm_\d+",
    "--dim": r".+=\d+",
    "--dynamic": r".*:\d+=.+",
    "--from": r".+",
    "--input-shape": r".*:\d+(,\d+)*",
    "--platform": "|".join(PLATFORMS),
    "--to": r".+",
}
Function = Callable[..., None]
FILE = click.Path(dir_okay=False, path_type=Path)
TARGETS = click.Choice(["all", "cuda", "cpu", "onnx"])


class _Trouble(click.ClickException):
    exit_code = 2


class Number(click.FloatRange):
    """NaN is within every range, as far as click can tell."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Let one flag take several values, as in `--input-shape a:1,2 b:3`."""
        spread: list[str] = []
        for word in args:
            flag = spread[-2] if len(spread) > 1 else ""
            continues = (
                flag in _LISTS and not word.startswith("-") and re.fullmatch(_LISTS[flag], word)
            )
            spread += [flag, word] if continues else [word]
        return super().parse_args(ctx, spread)

    def invoke(self, ctx: click.Context) -> Any:
        # Unwinding removes the drafts. The exit codes are a shell's, as 1 has a meaning here.
        earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except MemoryError:
            raise _Trouble("out of memory") from None
        except (BrokenPipeError, click.ClickException, click.Abort, click.exceptions.Exit):
            raise  # the group deals with them
        except (GraphoptError, OSError) as error:
            from graphopt.ir.text import printable

            raise _Trouble(printable(str(error))) from None
        except Exception:  # Python would exit 1, which CI would read as a verdict
            click.echo(traceback.format_exc(), err=True)
            raise _Trouble("this is a fault in graphopt; please report it with the above") from None
        finally:
            signal.signal(signal.SIGTERM, earlier)


def reading_options(command: Function) -> Function:
    """Those by which a user says what they read of the outputs."""
    command = click.option(
        "--last-token",
        multiple=True,
        metavar="OUTPUT",
        help="This output keeps its last position alone. Repeatable.",
    )(command)
    return click.option(
        "--padding",
        type=click.Choice(["keep", "zero"]),
        default="keep",
        show_default=True,
        help="zero: outputs are zeros at the positions that the attention mask hides.",
    )(command)


def check_options(command: Function) -> Function:
    """Those of a numeric comparison."""
    limits = {
        "--max-error": "The most that any element may be off by.",
        "--max-relative-error": "The most that an output may be off by, over its own norm.",
        "--min-cosine": "The least cosine similarity of an output.",
        "--min-top1": "The least share of rows that agree on their largest element.",
    }
    options = [
        click.option(
            "--inputs",
            type=click.Path(path_type=Path),
            multiple=True,
            help="An .npz file, a test_data_set folder, or a folder of those. Repeatable.",
        ),
        click.option("--strict", is_flag=True, help="Exit 1 if the check is inconclusive."),
        click.option(
            "--custom-ops",
            type=FILE,
            multiple=True,
            metavar="LIB",
            help="A library with the model's own operators. Repeatable.",
        ),
        click.option("--rtol", type=Number(0), help="The check's relative tolerance."),
        click.option("--atol", type=Number(0), help="The check's absolute tolerance."),
        *(
            click.option(
                flag, multiple=True, callback=_parse_bounds, metavar="[OUTPUT=]X", help=help
            )
            for flag, help in limits.items()
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _parse_bounds(
    _: click.Context, __: click.Parameter, given: tuple[str, ...]
) -> dict[str, float]:
    pairs = (text.rpartition("=") for text in given)
    return {output: click.FLOAT(number) for output, _, number in pairs}


def size_options(shape_help: str, dim_help: str) -> Callable[[Function], Function]:
    """`--input-shape` and `--dim`."""
    shapes = click.option(
        "--input-shape",
        "input_shapes",
        multiple=True,
        callback=_parse_shapes,
        metavar="NAME:1,3,224,224...",
        help=shape_help,
    )
    dims = click.option(
        "--dim", "dims", multiple=True, callback=_parse_dims, metavar="NAME=N...", help=dim_help
    )
    return lambda command: shapes(dims(command))


def echo_json(found: Mapping[str, Any]) -> None:
    click.echo(json.dumps(found, indent=1))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)


def _parse_shapes(
    _: click.Context, __: click.Parameter, given: tuple[str, ...]
) -> dict[str, list[int]]:
    shapes = {}
    for text in given:
        if (match := _SHAPE.fullmatch(text)) is None:
            raise click.BadParameter(f"{text!r} is not like input:1,3,224,224")
        shapes[match[1] or ""] = [int(size) for size in match[2].split(",")] if match[2] else []
    return shapes


def parse_axes(
    _: click.Context, __: click.Parameter, given: tuple[str, ...]
) -> dict[str, dict[int, str]]:
    axes: dict[str, dict[int, str]] = {}
    for text in given:
        if (match := _AXIS.fullmatch(text)) is None:
            raise click.BadParameter(f"{text!r} is not like input:0=batch")
        axes.setdefault(match[1] or "", {})[int(match[2])] = match[3]
    return axes


def _parse_dims(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, int]:
    pairs = [text.rpartition("=") for text in given]
    for name, equals, size in pairs:
        if not name or not size.isdecimal():
            raise click.BadParameter(f"{name + equals + size!r} is not like batch=1")
    return {name: int(size) for name, _, size in pairs}
