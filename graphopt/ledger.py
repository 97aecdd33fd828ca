"""What graphopt wrote into a folder, so that replacing the folder loses nothing of the user's."""

from __future__ import annotations

import filecmp
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from graphopt.errors import InputError
from graphopt.files import keep_private

FOLDER_LEDGER = "graphopt.json"  # it lists what graphopt wrote, which a later run may replace
ORIGINALS = "originals"  # in that: each optimised model, by the fingerprint of its original
_DIGESTS = "sha256"


def in_the_way(path: Path) -> InputError:
    return InputError(f"{path} is in the way, and graphopt did not write it")


def held_in(folder: Path) -> list[str]:
    """All but its subfolders. A link is not followed."""
    held = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in held)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(model: Path | bytes) -> str:
    """Its size comes first, so that most files need not be read."""
    if isinstance(model, bytes):
        return f"{len(model)}:{hashlib.sha256(model).hexdigest()}"
    return f"{model.stat().st_size}:{_digest(model)}"


def originals_of(folder: Path, models: Iterable[Path]) -> dict[str, Path]:
    """The models by their fingerprints. One that graphopt wrote there goes by its original's."""
    earlier = read_ledger(folder / FOLDER_LEDGER)
    origins = {name: key for key, name in earlier.get(ORIGINALS, {}).items()}
    found = {}
    for model in models:
        name, own = model.as_posix(), fingerprint(folder / model)
        is_ours = own.endswith(f":{earlier.get(_DIGESTS, {}).get(name)}")
        if key := origins.get(name) if is_ours else own:
            found[key] = model
    return found


def write_ledger(ledger: Path, fields: Mapping[str, Any]) -> None:
    """With a digest of each other file in its folder."""
    folder = ledger.parent
    digests = {name: _digest(folder / name) for name in held_in(folder) if name != ledger.name}
    ledger.write_text(json.dumps({**fields, _DIGESTS: digests}, indent=1) + "\n")


def read_ledger(ledger: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    try:
        fields = json.loads(ledger.read_bytes())
    except (OSError, ValueError):
        return {}
    return fields if isinstance(fields, dict) else {}


def refuse_losses(ledger: Path, written: set[str], source: Path | None = None) -> None:
    """Refuse to replace the ledger's folder if a file in it was added or changed.

    `written` and `source`, from which files were copied, are for a ledger without digests.
    """
    digests = read_ledger(ledger).get(_DIGESTS)
    if isinstance(digests, dict):
        written = {ledger.name, *digests}

    def is_intact(name: str, path: Path) -> bool:
        if isinstance(digests, dict):
            return name == ledger.name or digests[name] == _digest(path)
        return _predates(path, ledger, source and source / name)

    for name in held_in(ledger.parent):
        path = ledger.parent / name
        if name not in written or path.is_symlink() or not path.is_file():
            raise in_the_way(path)
        if not is_intact(name, path):
            raise InputError(
                f"{path} was changed after graphopt wrote it: move it away, or name another output"
            )


def _predates(path: Path, ledger: Path, original: Path | None) -> bool:
    """The ledger is written last. A copy that differs from an older original was edited."""
    written = ledger.stat().st_mtime_ns
    if original is not None and original.is_file() and original.suffix not in (".onnx", ".data"):
        if filecmp.cmp(path, original, shallow=False):
            return True
        if original.stat().st_mtime_ns <= written:
            return False
    return path.stat().st_mtime_ns <= written


def carry_over(folder: Path, draft: Path) -> None:
    """Give a draft the empty subfolders and the privacy of the folder that it is to replace."""
    for path in (folder, *folder.rglob("*")):
        heir = draft / path.relative_to(folder)
        if path.is_dir() and not any(path.iterdir()) and not heir.exists():
            heir.mkdir(parents=True)
        if heir.exists():
            keep_private(heir, [path])
