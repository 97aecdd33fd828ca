"""onnxruntime in a process of its own, which may crash, hang or swell without harm to ours.

It is a fresh interpreter that runs this module. multiprocessing would import the caller's script
again, and a fork would inherit locks and a CUDA context that it cannot use.
"""

from __future__ import annotations

import atexit
import itertools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from graphopt.io.runtime import CPU, PATIENCE_SECONDS, RuntimeFailure, Session, providers

_WATCH_SECONDS = 0.05
_OPERATORS_RUN = "operators run"  # a request
_ARITHMETIC_FAULTS = (-signal.SIGFPE, 0xC0000094, 0xC0000095)  # the last two are Windows's


class Crash(RuntimeFailure):
    """The process died. `code` is its exit code, or minus the signal that killed it."""

    def __init__(self, code: int) -> None:
        super().__init__(f"it crashed ({signal.strsignal(-code) if code < 0 else f'exit {code}'})")
        self.is_arithmetic = code in _ARITHMETIC_FAULTS


class Overrun(RuntimeFailure):
    """A run was stopped at its allowance."""


@dataclass(frozen=True)
class Allowance:
    """`bytes` is the memory that runs may add to that of the loaded model."""

    seconds: float = PATIENCE_SECONDS
    bytes: float = math.inf


@dataclass(frozen=True)
class Opening:
    """The arguments of a Session, with absolute paths."""

    model: bytes | Path
    library: Path | None = None
    provider: str = CPU
    custom_ops: Sequence[Path] = ()
    threads: int = 0
    cuda_options: Mapping[str, str] | None = None
    every_kernel: bool = False
    profile: Path | None = None


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)  # which copies no array
    pipe.flush()


def _resident_bytes(pid: int) -> int:
    import psutil  # the worker itself has no need of it

    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


class _Process:
    def __init__(self) -> None:
        self.owner, self.has_foreign_code = os.getpid(), False
        self.dropped: list[int] = []  # sessions that it may free
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # What an import prints stays in a buffer until it can no longer reach the pipe.
            env={**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": ""},
            start_new_session=True,  # or Ctrl-C would reach it while it starts
        )

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def _exchange(self, message: object) -> tuple[str | None, Any]:
        assert self._child.stdin and self._child.stdout
        _send(message, self._child.stdin)
        failure, answer = pickle.load(self._child.stdout)
        return failure, answer

    def ask(self, key: int, request: object, watch: Callable[[], None] = lambda: None) -> Any:
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        with ThreadPoolExecutor(1) as pool:  # not every system can wait on a pipe with a timeout
            try:
                reply = pool.submit(self._exchange, (dropped, key, request))
                while not wait([reply], _WATCH_SECONDS).done:
                    watch()
                failure, answer = reply.result()
            except (EOFError, OSError, pickle.UnpicklingError):
                self._close_pipes()
                raise Crash(self._child.wait()) from None
            except BaseException:
                self.stop()
                raise
        if failure is not None:
            raise RuntimeFailure(failure)
        return answer

    def _close_pipes(self) -> None:
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            with suppress(OSError):  # half a request may be left in its buffer
                pipe.close()

    def kill(self) -> None:
        if self.owner == os.getpid():
            self._child.kill()
            self._child.wait()

    def stop(self) -> None:
        self.kill()
        self._close_pipes()


_idle: list[_Process] = []


def prepare(count: int = 1) -> None:
    """Start processes now, so that they have done their imports when they are needed."""
    while len(_idle) < count:
        _idle.insert(0, _Process())


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


class Worker:
    """One process at a time: another takes over from one that is lost."""

    def __init__(self) -> None:
        self._process: _Process | None = None
        self._is_abandoned = False

    def abandon(self) -> None:
        self._is_abandoned = True
        if self._process is not None:
            self._process.kill()

    def process(self) -> _Process:
        if self._is_abandoned:
            raise RuntimeFailure("the check was stopped")
        while not (self._process and self._process.owner == os.getpid() and self._process.is_alive):
            try:
                self._process = _idle.pop()
            except IndexError:
                self._process = _Process()
        return self._process

    def release(self) -> None:
        """A library is never unloaded, and may have done any damage: its process is not kept."""
        if (process := self._process) is None:
            return
        if process.is_alive and not process.has_foreign_code and not _idle:
            with suppress(RuntimeFailure):
                process.ask(0, None)
                _idle.append(process)
        else:
            process.stop()


@contextmanager
def worker() -> Iterator[Worker]:
    made = Worker()
    try:
        yield made
    finally:
        made.release()


class RemoteSession:
    """A Session in a worker. With `afresh`, each run starts from a model that is newly loaded."""

    _keys = itertools.count(1)

    def __init__(self, worker: Worker, opening: Opening, afresh: bool = False) -> None:
        self._worker, self._opening, self._afresh = worker, opening, afresh
        self._key, self._has_run = next(self._keys), False
        self._open()

    def _open(self) -> None:
        self._process = process = self._worker.process()
        opening = self._opening
        process.has_foreign_code |= bool(opening.library or opening.custom_ops)
        process.has_foreign_code |= opening.provider != CPU
        self._pid: int = process.ask(self._key, opening)  # on Windows, our child only launched it
        self._loaded_bytes = _resident_bytes(self._pid)
        weakref.finalize(self, process.dropped.append, self._key)

    def run(self, feeds: Mapping[str, Any], allowance: Allowance | None = None) -> Sequence[Any]:
        """`seconds` is then how long the run took."""
        allowed = allowance or Allowance()
        if self._process is not self._worker.process() or (self._afresh and self._has_run):
            self._open()
        self._has_run, started = True, time.monotonic()

        def watch() -> None:
            if time.monotonic() - started > allowed.seconds:
                raise Overrun(f"it ran for more than {allowed.seconds:.0f} seconds")
            if _resident_bytes(self._pid) - self._loaded_bytes > allowed.bytes:
                raise Overrun(f"it took more than {allowed.bytes / 2**30:.1f} GiB of memory")

        try:
            outputs: Sequence[Any] = self._process.ask(self._key, dict(feeds), watch)
        finally:
            self.seconds = time.monotonic() - started
        return outputs

    def operators_run(self) -> set[str]:
        """Of a session that was opened with a profile."""
        return set(self._process.ask(self._key, _OPERATORS_RUN))


def _answer(sessions: dict[int, Session], key: int, request: Any) -> Any:
    """A request opens a session, runs one, reads its profile, or frees them all."""
    if isinstance(request, dict):
        return sessions[key].run_here(request)
    if request == _OPERATORS_RUN:
        return sessions[key].operators_run()
    if request is None:
        sessions.clear()
        return None
    if request.provider != CPU:
        providers()  # it loads CUDA's libraries
    sessions.pop(key, None)
    sessions[key] = Session(**vars(request))
    return os.getpid()


def _serve(incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    import onnxruntime  # noqa: F401 - while the first request is still on its way

    requests, sessions = queue.SimpleQueue[Any](), dict[int, Session]()

    def listen() -> None:
        """On a thread of its own, so that no endless run outlives the process that asked for it."""
        try:
            while True:
                requests.put(pickle.load(incoming))
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        dropped, key, request = requests.get()
        for each in dropped:
            sessions.pop(each, None)
        try:
            _send((None, _answer(sessions, key, request)), outgoing)
        except RuntimeFailure as failure:
            _send((str(failure), None), outgoing)


def _main() -> None:
    """The pipes move to other descriptors, where an operator's prints cannot spoil them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command to handle
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _serve(incoming, outgoing)


if __name__ == "__main__":
    _main()
