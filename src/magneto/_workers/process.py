"""One worker process, as its parent sees it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Pipe

_SECONDS_TO_END = 2.0
_NICENESS = 10


@dataclass(frozen=True)
class Launch:
    """What a worker must be started with to suit a request."""

    module: str
    identity: bytes  # what the module's `identity()` must give there
    variables: tuple[tuple[str, str], ...]  # of the environment, where a change needs a new worker
    shows_output: bool
    # All of it, as it was when the request was made. The user may change it before a worker starts.
    environment: Mapping[str, str] = field(compare=False, repr=False)
    gives_way: bool = field(default=False, compare=False)  # to the user's own work on the CPU

    def suits(self, wanted: Launch) -> bool:
        """A process can lower its priority, and never raise it again."""
        return self == wanted and (wanted.gives_way or not self.gives_way)


class Died(Exception):
    pass


class CannotStart(Exception):
    pass


def _import_paths() -> Iterator[str]:
    for path in list(sys.path):
        if isinstance(path, str):
            with contextlib.suppress(OSError):  # the current folder has been removed
                yield os.path.abspath(path)


class Worker:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._has_greeted = False
        if not sys.executable or getattr(sys, "frozen", False) or os.name != "posix":
            raise CannotStart
        environment = {**launch.environment, "PYTHONPATH": os.pathsep.join(_import_paths())}
        output = 2 if launch.shows_output else subprocess.DEVNULL
        command = [sys.executable, "-P", *["-O"] * sys.flags.optimize, "-m", "magneto._workers"]
        try:
            self._connection, theirs = Pipe()
            with theirs:
                self._process = subprocess.Popen(
                    [*command, str(theirs.fileno()), str(os.getpid()), launch.module],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    # Out of reach of Ctrl-C. In a session of its own, Linux would ignore niceness.
                    process_group=0,
                )
        except (OSError, ValueError) as error:
            raise CannotStart from error
        if launch.gives_way:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self.pid, os.nice(0) + _NICENESS)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def await_greeting(self) -> None:
        if not self._has_greeted:
            with self._noticing_its_end():
                identity = self._connection.recv_bytes()
            if identity != self.launch.identity:
                raise CannotStart  # another Python, or the packages have changed on disk
            self._has_greeted = True

    def ask(self, request: bytes) -> tuple[bytes, bool]:
        """The reply, and whether the worker is fit for another request."""
        self.await_greeting()
        with self._noticing_its_end():
            self._connection.send_bytes(request)
            reply = self._connection.recv_bytes()
        return reply[1:], bool(reply[0])

    @contextlib.contextmanager
    def _noticing_its_end(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_END)
            was_killed = (self._process.returncode or 0) < 0
            raise (Died if self._has_greeted or was_killed else CannotStart) from None

    def end(self) -> None:
        """Asks first, so that the C++ compiler removes its temporary files."""
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(OSError):
                os.killpg(self.pid, ending)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_END)
                return

    def close(self) -> None:
        self.end()
        self._connection.close()

    def disown(self) -> None:
        """For a fork of the parent, whose child this is not."""
        self._process.returncode = 0
        with contextlib.suppress(OSError):  # a thread of the parent was half way through closing it
            self._connection.close()
