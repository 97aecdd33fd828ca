"""Constant tensors, whose bytes stay where they are until something needs them."""

from __future__ import annotations

import hashlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from graphopt.errors import InputError
from graphopt.ir import dtypes
from graphopt.ir.dtypes import DType

Array: TypeAlias = NDArray[Any]

_CHUNK_BYTES = 1 << 22
_SPARE_DESCRIPTORS = 128


class OpenFile:
    """A file that stays open while any tensor is in it, whatever becomes of its name."""

    def __init__(self, path: Path, role: str = "the model") -> None:
        if not path.is_file():
            raise InputError(f"{path}, {role}, is {'not a file' if path.exists() else 'missing'}")
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        self.size = os.fstat(self.descriptor).st_size
        weakref.finalize(self, os.close, self.descriptor)
        _allow_descriptors(self.descriptor + _SPARE_DESCRIPTORS)


def _allow_descriptors(wanted: int) -> None:
    """An exporter may write a file for each weight, and the usual soft limit is only 1,024."""
    if sys.platform != "win32":  # where it is 8,192, and cannot be raised
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < wanted:
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


@dataclass(frozen=True)
class FileRange:
    file: OpenFile
    offset: int
    length: int

    def read(self, start: int, count: int) -> bytes:
        """Through a brief mapping, since threads and forked processes share a file's position."""
        if not count:
            return b""
        file, first = self.file, self.offset + start
        if first + count > os.fstat(file.descriptor).st_size:
            raise InputError(f"{file.path} became shorter while graphopt was reading it")
        lead = first % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(
            file.descriptor, lead + count, access=mmap.ACCESS_READ, offset=first - lead
        ) as mapped:
            return mapped[lead:]


class Tensor:
    """An immutable tensor, backed by bytes, a range of a file, or a recipe for an array.

    Strings, which have no raw form, are backed by their serialised TensorProto.
    """

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        source: bytes | FileRange | Callable[[], Array],
    ) -> None:
        self.dtype, self.shape, self._source = dtype, shape, source

    @staticmethod
    def of(array: Array) -> Tensor:
        if array.dtype.kind in "OSU" or not dtypes.from_numpy(array.dtype).is_plain:
            return Tensor.from_proto(numpy_helper.from_array(array))
        return Tensor(dtypes.from_numpy(array.dtype), array.shape, array.tobytes())

    @staticmethod
    def from_proto(proto: onnx.TensorProto) -> Tensor:
        dtype, shape = dtypes.from_code(proto.data_type), tuple(proto.dims)
        if dtype is dtypes.STRING:
            bare = onnx.TensorProto(data_type=dtype.code, string_data=proto.string_data)
            return Tensor(dtype, shape, bare.SerializeToString())
        if not proto.HasField("raw_data"):
            proto = numpy_helper.from_array(numpy_helper.to_array(proto))
        return Tensor(dtype, shape, proto.raw_data)

    def header(self, name: str = "") -> onnx.TensorProto:
        return onnx.TensorProto(name=name, data_type=self.dtype.code, dims=self.shape)

    def to_proto(self, name: str = "") -> onnx.TensorProto:
        proto = self.header(name)
        if self.dtype is dtypes.STRING:
            proto.MergeFromString(self.read())
        else:
            proto.raw_data = self.read()
        return proto

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if isinstance(self._source, bytes):
            return len(self._source)
        if isinstance(self._source, FileRange):
            return self._source.length
        return self.size * self.dtype.size

    def chunks(self) -> Iterator[bytes]:
        if isinstance(self._source, FileRange):
            for start in range(0, self.nbytes, _CHUNK_BYTES):
                yield self._source.read(start, min(_CHUNK_BYTES, self.nbytes - start))
        else:
            yield self._source if isinstance(self._source, bytes) else self._source().tobytes()

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def elements(self, start: int, count: int) -> bytes:
        """A run of elements in row-major order, without reading a whole file's worth."""
        start, count = start * self.dtype.size, count * self.dtype.size
        if isinstance(self._source, FileRange):
            return self._source.read(start, count)
        return self.read()[start : start + count]

    def array(self) -> Array:
        if callable(self._source):
            return self._source().reshape(self.shape)
        if self.dtype.is_plain:
            return np.frombuffer(self.read(), self.dtype.numpy).reshape(self.shape)
        return numpy_helper.to_array(self.to_proto())

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return Tensor(self.dtype, shape, self._source)

    @cached_property
    def sample(self) -> bytes:
        """A few bytes that tell most tensors of one type and shape apart."""
        if not self.dtype.is_plain:
            return self.digest
        count = min(self.size, 32)
        return self.elements((self.size - count) // 2, count)

    @cached_property
    def digest(self) -> bytes:
        state = hashlib.sha256(f"{self.dtype.code}{self.shape}".encode())
        for chunk in self.chunks():
            state.update(chunk)
        return state.digest()[:16]
