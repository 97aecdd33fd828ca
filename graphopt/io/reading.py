"""Opening a model file. Weights, embedded or external, are located but not read."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from graphopt.errors import InputError
from graphopt.io import wire
from graphopt.io.formats import is_text, parse_text
from graphopt.io.validity import check_text
from graphopt.ir import dtypes
from graphopt.ir.tensor import FileRange, OpenFile, Tensor
from graphopt.ir.types import MAX_RANK

_LEFT_IN_FILE_BYTES = 1 << 12
_MAX_ELEMENTS = 1 << 56
_MAX_DIGITS = 20


def checked_shape(name: str, dims: Sequence[int]) -> tuple[int, ...]:
    if len(dims) > MAX_RANK:
        raise InputError(f"the tensor {name!r} has more than {MAX_RANK} axes")
    if min(dims, default=0) < 0 or math.prod(filter(None, dims)) > _MAX_ELEMENTS:
        raise InputError(f"the tensor {name!r} cannot have the shape {list(dims)}")
    return tuple(dims)


class Source:
    """A parsed model, and the means to reach its weights."""

    def __init__(self, model: onnx.ModelProto | str | os.PathLike[str]) -> None:
        self.data_files: dict[Path, OpenFile] = {}
        self._left_in_file: dict[int, FileRange] = {}
        self.path = None if isinstance(model, onnx.ModelProto) else Path(model)
        self.proto = model if isinstance(model, onnx.ModelProto) else self._parse(Path(model))
        if not self.proto.HasField("graph") or not self.proto.ir_version:
            raise InputError(f"{self.path or 'the model'} is not an ONNX model: it has no graph")

    @property
    def files(self) -> list[Path]:
        return [*([self.path] if self.path else []), *self.data_files]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files) or self.proto.ByteSize()

    def _parse(self, path: Path) -> onnx.ModelProto:
        file = OpenFile(path)
        if not file.size:
            raise InputError(f"{path} is empty")
        with mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ) as data:
            if data[:23] == b"version https://git-lfs":
                raise InputError(f"{path} is a Git LFS pointer, not a model: run `git lfs pull`")
            if is_text(path):
                return parse_text(path)
            try:
                return self._parse_around_weights(data, file)
            except DecodeError as error:
                if data[4:8] == b"ORTM":
                    raise InputError(f"{path} is in onnxruntime's own format, not ONNX") from None
                if "depth" in str(error).lower():
                    raise InputError(f"{path} nests graphs deeper than protobuf can read") from None
                raise InputError(f"{path} is cut off, or is not an ONNX model: {error}") from None

    def _parse_around_weights(self, data: mmap.mmap, file: OpenFile) -> onnx.ModelProto:
        model = onnx.ModelProto()
        for field in wire.fields(data, 0, len(data)):
            if field.number != wire.MODEL_GRAPH:
                model.MergeFromString(data[field.start : field.end])
                continue
            parsed = field.payload
            for part in wire.fields(data, field.payload, field.end):
                large = part.end - part.payload > _LEFT_IN_FILE_BYTES
                if part.number != wire.GRAPH_INITIALIZER or not large:
                    continue
                for raw in wire.fields(data, part.payload, part.end):
                    if raw.number == wire.TENSOR_RAW_DATA:
                        model.graph.MergeFromString(data[parsed : part.start])
                        parsed = part.end
                        bytes_at = FileRange(file, raw.payload, raw.end - raw.payload)
                        self._left_in_file[len(model.graph.initializer)] = bytes_at
                        header = data[part.payload : raw.start] + data[raw.end : part.end]
                        model.graph.initializer.add().MergeFromString(header)
                        break
            model.graph.MergeFromString(data[parsed : field.end])
        return model

    def tensor(self, proto: onnx.TensorProto, index: int | None = None) -> Tensor:
        """`index` is its place among the main graph's initializers, if it is one of them."""
        stored = None if index is None else self._left_in_file.get(index)
        dtype, shape = dtypes.from_code(proto.data_type), checked_shape(proto.name, proto.dims)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            stored = self._external(proto)
        try:
            tensor = Tensor.from_proto(proto) if stored is None else Tensor(dtype, shape, stored)
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(f"the tensor {proto.name!r} is damaged: {error}") from None
        if dtype is dtypes.STRING and len(proto.string_data) != tensor.size:
            held = f"{len(proto.string_data)} strings"
        elif dtype.bits and tensor.nbytes != dtype.bytes_of(tensor.size):
            held = f"{tensor.nbytes} bytes"
        else:
            return tensor
        raise InputError(
            f"the tensor {proto.name!r} holds {held}, which is not {dtype}{list(shape)}"
        )

    def _external(self, proto: onnx.TensorProto) -> FileRange:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, what = entries.get("location", ""), f"the data of {proto.name!r}"
        check_text(*entries.values())
        if self.path is None:
            raise InputError(f"{what} is in {location}: pass the model's path, not a ModelProto")
        location = os.fsdecode(location.encode())  # its bytes name the file, in any locale
        path = self.path.parent / location
        if path not in self.data_files:
            if not _is_beside(self.path, location):
                raise InputError(f"{what} is in {location!r}, outside the model's folder")
            self.data_files[path] = OpenFile(path, f"the external data of {self.path}")
        file, dtype = self.data_files[path], dtypes.from_code(proto.data_type)
        numbers = (entries.get(key, "0") for key in ("offset", "length"))
        if not all(text.isdecimal() and len(text) <= _MAX_DIGITS for text in numbers):
            raise InputError(f"{what} has an offset or a length that is not a number")
        offset = int(entries.get("offset", 0))
        implied = (
            dtype.bytes_of(math.prod(proto.dims)) if dtype.bits else max(file.size - offset, 0)
        )
        length = int(entries.get("length", 0)) or implied
        if offset + length > file.size:
            raise InputError(f"{path} has {file.size} bytes, but {what} ends at {offset + length}")
        return FileRange(file, offset, length)


def _is_beside(model: Path, location: str) -> bool:
    """As in onnxruntime, a link may lead where the model's own does: to a cache's blobs."""
    if Path(location).is_absolute() or "\0" in location:
        return False
    data = Path(os.path.realpath(model.parent / location))
    return any(map(data.is_relative_to, (model.parent.resolve(), model.resolve().parent)))
