"""C++ compilers: zig's, which a wheel installs and which builds for any platform, or the user's."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphopt.errors import BuildError
from graphopt.library.cache import cache_folder
from graphopt.library.sources import SUPPORT_FOLDERS
from graphopt.platforms import Platform, host

# Contraction is off so that a value computed twice has the same bits both times. There is no
# -fno-trapping-math: with it, GCC makes a cast to an integer and back keep the sign of -0.5.
_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-ffp-contract=off", "-fno-math-errno", "-pipe"),
)
# With its launcher and the call around it, a kernel then takes less than 32 KiB of stack.
_MOST_FRAME_BYTES = 20 << 10
_ELF_FLAGS = ("-Wl,--as-needed,-z,nodelete,-z,defs", "-ldl", "-lpthread", "-lm")
# A library that is named for itself would differ with the folder that it was linked in.
_LINK_FLAGS = {"macos": ("-Wl,-install_name,graphopt.dylib",), "windows": ()}
_SHOWN_ERROR_LINES = 20


def _zig() -> str | None:
    spec = importlib.util.find_spec("ziglang")
    return shutil.which("zig", path=Path(spec.origin).parent) if spec and spec.origin else None


def _zig_flags(platform: Platform) -> list[str]:
    """`cc`, since `c++` would first build a C++ library, of which kernels use nothing."""
    flags = ["cc", "-target", str(platform.triple), "-O2", "-g0", "-fno-stack-protector"]
    flags += ["-fno-sanitize=undefined"]  # which zig turns on if a later flag says -O0
    if platform.machine == "x86_64":
        flags += ["-fomit-frame-pointer"]  # registers are scarce
        # To save some, LLVM's scheduler would put a polynomial's independent chains end to end.
        flags += ["-mllvm", "-enable-misched=false"]
    # Zig's runtime has a plain memcpy and libm, which would take the place of the system's.
    return flags if platform.system == "windows" else [*flags, "-rtlib=none"]


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str
    platform: Platform

    @staticmethod
    def find(platform: Platform | None = None) -> Compiler | None:
        """For this machine: $CXX with its flags, or else zig, or else the first of the usual names.

        For any other platform, zig.
        """
        platform = platform or host()
        try:
            named = shlex.split(os.environ.get("CXX", "")) if platform == host() else []
        except ValueError as error:
            raise BuildError(f"CXX is not a command line: {error}") from None
        if not named and platform.triple and (zig := _zig()):
            flags = _zig_flags(platform)
            version = Compiler((zig,), "", platform).run(["version"])
            return Compiler((zig, *flags), f"zig {version}{flags}", platform)
        usual = (["c++"], ["g++"], ["clang++"]) if platform == host() else ()
        for program, *flags in [named] if named else usual:
            if path := shutil.which(program):
                command = (str(Path(path).absolute()), *flags)  # it is run from other folders
                version = Compiler(command, "", platform).run(["--version"])
                return Compiler(command, f"{[program, *flags]}{version}{platform.name}", platform)
        return None

    def run(self, arguments: Sequence[str | Path], folder: Path | None = None) -> str:
        command = [*self.command, *map(str, arguments)]
        # Zig keeps its stubs of the system's libraries in one cache, and our objects in the other.
        with tempfile.TemporaryDirectory(prefix="graphopt-") as scratch:
            shared = os.environ.get("ZIG_GLOBAL_CACHE_DIR", str(cache_folder() / "zig"))
            caches = {"ZIG_GLOBAL_CACHE_DIR": shared, "ZIG_LOCAL_CACHE_DIR": scratch}
            try:
                done = subprocess.run(
                    command,
                    cwd=folder,
                    env=os.environ | caches,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    check=False,
                )
            except OSError as error:
                raise BuildError(f"{self.command[0]} cannot be run: {error.strerror}") from None
        if done.returncode:
            lines = (done.stderr or done.stdout).strip().splitlines()[:_SHOWN_ERROR_LINES]
            code = done.returncode
            how = f"exit {code}" if code > 0 else signal.strsignal(-code)
            raise BuildError("\n".join([f"{self.command[0]} failed ({how}):", *lines]))
        return done.stdout

    def _frame_check(self, flags: Sequence[str]) -> list[str]:
        """Not in a build for debugging, whose frames keep every temporary."""
        if "-O0" in flags or any(word.startswith("-fsanitize") for word in self.command):
            return ["-w"]
        if self.identity.startswith("zig ") or "clang version" in self.identity:
            limit = f"-Wframe-larger-than={_MOST_FRAME_BYTES}"
            return ["-Wno-everything", limit, "-Werror=frame-larger-than"]
        return [f"-Werror=frame-larger-than={_MOST_FRAME_BYTES}", "-Wno-psabi"]

    def compile(self, source: Path, target: Path, flags: Sequence[str] = ()) -> None:
        """From the source's own folder, so that no path of this machine ends up in the code."""
        includes = [f"-I{folder}" for folder in SUPPORT_FOLDERS]
        flags = [*_FLAGS, *self._frame_check(flags), *flags, *includes]
        self.run([*flags, "-c", source.name, "-o", target], source.parent)
        if not target.exists():
            raise BuildError(f"{self.command[0]} wrote no object file: is it a C++ compiler?")

    def link(self, objects: Sequence[Path], target: Path) -> None:
        """The objects are listed in a file, since Windows has a short command line."""
        flags = _LINK_FLAGS.get(self.platform.system, _ELF_FLAGS)
        with tempfile.TemporaryDirectory(prefix="graphopt-") as name:
            listing = Path(name, "objects")
            paths = (path.as_posix().replace("\\", "\\\\").replace('"', '\\"') for path in objects)
            listing.write_bytes(os.fsencode("".join(f'"{path}"\n' for path in paths)))
            self.run([f"@{listing}", "-shared", "-s", *flags, "-o", target])
