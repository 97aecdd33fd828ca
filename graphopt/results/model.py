"""What `optimize` returns, and how it is saved."""

from __future__ import annotations

import copy
import filecmp
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from graphopt.errors import InputError
from graphopt.files import keep_private, staging_beside, turn_in
from graphopt.io.formats import text_format
from graphopt.io.lowering import Lowered
from graphopt.io.reading import Source
from graphopt.io.writing import data_path, has_own_data, write_model
from graphopt.ir.model import CALL_DOMAIN
from graphopt.ledger import (
    carry_over,
    held_in,
    in_the_way,
    read_ledger,
    refuse_losses,
    write_ledger,
)
from graphopt.library.sources import SUPPORT_FOLDERS
from graphopt.platforms import Platform, host, library_paths
from graphopt.version import FORMAT_VERSION

_MANIFEST = "manifest.json"
_SOURCE_SUFFIXES = (".cc", ".cu", ".cuh", ".h")
_MAX_PROTO_BYTES = 2**31


def default_output(model: Path) -> Path:
    stem = model.stem if text_format(model) else model.name
    return model.with_name(f"{stem.removesuffix('.onnx')}.opt.onnx")


def kernels_path(model: Path) -> Path:
    return model.with_suffix(".kernels")


def library_files(model: Path) -> list[Path]:
    return [*library_paths(model), kernels_path(model)]


def paths_of(model: Path) -> list[Path]:
    """All that may be written for an output."""
    return [*library_files(model), data_path(model), model]


def _is_own_library(library: Path) -> bool:
    """One of graphopt's holds the name of its domain."""
    pattern = rf"{CALL_DOMAIN}\.\w+\0".encode()
    return library.is_file() and re.search(pattern, library.read_bytes()) is not None


def _earlier_files(model: Path) -> list[Path]:
    """The weights and the libraries that graphopt wrote for the model that is there now."""
    data = [data_path(model)] if has_own_data(model) else []
    if not (manifest := read_ledger(kernels_path(model) / _MANIFEST)):
        return data
    # One with no list is from Linux alone.
    platforms = [Platform(name) for name in manifest.get("platforms", ["linux"])]
    listed = {each.library_path(model, len(platforms) > 1) for each in platforms}
    return data + [p for p in library_paths(model) if p in listed and _is_own_library(p)]


def refuse_overwriting(target: Path, originals: Sequence[Path]) -> None:
    """Refuse an output whose files would destroy something that graphopt did not write."""
    with turn_in(target.parent):  # halfway through another save, its files look like a stranger's
        _refuse_overwriting(target, originals)


def _refuse_overwriting(target: Path, originals: Sequence[Path]) -> None:
    special = target.exists() and not target.is_file()  # a rename would replace /dev/null
    if special or target in (*library_paths(target), folder := kernels_path(target)):
        raise InputError(f"{target} cannot be the output: name a file such as model.opt.onnx")
    for path in (target, data_path(target), *library_paths(target)):
        if path.exists() and any(path.samefile(each) for each in originals if each.exists()):
            raise InputError(f"writing {path} would overwrite the original model")
    _refuse_replacing_sources(folder)


def _refuse_replacing_sources(folder: Path) -> None:
    if "kernels" in read_ledger(folder / _MANIFEST):
        sources = (name for name in held_in(folder) if name.endswith(_SOURCE_SUFFIXES))
        refuse_losses(folder / _MANIFEST, {_MANIFEST, *sources})
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise in_the_way(folder)


