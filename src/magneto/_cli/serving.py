"""What `magneto run` does in the program's own process, before the program starts."""

from __future__ import annotations

import atexit
import contextlib
import os

import magneto
from magneto._errors import keep_status_of_interrupt

FILES_VARIABLE = "_MAGNETO_RUN_FILES"  # the paths of the report and the trace, as JSON


def serve() -> None:
    magneto.install()
    atexit.register(keep_status_of_interrupt)
    if files := os.environ.pop(FILES_VARIABLE, None):  # a child must not write them too
        _collect_until_exit(files)


def _collect_until_exit(files: str) -> None:
    import json

    from magneto._cli.errors import UsageError
    from magneto._report import collecting

    stack = contextlib.ExitStack()
    try:
        stack.enter_context(collecting(*json.loads(files)))
    except (OSError, ValueError) as error:
        os._exit(UsageError(error).show())  # Python takes a SystemExit during start-up for a crash
    atexit.register(stack.close)  # early, so it runs after the program's threads and handlers
