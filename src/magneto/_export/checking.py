"""Refuses the inputs that a program was not made for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from magneto._export import dims
from magneto._export.calls import Call
from magneto._export.dims import Axis
from magneto._export.forms import Form, Kind, Leaf, mismatch
from magneto._export.layouts import Layout
from magneto._export.proving import Floor
from magneto._torch import export_programs
from magneto._torch.export_sizes import InputSizes


class _Tensor(NamedTuple):
    dtype: torch.dtype
    rank: int


class InputChecks:
    """It keeps no tensor."""

    def __init__(
        self,
        call: Call,
        leaves: Sequence[Leaf],
        rules: dims.Rules,
        floors: dict[Axis, Floor],
        program: ExportedProgram,
        layouts: dict[int, Layout],
    ) -> None:
        self._layouts = layouts
        self.call, self._rules, self._floors = call, rules, floors
        self._paths = [leaf._replace(value=None) for leaf in leaves]
        self._expected = [
            _Tensor(value.dtype, value.ndim) if isinstance(value, torch.Tensor) else value
            for value in (leaf.value for leaf in leaves)
        ]
        self._sizes = InputSizes(program)

    def check(self, leaves: Sequence[Leaf]) -> None:
        for index, (leaf, expected) in enumerate(zip(leaves, self._expected, strict=True)):
            if type(expected) is _Tensor:
                check_tensor(leaf, *expected)
            elif Axis(index, None) in self._rules:
                if type(leaf.value) is not int:
                    raise mismatch(leaf.path, "an int", summary(leaf.value))
            elif summary(leaf.value) != summary(expected):
                raise mismatch(leaf.path, f"{expected!r}, as in the export", summary(leaf.value))
        values = [leaf.value for leaf in leaves]
        if problem := dims.violation(self._rules, leaves):
            raise mismatch(*problem)
        for axis, least, line in self._floors.values():
            if axis.size(values) < least:
                error = mismatch(axis.name(leaves), f"at least {least}", str(axis.size(values)))
                raise (
                    ValueError(f"{error} The code goes another way here:\n{line}")
                    if line
                    else error
                )
        if found := self._sizes.violation(values, self._name):
            raise mismatch(*found)
        for index, layout in self._layouts.items():
            if not layout.fits(values[index]):
                strides = f"the strides {values[index].stride()}"
                raise mismatch(leaves[index].path, layout.description(), strides)

    def write_into(self, program: ExportedProgram) -> None:
        """What torch does not check by itself, for a process that has only the file."""
        for index, expected in enumerate(self._expected):
            if type(expected) is _Tensor:
                export_programs.require_type(program, index, self._paths[index].path, *expected)
        for index, form in enumerate(self.call.form.leaf_forms()):
            if form.cls is type(None) or form.kind is Kind.OPAQUE:
                export_programs.require_none(program, index, self._paths[index].path)
        for axis, least, _ in self._floors.values():
            export_programs.require_size(program, *axis, axis.name(self._paths), least)
        for index, layout in self._layouts.items():
            path, expected = self._paths[index].path, layout.description()
            export_programs.require_layout(program, index, path, layout.condition, expected)
        export_programs.require_conditions(program, self._sizes, self._name)

    def _name(self, leaf: int, dim: int | None) -> str:
        return Axis(leaf, dim).name(self._paths)


def check_tensor(leaf: Leaf, dtype: torch.dtype, rank: int) -> None:
    value = leaf.value
    if not isinstance(value, torch.Tensor):
        raise mismatch(leaf.path, "a tensor", summary(value))
    if value.dtype is not dtype:
        raise mismatch(f"{leaf.path}.dtype", str(dtype), str(value.dtype))
    if value.ndim != rank:
        raise mismatch(leaf.path, f"{rank} dimensions", f"the shape {tuple(value.shape)}")


def summary(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)


def with_checks(program: ExportedProgram, checks: InputChecks, result: Form) -> ExportedProgram:
    checks.write_into(program)
    vars(program)["module"] = partial(_module_of, program, checks, result)
    vars(program)["run_decompositions"] = partial(_decomposed, program, checks, result)
    return program


def _decomposed(
    program: ExportedProgram, checks: InputChecks, result: Form, /, *args: Any, **kwargs: Any
) -> ExportedProgram:
    return with_checks(ExportedProgram.run_decompositions(program, *args, **kwargs), checks, result)


def _module_of(
    program: ExportedProgram, checks: InputChecks, result: Form, /, *args: Any, **kwargs: Any
) -> torch.fx.GraphModule:
    """In the process that exported it, the program takes and gives the model's own classes."""
    module: Any = ExportedProgram.module(program, *args, **kwargs)
    if all((*args, *kwargs.values())):  # torch's own passes ask for it without guards
        module.register_forward_pre_hook(_Before(checks), prepend=True, with_kwargs=True)
        module.register_forward_hook(_After(result))
    return module  # type: ignore[no-any-return]


class _Before(NamedTuple):
    checks: InputChecks

    def __call__(self, module: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        leaves = self.checks.call.leaves(args, kwargs)
        if getattr(module, "validate_inputs", True):
            self.checks.check(leaves)
        return self.checks.call.plain(leaf.value for leaf in leaves)


class _After(NamedTuple):
    form: Form

    def __call__(self, module: Any, args: Any, result: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        return self.form.rebuilt(iter(export_programs.leaves_of(result)))
