"""Files that appear whole or not at all, and to no more readers than before."""

from __future__ import annotations

import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

_PREFIX = ".graphopt-"
_LOCK = f"lock-{socket.gethostname()}"  # machines that share a folder may not share its locks
_DRAFTS = "drafts"  # it is made under the lock


def _take(lock: TextIO, wait: bool = True) -> bool:
    """It is held until the file is closed."""
    import filelock  # a command that writes nothing does not pay for the import

    return filelock.lock_descriptor(lock.fileno(), blocking=wait)


def sweep(parent: Path) -> None:
    """Remove the staging folders that killed runs left here. A live run holds its folder's lock."""
    for path in list(parent.glob(f"{_PREFIX}*/{_LOCK}")):
        with suppress(OSError):
            with path.open("r+") as lock:
                is_abandoned = path.with_name(_DRAFTS).exists() and _take(lock, wait=False)
            if is_abandoned:
                shutil.rmtree(path.parent)


@contextmanager
def staging_beside(path: Path) -> Iterator[Path]:
    """A folder on the file system of `path`, from which files can be renamed into place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sweep(path.parent)
    try:
        with (
            tempfile.TemporaryDirectory(
                prefix=_PREFIX, dir=path.parent, ignore_cleanup_errors=True
            ) as name,
            Path(name, _LOCK).open("w") as lock,
        ):
            with suppress(OSError):  # without locks, a folder is never taken for abandoned
                _take(lock)
            (folder := Path(name, _DRAFTS)).mkdir()
            yield folder
    except OSError as error:
        # A full disk names no file, and a draft's name means nothing to the user.
        if error.errno is None or _PREFIX not in str(error.filename or _PREFIX):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def turn_in(folder: Path) -> Iterator[None]:
    """Keep other threads and processes waiting, while several files change as one."""
    path = folder / f"{_PREFIX}turn"
    with ExitStack() as stack:
        with suppress(OSError):  # a folder that cannot be written, or has no locks
            while True:
                lock = stack.enter_context(path.open("a"))
                _take(lock)
                # The run before removes the file, and a lock on a removed one keeps nobody out.
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(lock.fileno()), path.stat()):
                        break
                lock.close()
        try:
            yield
        finally:
            with suppress(OSError):
                try:
                    path.unlink()
                except PermissionError:  # Windows removes only a file that nobody has open
                    stack.close()
                    path.unlink()


def keep_private(path: Path, likes: Iterable[Path]) -> None:
    """Shut out the group, or all others, where they cannot read one of these files."""
    given = mode = stat.S_IMODE(path.stat().st_mode)
    for like in filter(Path.exists, likes):
        for reading, access in ((stat.S_IRGRP, stat.S_IRWXG), (stat.S_IROTH, stat.S_IRWXO)):
            if not like.stat().st_mode & reading:
                mode &= ~access
    if mode != given:
        path.chmod(mode)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which becomes `path` if the block ends well."""
    with staging_beside(path) as folder:
        yield folder / path.name
        keep_private(folder / path.name, [path])
        (folder / path.name).replace(path)
