"""What `magneto doctor` asks of torch, in a process of its own, since a broken torch can crash.

It prints a line of JSON for each fact, so those before a crash still count.
"""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable
from typing import Any

PREFIX = "magneto-fact "


def _torch() -> dict[str, Any]:
    import torch

    return {"version": str(torch.__version__), "cuda": torch.version.cuda or torch.version.hip}


def _extension() -> dict[str, Any]:
    importlib.import_module("magneto._guards._native")
    from magneto._guards import extension

    return {"is_usable": extension.is_usable()}


def _capture() -> dict[str, Any]:
    import torch

    import magneto

    def wave(x: torch.Tensor) -> torch.Tensor:
        return x.sin() + 1

    with magneto.config.patch(cache=False, strict=True, disable=False):
        compiled, x = magneto.compile(wave, backend="eager"), torch.ones(3)
        is_right = all(torch.equal(compiled(x), wave(x)) for _ in range(2))
    return {"works": is_right and magneto.stats(compiled).graph_runs == 1}


def _gpus() -> dict[str, Any]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {"names": [torch.cuda.get_device_name(number) for number in range(count)]}


def _triton() -> dict[str, Any]:
    return {"version": importlib.import_module("triton").__version__}


def _tell(name: str, ask: Callable[[], dict[str, Any]]) -> bool:
    try:
        fact = ask()
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == name
        first_line = str(error).strip().partition("\n")[0]
        fact = {"error": f"{type(error).__name__}: {first_line}", "is_missing": is_missing}
    print(f"\n{PREFIX}{json.dumps({name: fact})}", flush=True)
    return "error" not in fact


if __name__ == "__main__" and _tell("torch", _torch):
    _tell("extension", _extension)
    _tell("capture", _capture)
    _tell("gpus", _gpus)
    _tell("triton", _triton)
