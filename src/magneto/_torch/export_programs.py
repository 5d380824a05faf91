"""Calls `torch.export` on a module that runs a finished graph, and adds checks to what it gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges

from magneto._torch.export_sizes import SMALLEST_TRACED, InputSizes, formula_of, user_inputs
from magneto._torch.tensors import assert_true

leaves_of = pytree.tree_leaves
_SAFE_IN_QUOTES = str.maketrans('"\\', "'/")


def trace(module: torch.nn.Module, args: Any, kwargs: Any, spec: Any) -> ExportedProgram:
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    before = dict(hooks)
    try:
        return torch.export.export(
            module,
            args,
            kwargs,
            dynamic_shapes=spec,
            strict=False,
            # A guard would be checked by `module()` alone, and an assertion is part of the graph.
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    finally:
        for key in hooks.keys() - before.keys():  # torch 2.11 leaves one if the trace raises
            del hooks[key]


def name_root(program: ExportedProgram, cls: type | None) -> None:
    """torch has seen only the bare module that stands for the model."""
    cls = cls or torch.nn.Module
    root = {"L__self__": ("", f"{cls.__module__}.{cls.__qualname__}")}
    for module in program.graph_module.modules():
        for node in module.graph.nodes:  # type: ignore[union-attr]
            if "nn_module_stack" in node.meta:
                inner = {key: each for key, each in node.meta["nn_module_stack"].items() if each[0]}
                node.meta["nn_module_stack"] = root | inner


def flatten_messages(program: ExportedProgram) -> None:
    """AOTInductor pastes the message of an assertion into C++, between double quotes."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            assertions = module.graph.find_nodes(op="call_function", target=assert_true)
            for node in assertions:
                node.update_arg(1, " ".join(node.args[1].split()).translate(_SAFE_IN_QUOTES))
            if assertions:
                module.recompile()


def _source(program: ExportedProgram, index: int) -> str:
    """How the code of a guard names an input."""
    args, kwargs = program.example_inputs
    names = program.module_call_graph[0].signature.forward_arg_names  # type: ignore[union-attr]
    named = dict(zip(names or (), args, strict=False)) | kwargs
    return "L" + pytree.keystr(pytree.tree_leaves_with_path(named)[index][0])


def _add_guard(program: ExportedProgram, holds: str, path: str, expected: str, found: str) -> None:
    """torch pastes a guard between double quotes, so its text has no quote and no backslash."""
    if all(map(_is_harmless, (holds + found).replace("'", ""))):
        text = "".join(filter(_is_harmless, f"Wrong input for {path}: expected {expected}"))
        message = f"'{text}, but got ' + str({found})"
        program._guards_code.append(f"{holds} or torch._assert(False, {message})")


def _is_harmless(char: str) -> bool:
    return char.isalnum() or char in " _.,:[]()=<>!+-*/%"


def require_type(
    program: ExportedProgram, index: int, path: str, dtype: torch.dtype, rank: int
) -> None:
    source = _source(program, index)
    _add_guard(
        program, f"{source}.dtype == {dtype}", f"{path}.dtype", str(dtype), f"{source}.dtype"
    )
    _add_guard(program, f"{source}.dim() == {rank}", path, f"{rank} dimensions", f"{source}.dim()")


def require_none(program: ExportedProgram, index: int, path: str) -> None:
    source = _source(program, index)
    _add_guard(program, f"{source} is None", path, "None, as it is a constant", source)


def require_layout(
    program: ExportedProgram, index: int, path: str, condition: Callable[[str], str], expected: str
) -> None:
    source = _source(program, index)
    _add_guard(program, condition(source), path, expected, f"{source}.stride()")


def require_size(program: ExportedProgram, index: int, dim: Any, path: str, least: int) -> None:
    """torch checks a lower bound only if it is over 2."""
    formula = formula_of(user_inputs(program)[index].meta["val"].shape[dim])
    if (limits := program.range_constraints.get(formula)) and limits.lower > SMALLEST_TRACED:
        program.range_constraints[formula] = ValueRanges(max(least, SMALLEST_TRACED), limits.upper)
    if least:
        size = f"{_source(program, index)}.size()[{dim}]"
        _add_guard(program, f"{size} >= {least}", path, f"at least {least}", size)


def require_conditions(
    program: ExportedProgram, sizes: InputSizes, name: Callable[[int, int | None], str]
) -> None:
    def source(index: int, dim: int | None) -> str:
        return _source(program, index) + ("" if dim is None else f".size()[{dim}]")

    for condition in sizes.conditions:
        axes = sizes.axes_in(condition)
        found = f"({''.join(f'{source(*axis)}, ' for axis in axes)})"
        paths = ", ".join(name(*axis) for axis in axes)
        holds = f"({sizes.text_of(condition, source)})"
        _add_guard(program, holds, paths, sizes.text_of(condition, name), found)
