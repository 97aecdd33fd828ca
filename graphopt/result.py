"""What `optimize` returns, and how it is saved."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from graphopt.errors import InputError
from graphopt.files import staging_beside, turn_in
from graphopt.io.formats import text_format
from graphopt.io.lowering import Lowered
from graphopt.io.writing import data_path, write_model
from graphopt.ir.model import CALL_DOMAIN
from graphopt.library.sources import SUPPORT_FOLDERS
from graphopt.serving import library_path
from graphopt.version import FORMAT_VERSION

_MANIFEST = "manifest.json"
_MAX_PROTO_BYTES = 2**31


def default_output(model: Path) -> Path:
    stem = model.stem if text_format(model) else model.name
    return model.with_name(f"{stem.removesuffix('.onnx')}.opt.onnx")


def kernels_path(model: Path) -> Path:
    return model.with_suffix(".kernels")


def paths_of(model: Path) -> dict[str, Path]:
    """All that may be written for an output, by role, the model last."""
    beside = {"library": library_path, "kernels": kernels_path, "data": data_path}
    return {role: path_of(model) for role, path_of in beside.items()} | {"model": model}


def _has_foreign_library(model: Path) -> bool:
    """One of graphopt's lies beside its sources, or else holds the name of its domain."""
    library = library_path(model)
    if not library.is_file() or (kernels_path(model) / _MANIFEST).exists():
        return False
    return re.search(rf"{CALL_DOMAIN}\.\w+\0".encode(), library.read_bytes()) is None


def refuse_overwriting(target: Path, originals: Sequence[Path]) -> None:
    """Refuse an output whose files would destroy something that graphopt did not write."""
    with turn_in(target.parent):  # halfway through another save, its files look like a stranger's
        _refuse_overwriting(target, originals)


def _refuse_overwriting(target: Path, originals: Sequence[Path]) -> None:
    special = target.exists() and not target.is_file()  # a rename would replace /dev/null
    if special or target in (library_path(target), folder := kernels_path(target)):
        raise InputError(f"{target} cannot be the output: name a file such as model.opt.onnx")
    for path in (target, data_path(target), library_path(target)):
        if path.exists() and any(path.samefile(each) for each in originals if each.exists()):
            raise InputError(f"writing {path} would overwrite the original model")
    if (
        folder.exists()
        and not (folder / _MANIFEST).exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise InputError(f"{folder} is in the way, and graphopt did not write it")


def _put_in_place(
    draft: Mapping[str, Path], final: Mapping[str, Path], discarded: Path
) -> dict[str, Path]:
    written = {role: each for role, each in final.items() if draft[role].exists()}
    if "library" in written and _has_foreign_library(final["model"]):
        raise InputError(f"{final['library']} is in the way, and graphopt did not write it")
    if (final["kernels"] / _MANIFEST).exists():  # an earlier run's
        final["kernels"].replace(discarded)
        if "library" not in written:
            final["library"].unlink(missing_ok=True)
    if "data" in written:  # the earlier model must never be found with these weights
        final["model"].unlink(missing_ok=True)
    for role, each in written.items():
        draft[role].replace(each)
    return written


class Result:
    """An optimised model.

    `library` is the path of its custom-op library, or None if it has none. `stats` is what
    `graphopt optimize --json` prints.
    """

    def __init__(
        self,
        lowered: Lowered,
        library: Path | None,
        stats: dict[str, Any],
        sources: Mapping[str, str],
        originals: Sequence[Path],
        external: bool,
    ) -> None:
        self.library, self.stats = library, stats
        self._lowered, self._sources = lowered, sources
        self._originals, self._external = originals, external

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model with all its weights in memory. `save` does without that."""
        if self.stats["bytes"]["after"] >= _MAX_PROTO_BYTES:
            raise InputError("a ModelProto cannot hold 2 GB: use `save`")
        return self._lowered.whole()

    def save(self, path: str | os.PathLike[str], external_data: bool = False) -> dict[str, Path]:
        """Write the model, and beside it its weights, library and kernel sources, if it has them.

        The weights get a file of their own with `external_data`, or if the original's had one.
        Returns the paths written, by role. Nothing is replaced until all is written. Of several
        saves to one path at once, the last to finish is left whole.
        """
        target = Path(path)
        refuse_overwriting(target, self._originals)
        final = paths_of(target)
        with staging_beside(target) as folder:
            draft = {role: folder / each.name for role, each in final.items()}
            write_model(self._lowered, draft["model"], external_data or self._external)
            if self.library is not None:
                shutil.copyfile(self.library, draft["library"])
                draft["library"].chmod(0o755)
            if self._sources:
                self._write_sources(draft["kernels"])
            with turn_in(target.parent):
                return _put_in_place(draft, final, folder / ".earlier")

    def _write_sources(self, folder: Path) -> None:
        for support in SUPPORT_FOLDERS:
            shutil.copytree(
                support, folder / "support", dirs_exist_ok=True, copy_function=shutil.copyfile
            )
            (folder / "support").chmod(0o755)
        for name, text in self._sources.items():
            (folder / name).write_text(text, encoding="utf-8")
        manifest = {"format": FORMAT_VERSION, **{k: self.stats[k] for k in ("domain", "kernels")}}
        (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
