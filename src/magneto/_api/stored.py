"""The pickled form of a compiled module or callable, which every later release must open.

It is a call of `magneto._load_compiled(version, *fields)`. In version 1 the fields are the
uncompiled object and a dict of `compile`'s keyword arguments, which has `run=True` too for a
result of `magneto.run`. Traces are not stored.
"""

from __future__ import annotations

from typing import Any

from magneto._api.request import Request

FORMAT_VERSION = 1


def reduce_compiled(original: object, request: Request) -> tuple[Any, ...]:
    run_only = {} if request.may_record else {"run": True}
    return _load_compiled, (FORMAT_VERSION, original, request.arguments | run_only)


def _load_compiled(version: int, *fields: Any) -> Any:
    from magneto._api.compiling import compile
    from magneto._api.optimizing import run

    if version != FORMAT_VERSION:
        raise ValueError(
            f"This compiled object was saved in Magneto's format {version!r}, and this release "
            f"reads formats up to {FORMAT_VERSION}. Upgrade torch-magneto to load it."
        )
    original, arguments = fields
    compiled = compile(original, **{name: arguments[name] for name in arguments if name != "run"})
    return run(compiled) if arguments.get("run") else compiled


# Pickles name the loader by its module, and this file must stay free to move.
_load_compiled.__module__ = "magneto"
