"""The system's C++ compiler."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphopt.errors import BuildError
from graphopt.library.sources import SUPPORT_FOLDERS

# Contraction is off so that a value computed twice has the same bits both times. There is no
# -fno-trapping-math: with it, GCC makes a cast to an integer and back keep the sign of -0.5.
_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-ffp-contract=off", "-fno-math-errno", "-w", "-pipe"),
)
_LINK_FLAGS = ("-shared", "-s", "-Wl,--as-needed,-z,nodelete,-z,defs", "-ldl", "-lpthread", "-lm")
_SHOWN_ERROR_LINES = 20


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str

    @staticmethod
    def find() -> Compiler | None:
        """$CXX, which may carry flags, or else the first of the usual names."""
        try:
            named = shlex.split(os.environ.get("CXX", ""))
        except ValueError as error:
            raise BuildError(f"CXX is not a command line: {error}") from None
        for program, *flags in [named] if named else (["c++"], ["g++"], ["clang++"]):
            if sys.platform == "linux" and (path := shutil.which(program)):
                command = (str(Path(path).absolute()), *flags)  # it is run from other folders
                version = Compiler(command, "").run(["--version"])
                return Compiler(command, f"{[program, *flags]}{version}{platform.machine()}")
        return None

    def run(self, arguments: Sequence[str | Path], folder: Path | None = None) -> str:
        command = [*self.command, *map(str, arguments)]
        try:
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
            )
        except OSError as error:
            raise BuildError(f"{self.command[0]} cannot be run: {error.strerror}") from None
        if done.returncode:
            lines = (done.stderr or done.stdout).strip().splitlines()[:_SHOWN_ERROR_LINES]
            code = done.returncode
            how = f"exit {code}" if code > 0 else signal.strsignal(-code)
            raise BuildError("\n".join([f"{self.command[0]} failed ({how}):", *lines]))
        return done.stdout

    def compile(self, source: Path, target: Path, flags: Sequence[str] = ()) -> None:
        """From the source's own folder, so that no path of this machine ends up in the code."""
        includes = [f"-I{folder}" for folder in SUPPORT_FOLDERS]
        self.run([*_FLAGS, *flags, *includes, "-c", source.name, "-o", target], source.parent)
        if not target.exists():
            raise BuildError(f"{self.command[0]} wrote no object file: is it a C++ compiler?")

    def link(self, objects: Sequence[Path], target: Path) -> None:
        self.run([*objects, *_LINK_FLAGS, "-o", target])
