"""The text formats that onnx saves: its own syntax, protobuf's text format, and JSON."""

from __future__ import annotations

import textwrap
import warnings
from pathlib import Path

import onnx
import onnx.parser
from google.protobuf import json_format
from google.protobuf import text_format as textproto

from graphopt.errors import InputError
from graphopt.io.validity import as_text

_BINARY_START = b"\x08"  # the tag of ir_version
_SHOWN_CHARACTERS = 400
_PARSE_ERRORS = (onnx.parser.ParseError, json_format.ParseError, textproto.ParseError)


def text_format(path: Path) -> str:
    """As in `onnx.load`, the suffix decides. Empty if it is not that of a text format."""
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix)
    return name if name and name != "protobuf" else ""


def is_text(path: Path) -> bool:
    """graphopt writes binary models, whatever they are to be called, and must read those too."""
    if not text_format(path):
        return False
    with path.open("rb") as file:
        return file.read(1) != _BINARY_START


def parse_text(path: Path) -> onnx.ModelProto:
    format = text_format(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # that onnx's own syntax is experimental
            return onnx.load_model_from_string(path.read_text("utf-8-sig"), format)
    except (*_PARSE_ERRORS, ValueError, RuntimeError) as error:
        cause = as_text(error.args[0]) if isinstance(error, _PARSE_ERRORS) else str(error)
        cause = textwrap.shorten(cause, _SHOWN_CHARACTERS)
        raise InputError(f"{path} is not an ONNX model in the {format} format: {cause}") from None
