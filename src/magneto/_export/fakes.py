"""Records a model of fake tensors on plain ones that have no contents."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from magneto._export.forms import tensor_slots
from magneto._export.journal import Journal
from magneto._record.recorder import Recorder
from magneto._record.registry import HANDLERS
from magneto._record.speculation import Transaction
from magneto._record.values import Value
from magneto._torch import export_state, tensors


def replace(
    function: Any, values: Sequence[Any], journal: Journal
) -> tuple[list[Any], dict[int, torch.Tensor]]:
    """Gives the values with stand-ins, and the fake for the storage of each stand-in."""
    stand_ins: dict[int, Any] = {}
    originals: dict[int, torch.Tensor] = {}

    def replaced(value: Any) -> Any:
        if export_state.is_fake(value) and id(value) not in stand_ins:
            stand_ins[id(value)] = export_state.stand_in_for(value)
            originals[tensors.storage_id(stand_ins[id(value)])] = value
        return stand_ins.get(id(value), value)

    for module in _modules_of(function, set()):
        for _, table, key in tensor_slots(module):
            if export_state.is_fake(table[key]):
                journal.add(table.__setitem__, key, table[key])
                table[key] = replaced(table[key])
    return list(map(replaced, values)), originals


def put_back(root: torch.nn.Module, originals: dict[int, torch.Tensor]) -> None:
    """A program must not hold a stand-in, whose contents mean nothing."""
    for _, table, key in tensor_slots(root) if originals else ():
        if not export_state.is_fake(table[key]) and tensors.is_ordinary(table[key]):
            table[key] = originals.get(tensors.storage_id(table[key]), table[key])


def _modules_of(function: Any, seen: set[int]) -> Iterator[torch.nn.Module]:
    """The module that it is or belongs to, or else those that it names from outside."""
    if id(function) in seen:
        return
    seen.add(id(function))
    named: list[Any] = []
    if issubclass(type(function), torch.nn.Module):
        yield function
    elif type(function) is types.MethodType:
        named = [function.__self__]
    elif type(function) is functools.partial:
        named = [function.func, *function.args, *function.keywords.values()]
    elif type(function) is types.FunctionType:
        named = [*map(function.__globals__.get, function.__code__.co_names)]
        named += function.__defaults__ or ()
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                named.append(cell.cell_contents)
    for each in named:
        yield from _modules_of(each, seen)


class _Anything(Transaction):
    """The journal takes back what it does."""

    def check_write(self, birth: int) -> None:
        pass

    def handler_for(
        self, r: Recorder, callee: Any, args: list[Value], kwargs: dict[str, Value]
    ) -> Any:
        return HANDLERS.get(id(callee))


@contextlib.contextmanager
def pretending(r: Recorder, is_needed: bool) -> Iterator[None]:
    if not is_needed:
        yield
        return
    from magneto._torch.stand_ins import StandIns

    r.graph.before_writing = None
    r.transaction = _Anything(None)
    r.transaction.stand_ins = stand_ins = StandIns()
    with stand_ins.running(filler=1, may_write_anywhere=True):
        yield
