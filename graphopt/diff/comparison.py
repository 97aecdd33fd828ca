"""Two files, each a model or a snapshot, and all that differs between them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from graphopt.diff import snapshot
from graphopt.diff.align import align
from graphopt.diff.changes import KINDS, Change
from graphopt.diff.edits import Edits
from graphopt.diff.facts import fact_changes
from graphopt.diff.flatten import outline_of
from graphopt.diff.fusions import fusion_changes, lost_attention
from graphopt.diff.outline import Outline
from graphopt.diff.storage import storage_changes
from graphopt.errors import InputError


@dataclass(frozen=True)
class Comparison:
    old: Outline
    new: Outline
    changes: list[Change]
    ignored: list[Change]


def load(path: Path) -> Outline:
    return snapshot.read(path) if snapshot.is_snapshot(path) else outline_of(path)


def load_to_update(path: Path) -> Outline | None:
    """What a snapshot that is to be written holds now, if anything. No other file is replaced."""
    if path.suffix == ".onnx":
        raise InputError(f"--update would write a snapshot to {path}: name the snapshot first")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return None
    if not snapshot.is_snapshot(path):
        raise InputError(f"--update would overwrite {path}, which is not a snapshot")
    try:
        return snapshot.read(path)
    except snapshot.DamagedSnapshot:
        return None


def compare(old: Outline, new: Outline, ignore: Collection[str] = ()) -> Comparison:
    pairing = align(old, new)
    found = [
        *fact_changes(old.facts, new.facts),
        *Edits(old, new, pairing, measure="weights" not in ignore).changes(),
        *storage_changes(old, new),
        *lost_attention(old, new, pairing),
        *fusion_changes(old, new, pairing),
    ]
    found.sort(key=lambda change: KINDS.index(change.kind))
    counted = [change for change in found if change.kind not in ignore]
    return Comparison(old, new, counted, [change for change in found if change.kind in ignore])
