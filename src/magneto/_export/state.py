"""The tensors that an exported program holds, under the names that the model has for them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch

from magneto._errors import ExportError
from magneto._export.fingerprints import fingerprint
from magneto._export.forms import Leaf, tensor_slots
from magneto._export.recorder import ExportRecorder
from magneto._record.tensors import inputs
from magneto._record.values import Input, Value
from magneto._trace import steps
from magneto._trace.graph import map_nodes
from magneto._trace.naming import describe


class Mirror:
    """`root` is a tree of bare modules with the model's tensors, and any others that it uses."""

    def __init__(self, function: Any) -> None:
        owner = function if isinstance(function, torch.nn.Module) else None
        if isinstance(getattr(function, "__self__", None), torch.nn.Module):
            owner = function.__self__
        self.original: torch.nn.Module | None = owner
        self.root = torch.nn.Module()
        self.module_paths: dict[int, str] = {}
        self.slots: list[tuple[str, dict[str, Any], str, torch.Tensor]] = []
        self._names: dict[int, str] = {}
        self._attributes: dict[str, torch.Tensor] = {}
        for path, module in (
            owner.named_modules(remove_duplicate=False) if owner is not None else ()
        ):
            self.module_paths.setdefault(id(module), path)
            twin = self._module_at(path)
            twin._parameters.update(module._parameters)
            twin._buffers.update(module._buffers)
            twin._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
        for name, table, key in tensor_slots(owner) if owner is not None else ():
            self._attributes[name] = table[key]

    def note_names(self) -> None:
        """Of the tensors that the recording will meet."""
        for name, table, key in tensor_slots(self.original) if self.original is not None else ():
            self._names.setdefault(id(table[key]), name)
            self.slots.append((name, table, key, table[key]))

    def _module_at(self, path: str) -> torch.nn.Module:
        module = self.root
        for name in path.split(".") if path else ():
            module = module._modules.setdefault(name, torch.nn.Module())  # type: ignore[assignment]
        return module

    def name_for(self, tensor: Input, is_written: bool) -> str:
        """Only a buffer may be written, so a constant that is becomes one."""
        name = self._names.get(id(tensor.real)) or self._new_name(describe(tensor.step))
        path, _, key = name.rpartition(".")
        module, real = self._module_at(path), self._attributes.get(name, tensor.real)
        if key in module._parameters or key in module._buffers:
            return name
        if isinstance(real, torch.nn.Parameter):
            module._parameters[key] = real
        elif is_written:
            module.register_buffer(key, real, persistent=False)
        else:
            vars(module)[key] = real.detach()
        return name

    def _new_name(self, description: str) -> str:
        """Outside a model, a tensor keeps the path by which it was reached, if that is free."""
        parts = [part for part in re.split(r"\W+", description, flags=re.ASCII) if part]
        if (
            self.original is not None
            or not parts
            or any(hasattr(torch.nn.Module, part) for part in parts)
        ):
            parts = ["_".join(["lifted", *parts[parts[:1] == ["self"] :]])]
        name, taken = ".".join(parts), [*self._attributes, *self._names.values()]
        while any(f"{a}.".startswith(f"{b}.") for t in taken for a, b in ((t, name), (name, t))):
            name = f"{name.replace('.', '_')}_"
        self._names[-len(self._names) - 1] = name
        return name

    def add_subgraph(self, graph: torch.fx.GraphModule) -> str:
        name = f"subgraph_{len(self.root._modules)}"
        self.root._modules[name] = graph
        return name


class Replacement(NamedTuple):
    before: Input
    after: Value


def replaced_buffers(r: ExportRecorder, mirror: Mirror) -> list[Replacement]:
    """With any other attribute whose tensor the call used before it replaced it."""
    used = {id(each.real): each for each in r.graph.outside_tensors if _is_used(r, each)}
    tables = {id(table.real): table for table in r.tables if table.written}
    buffers = dict(mirror.root.named_buffers(remove_duplicate=False))
    found = []
    for name, table, key, before in mirror.slots:
        if (after := table.get(key)) is before or id(table) not in tables:
            continue
        if id(before) not in used:
            if name not in buffers or not _is_like(after, before):
                continue
            used[id(before)] = inputs.inspect(r, r.adopt(before))  # type: ignore[assignment]
        if not _is_like(after, before):
            raise ExportError(
                f"Cannot export: the call replaces {name} by something of another shape or type, "
                "and a program's state keeps both. Pass it in as an argument, and return it."
            )
        value = tables[id(table)].values[key]
        assert value is not None
        found.append(Replacement(used[id(before)], value))
    return found


def _is_like(after: Any, before: torch.Tensor) -> bool:
    names = "shape", "dtype", "device"
    return isinstance(after, torch.Tensor) and all(
        getattr(after, n) == getattr(before, n) for n in names
    )


def note_used(r: ExportRecorder, results: list[Value]) -> None:
    """Notes the nodes that the graph takes or the call gives."""
    given = (inputs.inspect(r, each) for each in results if isinstance(each.real, torch.Tensor))
    r.memo[_is_used] = used = {tensor.node for tensor in given}
    map_nodes([(node.args, node.kwargs) for node in r.graph.nodes], used.add)


def _is_used(r: ExportRecorder, tensor: Input) -> bool:
    return tensor.content.node in r.memo[_is_used]


def changed_slots(r: ExportRecorder, mirror: Mirror, arguments: list[Leaf]) -> list[str]:
    """Python state that the call both reads and changes, such as a count of calls.

    It is an error if that is a tensor of the graph's.
    """
    read = {
        step.args: step
        for step in r.reals
        if step.expression == steps.ITEM and type(step.args[1]) in (str, int)
    }
    kept = {(id(table), key) for _, table, key, _ in mirror.slots}
    given = {id(leaf.value) for leaf in arguments}
    used = {id(each.real) for each in r.graph.outside_tensors if _is_used(r, each)} - given
    changes = [
        (read[table.step, key], before, table.real.get(key))
        for table, entries in r.journal.entries.items()
        if table.written and issubclass(table.base, dict)
        for key, before in entries
        if type(key) in (str, int)
        and (table.step, key) in read
        and (id(table.real), key) not in kept
    ]
    for items in r.sequences:
        if items.written:
            steps_read = (step for (owner, _), step in read.items() if owner is items.step)
            changes += [
                (step, r.reals[step], _item_at(items.real, step.args[1])) for step in steps_read
            ]
    found = []
    for step, before, after in changes:
        if after is before or id(before) in given:
            continue
        if id(before) in used:
            raise ExportError(
                f"Cannot export: the call uses the tensor {describe(step)} and replaces it, which "
                "a program would forget. Make it a buffer, or write to it in place."
            )
        if not isinstance(before, torch.Tensor) and fingerprint(before) != fingerprint(after):
            found.append(describe(step))
    return found


def _item_at(sequence: Any, index: int) -> Any:
    return sequence[index] if -len(sequence) <= index < len(sequence) else None
