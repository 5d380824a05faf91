"""The `magneto` command, in a process of its own or in this one."""

import os
import subprocess
import sys
import textwrap

from magneto._cli.main import main


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def python(*arguments, folder, input="", **variables):
    command = [sys.executable, *map(str, arguments)]
    settings = {"cwd": folder, "env": os.environ | variables, "input": input, "timeout": 600}
    return subprocess.run(command, capture_output=True, text=True, **settings)


def command(*arguments, **settings):
    return python("-m", "magneto", *arguments, **settings)


def call(capsys, *arguments):
    """Gives the status, stdout and stderr. It is not for a `run` that succeeds."""
    status = main([*map(str, arguments)])
    return status, *capsys.readouterr()


def assert_refused(outcome, status, *words):
    assert outcome[:2] == (status, ""), outcome
    [line] = outcome[2].splitlines()
    assert line.startswith("magneto: ") and all(word in line for word in words), line
