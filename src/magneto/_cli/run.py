"""`magneto run`: this process becomes `python PROGRAM`, with `startup` on its PYTHONPATH.

So Python itself runs the program, and the Python processes that it starts are served too.
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import magneto
from magneto._cli.errors import UsageError
from magneto._cli.serving import FILES_VARIABLE

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


def run(program: list[str], report: str | None, trace: str | None) -> int:
    """`program` is what would follow `python`."""
    _check(program, [path for path in (report, trace) if path])
    command = [sys.executable, *_interpreter_flags(), *program]
    environment = os.environ | {"PYTHONPATH": _python_path()}
    if (report, trace) != (None, None):
        environment[FILES_VARIABLE] = json.dumps([report, trace])
    if os.name == "posix":
        os.execve(sys.executable, command, environment)
    signal.signal(signal.SIGINT, lambda *_: None)  # the child gets Ctrl-C as well
    return subprocess.call(command, env=environment)


def _check(program: list[str], outputs: list[str]) -> None:
    first, *rest = program or [""]
    if first.startswith("-m"):
        _check_module(first[2:] or "".join(rest[:1]))
        return
    script = "".join(rest[:1]) if first == "--" else first
    if not script:
        raise UsageError("`magneto run` needs a script, or -m and a module.")
    is_in_archive = any(map(os.path.isfile, Path(script).parents))
    if script != "-" and not os.path.exists(script) and not is_in_archive:
        hint = f" To run a module, write -m {script}." if _is_importable(script) else ""
        raise UsageError(f"cannot run {script!r}: there is no such file or folder.{hint}")
    for path in outputs:
        if os.path.realpath(os.path.expanduser(path)) == os.path.realpath(script):
            raise UsageError(f"writing {path!r} would replace the program. Give another name.")


def _check_module(name: str) -> None:
    """Python reports a missing submodule, since finding one runs its package."""
    if not name:
        raise UsageError("-m needs the name of a module.")
    if not _is_importable(name.partition(".")[0]):
        hint = " To run a script, leave out -m." if os.path.isfile(name) else ""
        raise UsageError(f"cannot run {name!r}: there is no such module.{hint}")


def _is_importable(name: str) -> bool:
    if not name or "." in name:
        return False
    return bool(PathFinder.find_spec(name, [os.curdir]) or importlib.util.find_spec(name))


def _interpreter_flags() -> list[str]:
    """Those of `python -u -m magneto`. A console script's own are not the user's choice."""
    if getattr(sys.modules["__main__"].__spec__, "parent", None) != "magneto":
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UsageError(
            "`magneto run` does not work under Python's -E, -I or -S. "
            "Leave the flag out, or call magneto.install() in the program."
        )
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if flags[-1:] == ["magneto"]:
        flags.pop()
    joined_to_m = flags.pop().partition("m")[0] if flags else "-"  # as in -um
    return flags if joined_to_m == "-" else [*flags, joined_to_m]


def _python_path() -> str:
    paths = [_STARTUP, *filter(None, [os.environ.get("PYTHONPATH")])]
    home = os.path.dirname(magneto.__path__[0])
    if home == sys.path[0] and sys.path.count(home) == 1:  # found only by where we were started
        paths.append(home)
    return os.pathsep.join(paths)
