"""Follows one warp through a kernel's machine code, and counts what it issues.

Only indices and predicates are computed. Whatever comes from memory or from floating-point
arithmetic is unknown, and a branch that depends on it goes the shorter way to the exit.
"""

import importlib.metadata
import operator
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache, reduce

import numpy as np

WARP = 32
UNKNOWN = -1
WORD = 0xFFFFFFFF
FIRST_PARAMETER, IS_IN_CLUSTER = 0x210, 0x140  # in constant bank 0, on sm_90
CACHED = 1 << 31  # the addresses from here up stand for tensors that stay in the second-level cache
_CALL_LENGTH = 1000  # a call is the rare way of a division or a square root

PIPES = {
    "integer": """F2FP FMNMX FSEL FSETP I2FP IABS IADD3 ISETP LEA LOP3 MOV P2R PLOP3 PRMT R2P SEL
        SHF VIADD VIADDMNMX VIMNMX""".split(),
    "special": "F2F F2I FRND I2F MUFU".split(),
    "L1": "LD LDG LDS SHFL ST STG STS".split(),
}
_PIPE_OF = {name: pipe for pipe, names in PIPES.items() for name in names}
_USUAL_LATENCY = 5  # clocks from issue to result, as are these:
_LATENCIES = {"LDG": 1000, "LD": 250, "LDS": 30, "SHFL": 25, "S2R": 25, "LDC": 25, "MUFU": 20}
_CACHE_LATENCY = 300
_WAITS = {"BAR": 100, "MEMBAR": 500, "UCGABAR_WAIT": 300}
_NO_RESULT = {
    *"BAR BRA BSSY BSYNC CCTL CGAERRBAR ERRBAR EXIT MEMBAR NOP ST STG STL STS WARPSYNC".split(),
    *("UCGABAR_ARV", "UCGABAR_WAIT"),
}
_REGISTER = re.compile(r"\bU?[RP]\d+\b")
_PREDICATE = re.compile(r"!?U?P[\dT]")
_COMPARISONS = {name.upper(): getattr(operator, name) for name in "eq ne lt le gt ge".split()}
_CONNECTIVES = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


@dataclass(frozen=True)
class Instruction:
    guard: str
    name: str
    modifiers: tuple
    operands: tuple
    target: int | None

    @property
    def words(self):
        """The registers that its result, or the value that it stores, takes up."""
        wide = {"64", "WIDE"} & {*self.modifiers} or (self.name, self.modifiers) == ("CS2R", ())
        return 4 if "128" in self.modifiers else 2 if wide else 1


