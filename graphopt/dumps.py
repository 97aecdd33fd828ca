"""`--dump-dir`: the IR after each pass that changed it."""

from __future__ import annotations

import re
from pathlib import Path

from graphopt.files import replacing
from graphopt.ir.text import listing, quoted
from graphopt.passes.manager import Step
from graphopt.version import FORMAT_VERSION

_HEADER = "# graphopt dump, format"


class Dumper:
    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        for path in folder.glob("*.ir"):  # an earlier run's steps would read as this one's
            if re.match(r"\d{3,}-", path.name) and path.read_bytes().startswith(_HEADER.encode()):
                path.unlink()

    def write(self, step: Step) -> None:
        lines = [f"{_HEADER} {FORMAT_VERSION}", f"# after {step.name}"]
        lines += [
            f"# {' '.join(map(quoted, (node.op.name, *node.origin.names)))}: {what}"
            for what, node in step.rewrites
        ]
        with replacing(self._folder / f"{self._count:03}-{step.name}.ir") as draft:
            draft.write_text("\n".join([*lines, "", listing(step.graph)]), encoding="utf-8")
        self._count += 1
