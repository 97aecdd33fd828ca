"""An optimised folder, and how it is saved: whole, or not at all."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphopt.errors import InputError
from graphopt.files import keep_private, staging_beside, turn_in
from graphopt.io.writing import data_path
from graphopt.ledger import (
    FOLDER_LEDGER,
    ORIGINALS,
    carry_over,
    held_in,
    read_ledger,
    refuse_losses,
    write_ledger,
)
from graphopt.platforms import Platform
from graphopt.results.model import Result, library_files, own_library, write_library
from graphopt.serving import genai
from graphopt.serving.libraries import FOLDER_LIBRARY, library_reference
from graphopt.version import FORMAT_VERSION

_PERMISSIONS = stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO  # and no set-user-ID on a copy


def _walk(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name).relative_to(folder) for name in files]
    return sorted(found)


def files_in(folder: Path) -> list[Path]:
    """Less those of hidden folders such as .git, and the library of an earlier run."""
    own = {FOLDER_LEDGER, *(path.name for path in library_files(Path(FOLDER_LIBRARY)))}
    is_ours = bool(_written(folder))
    return [name for name in _walk(folder) if not (is_ours and name.parts[0] in own)]


def _written(folder: Path) -> set[str]:
    files = read_ledger(folder / FOLDER_LEDGER).get("files")
    return set(map(str, files)) if isinstance(files, list) else set()


def default_folder(source: Path) -> Path:
    named = source if source.name not in ("", "..") else source.resolve()
    return named.with_name(f"{named.name}.opt")


def refuse_replacing(target: Path, source: Path) -> None:
    """Refuse an output folder that holds anything but what graphopt wrote, as it wrote it."""
    _refuse_place(target, source)
    with turn_in(target.resolve().parent):  # another run may be replacing it
        refuse_losses(target / FOLDER_LEDGER, _written(target), source)


def _refuse_place(target: Path, source: Path) -> None:
    output, original = target.resolve(), source.resolve()
    if output.is_relative_to(original) or original.is_relative_to(output):
        raise InputError(f"{target} cannot be the output: it must lie apart from {source}")
    if output.exists() and not output.is_dir():
        raise InputError(f"{target} cannot be the output: it is not a folder")
    if os.path.ismount(output) or Path.cwd().is_relative_to(output):
        raise InputError(f"{target} cannot be replaced whole: name a new folder inside it")


class FolderResult(Result):
    """An optimised folder. `models` has each model's result, by its path in the folder."""

    def __init__(
        self,
        folder: Path,
        models: Mapping[Path, Result],
        others: Sequence[Path],
        stats: dict[str, Any],
        libraries: Mapping[Platform, Path],
        sources: Mapping[str, str],
        originals: Mapping[str, Path],
    ) -> None:
        self.models, self.stats, self._libraries = models, stats, libraries
        self._folder, self._others, self._sources = folder, others, sources
        self._by_original = {key: name.as_posix() for key, name in originals.items()}

    @property
    def model(self) -> Any:
        raise InputError(f"{self._folder} is a folder: see `models`")

    def save(self, path: str | os.PathLike[str], external_data: bool = False) -> dict[str, Path]:
        """Write the models, their library, and a copy of every other file, as a new folder."""
        target = Path(path).resolve()
        _refuse_place(Path(path), self._folder)
        with staging_beside(target) as staging:
            (draft := staging / "new").mkdir()
            written = self._write(draft, external_data)
            with turn_in(target.parent):
                refuse_losses(Path(path, FOLDER_LEDGER), _written(target), self._folder)
                carry_over(target, draft)
                _swap(draft, target, staging / "earlier")
        return {role: Path(path, each.name) for role, each in written.items()} | {
            "folder": Path(path)
        }

    def _write(self, draft: Path, external_data: bool) -> dict[str, Path]:
        for name, result in self.models.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            notes = library_reference(name) if result.stats["domain"] else {}
            result.write_model(draft / name, external_data, notes)
        originals = [self._folder / part for name in self.models for part in (name, *name.parents)]
        written = write_library(
            draft / FOLDER_LIBRARY, self._libraries, self._sources, self.stats, originals
        )
        (draft / FOLDER_LEDGER).touch()
        for name in self._others:
            if (draft / name).exists():
                what = "weights" if name in map(data_path, self.models) else "own files"
                raise InputError(f"{self._folder / name} has the name of the output's {what}")
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._folder / name, draft / name)
            if name.name == genai.CONFIG and (library := own_library(written)):
                genai.add_library(draft / name, library)
            (draft / name).chmod((self._folder / name).stat().st_mode & _PERMISSIONS)
        for folder in {parent for name in (*self.models, *self._others) for parent in name.parents}:
            keep_private(draft / folder, [self._folder / folder])
        write_ledger(
            draft / FOLDER_LEDGER,
            {"format": FORMAT_VERSION, "files": held_in(draft), ORIGINALS: self._by_original},
        )
        return written


def _swap(draft: Path, target: Path, earlier: Path) -> None:
    try:
        if target.exists():
            target.rename(earlier)
        draft.rename(target)
    except BaseException:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        raise
