"""Just enough of protobuf's wire format to step over a model's weights without copying them."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from google.protobuf.message import DecodeError

Data: TypeAlias = bytes | mmap.mmap
MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class Field(NamedTuple):
    number: int  # 0 for a field that is not length-delimited
    start: int
    payload: int
    end: int


def _varint(data: Data, at: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(at, min(end, at + 10)):
        value |= (data[position] & 0x7F) << 7 * (position - at)
        if data[position] < 0x80:
            return value, position + 1
    raise DecodeError("a number is cut off")


def fields(data: Data, start: int, end: int) -> Iterator[Field]:
    while start < end:
        tag, at = _varint(data, start, end)
        if tag & 7 == _DELIMITED:
            length, at = _varint(data, at, end)
            field = Field(tag >> 3, start, at, at + length)
        elif tag & 7 == _VARINT:
            field = Field(0, start, at, _varint(data, at, end)[1])
        elif tag & 7 in (_FIXED64, _FIXED32):
            field = Field(0, start, at, at + (8 if tag & 7 == _FIXED64 else 4))
        else:
            raise DecodeError("a field has no valid type")
        if field.end > end:
            raise DecodeError("a field is cut off")
        yield field
        start = field.end


def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a length-delimited field."""
    header = bytearray([number << 3 | _DELIMITED])
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])
