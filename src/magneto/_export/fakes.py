"""Records a model of fake tensors on plain ones that have no contents."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from magneto._export.forms import tensor_slots
from magneto._export.journal import Journal
from magneto._record.recorder import Recorder
from magneto._record.registry import HANDLERS
from magneto._record.speculation import Transaction
from magneto._record.values import Value
from magneto._torch import export_state


def replace(
    module: torch.nn.Module | None, values: Sequence[Any], journal: Journal
) -> tuple[list[Any], bool]:
    """Gives the values with stand-ins, and whether there were any fakes."""
    stand_ins: dict[int, Any] = {}

    def replaced(value: Any) -> Any:
        if export_state.is_fake(value) and id(value) not in stand_ins:
            stand_ins[id(value)] = export_state.stand_in_for(value)
        return stand_ins.get(id(value), value)

    for _, table, key in tensor_slots(module) if module is not None else ():
        if export_state.is_fake(table[key]):
            journal.add(table.__setitem__, key, table[key])
            table[key] = replaced(table[key])
    return list(map(replaced, values)), bool(stand_ins)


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
