"""Feeds as users store them: .npz files, ONNX's test_data_set folders, and folders of those."""

from __future__ import annotations

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from graphopt.errors import InputError
from graphopt.ir.model import Model

_NUMBERED_INPUT = re.compile(r"input_(\d+)\.pb")


def _numbered(folder: Path) -> dict[int, Path]:
    matches = ((_NUMBERED_INPUT.fullmatch(path.name), path) for path in folder.iterdir())
    return {int(match[1]): path for match, path in matches if match}


def sets_in(path: Path) -> list[Path]:
    """Each file or folder that holds one set of feeds."""
    if not path.is_dir() or _numbered(path):
        return [path]
    shown = sorted(each for each in path.iterdir() if not each.name.startswith("."))
    found = [p for p in shown if (_numbered(p) if p.is_dir() else p.suffix.lower() == ".npz")]
    if not found:
        raise InputError(f"{path} has no .npz file, no input_0.pb, and no folder with one")
    return found


def read(path: Path, model: Model) -> dict[str, Any]:
    if path.is_dir():
        return _read_protos(path, model)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        # An array of objects is a pickle, which could run anything.
        hint = "; save strings with .astype(str)" if "Object arrays" in str(error) else ""
        complaint = f"{path} is not a file of arrays as numpy.savez writes: {error}{hint}"
        raise InputError(complaint) from None


def _read_protos(folder: Path, model: Model) -> dict[str, Any]:
    """A value goes by its name if that is an input's, and otherwise by its file's number."""
    infos = sorted(model.graph.shell.input, key=lambda info: info.name in model.defaults)
    feeds = {}
    for number, path in _numbered(folder).items():
        if number >= len(infos):
            raise InputError(f"{path} is one too many: the model has {len(infos)} inputs")
        try:
            name, value = _read_proto(path, infos[number].type)
        except (
            DecodeError,
            TypeError,
            ValueError,
            KeyError,
            onnx.checker.ValidationError,
        ) as error:
            raise InputError(f"{path} is not a value as onnx writes one: {error}") from None
        feeds[name if any(info.name == name for info in infos) else infos[number].name] = value
    return feeds


def _read_proto(path: Path, type: onnx.TypeProto) -> tuple[str, Any]:
    if type.HasField("sequence_type"):
        sequence = onnx.SequenceProto.FromString(path.read_bytes())
        return sequence.name, numpy_helper.to_list(sequence)
    if type.HasField("optional_type"):
        optional = onnx.OptionalProto.FromString(path.read_bytes())
        return optional.name, numpy_helper.to_optional(optional)
    if type.HasField("map_type"):
        pairs = onnx.MapProto.FromString(path.read_bytes())
        return pairs.name, numpy_helper.to_dict(pairs)
    tensor = onnx.TensorProto.FromString(path.read_bytes())
    return tensor.name, numpy_helper.to_array(tensor, str(path.parent))
