"""Writing a lowered model, one weight at a time."""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from graphopt.errors import InputError
from graphopt.io import wire
from graphopt.io.lowering import Lowered, initializers_in
from graphopt.io.reading import Source
from graphopt.ir import dtypes
from graphopt.ir.tensor import Tensor

_PROTOBUF_LIMIT = 2**31 - 2**24  # with room for the tensors' headers
_SMALL_BYTES = 1024  # shape inference needs small tensors in the model itself
_PAGE_BYTES, _LINE_BYTES, _MAPPED_BYTES = 1 << 12, 64, 1 << 20


def data_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def has_own_data(model: Path) -> bool:
    """Whether `write_model` wrote this model, and its data file holds just its weights."""
    with suppress(OSError, ValueError, KeyError, DecodeError, InputError):
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            *_, last = wire.fields(data, 0, len(data))
        if last.number != wire.MODEL_GRAPH:  # protobuf's own writers put the opsets after it
            return False
        weights = initializers_in(Source(model).proto.graph)
        places = ({entry.key: entry.value for entry in each.external_data} for each in weights)
        own = (place for place in places if place.get("location") == _location(data_path(model)))
        end = max(int(place["offset"]) + int(place["length"]) for place in own)
        return end == data_path(model).stat().st_size
    return False


def size_of(lowered: Lowered) -> int:
    return lowered.proto.ByteSize() + sum(tensor.nbytes for tensor in lowered.weights.values())


def write_model(lowered: Lowered, path: Path, external: bool) -> None:
    """Write `path`, and `data_path(path)` if the weights are to be external or have to be."""
    external = external or size_of(lowered) > _PROTOBUF_LIMIT
    initializers, large = [], {}
    for name, tensor in lowered.weights.items():
        streams = tensor.dtype is not dtypes.STRING and (external or name not in lowered.nested)
        if streams and tensor.nbytes >= _SMALL_BYTES:
            large[name] = tensor
        else:
            initializers.append(tensor.to_proto(name))
    if large and external:
        initializers += _write_external(large, data_path(path))
        large = {}
    model = lowered.with_initializers(initializers)
    graph = model.graph.SerializeToString(deterministic=True)
    model.ClearField("graph")
    headers = [_initializer_header(name, tensor) for name, tensor in large.items()]
    length = len(graph) + sum(map(len, headers)) + sum(t.nbytes for t in large.values())
    with path.open("wb") as file:
        file.write(model.SerializeToString(deterministic=True))
        file.write(wire.field_header(wire.MODEL_GRAPH, length) + graph)
        for header, tensor in zip(headers, large.values(), strict=True):
            file.write(header)
            file.writelines(tensor.chunks())


def _initializer_header(name: str, tensor: Tensor) -> bytes:
    """All of an initializer's encoding that comes before its raw data."""
    fields = tensor.header(name).SerializeToString()
    fields += wire.field_header(wire.TENSOR_RAW_DATA, tensor.nbytes)
    return wire.field_header(wire.GRAPH_INITIALIZER, len(fields) + tensor.nbytes) + fields


def _location(path: Path) -> str:
    return os.fsencode(path.name).decode(errors="surrogateescape")  # whatever the locale


def _write_external(weights: dict[str, Tensor], path: Path) -> list[onnx.TensorProto]:
    location = _location(path)
    if not location.isprintable():
        raise InputError(f"a model cannot refer to {location}: give the output a name in UTF-8")
    protos = []
    with path.open("wb") as file:
        for name, tensor in weights.items():
            alignment = _PAGE_BYTES if tensor.nbytes >= _MAPPED_BYTES else _LINE_BYTES
            file.write(bytes(-file.tell() % alignment))  # onnxruntime maps the file
            proto = tensor.header(name)
            proto.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": location, "offset": file.tell(), "length": tensor.nbytes}
            for key, value in place.items():
                proto.external_data.add(key=key, value=str(value))
            file.writelines(tensor.chunks())
            protos.append(proto)
    return protos
