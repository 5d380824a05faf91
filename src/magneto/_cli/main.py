"""The commands and their flags."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any, NoReturn

import magneto
from magneto._cli.errors import CommandError, UsageError

_CACHE_ACTIONS = {
    "list": "show what is cached, by compiled function",
    "size": "show how much room it takes",
    "clear": "delete all of Magneto's entries",
    "pack": "write the whole cache to one file",
    "load": "add a pack's entries; it is executable code, so load only one that you trust",
}
_RUN_FLAGS_WITH_VALUES = ("--report", "--trace")
_WHERE_FLAGS_GO = (
    "The program's flags go after its name, and Python's as in `python -u -m magneto run`."
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _parser() -> _Parser:
    parser = _Parser(prog="magneto", description="A tracing JIT front end for PyTorch.")
    parser.add_argument("--version", action="version", version=f"magneto {magneto.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")

    run = commands.add_parser(
        "run",
        help="run a program with torch.compile served by Magneto",
        usage="magneto run [--report FILE] [--trace FILE] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Runs a program as `python` would, with torch.compile and Module.compile "
        "served by Magneto. Whatever follows the script or module is passed to it.",
    )
    run.add_argument("-m", metavar="MODULE", help="run a module, as `python -m` does")
    run.add_argument("--report", metavar="FILE", help="write an HTML page on what was compiled")
    run.add_argument("--trace", metavar="FILE", help="write the compiles as a trace for Perfetto")

    cache = commands.add_parser("cache", help="list, measure, clear, pack or load the disk cache")
    actions = cache.add_subparsers(dest="action", title="actions")
    for name, purpose in _CACHE_ACTIONS.items():
        action = actions.add_parser(name, help=purpose, description=purpose)
        if name in ("pack", "load"):
            action.add_argument("file", metavar="FILE")

    commands.add_parser("doctor", help="check this installation, and say how to mend it")
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Ours, and the program's, which argparse must not see: it would take flags out of them."""
    if arguments[:1] != ["run"]:
        return arguments, []
    at = 1
    while at < len(arguments):
        word = arguments[at]
        if word in ("-", "--") or word.startswith("-m") or not word.startswith("-"):
            break
        at += 2 if word in _RUN_FLAGS_WITH_VALUES else 1
    return arguments[:at], arguments[at:]


def _perform(arguments: list[str]) -> int:
    ours, program = _split(arguments)
    parser = _parser()
    options, unknown = parser.parse_known_args(ours)
    if unknown:
        complaint = f"unrecognized arguments: {' '.join(unknown)}"
        if options.command == "run":
            raise UsageError(f"{complaint}. {_WHERE_FLAGS_GO}")
        parser.error(complaint)
    if options.command == "run":
        from magneto._cli.run import run

        return run(program, options.report, options.trace)
    if options.command == "doctor":
        from magneto._cli.doctor import doctor

        return doctor()
    if options.command is None:
        raise UsageError("name a command: run, cache or doctor. See `magneto --help`.")
    if options.action is None:
        raise UsageError(f"`magneto cache` needs one of: {', '.join(_CACHE_ACTIONS)}.")
    from magneto._cli.cache import perform

    perform(options.action, getattr(options, "file", ""))
    return 0


def main(arguments: list[str] | None = None) -> int:
    try:
        status = _perform(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
        return status
    except CommandError as error:
        return error.show()
    except BrokenPipeError:  # `head` has seen enough; Python's last flush must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
