"""Writes the debug folder for a fault of Magneto's own."""

from __future__ import annotations

import linecache
import platform
import shlex
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from magneto._bytecode.instructions import Routine
from magneto._config import SETTINGS, config
from magneto._debug import folders
from magneto._debug.freezing import freeze
from magneto._debug.thawing import CALL_FILE
from magneto._interp.standins import is_hidden
from magneto._store.environment import environment_key
from magneto._torch import ambient, tensors

_LINES_AROUND = 40
_MOST_FRAMES = 40
_MOST_ITEMS = 20
_SHAPING_A_TRACE = ("recompile_limit", "only_allow_pt2_compliant_ops", "extension", "background")

_SCRIPT = '''\
"""Makes the call that report.txt describes, and raises the fault while it is there.

call.pickle holds code. Run this only if you trust where the folder came from.
"""

import contextlib
import sys
from pathlib import Path

import torch

import magneto
from magneto._debug.thawing import thaw

if sys.version_info[:2] != {version}:
    sys.exit("call.pickle holds bytecode, and needs Python {version[0]}.{version[1]}.")
call, spare = (thaw(Path(__file__).parent) for _ in range(2))
modes = call["modes"]
torch.set_default_dtype(modes.default_dtype)
torch.use_deterministic_algorithms(bool(modes.deterministic), warn_only=modes.deterministic == 1)

with contextlib.ExitStack() as blocks:
    blocks.enter_context(magneto.config.patch(strict=True, **call["config"]))
    blocks.enter_context(torch.inference_mode(modes.inference))
    blocks.enter_context(torch.set_grad_enabled(modes.grad))
    for device, dtype in modes.autocast:
        blocks.enter_context(torch.autocast(device, dtype))
    try:
        spare["fn"](*spare["args"], **spare["kwargs"])
    except Exception as error:
        print(f"The saved call raises even uncompiled: {{error!r}}", file=sys.stderr)
        print("If the program's did not, run that with MAGNETO_REPRO=1.", file=sys.stderr)
    del spare
    compiled = magneto.compile(call["fn"], **call["settings"])
    for _ in range(3):  # one records, and the others replay
        compiled(*call["args"], **call["kwargs"])
        magneto.wait()
print("The fault does not show.")
'''


class FailedCall(NamedTuple):
    fn: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: dict[str, Any]  # as `compile` takes them
    frames: Sequence[tuple[Routine, int]]  # where it stands, outermost first


def write_folder(what: str, error: BaseException, call: FailedCall | None) -> Path:
    folder = folders.new_folder(folders.FAULT)
    sections = {
        what: "".join(traceback.format_exception(error)),
        "Versions": _versions(),
        "Command line": shlex.join(sys.orig_argv),
        "Settings": "\n".join(f"{name} = {getattr(config, name)!r}" for name in SETTINGS),
        "Modes": repr(ambient.Ambient(*ambient.current())),
    }
    if call is None:
        sections["The call"] = "No call was under way in this thread."
    else:
        with tensors.no_overrides():
            sections["The call"] = "\n".join(_call(call))
        sections["Its frames"] = "\n".join(_frames(call.frames))
        sections["To repeat it"] = _write_call(folder, call)
    parts = (f"{title}\n{'=' * len(title)}\n{text.rstrip()}\n" for title, text in sections.items())
    folders.write(folder / "report.txt", "\n".join(parts))
    return folder


def _versions() -> str:
    parts = environment_key() | {"platform": platform.platform(), "cuda": str(torch.version.cuda)}
    if torch.cuda.is_initialized():
        parts["gpu"] = torch.cuda.get_device_name()
    return "\n".join(f"{name} {value}" for name, value in parts.items())


def _write_call(folder: Path, call: FailedCall) -> str:
    contents = call._asdict() | {"frames": None, "modes": ambient.Ambient(*ambient.current())}
    contents["config"] = {name: getattr(config, name) for name in _SHAPING_A_TRACE}
    problem = ""
    for real in (True, False) if config.repro else (False,):
        try:
            frozen, missing = freeze(contents, real)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            continue
        folders.write(folder / CALL_FILE, frozen)
        folders.write(folder / "repro.py", _SCRIPT.format(version=tuple(sys.version_info[:2])))
        lines = ["Run repro.py, which needs none of the program's own files."]
        if problem:
            lines.append(f"The real values could not be saved ({problem}).")
        if not real:
            lines.append("Tensors, arrays and text are made up. MAGNETO_REPRO=1 keeps real ones.")
        if missing:
            lines.append(f"Objects of these kinds are left out: {', '.join(missing)}.")
        return "\n".join(lines)
    return f"The call could not be saved ({problem})."


def _call(call: FailedCall) -> Iterator[str]:
    yield f"callable: {_described(call.fn)}"
    yield from (f"args[{index}]: {_described(each)}" for index, each in enumerate(call.args))
    yield from (f"{name}: {_described(each)}" for name, each in call.kwargs.items())
    for name, value in call.settings.items():
        yield f"compiled with {name}: {value if type(value) is str else _described(value)}"


def _described(value: Any, depth: int = 0) -> str:
    """It runs no `__repr__` of the user's, and shows no data."""
    kind = type(value)
    if value is None or kind in (bool, float, torch.dtype, torch.device, type(_described)):
        return repr(value)
    if kind is int and value.bit_length() < 128:
        return repr(value)
    if issubclass(kind, torch.Tensor) and tensors.is_ordinary(value):
        layout = f"shape {tuple(value.shape)}, strides {value.stride()}"
        grad = ", requires_grad" * value.requires_grad
        return f"{kind.__name__}({layout}, {value.dtype}, {value.device}{grad})"
    if kind in (list, tuple, dict) and depth < 3 and len(value) <= _MOST_ITEMS:
        items = value.values() if kind is dict else value
        return f"{kind.__name__}[{', '.join(_described(each, depth + 1) for each in items)}]"
    length = f" of length {len(value)}" if kind in (list, tuple, dict, str, bytes) else ""
    return f"<{kind.__name__}{length}>"


def _frames(frames: Sequence[tuple[Routine, int]]) -> Iterator[str]:
    for routine, pc in frames[-_MOST_FRAMES:]:
        if is_hidden(code := routine.code):
            continue
        line = routine.line(pc)
        offsets = (each.offset for each in routine.instructions[pc::-1] if each.offset is not None)
        place = f'File "{code.co_filename}", line {line}, in {code.co_qualname}'
        yield f"{place}, at bytecode offset {next(offsets, 0)}"
        last = max((each or 0 for *_, each in code.co_lines()), default=line)
        first = max(code.co_firstlineno, line - _LINES_AROUND)
        for number in range(first, min(last, line + _LINES_AROUND) + 1):
            text = linecache.getline(code.co_filename, number).rstrip()
            yield f"{'>' if number == line else ' '} {number:5} {text}"
        yield ""
