"""What serving needs to know of a model, read without onnx and without touching its weights."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from graphopt.errors import InputError
from graphopt.io import runtime, wire

_DOMAIN_PREFIX = "graphopt."
_OPSET_IMPORT, _METADATA, _GRAPH_INPUT = 8, 14, 11  # the numbers of fields in onnx.proto
_TO_SHAPE = (2, 1, 2)  # from an input: its type, as a tensor, and that one's shape
_DIM = _DOMAIN = _KEY = 1
_VALUE = 2
_LONGEST_POSITIVE = 9  # bytes of a number


@dataclass(frozen=True)
class Header:
    domain: str | None  # of its kernels, if it has any
    metadata: Mapping[str, str]
    inputs: Sequence[bytes]  # each a serialised ValueInfoProto


def _parts(message: wire.Data, number: int, within: wire.Field | None = None) -> Iterator[bytes]:
    start, end = (within.payload, within.end) if within else (0, len(message))
    found = (field for field in wire.fields(message, start, end) if field.number == number)
    return (message[field.payload : field.end] for field in found)


def _text(message: bytes, number: int) -> str:
    return next(_parts(message, number), b"").decode(errors="replace")


def _header_in(model: wire.Data) -> Header:
    domains = (_text(entry, _DOMAIN) for entry in _parts(model, _OPSET_IMPORT))
    graphs = (f for f in wire.fields(model, 0, len(model)) if f.number == wire.MODEL_GRAPH)
    return Header(
        next((name for name in domains if name.startswith(_DOMAIN_PREFIX)), None),
        {_text(entry, _KEY): _text(entry, _VALUE) for entry in _parts(model, _METADATA)},
        [value for graph in graphs for value in _parts(model, _GRAPH_INPUT, graph)],
    )


def read_header(model: Path | bytes) -> Header:
    try:
        if isinstance(model, bytes):
            return _header_in(model)
        if (text := runtime.as_binary(model)) is not None:
            return _header_in(text)
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _header_in(data)
    except (OSError, ValueError, DecodeError) as error:
        name = "the model" if isinstance(model, bytes) else model
        raise InputError(f"{name} cannot be read as an ONNX model: {error}") from None


def has_fixed_shape(value: bytes) -> bool:
    """Of one of a header's inputs."""

    def is_positive(dim: bytes) -> bool:
        numbers = (dim[f.payload : f.end] for f in wire.fields(dim, 0, len(dim)) if not f.number)
        return any(any(number) and len(number) <= _LONGEST_POSITIVE for number in numbers)

    for number in _TO_SHAPE:
        if (inner := next(_parts(value, number), None)) is None:
            return False
        value = inner
    return all(map(is_positive, _parts(value, _DIM)))
