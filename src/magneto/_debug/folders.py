"""Where scripts and debug folders go. Each is in a new folder that only its owner can read."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from magneto._config import config

FAULT, REPRO = "fault", "repro"
_KEPT_FAULTS = 20  # nobody asked for these, so the oldest go
_FAULT_NAME = re.compile(rf"magneto-{FAULT}-\d{{8}}-\d{{6}}-\w{{8}}")


def debug_root() -> Path:
    if chosen := config.debug_dir:
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA", "")
    elif sys.platform == "darwin":
        base = os.path.expanduser("~/Library/Logs")
    else:
        base = os.environ.get("XDG_STATE_HOME", "")
    root = Path(base if os.path.isabs(base) else os.path.expanduser("~/.local/state"))
    if not root.is_absolute():
        raise OSError("there is no home folder")
    return root / "magneto-debug"


def new_folder(kind: str) -> Path:
    root = debug_root()
    root.mkdir(0o700, parents=True, exist_ok=True)
    if kind == FAULT:
        earlier = sorted(each for each in root.iterdir() if _FAULT_NAME.fullmatch(each.name))
        for folder in earlier[: 1 - _KEPT_FAULTS]:
            shutil.rmtree(folder, ignore_errors=True)
    prefix = f"magneto-{kind}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-"
    return Path(tempfile.mkdtemp(prefix=prefix, dir=root))


def write(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
