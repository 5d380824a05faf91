"""Has torch trace a captured graph into its format for programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from magneto._errors import ExportError
from magneto._export import checking, dims, recording
from magneto._export.branches import literals
from magneto._export.calls import Call
from magneto._export.forms import Form, Leaf
from magneto._export.proving import Prover
from magneto._export.translation import Captured
from magneto._torch import export_dims, export_programs, export_state

Example = tuple[Sequence[Any], Mapping[str, Any]]


def export(
    function: Any, example: Example, spec: Any, others: Sequence[Example]
) -> ExportedProgram:
    refuse_torchscript(function)
    call = Call(function, *example)
    leaves = call.leaves(*example)
    examples = [leaves, *(_leaves_of(call, at, other) for at, other in enumerate(others))]
    rules = dims.inferred(examples) if others else dims.declared(spec, call, leaves)
    chosen = min(examples, key=lambda each: _count_too_small(rules, each))
    given = [leaf.value for leaf in chosen]
    copies = dims.with_history(dims.traceable(rules, given), given)
    captured = recording.capture(function, call, copies, rules)
    prover = Prover(captured, rules, leaves)
    program = _trace(captured, prover, call, dims.traceable(rules, given), rules)
    if constants := prover.constants():  # or they would stay symbols, with a range of one
        kept = {axis: rule for axis, rule in rules.items() if axis not in constants}
        values, rules, prover = dims.traceable(rules, given), kept, Prover(captured, kept, leaves)
        program = _trace(captured, prover, call, values, rules)
    checks = checking.InputChecks(call, leaves, rules, prover.floors, program, captured.layouts)
    for index, each in enumerate(examples):
        _check_is_served(checks, each, "the example" if index == 0 else f"examples[{index - 1}]")
    return checking.with_checks(program, checks, captured.result)


def refuse_torchscript(function: Any) -> None:
    modules = function.named_modules() if isinstance(function, torch.nn.Module) else ()
    for path, module in modules:
        if isinstance(module, torch.jit.ScriptModule):
            name = f"the submodule {path}" if path else "the model"
            raise ExportError(
                f"Cannot export: {name} is TorchScript, "
                "which has no Python to record. Export the module that it was made from."
            )


def _leaves_of(call: Call, index: int, example: Example) -> list[Leaf]:
    try:
        return call.leaves(*example)
    except (TypeError, ValueError) as error:
        raise ExportError(f"examples[{index}] is not like the first example. {error}") from None


def _count_too_small(rules: dims.Rules, leaves: list[Leaf]) -> int:
    values = [leaf.value for leaf in leaves]
    return sum(axis.size(values) < dims.SMALLEST_TRACED for axis in rules)


def _check_is_served(checks: checking.InputChecks, leaves: list[Leaf], name: str) -> None:
    try:
        checks.check(leaves)
    except ValueError as error:
        raise ExportError(
            f"Cannot export: one program cannot serve {name} along with the other sizes. {error}\n"
            "Export one program for each, or change the code."
        ) from None


def _savable(result: Any) -> Any:
    """torch cannot save a program that gives a float or a bool which is no constant."""
    if isinstance(result, torch.SymFloat | torch.SymBool):
        dtype = torch.bool if isinstance(result, torch.SymBool) else torch.float64
        return torch.scalar_tensor(result, dtype=dtype, device="cpu")  # type: ignore[arg-type]
    return result


def _trace(
    captured: Captured, prover: Prover, call: Call, values: list[Any], rules: dims.Rules
) -> ExportedProgram:
    """torch is told only which sizes may vary. Their ranges and relations are the prover's."""
    names = [*call.positional, *call.keywords]
    plain = Form.of(call.form.plain(iter(values)))

    def forward(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip(names, args, strict=False)) | kwargs
        leaves = export_programs.leaves_of([named[name] for name in plain.parts])
        return captured.result.plain(map(_savable, prover.prove(leaves)))

    forward.__signature__ = call.signature()  # type: ignore[attr-defined]
    captured.root.forward = forward
    specs: list[Any] = [None] * len(values)
    for axis in rules:
        specs[axis.leaf] = (
            export_dims.any_int(rules[axis].root.low)
            if axis.dim is None
            else (specs[axis.leaf] or {}) | {axis.dim: Dim.AUTO}
        )
    spec = call.form.plain(iter(specs)) if rules else None
    with export_dims.explaining_empty_ranges(), export_state.keeping_modes():
        program = export_programs.trace(captured.root, *call.plain(values), spec)
    export_dims.keep_negative_ranges(program)
    literals.spell_out(program.graph_module)
    export_programs.flatten_messages(program)
    export_programs.name_root(program, captured.model_class)
    return program
