"""Dump folders: writing them, and reading those of every format."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from graphopt.errors import InputError
from graphopt.explain.listings import entries, names_in
from graphopt.explain.record import (
    Mention,
    Record,
    RecordedPass,
    RecordedRefusal,
    RecordedRewrite,
    by_reason,
)
from graphopt.files import replacing
from graphopt.io.lowering import Lowered
from graphopt.io.sharing import SharedWeights
from graphopt.io.writing import data_path
from graphopt.ir.text import Line, rendered
from graphopt.version import DUMP_FORMAT_VERSION

_INDEX = "dump.json"
_LEDGER = ".graphopt-files"  # each name is entered before its file is written
_OWN_NAME = re.compile(r"(fusions/\w+/)?\w[\w.-]*")
_HEADER = re.compile(r"# graphopt dump, format (\d+)\n# after (\S+)\n")
_LOGGED_IN_FORMAT_1 = re.compile(r'# ((?:"(?:[^"\\]|\\.)*"|[^"])*?): (.*)')
_HASHES_IN_FORMAT_1 = re.compile(r"(\)  #) [0-9a-f]{8} [0-9a-f]{8}")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _listings(folder: Path) -> dict[int, tuple[Path, int, str]]:
    """The path, format and pass of each step. A copy under another name is not a step."""
    found = {}
    for path in filter(Path.is_file, folder.glob("*.ir")):
        header, name = _HEADER.match(_text(path)), re.fullmatch(r"(\d{3,})-(.+)", path.stem)
        if header and name and header[2] == name[2]:
            found[int(name[1])] = (path, int(header[1]), header[2])
    return dict(sorted(found.items()))


class Dumper:
    def __init__(self, folder: Path, originals: Sequence[Path]) -> None:
        """Clears what an earlier run wrote, since it would read as this one's."""
        self._folder, self._weights, self._written = folder, SharedWeights(), set[str]()
        ledger = folder / _LEDGER
        names = _text(ledger).splitlines() if ledger.exists() else []
        stale = {folder / name for name in names if _OWN_NAME.fullmatch(name)}
        stale |= {path for path, _, _ in _listings(folder).values()}
        for path in filter(Path.is_file, stale):
            if any(map(path.samefile, originals)):
                raise InputError(f"a new dump would remove {path}: give another --dump-dir")
        for path in stale:
            path.unlink(missing_ok=True)
        for inner in (*{path.parent for path in stale} - {folder}, folder / "fusions"):
            with suppress(OSError):  # it is not there, or holds something else as well
                inner.rmdir()
        folder.mkdir(parents=True, exist_ok=True)
        ledger.write_text("")

    def _claim(self, name: str) -> Path:
        path = self._folder / name
        if name not in self._written:
            if path.exists() or path.is_symlink():
                raise InputError(f"{path} is in the way, and graphopt did not write it")
            with (self._folder / _LEDGER).open("a") as ledger:
                print(name, file=ledger)
            self._written.add(name)
        return path

    def _write(self, name: str, lines: Iterable[str]) -> None:
        with replacing(self._claim(name)) as draft:
            draft.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def write_stage(self, stage: RecordedPass, lines: Sequence[Line]) -> None:
        header = [f"# graphopt dump, format {DUMP_FORMAT_VERSION}", f"# after {stage.name}", ""]
        self._write(f"{stage.stem}.ir", [*header, *stage.listing])
        self._write(f"{stage.stem}.hashes", [*header, *rendered(lines, hashes=True)])
        if stage.rewrites:
            self._write(f"{stage.stem}.log", (x for each in stage.rewrites for x in each.lines()))

    def write_model(self, stage: RecordedPass, lowered: Lowered) -> None:
        path = self._claim(f"{stage.stem}.onnx")
        self._claim(data_path(path).name)
        self._weights.write(lowered, path)

    def write_kernels(self, texts: Mapping[str, Mapping[str, str]]) -> None:
        for kernel, files in texts.items():
            for name, text in files.items():
                self._write(f"fusions/{kernel}/{name}", text.splitlines())

    def write_index(self, record: Record) -> None:
        if record.refusals:
            groups = by_reason(record.refusals).items()
            lines = (x for why, some in groups for x in (why, *(f"  {each}" for each in some)))
            self._write("refusals.txt", lines)
        index = {"format": DUMP_FORMAT_VERSION, **vars(record)}
        index["stages"] = [
            {key: value for key, value in vars(stage).items() if key != "listing"}
            for stage in record.stages
        ]
        self._write(_INDEX, [json.dumps(index, default=asdict)])


def read_dump(folder: Path) -> Record:
    """Without an index, as in format 1 or after a kill, the listings are all that there is."""
    listings, record = _listings(folder), Record()
    if not listings:
        raise InputError(f"{folder} holds no dump: `graphopt optimize --dump-dir` writes one")
    if (version := max(version for _, version, _ in listings.values())) > DUMP_FORMAT_VERSION:
        raise InputError(f"{folder} is a dump of format {version}: it needs a newer graphopt")
    try:
        indexed = _read_index(folder, record) if version > 1 and (folder / _INDEX).exists() else {}
        for number, (path, version, name) in listings.items():
            head, _, body = _text(path).partition("\n\n")
            lines = (_HASHES_IN_FORMAT_1.sub(r"\1", body) if version == 1 else body).splitlines()
            if number in indexed:
                nodes, seconds, rewrites = indexed[number]
            else:
                nodes, seconds = sum(not entry.is_leaf for entry in entries(lines)), None
                rewrites = _read_old_log(head, record)
            record.stages.append(RecordedPass(number, name, nodes, seconds, rewrites, lines))
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise InputError(f"the dump in {folder} is damaged: {error!r}") from None
    return record


def _read_index(
    folder: Path, record: Record
) -> dict[int, tuple[int, float, list[RecordedRewrite]]]:
    def mentions(stored: Any) -> list[Mention]:
        return [Mention(each["op"], each["names"]) for each in stored]

    def refusals(stored: Any) -> list[RecordedRefusal]:
        return [RecordedRefusal(each["reason"], mentions(each["nodes"])) for each in stored]

    index = json.loads(_text(folder / _INDEX))
    record.fusing, record.stats = index["fusing"], dict(index["stats"])
    record.refusals = refusals(index["refusals"])
    record.not_attention = refusals(index.get("not_attention", ()))
    return {
        stage["number"]: (
            int(stage["nodes"]),
            float(stage["seconds"]),
            [
                RecordedRewrite(r["rule"], mentions(r["replaced"]), r["by"])
                for r in stage["rewrites"]
            ],
        )
        for stage in index["stages"]
    }


def _read_old_log(head: str, record: Record) -> list[RecordedRewrite]:
    """Format 1 has the rewrites and the refusals above the listing."""
    rewrites = []
    for logged in filter(None, map(_LOGGED_IN_FORMAT_1.fullmatch, head.splitlines())):
        op, *names = names_in(logged[1])
        if logged[2].startswith("not fused: "):
            reason = logged[2].removeprefix("not fused: ")
            record.refusals.append(RecordedRefusal(reason, [Mention(op, names)]))
        else:
            rewrites.append(RecordedRewrite(logged[2], [Mention(op, names)]))
    return rewrites
