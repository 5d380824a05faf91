"""A file that is checked now and written later, whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO


def rank() -> int | None:
    """Of this process, if a launcher such as torchrun has started several."""
    try:
        return int(os.environ["RANK"]) if int(os.environ["WORLD_SIZE"]) > 1 else None
    except (KeyError, ValueError):
        return None


class Destination:
    def __init__(self, what: str, path: str) -> None:
        self.what = what
        refusal = f"cannot write {what} to {path!r}"
        if not path or "\0" in path:
            raise ValueError(f"{refusal}: that is no file name. Give the path of a file.")
        path = os.path.expanduser(path)  # a shell leaves the one in --report=~/out.html
        # Most likely the flag's value was forgotten, and this is the script.
        if any(name.lower().endswith(".py") for name in (path, os.path.realpath(path))):
            raise ValueError(f"{refusal}: it would replace a Python file. Give another name.")
        try:
            self._check(path)
        except OSError as error:
            remedy = _REMEDIES.get(type(error)) or f"{error.strerror}. Give another path."
            raise type(error)(f"{refusal}: {remedy}") from None

    def _check(self, path: str) -> None:
        if os.path.isdir(path) or not os.path.basename(path):
            raise IsADirectoryError
        # A device or a pipe, such as /dev/stdout, is written to and never replaced.
        self._is_stream = os.path.exists(path) and not os.path.isfile(path)
        if not self._is_stream and (number := rank()) is not None:
            stem, suffix = os.path.splitext(path)
            path = f"{stem}.rank{number}{suffix}"
        self.path = os.path.abspath(path) if self._is_stream else os.path.realpath(path)
        with contextlib.suppress(FileNotFoundError):
            os.stat(self.path)
            if not os.access(self.path, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if not self._is_stream:
            with self._draft():
                pass

    @contextlib.contextmanager
    def _draft(self) -> Iterator[BinaryIO]:
        name = os.path.join(os.path.dirname(self.path), f".magneto-{os.urandom(6).hex()}.tmp")
        try:
            with open(name, "xb") as file:
                yield file
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name)

    def write(self, text: str) -> None:
        data = text.encode()
        if self._is_stream:
            with open(self.path, "ab") as stream:
                stream.write(data)
            return
        os.makedirs(os.path.dirname(self.path), exist_ok=True)  # programs clear output folders
        with self._draft() as draft:
            with contextlib.suppress(OSError):
                os.chmod(draft.name, stat.S_IMODE(os.stat(self.path).st_mode))
            draft.write(data)
            draft.close()
            os.replace(draft.name, self.path)


_REMEDIES: dict[type[OSError], str] = {
    IsADirectoryError: "it is a folder. Give the path of a file.",
    FileNotFoundError: "its folder does not exist. Make the folder first.",
}
