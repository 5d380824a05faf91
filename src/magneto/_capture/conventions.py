"""How a captured graph's `forward` takes its arguments and gives its result."""

from __future__ import annotations

from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import fx

from magneto._capture.guards import Checks
from magneto._export.calls import Call, signature_of
from magneto._export.checking import summary
from magneto._export.forms import Form, Leaf, mismatch

_GLOBAL = "_convention"
# The names that FX's generated code may use, which a parameter would hide.
_NEEDED = frozenset(
    ["torch", "device", "inf", "nan", "slice", "getattr", "complex", "abs", "round", "Ellipsis"]
)
_LITERALS = (type(None), bool, int, str)


class _Convention(fx.graph.CodeGen):
    """The graph itself takes and gives leaves."""

    def __init__(self, checks: Checks) -> None:
        super().__init__()
        self._checks = checks

    def __deepcopy__(self, memo: dict[int, Any]) -> _Convention:
        return self

    def additional_globals(self) -> list[tuple[str, Any]]:
        return [(_GLOBAL, self)]

    def _header(self, parameters: list[str], names: list[str], free_vars: list[str]) -> str:
        declared = [each.partition("#")[0].strip() for each in free_vars if each != "self"]
        inputs = [each.partition(":")[0] for each in declared]
        values = f"{_GLOBAL}.process_inputs({', '.join(names)})"
        lines = [f"def forward({', '.join(['self', *parameters])}):"]
        if not _NEEDED.isdisjoint(names):
            lines.append(f"    return _flat_forward(self, *{values})\n")
            return "\n".join([*lines, f"def _flat_forward({', '.join(['self', *declared])}):"])
        lines += [f"    {each}" for each in declared if ":" in each]
        return "\n".join([*lines, f"    [{', '.join(inputs)}] = {values}"])


class Flat(_Convention):
    """Takes the tensors and the dynamic ints, and gives a tuple."""

    def __init__(self, checks: Checks, leaves: Sequence[Leaf], taken: Sequence[int]) -> None:
        super().__init__(checks)
        self._taken = taken
        self._leaves = [e._replace(value=None) if at in taken else e for at, e in enumerate(leaves)]

    def gen_fn_def(self, free_vars: list[str], *args: Any, **kwargs: Any) -> str:
        names = [each.partition("#")[0].partition(":")[0].strip() for each in free_vars]
        return self._header(names, names, free_vars)

    def process_inputs(self, *args: Any) -> Any:
        if any(isinstance(each, fx.Proxy) for each in args):
            return args
        leaves = list(self._leaves)
        for index, value in zip(self._taken, args, strict=True):
            leaves[index] = leaves[index]._replace(value=value)
        return list(map(self._checks.checked(leaves).__getitem__, self._taken))


class SameSignature(_Convention):
    def __init__(self, checks: Checks, function: Any, call: Call, result: Form) -> None:
        super().__init__(checks)
        self._call, self._result = call, result
        self._parameters = _parameters(function, call)
        self.defaults = {each.name: each.default for each in self._parameters}

    def gen_fn_def(self, free_vars: list[str], *args: Any, **kwargs: Any) -> str:
        texts, names = list[str](), list[str]()
        for each in self._parameters:
            if each.kind is each.KEYWORD_ONLY and "*" not in texts:
                texts.append("*")
            names.append(name := f"{each.name}_" if each.name in ("self", _GLOBAL) else each.name)
            if each.default is each.empty:
                texts.append(name)
            elif type(each.default) in _LITERALS:
                texts.append(f"{name}={each.default!r}")
            else:
                texts.append(f"{name}={_GLOBAL}.defaults[{each.name!r}]")
        return self._header(texts, names, free_vars)

    def generate_output(self, output_args: Any, *args: Any, **kwargs: Any) -> str:
        plain = super().generate_output(output_args, *args, **kwargs)
        return f"return {_GLOBAL}.process_outputs({plain.removeprefix('return ')})"

    def process_inputs(self, *args: Any) -> Any:
        """It takes every argument by position, as `fx.Interpreter` passes them."""
        named = self.defaults | dict(zip(self.defaults, args, strict=False))
        for name, default in self.defaults.items():
            if name not in self._call.form.parts and not _is_default(named[name], default):
                found = summary(named[name])
                raise mismatch(name, f"its default {default!r}, as in the capture", found)
        leaves = self._call.leaves(*self._call.split(named))
        if any(isinstance(leaf.value, fx.Proxy) for leaf in leaves):
            return [leaf.value for leaf in leaves]
        return self._checks.checked(leaves)

    def process_outputs(self, outputs: Any) -> Any:
        return self._result.rebuilt(iter(outputs))


def _is_default(value: Any, default: Any) -> bool:
    if value is default:
        return True
    is_comparable = isinstance(default, int | float | str | tuple)
    return is_comparable and not isinstance(value, torch.Tensor) and repr(value) == repr(default)


def _parameters(function: Any, call: Call) -> list[Parameter]:
    """Those of the function, with one for each argument that `*args` or `**kwargs` took."""
    signature = signature_of(function)
    own = list(signature.parameters.values()) if signature else []
    if call.rest[1]:
        found = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in call.positional]
    else:
        found = [each for each in own if each.kind < each.VAR_POSITIONAL]
    found += [each for each in own if each.kind is each.KEYWORD_ONLY]
    extra = [name for name in call.keywords if all(name != each.name for each in found)]
    return found + [Parameter(name, Parameter.KEYWORD_ONLY) for name in extra]
