"""Python that the recorder of an export runs around the program's."""

from __future__ import annotations

from typing import Any

from magneto._record.polyfills.autograd import Context
from magneto._torch.export_dims import check


def call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def forward_of(function: Any, takes_context: bool, args: Any, kwargs: Any) -> Any:
    if takes_context:
        return function.forward(Context(function, (False,) * len(args)), *args, **kwargs)
    return function.forward(*args, **kwargs)


def attribute(owner: Any, name: str) -> Any:
    return object.__getattribute__(owner, name)


def constrain_range(size: Any, min: Any = None, max: Any = None) -> None:
    if min is not None:
        check(size >= min)
    if max is not None:
        check(size <= max)


def constrain_size(size: Any, min: Any = None, max: Any = None) -> None:
    constrain_range(size, 0 if min is None else min, max)