def disassemble(cubin):
    """The instructions of a cubin with one kernel."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    tool = next(file.locate() for file in files if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as image:
        image.write(cubin)
        image.flush()
        command = [tool, "--print-code", image.name]  # it warns of an older compiler's format
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    labels, lines = {}, []
    for label, guard, opcode, operands in re.findall(
        r"(?m)^(\S+):$|^\s+/\*\w+\*/\s+(?:@(\S+) )?([\w.]+) ?([^;]*);", text
    ):
        if label:
            labels[f"`({label})"] = len(lines)
        else:
            lines.append((guard or "PT", opcode.split("."), operands.replace(".reuse", "").strip()))
    return [
        Instruction(guard, name, tuple(modifiers), tuple(parts), labels.get(parts[-1]))
        for guard, (name, *modifiers), operands in lines
        for parts in [operands.split(", ")]
    ]


def _distances(code):
    """For each instruction, the fewest that lead from it to the end of the kernel."""
    far = len(code) * _CALL_LENGTH
    distance, before = [far] * (len(code) + 1), None
    while distance != before:
        before = list(distance)
        for at, each in reversed(list(enumerate(code))):
            always = each.guard == "PT" and len(each.operands) == 1
            ways = [] if always and each.name in ("BRA", "EXIT") else [distance[at + 1]]
            ways += {"BRA": [distance[each.target or 0]], "EXIT": [0] * always}.get(each.name, [])
            distance[at] = min(far, min(ways) + (_CALL_LENGTH if each.name == "CALL" else 1))
    return distance


def _signed(word):
    return (word ^ 0x80000000) - 0x80000000


def _by_table(table, a, b, c):
    rows = (row for row in range(8) if table[0] >> row & 1)
    terms = (
        (a ^ (row >> 2 & 1) - 1) & (b ^ (row >> 1 & 1) - 1) & (c ^ (row & 1) - 1) for row in rows
    )
    return reduce(operator.or_, terms, a & 0)


def _funnel(flags, low, count, high):
    count = count & 31 if "W" in flags else np.minimum(count, 32)
    both = high << 32 | low
    if "L" in flags:
        return both << count >> 32 if "HI" in flags else low << count
    if "HI" in flags:
        return (_signed(high) if "S32" in flags else high) >> count
    return both >> count


def _permuted(a, selector, b):
    picks = (selector >> 4 * byte & 7 for byte in range(4))
    return sum(((b << 32 | a) >> 8 * pick & 0xFF) << 8 * byte for byte, pick in enumerate(picks))


def _integer(name, flags, a, b=None, c=None, d=None, *_):
    """The low word of the result, for the instructions that indices are made of."""
    typed = (lambda word: word) if "U32" in flags else _signed
    match name:
        case "MOV" | "LDC" | "S2R" | "S2UR" | "R2UR" | "CS2R":
            return a
        case "IADD3":
            return a + b + c
        case "VIADD":
            return a + b
        case "IMAD":
            return (typed(a) * typed(b) >> 32 if "HI" in flags else a * b) + c
        case "LEA" if "HI" not in flags:
            return (a << c) + b
        case "LEA" if "SX32" in flags:
            return (_signed(a) >> 32 - c) + b
        case "LEA":
            return ((c << 32 | a) >> 32 - d) + b
        case "LOP3":
            return _by_table(d, a, b, c)
        case "SHF":
            return _funnel(flags, a, b, c)
        case "PRMT":
            return _permuted(a, b, c)
        case "SEL":
            return np.where(c, a, b)
        case "IABS":
            return abs(_signed(a))
        case "VIMNMX":
            return np.where((typed(a) < typed(b)) == c, a, b)
        case "VIADDMNMX":
            return _integer("VIMNMX", flags, (a + b) & WORD, c, d)
    return None


@dataclass
class Trace:
    issued: Counter = field(default_factory=Counter)  # by pipe, and in all as "issue"
    clocks: int = 0  # from its first instruction to its last, with the multiprocessor to itself
    bytes_moved: int = 0  # to and from global memory


class Warp:
    def __init__(self, code, parameters, special, in_cluster):
        """`special` holds the special registers by name, each with a value for each thread."""
        self.code, self.distance = code, _distances(code)
        self.constants = bytearray(FIRST_PARAMETER) + parameters + bytes(8)
        self.constants[IS_IN_CLUSTER] = in_cluster
        self.values = defaultdict(lambda: np.zeros(WARP, np.int64), special)
        self.values["PT"] = self.values["UPT"] = np.ones(WARP, np.int64)
        self.ready, self.trace = Counter(), Trace()

    def read(self, operand, word=0):
        prefix, name = re.fullmatch(r"([-~!]?)(.*)", operand).groups()
        if found := re.fullmatch(r"c\[0x0]\[(0x\w+)]", name):
            start = int(found[1], 16) + 4 * word
            value = np.full(WARP, int.from_bytes(self.constants[start : start + 4], "little"))
        elif name.startswith("0x"):
            value = np.full(WARP, int(name, 16))
        elif re.fullmatch(r"U?[RP](\d+|Z|T)|SR\S+", name):
            value = self.values[_following(name, word)]
        else:
            return np.full(WARP, UNKNOWN)
        changed = {"": value, "-": -value & WORD, "~": value ^ WORD, "!": value ^ 1}[prefix]
        return np.where(value < 0, UNKNOWN, changed)

    def results(self, each):
        """What an instruction leaves in each register that it writes: a value, or None."""
        name, flags = each.name.removeprefix("U"), each.modifiers
        operands, targets = list(each.operands), []
        while operands and (_PREDICATE.fullmatch(operands[0]) or not targets or name == "SHFL"):
            targets.append(operands.pop(0))
            if len(targets) == 2 and name in ("ISETP", "PLOP3", "SHFL"):
                break
        if name == "LOP3" and _PREDICATE.fullmatch(targets[0]):
            targets.append(operands.pop(0))
        sources = [self.read(operand) for operand in operands]
        made = dict.fromkeys(_following(targets[0], word) for word in range(each.words))
        made |= dict.fromkeys(targets)
        if {"X", "EX"} & {*flags}:
            return made  # the upper word of an address
        if name == "ISETP":
            a, b = (side if "U32" in flags else _signed(side) for side in sources[:2])
            made[targets[0]] = _CONNECTIVES[flags[-1]](_COMPARISONS[flags[0]](a, b), sources[2])
        elif name == "PLOP3":
            made[targets[0]] = _by_table(sources[3], *sources[:3]) & 1
        elif name == "R2P":
            byte = sources[0] >> 8 * int(operands[0].partition(".B")[2] or 0)
            made = {f"P{bit}": byte >> bit & 1 for bit in range(7) if sources[1][0] >> bit & 1}
        elif name == "P2R":
            chosen = [bit for bit in range(7) if sources[2][0] >> bit & 1]
            rest, sources = sources[1] & ~sources[2], [self.values[f"P{bit}"] for bit in chosen]
            made[targets[0]] = rest + sum(p << bit for p, bit in zip(sources, chosen, strict=True))
        elif name == "HFMA2" and operands[:2] == ["-RZ", "RZ"]:  # one more way to load a constant
            halves = np.array(operands[:1:-1], float).astype(np.float16)
            return {targets[0]: np.full(WARP, int(halves.view(np.uint32)[0]))}
        elif name in ("LDC", "CS2R"):
            mask = 0xFF if "U8" in flags else -1
            made = {key: self.read(operands[0], word) & mask for word, key in enumerate(made)}
        else:
            if name == "IMAD" and "HI" in flags:
                sources[2] = self.read(operands[2], 1)
            value = _integer(name, flags, *sources)
            made[targets[-1] if name == "LOP3" else targets[0]] = value
            if name == "LOP3" and len(targets) == 2:
                made[targets[0]] = (value & WORD != 0) | sources[4]
        spoiled = np.any([source < 0 for source in sources], axis=0)
        return {
            key: None if value is None else np.where(spoiled, UNKNOWN, value & WORD)
            for key, value in made.items()
        }

    def issue(self, each, running):
        """Counts an instruction. `running` is 1 for the threads that run it, and may be unknown."""
        trace, made = self.trace, {} if each.name in _NO_RESULT else self.results(each)
        used = set(_REGISTER.findall(" ".join((each.guard, *each.operands[bool(made) :]))))
        start = max([trace.clocks, *(self.ready[name] for name in used)])
        trace.clocks = start + _WAITS.get(each.name, 1)
        pipe, active = _PIPE_OF.get(each.name), bool(running.any())
        trace.issued.update({"issue": 1, pipe: each.words if pipe == "L1" and active else 1})
        latency = _LATENCIES.get(each.name, _USUAL_LATENCY)
        if each.name == "LDG":
            address = self.values[_REGISTER.findall(each.operands[1])[-1]]
            latency = _CACHE_LATENCY if all(address[running != 0] >= CACHED) else latency
        if each.name in ("LDG", "STG"):
            narrow = [int(m[1:]) // 8 for m in each.modifiers if re.fullmatch(r"[SU]\d+", m)]
            trace.bytes_moved += np.count_nonzero(running) * (narrow or [4 * each.words])[0]
        for name, value in made.items():
            if active and _REGISTER.fullmatch(name):
                value = np.where(running < 0, UNKNOWN, UNKNOWN if value is None else value)
                self.values[name] = np.where(running != 0, value, self.values[name])
                self.ready[name] = start + latency

    def run(self, threads):
        """For the warp's first so many threads. Those that part ways meet again at a BSYNC."""
        end = len(self.code)
        place = np.where(np.arange(WARP) < threads, 0, end)
        while live := {*place.tolist()} - {end}:
            at = min(live, key=lambda at: (self.code[at].name == "BSYNC", at))
            each, here = self.code[at], place == at
            running = self.read(each.guard) * here
            if each.name == "BRA" and len(each.operands) > 1:
                running = running * self.read(each.operands[0])
            if each.name == "CALL" and running.any():
                raise ValueError("the kernel calls a function whatever its data")
            self.issue(each, running)
            place[here] += 1
            if each.name in ("BRA", "EXIT"):
                target = end if each.name == "EXIT" else each.target
                shorter = target == end or self.distance[target] < self.distance[at + 1]
                place[(running > 0) | (running < 0) & shorter] = target
        return self.trace


@cache
def _following(register, count):
    """The register so many places after this one."""
    found = re.fullmatch(r"(U?R)(\d+)(\.B\d)?", register)
    return f"{found[1]}{int(found[2]) + count}" if found else register
