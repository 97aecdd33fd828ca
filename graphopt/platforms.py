"""The systems that a library can be built for, and what its file is called on each."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from graphopt.errors import InputError

_SUFFIXES = {"macos": ".dylib", "windows": ".dll"}
_SYSTEM_ALIASES = {"darwin": "macos"}
_MACHINE_ALIASES = {"amd64": "x86_64"}


@dataclass(frozen=True)
class Platform:
    """`triple` is zig's name for it, with the oldest release that the library is to load on."""

    name: str
    triple: str | None = None

    @property
    def system(self) -> str:
        return self.name.partition("-")[0]

    @property
    def machine(self) -> str:
        return self.name.partition("-")[2].replace("arm64", "aarch64")

    @property
    def suffix(self) -> str:
        return _SUFFIXES.get(self.system, ".so")

    def library_path(self, model: Path, among_several: bool = False) -> Path:
        return model.with_suffix(f".{self.name}" * among_several + self.suffix)


PLATFORMS = {
    each.name: each
    for each in (
        Platform("linux-x86_64", "x86_64-linux-gnu.2.17"),
        Platform("linux-aarch64", "aarch64-linux-gnu.2.17"),
        Platform("macos-arm64", "aarch64-macos.13.0"),
        Platform("windows-x86_64", "x86_64-windows-gnu"),
    )
}


def host() -> Platform:
    """Any other machine gets its library from the system's compiler."""
    system, machine = platform.system().lower(), platform.machine().lower()
    name = f"{_SYSTEM_ALIASES.get(system, system)}-{_MACHINE_ALIASES.get(machine, machine)}"
    return PLATFORMS.get(name, Platform(name))


def platforms_named(names: Iterable[str]) -> tuple[Platform, ...]:
    """In the table's order. With no names, this machine's."""
    known, wanted = {**PLATFORMS, host().name: host()}, set(names) or {host().name}
    if unknown := wanted - known.keys():
        choices = ", ".join(known)
        raise InputError(f"there is no platform {min(unknown)!r}; the platforms are: {choices}")
    return tuple(each for name, each in known.items() if name in wanted)


def library_paths(model: Path) -> list[Path]:
    """Every name that a library beside the model can have."""
    platforms = (host(), *PLATFORMS.values())
    found = (each.library_path(model, several) for several in (False, True) for each in platforms)
    return list(dict.fromkeys(found))
