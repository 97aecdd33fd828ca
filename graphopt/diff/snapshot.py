"""Outlines as text, a line per node, to be committed in place of a model.

    graphopt snapshot 2
    opset ai.onnx 18
    input x float32[N,4]
    x = @input @name=x
    matmul = MatMul x float32[4,4]#6e340b9cffb37a989ca544e6bb780a2c
    elu = Elu matmul alpha=2.0

A value is named after its operator, and the name is used again once the value is dead. So an edit
changes only the lines around it, which neither numbered values nor Merkle hashes would give.
"""

from __future__ import annotations

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from graphopt.diff import words
from graphopt.diff.devices import DEVICES
from graphopt.diff.outline import (
    INPUT,
    NAME,
    OUTPUT,
    SCOPE,
    SECTIONS,
    STANDARD_DOMAIN,
    Constant,
    Facts,
    Fusion,
    Outline,
    Step,
)
from graphopt.errors import InputError
from graphopt.files import replacing
from graphopt.ir.node import ABSENT, Value
from graphopt.ir.tensor import OpenFile

FORMAT = 2
_HEADER = "graphopt snapshot"
_HEAD_BYTES = 1 << 14  # with room for a licence above the header
_CONSTANT = re.compile(r"[\w?]+\[(\d{1,19}(,\d{1,19})*)?\](#[0-9a-f]{32}|\{[\w.,+-]*\})", re.ASCII)


class DamagedSnapshot(InputError):
    """Writing it afresh loses nothing."""


def is_snapshot(path: Path) -> bool:
    file = OpenFile(path, "a model or a snapshot")
    with file.path.open("rb") as data:
        head = data.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace")
    return any(parts[:2] == _HEADER.split() for _, parts in _statements(head)[:1])


def _statements(text: str) -> list[tuple[int, list[str]]]:
    """The number and the words of each line, other than blank ones and comments."""
    numbered = enumerate(map(str.split, re.split(r"\r\n?|\n", text)), 1)
    return [(number, parts) for number, parts in numbered if parts and parts[0][0] != "#"]


def write(outline: Outline, path: Path) -> None:
    with replacing(path.resolve()) as draft:
        draft.write_text("".join(f"{line}\n" for line in _lines(outline)), "ascii", newline="\n")


class _Registers:
    """Gives a step the lowest free name for its operator, and frees it at its last use."""

    def __init__(self, outline: Outline, groups: Iterable[Fusion]) -> None:
        self._uses = Counter(source for step in outline.steps for source in step.sources)
        self._uses.update(step for group in groups for step in group)
        self._held: dict[Step, tuple[str, int]] = {}
        self._free: dict[str, list[int]] = defaultdict(list)
        self._made = Counter[str]()

    def define(self, step: Step) -> str:
        wanted = step.attributes[NAME] if step.kind == INPUT else step.kind.rpartition("::")[2]
        stem = re.sub(r"\W+", "_", wanted.lower()).strip("_") or "value"
        if not self._free[stem]:
            self._made[stem] += 1
            self._free[stem].append(self._made[stem])
        self._held[step] = stem, heapq.heappop(self._free[stem])
        self._uses[step] += 1  # so that one without users is freed too
        return self.use(step)

    def use(self, step: Step) -> str:
        stem, number = self._held[step]
        self._uses[step] -= 1
        if not self._uses[step]:
            heapq.heappush(self._free[stem], number)
        return stem if number == 1 else f"{stem}~{number}"

    def operand(self, value: Value) -> str:
        if isinstance(value.node, Step):
            return self.use(value.node) + (f".{value.slot}" if value.slot else "")
        return value.node.word if isinstance(value.node, Constant) else "_"