def write_library(
    model: Path,
    libraries: Mapping[Platform, Path],
    sources: Mapping[str, str],
    stats: Mapping[str, Any],
    originals: Sequence[Path],
) -> dict[str, Path]:
    """Write each platform's library, and the sources, beside a model. Returns them by role.

    They hold some of the originals' constants, and so are as private as those.
    """
    written, are_several = {}, len(libraries) > 1
    for platform, library in libraries.items():
        path = platform.library_path(model, are_several)
        shutil.copyfile(library, path)
        path.chmod(0o755)
        keep_private(path, originals)
        written["library" + f" {platform.name}" * are_several] = path
    if not sources:
        return written
    folder = kernels_path(model)
    for support in SUPPORT_FOLDERS:
        shutil.copytree(
            support, folder / "support", dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        (folder / "support").chmod(0o755)
    for name, text in sources.items():
        (folder / name).write_text(text, encoding="utf-8")
    manifest = {"format": FORMAT_VERSION, "domain": stats["domain"], "kernels": stats["kernels"]}
    manifest["platforms"] = [platform.name for platform in libraries]
    write_ledger(folder / _MANIFEST, manifest)
    keep_private(folder, originals)
    return written | {"kernels": folder}


def _is_replaceable(path: Path, draft: Path) -> bool:
    """Whether nothing is lost with a file that the earlier output does not account for."""
    if path.is_file() and filecmp.cmp(path, draft, shallow=False):
        return True
    return not os.path.lexists(path) or (path.suffix != ".data" and _is_own_library(path))


def _put_in_place(drafts: Mapping[str, Path], target: Path, discarded: Path) -> dict[str, Path]:
    final = {role: target.with_name(draft.name) for role, draft in drafts.items()}
    earlier, sources = _earlier_files(target), kernels_path(target)
    _refuse_replacing_sources(sources)
    for role, path in final.items():
        if path not in (target, sources, *earlier) and not _is_replaceable(path, drafts[role]):
            raise in_the_way(path)
        if path.is_dir():
            carry_over(path, drafts[role])
        keep_private(drafts[role], [path, target])
    if (sources / _MANIFEST).exists():  # an earlier run's
        sources.replace(discarded)
    if "data" in final:  # the earlier model must never be found with these weights
        target.unlink(missing_ok=True)
    for role, path in final.items():
        drafts[role].replace(path)
    for path in set(earlier).difference(final.values()):
        path.unlink(missing_ok=True)
    return final


class Result:
    """An optimised model. `stats` is what `graphopt optimize --json` prints."""

    def __init__(
        self,
        lowered: Lowered,
        stats: dict[str, Any],
        original: Source,
        libraries: Mapping[Platform, Path] | None = None,
        sources: Mapping[str, str] | None = None,
    ) -> None:
        self.stats, self._lowered = stats, lowered
        self._libraries, self._sources = libraries or {}, sources or {}
        self._originals, self._external = original.files, bool(original.data_files)

    @property
    def libraries(self) -> dict[str, Path]:
        """The custom-op libraries in the cache, by platform."""
        return {platform.name: path for platform, path in self._libraries.items()}

    @property
    def library(self) -> Path | None:
        """The one that this machine can load, if there is one."""
        return self._libraries.get(host())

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
        with staging_beside(target) as folder:
            model = folder / target.name
            self.write_model(model, external_data, {})
            drafts = write_library(
                model, self._libraries, self._sources, self.stats, self._originals
            )
            drafts |= {"data": data_path(model)} if data_path(model).exists() else {}
            with turn_in(target.parent):
                return _put_in_place(drafts | {"model": model}, target, folder / ".earlier")

    def write_model(self, path: Path, external_data: bool, metadata: Mapping[str, str]) -> None:
        """The model and its weights alone, straight to a path that nobody reads yet."""
        lowered = replace(self._lowered, proto=copy.copy(self._lowered.proto))
        for key, value in metadata.items():
            lowered.proto.metadata_props.add(key=key, value=value)
        write_model(lowered, path, external_data or self._external)
        for written in filter(Path.exists, (path, data_path(path))):
            keep_private(written, self._originals)


def own_library(files: Mapping[str, Path]) -> Path | None:
    """Among the files that were written: this machine's library, or else the first."""
    roles = ("library", f"library {host().name}", *(r for r in files if r.startswith("library")))
    return next((files[role] for role in roles if role in files), None)
