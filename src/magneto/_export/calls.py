"""A call's arguments under the names of the parameters that take them."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from magneto._errors import ExportError
from magneto._export.forms import Form, Leaf

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


class Call:
    """The form of the example, by which later calls are taken apart too. It keeps no tensor."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        parameters: list[inspect.Parameter] = []
        if signature := signature_of(function):
            signature.bind(*args, **kwargs)  # raises if it does not take them
            parameters += signature.parameters.values()
        slots = [each.name for each in parameters if each.kind in _POSITIONAL]
        rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
        extra = [f"{rest}_{index}" for index in range(len(args) - len(slots))]
        self._slots = slots + extra  # what the function binds each position to
        self.positional = self._slots[: len(args)]
        self.rest = rest, extra  # the name of `*args`, and the names of those that it takes
        self.keywords = list(kwargs)
        declared = [each.name for each in parameters if each.name in kwargs]
        self.in_order = list(dict.fromkeys([*self.positional, *declared, *kwargs]))
        for name in self.keywords:
            if not name.isidentifier() or keyword.iskeyword(name) or name in self.positional:
                raise ExportError(f"The keyword {name!r} cannot name an input. Pass it in a dict.")
        self.form = Form.of(dict(zip(self.positional, args, strict=True)) | dict(kwargs))

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Leaf]:
        names = self.in_order
        named = dict(zip(self._slots, args, strict=False)) | dict(kwargs)
        if len(args) + len(kwargs) != len(names) or named.keys() != set(names):
            given = f"{len(args)} by position" + (f" and {', '.join(kwargs)}" if kwargs else "")
            message = f"Expected the arguments {', '.join(names) or '()'}, but got {given}."
            if len(args) + len(kwargs) == len(names) and len(args) > len(self.positional):
                message += f" Pass {', '.join(self.keywords)} by keyword."
            raise TypeError(message)
        return list(self.form.leaves(named))

    def plain(self, values: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.split(self.form.plain(iter(values)))

    def split(self, named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(map(named.get, self.positional)), {name: named[name] for name in self.keywords}

    def signature(self) -> inspect.Signature:
        names = [*self.positional, *self.keywords]
        return inspect.Signature([inspect.Parameter(name, _POSITIONAL[1]) for name in names])


def signature_of(function: Any) -> inspect.Signature | None:
    try:
        is_module = isinstance(function, torch.nn.Module)
        return inspect.signature(function.forward if is_module else function)
    except (TypeError, ValueError):  # a builtin
        return None
