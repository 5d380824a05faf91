"""`magneto doctor`. It never imports torch, so it works where that is missing or broken."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import magneto
from magneto._bytecode import versions
from magneto._cli import cache, probe
from magneto._config import SETTINGS, config, misspelt_variables
from magneto._store import location

OLDEST_TORCH, NEWEST_TESTED_TORCH = (2, 11), (2, 16)
_PATIENCE = 300  # seconds; torch can take minutes to import from a network disk
_GET_TORCH = f'Run `{sys.executable} -m pip install --upgrade "torch>=2.11"`.'

Fact = dict[str, Any]


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "PROBLEM"]
    subject: str
    detail: str
    remedy: str = ""


def doctor() -> int:
    """Gives 1 if there is a problem, but not for a note."""
    problems = 0
    for verdict, subject, detail, remedy in _findings():
        print(f"{verdict:8} {subject:13} {detail}", flush=True)
        if remedy:
            print(f"{'':22} {remedy}")
        problems += verdict == "PROBLEM"
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return int(problems > 0)


def _findings() -> Iterator[Finding]:
    variables = list(_variables())  # first, as a bad one warns only when it is first read
    yield Finding("ok", "Magneto", f"{magneto.__version__} in {magneto.__path__[0]}")
    yield _python()
    facts = _ask_torch()
    yield (torch := _torch(facts["torch"]))
    if torch.verdict != "PROBLEM":
        if versions.SUPPORTED:
            yield _capture(facts["capture"])
            yield _extension(facts["extension"])
        yield from _gpus(facts["gpus"], facts["triton"], facts["torch"]["cuda"])
    yield _compiler()
    yield _cache()
    yield from variables or [Finding("ok", "Variables", _variables_in_force())]


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _python() -> Finding:
    name = f"{platform.python_implementation()} {platform.python_version()}"
    if versions.SUPPORTED:
        return Finding("ok", "Python", f"{name} at {sys.executable}")
    remedy = (
        f"Use CPython {_dotted(versions.OLDEST)} to {_dotted(versions.NEWEST)}, or upgrade Magneto."
    )
    return Finding("PROBLEM", "Python", f"{name} cannot be traced, so all runs uncompiled.", remedy)


def _ask_torch() -> dict[str, Fact]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", probe.__name__]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=_PATIENCE)
        output, ending = done.stdout, f"the process ended with status {done.returncode}"
    except subprocess.TimeoutExpired as timeout:
        output, ending = timeout.stdout or b"", f"no answer came in {_PATIENCE} seconds"
    facts: dict[str, Fact] = defaultdict(lambda: {"error": ending, "is_missing": False})
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(probe.PREFIX):
            facts.update(json.loads(line.removeprefix(probe.PREFIX)))
    return facts


def _torch(fact: Fact) -> Finding:
    if fact.get("is_missing"):
        return Finding("PROBLEM", "torch", "It is not installed.", _GET_TORCH)
    if "error" in fact:
        remedy = f"Run `{sys.executable} -m pip install --force-reinstall torch`."
        return Finding("PROBLEM", "torch", f"It cannot be imported ({fact['error']}).", remedy)
    name = fact["version"]
    version = tuple(map(int, re.findall(r"\d+", name)[:2]))
    if version < OLDEST_TORCH:
        detail = f"{name} is older than {_dotted(OLDEST_TORCH)}."
        return Finding("PROBLEM", "torch", detail, _GET_TORCH)
    if version > NEWEST_TESTED_TORCH:
        detail = f"{name} is newer than {_dotted(NEWEST_TESTED_TORCH)}, the last one tested."
        return Finding("note", "torch", detail, "If anything fails, upgrade Magneto.")
    return Finding("ok", "torch", name)


def _capture(fact: Fact) -> Finding:
    if fact.get("works"):
        return Finding("ok", "Capture", "A small function was recorded and replayed.")
    detail = f"A small function failed ({fact.get('error', 'no graph gave its result')})."
    return Finding(
        "PROBLEM", "Capture", detail, "Reinstall Magneto, with a torch that it supports."
    )


def _extension(fact: Fact) -> Finding:
    if fact.get("is_usable"):
        return Finding("ok", "C extension", "In use.")
    if not config.extension:
        cause, remedy = "It is switched off", "Unset MAGNETO_EXTENSION."
    elif "error" in fact:
        cause = f"It does not load ({fact['error']})"
        remedy = "Install a C compiler and Python's headers, and then Magneto again."
    else:
        cause, remedy = "It cannot be relied on with this Python", "Use a later patch release."
    return Finding("note", "C extension", f"{cause}, so guards are slower.", remedy)


def _gpus(gpus: Fact, triton: Fact, cuda: str | None) -> Iterator[Finding]:
    check_driver = "If there is one, check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    if "error" in gpus:
        yield Finding("PROBLEM", "GPU", f"torch cannot use it ({gpus['error']}).", check_driver)
    elif not cuda:
        remedy = "To use a GPU, install a CUDA build of torch."
        yield Finding("note", "GPU", "This torch is built without CUDA.", remedy)
    elif not gpus["names"]:
        yield Finding("note", "GPU", "torch finds none.", check_driver)
    else:
        yield Finding("ok", "GPU", ", ".join(gpus["names"]))
        if "error" in triton:
            detail = f"Inductor needs it on a GPU, and it does not load ({triton['error']})."
            remedy = "Reinstall torch, which brings the Triton that suits it."
            yield Finding("PROBLEM", "Triton", detail, remedy)
        else:
            yield Finding("ok", "Triton", triton["version"])


def _compiler() -> Finding:
    """Looks for the one that Inductor would use, and has it read what every kernel includes."""
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    name = os.environ.get("CXX", usual)
    if not (path := shutil.which(name)):
        detail = f"{name} is not found, so Inductor builds no kernels for the CPU."
        return Finding("PROBLEM", "C++ compiler", detail, f"Install {usual}, or name one in CXX.")
    if sys.platform == "win32":
        return Finding("ok", "C++ compiler", path)
    headers = sysconfig.get_path("include")
    command = [path, "-std=c++20", "-fsyntax-only", f"-I{headers}", "-x", "c++", "-"]
    source = b"#include <Python.h>\n#include <cmath>\n"
    try:
        done = subprocess.run(command, input=source, capture_output=True, timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired) as error:
        complaint = str(error)
    else:
        if done.returncode == 0:
            return Finding("ok", "C++ compiler", path)
        complaint = done.stderr.decode(errors="replace").strip() or f"status {done.returncode}"
    detail = f"{path} fails on a small file ({complaint.splitlines()[0]})."
    remedy = "Install a compiler that knows C++20, and name it in CXX."
    if "Python.h" in complaint:
        remedy = "Install Python's headers; Debian and Ubuntu have them in python3-dev."
    return Finding("PROBLEM", "C++ compiler", detail, remedy)


def _cache() -> Finding:
    if not config.cache:
        detail = "It is switched off, so each process compiles afresh."
        return Finding("note", "Cache", detail, "Unset MAGNETO_CACHE.")
    try:
        folder = location.require_folder(create=False)
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"a full disk refuses this")
        return Finding("ok", "Cache", cache.usage())
    except location.Unusable as refusal:
        return Finding("PROBLEM", "Cache", str(refusal))
    except OSError as error:
        detail = f"{location.chosen_folder()} cannot be written ({error.strerror})."
        return Finding("PROBLEM", "Cache", detail, "Set MAGNETO_CACHE_DIR to another folder.")


def _variables() -> Iterator[Finding]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in SETTINGS:
            getattr(config, name)
    for message in (*misspelt_variables(), *(each.message for each in caught)):
        yield Finding("PROBLEM", "Variables", str(message))
    if config.disable:
        remedy = "Unset MAGNETO_DISABLE and TORCHDYNAMO_DISABLE."
        yield Finding("note", "Variables", "Compiling is switched off.", remedy)
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        detail = "`magneto run` and `install()` compile nothing."
        yield Finding("note", "Variables", detail, "Unset TORCH_COMPILE_DISABLE.")


def _variables_in_force() -> str:
    names = (each.variable for each in SETTINGS.values() if each.variable in os.environ)
    return " ".join(f"{name}={os.environ[name]}" for name in names) or "None is set."
