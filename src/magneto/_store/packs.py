"""The cache as one file, for another machine of the same kind.

Format 1 is a zip archive. `manifest.json` holds `format`, the `environment` and `gpus` that it was
made on, and `entries`, which maps the name of every other member to its SHA-256. A member is an
entry's contents, which loading need not understand. Every later release must load format 1 whole.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from magneto._errors import MagnetoWarning
from magneto._store import environment, folder, index, location, upkeep

FORMAT = 1
_MANIFEST = "manifest.json"
_MACHINE = ("python", "torch", "hardware")
_AGAIN = "Copy it again, or make another with magneto.pack_cache."


def pack(path: Path) -> int:
    entries: dict[str, str] = {}
    items = upkeep.items(location.require_folder(create=False))
    partial = path.with_name(f".{path.name}.{os.urandom(8).hex()}.tmp")
    try:
        with zipfile.ZipFile(partial, "x", zipfile.ZIP_DEFLATED) as archive:
            for item in items:
                name = item.path.name
                if upkeep.is_entry_name(name) and (data := folder.read_entry(item.path)):
                    archive.writestr(name, data)
                    entries[name] = hashlib.sha256(data).hexdigest()
            made_on = {"environment": environment.environment_key(), "gpus": _gpus_in_use()}
            manifest = {"format": FORMAT, **made_on, "entries": entries}
            archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write the pack: {error.strerror}", str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return len(entries)


def load(path: Path) -> int:
    """Nothing is written until the whole pack has been found sound."""
    with open(path, "rb") as file:
        with _as_damage(path):
            archive = zipfile.ZipFile(file)
            manifest = json.loads(archive.read(_MANIFEST))
            is_future = manifest["format"] > FORMAT
        if is_future:
            raise ValueError(
                f"The pack {path} has format {manifest['format']}, and this release of Magneto "
                f"reads formats up to {FORMAT}. Upgrade torch-magneto to load it."
            )
        with _as_damage(path):
            made_on = {part: manifest["environment"][part] for part in ("magneto", *_MACHINE)}
            gpus, entries = [*map(str, manifest["gpus"])], dict(manifest["entries"])
            size = sum(_verified_size(archive, *entry) for entry in entries.items())
        is_this_release = made_on["magneto"] == environment.release()
        if is_this_release:
            _check_machine(path, made_on, gpus)
        if size > location.size_limit():
            raise ValueError(
                f"The pack {path} holds {size / 2**20:.1f} MB, more than the cache may. "
                "Raise MAGNETO_CACHE_MB to load it."
            )
        _install(archive, list(entries), location.require_folder(create=True))
    if not is_this_release:
        warnings.warn(
            f"The pack {path} was made by Magneto {made_on['magneto']} and this is "
            f"{environment.release()}. Its entries are in the cache, but only that release uses "
            "them. Make another pack with this one.",
            MagnetoWarning,
            stacklevel=3,
        )
    return len(entries)


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),  # of the archive
        *(LookupError, TypeError, ValueError),  # of the manifest
    ) as error:
        raise ValueError(f"{path} is damaged, or is no cache pack ({error}). {_AGAIN}") from None


def _verified_size(archive: zipfile.ZipFile, name: str, digest: str) -> int:
    if not upkeep.is_entry_name(name):
        raise ValueError(f"{name!r} is not the name of an entry")
    data = archive.read(name)
    if hashlib.sha256(data).hexdigest() != digest:
        raise ValueError(f"{name} has another checksum")
    return len(data)


def _check_machine(path: Path, made_on: dict[str, Any], gpus: list[str]) -> None:
    here = environment.environment_key()
    pairs = [(part, made_on[part], here[part]) for part in _MACHINE if made_on[part] != here[part]]
    if gpus and not {*gpus} & {*(found := _gpus())}:
        pairs.append(("GPU", ", ".join(gpus), ", ".join(found) or "none"))
    if pairs:
        differences = "; ".join(f"{part}: {old} there, {new} here" for part, old, new in pairs)
        raise ValueError(
            f"The pack {path} is for another kind of machine ({differences}). "
            "Make one on a machine like this one, with the same Python and torch."
        )


def _install(archive: zipfile.ZipFile, names: list[str], target: Path) -> None:
    indices = [name for name in names if name.startswith(f"{index.KIND}-")]
    for name in names:
        if not name.startswith(f"{index.KIND}-"):
            folder.write_entry(target / name, archive.read(name))
    with folder.locked():  # last, so that no process finds a trace listed that is not there yet
        for name in indices:
            merged = index.merged(folder.read_entry(target / name), archive.read(name))
            folder.write_entry(target / name, merged)


def _gpus_in_use() -> list[str]:
    """Asking would otherwise start CUDA, after which the process cannot fork."""
    import torch

    return _gpus() if torch.cuda.is_initialized() else []


def _gpus() -> list[str]:
    import torch

    devices = (torch.device("cuda", number) for number in range(torch.cuda.device_count()))
    return sorted(set(environment.gpu_key(devices).values()))
