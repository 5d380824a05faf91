"""Entries on disk. Whatever goes wrong with them, the caller only finds one missing.

A kind is a lower-case word. A key is any text, and must include `environment_key()`: by that,
no release is ever given an entry that another one wrote.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from magneto._store import location, upkeep

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_LOCK_PATIENCE = 2.0  # seconds


def entry_name(kind: str, key: str | bytes) -> str:
    text = key if isinstance(key, bytes) else key.encode(errors="backslashreplace")
    name = f"{kind}-{hashlib.sha256(text).hexdigest()[:40]}.entry"
    if not upkeep.is_entry_name(name):
        raise ValueError(f"a kind of cache entry is a lower-case word, unlike {kind!r}")
    return name


def read(kind: str, key: str | bytes) -> bytes | None:
    folder = location.usable_folder(create=False)
    if folder is None:
        return None
    path = folder / entry_name(kind, key)
    data = read_entry(path)
    if data is not None:
        upkeep.mark_used(path)
    return data


def write(kind: str, key: str | bytes, data: bytes) -> bool:
    """Gives whether the entry is now on disk."""
    folder = location.usable_folder(create=True)
    if folder is None or len(data) + _CHECKSUM_SIZE > location.size_limit():
        return False
    try:
        write_entry(folder / entry_name(kind, key), data)
    except OSError as error:
        location.warn_of_disk(error)
        return False
    return True


def remove(kind: str, key: str | bytes) -> None:
    if folder := location.usable_folder(create=False):
        with contextlib.suppress(OSError):
            (folder / entry_name(kind, key)).unlink()


def unpacked(kind: str, key: str | bytes, files: dict[str, bytes]) -> Path | None:
    """A folder that holds `files`, by relative path. It is made again if lost or damaged."""
    folder = location.usable_folder(create=True)
    parts = {name: PurePosixPath(name).parts for name in files}
    if folder is None or any(not each or {"/", "//", ".."} & {*each} for each in parts.values()):
        return None
    # Other contents get another folder, so a process never finds its files swapped.
    digest = hashlib.sha256(entry_name(kind, key).encode())
    for name, data in sorted(files.items()):
        digest.update(f"{name!r}{len(data)}".encode() + data)
    target = (folder / entry_name(kind, digest.digest())).with_suffix(".files")
    written = 0
    try:
        target.mkdir(0o700, exist_ok=True)
        for name, data in files.items():
            path = target.joinpath(*parts[name])
            if _read_private(path) != data:
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                replace_file(path, data)
                written += len(data)
    except OSError as error:
        location.warn_of_disk(error)
        return None
    upkeep.mark_used(target)
    if written:
        upkeep.make_room(target, written)
    return target


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Keeps other processes from merging at the same time. It gives up on one that hangs."""
    folder = location.usable_folder(create=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ImportError):
            import fcntl

            if folder is not None:
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                deadline = time.monotonic() + _LOCK_PATIENCE
                while time.monotonic() < deadline:
                    try:
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        time.sleep(0.005)
                    else:
                        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                        break
        yield


def read_entry(path: Path) -> bytes | None:
    stored = _read_private(path)
    if stored is None:
        return None
    data = stored[_CHECKSUM_SIZE:]
    return data if stored[:_CHECKSUM_SIZE] == _checksum(path.name, data) else None


def write_entry(path: Path, data: bytes) -> None:
    replace_file(path, _checksum(path.name, data), data)
    upkeep.make_room(path, len(data))


def replace_file(path: Path, *chunks: bytes) -> None:
    """A reader sees the old file or the new one, whole."""
    partial = path.with_name(f"partial-{os.urandom(20).hex()}.tmp")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(chunks)
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def _read_private(path: Path) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return None if location.exposure(os.fstat(file.fileno())) else file.read()
    except OSError:
        return None


def _checksum(name: str, data: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(data)
    return digest.digest()