def _lines(outline: Outline) -> Iterator[str]:
    # A copy of a snapshot of format 1 must not claim to know what that does not.
    yield f"{_HEADER} {1 if outline.stored_bytes is None else FORMAT}"
    for section in SECTIONS:
        yield from (f"{section} {name} {word}" for name, word in outline.facts[section].items())
    yield f"bytes {outline.weight_bytes}"
    if outline.stored_bytes is not None:
        yield f"stored {outline.stored_bytes}"
    groups = {"fusion": outline.fusions}
    groups |= {f"kernel {device}": each for device, each in outline.device_kernels.items()}
    names = _Registers(outline, (group for each in groups.values() for group in each))
    ending = {label: {group[-1]: group for group in each} for label, each in groups.items()}
    # An output follows its value at once, or a decoder's cache would hold a name per layer.
    outputs: dict[Step, list[Step]] = defaultdict(list)
    for port in outline.ports:
        if port.kind == OUTPUT and port.sources:
            outputs[port.sources[0]].append(port)

    def line(step: Step) -> str:
        operands = [names.operand(value) for value in step.operands]
        attributes = (f"{key}={word}" for key, word in step.attributes.items())
        indent = "  " * (SCOPE in step.attributes)
        return indent + " ".join([names.define(step), "=", step.kind, *operands, *attributes])

    for step in outline.steps:
        if step.kind != OUTPUT or not step.sources:
            yield from map(line, (step, *outputs.get(step, ())))
        for label, by_end in ending.items():
            if step in by_end:
                yield " ".join([label, *map(names.use, by_end[step])])
    yield "end"


def read(path: Path) -> Outline:
    (_, header), *lines = _statements(path.read_text("utf-8-sig", errors="replace"))
    version = " ".join(header[2:])
    if version not in ("1", str(FORMAT)):
        raise InputError(
            f"{path} is a snapshot of format {version[:20]!r}, and this graphopt reads only"
            f" formats 1 and {FORMAT}: upgrade graphopt"
        )

    def damaged(reason: str) -> DamagedSnapshot:
        return DamagedSnapshot(f"{path} {reason}: write it again with --update")

    reader = _Reader()
    for number, parts in lines:
        if parts[0].startswith("<<<<<<<"):
            raise damaged(f"has a merge conflict at line {number}")
        if parts != ["end"]:
            try:
                reader.read(parts, f"{path.name}:{number}")
            except (KeyError, ValueError):
                raise damaged(f"is damaged at line {number}") from None
    if all(parts != ["end"] for _, parts in lines):
        raise damaged("is cut off")
    try:
        return reader.outline(int(version))
    except KeyError as error:
        raise damaged(f"has no line for the {error.args[0]}") from None


class _Reader:
    def __init__(self) -> None:
        self.facts: Facts = {section: {} for section in SECTIONS}
        self.named: dict[str, Step] = {}
        self.ports: dict[str, Step] = {}
        self.fused: dict[Step, object] = {}
        self.launched: dict[str, dict[Step, object]] = {device: {} for device in DEVICES}
        self.totals: dict[str, int] = {}

    def outline(self, version: int) -> Outline:
        ports = [
            self.ports[f"{end} {name}"] for end in ("input", "output") for name in self.facts[end]
        ]
        stored, launched = (self.totals["stored"], self.launched) if version > 1 else (None, {})
        return Outline(self.facts, ports, self.fused, self.totals["bytes"], stored, launched)

    def read(self, parts: list[str], place: str) -> None:
        if not all(part.isascii() and part.isprintable() for part in parts):
            raise ValueError
        match parts:
            case [name, "=", operator, *arguments]:
                self.named[name] = self._step(operator, arguments, place)
            case ["fusion", *members]:
                self.fused.update((self.named[name], place) for name in members)
            case ["kernel", device, *members]:
                self.launched[device].update((self.named[name], place) for name in members)
            case ["bytes" | "stored" as total, count]:
                self.totals[total] = int(count)
            case [section, name, word]:
                words.unquoted(name)  # only to check it
                if section == "opset" and not 0 <= int(word) < 2**31:
                    raise ValueError
                self.facts[section][name] = word
            case _:
                raise ValueError

    def _step(self, operator: str, arguments: list[str], place: str) -> Step:
        operands = [self._operand(word) for word in arguments if "=" not in word]
        attributes = dict(word.split("=") for word in arguments if "=" in word)
        name = words.unquoted(attributes[NAME]) if operator in (INPUT, OUTPUT) else place
        opset, inside = self.facts["opset"].get(STANDARD_DOMAIN, "0"), attributes.get(SCOPE, "")
        step = Step(operator, operands, attributes, opset, name, inside)
        if step.is_port:
            self.ports[f"{operator[1:]} {attributes[NAME]}"] = step
        return step

    def _operand(self, word: str) -> Value:
        if _CONSTANT.fullmatch(word):
            return Constant(word).out
        name, _, slot = word.partition(".")
        return ABSENT if word == "_" else Value(self.named[name], int(slot or 0))
