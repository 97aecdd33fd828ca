"""Targets whose instructions are scalar models, so that any CPU can run their schedules."""

import ctypes
from dataclasses import replace
from pathlib import Path

from graphopt.cpu import targets
from graphopt.platforms import PLATFORMS, host
from tests.fuzz.batches import runnable_targets

HERE = Path(__file__).parent
_RUNNABLE = runnable_targets()
BASE = next(target for target in _RUNNABLE if len(target.instructions) > 1)
EXTENSIONS = {
    target.name: target
    for platform in PLATFORMS.values()
    for target in targets.targets(platform)
    if target.base
}
_IN_REGISTERS = """__attribute__((noinline))
void {name}(SumRegister<{word}>& sums, Ints a, Ints b) {{
  count_call();
  register_model<{word}>(sums, a, b + {error});
}}"""
_IN_BLOCKS = """struct {name} {{
  void operator()(Vec<{word}::Sum>* sums, const BlockOperands& block) const {{
    count_call();
    block_model<{word}, {block.rows}, {block.vectors}>{{}}(sums, block);
  }}
}};"""


def _header(instruction, error):
    text = (_IN_BLOCKS if instruction.block else _IN_REGISTERS).format(
        name=instruction.name, word=instruction.word.model, block=instruction.block, error=error
    )
    return f'#pragma once\n#include "counter.h"\nnamespace graphopt {{ namespace {{ {text} }} }}\n'


def use_models_of(name, monkeypatch, folder, error=0):
    """From here on, a library has code for a model of that target. AMX keeps its own headers."""
    own = EXTENSIONS[name].instructions
    for instruction in own if name != "amx" else ():
        (folder / f"mma_{instruction.name}.h").write_text(_header(instruction, error))
    target = BASE.extended(f"like_{name}_{error}", "", *own)
    target = replace(target, flags=(*target.flags, f"-I{folder}", f"-I{HERE}"))
    plain = _RUNNABLE[: _RUNNABLE.index(BASE) + 1]
    monkeypatch.setitem(targets._BY_MACHINE, host().machine, (*plain, target))


def modelled_calls(path):
    return ctypes.c_long.in_dll(ctypes.CDLL(path.with_suffix(".so")), "modelled_calls").value
