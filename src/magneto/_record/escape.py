"""Turns what outlives a segment into steps: its effects, and the new objects that they reach."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode.instructions import NULL
from magneto._record import generators
from magneto._record.cursors import Cursor
from magneto._record.sequences import Items
from magneto._record.tables import Table
from magneto._record.values import Constant, Made, Produced, Value
from magneto._trace import effects, steps
from magneto._trace.checks import ABSENT
from magneto._trace.graph import Node
from magneto._trace.steps import Step

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class Builder:
    """An object is built once, in its final state.

    Attributes, fields and generators' frames are filled in last, which lets cycles close.
    """

    def __init__(self, r: Recorder) -> None:
        self._r = r
        self.steps: list[Step] = []
        self.outputs: dict[Node, Step] = {}
        self._built: dict[Value, Any] = {}
        self._unfilled: deque[Callable[[], None]] = deque()

    def replay_effects(self) -> None:
        for action, args, result in self._r.effects:
            step = self.emit(action, *map(self.operand, args), required=True)
            if result is not None:
                self._built[result] = step
        for generator in generators.touched(self._r):
            if type(generator) is not generators.NewGenerator:
                self._fill_generator(generator)
            elif generator.content.has_cleanup():
                self.operand(generator)  # so that it is closed, if only when it is dropped

    def finish(self) -> None:
        while self._unfilled:
            self._unfilled.popleft()()

    def emit(self, action: Any, *operands: Any, required: bool = False) -> Step:
        if type(action) is str:
            step = Step(action, operands, required)
        else:
            step = Step(steps.CALL, (self._r.constant_operand(action), *operands), required)
        self.steps.append(step)
        return step

    def tuple_of(self, values: Any) -> Step:
        return self.emit(steps.TUPLE, *map(self.operand, values))

    def operand(self, value: Value) -> Any:
        if value is NULL:
            return NULL
        if value.step is not None:
            return value.step
        if type(value) is Constant:
            return self._r.constant_operand(value.real)
        if value not in self._built:
            self._build(value)
        return self._built[value]

    def _build(self, value: Value) -> None:
        content = value.content
        if isinstance(value, Produced):
            step = self._output(value)
        elif type(content) is Table and (instance := content.instance and content.instance()):
            step = self.emit(effects.instance_dict, self.operand(instance))
        elif isinstance(content, Cursor):
            maker, *args = content.recipe()
            step = self.emit(maker, *map(self.operand, args))
        else:
            assert isinstance(value, Made)
            operands = list(map(self.operand, value.args))
            if value in self._built:  # one of its parts holds it
                return
            step = self.emit(steps.LIST if value.maker is list else value.maker, *operands)
        self._built[value] = step
        if isinstance(value, Made):
            for action, args, kwargs in value.later:
                call = self.emit(action, step, *map(self.operand, (*args, *kwargs.values())))
                call.keywords, call.required = tuple(kwargs), True
        if value.attributes is not None or getattr(value, "written", None):
            self._unfilled.append(lambda: self._fill_object(value, step))
        if type(content) is Items and content.base is not tuple and content.values:
            items = self.emit(steps.LIST, *map(self.operand, content.values))
            self.emit(content.base.extend, step, items, required=True)
        elif type(content) is Table and content.base is not frozenset:
            self._fill_table(content, step)
        elif type(content) is generators.Activity:
            self._unfilled.append(lambda: self._fill_generator(value))

    def _output(self, tensor: Produced) -> Step:
        if tensor.node not in self.outputs:
            self.outputs[tensor.node] = Step(steps.OUTPUT, ())
        output, cls = self.outputs[tensor.node], type(tensor.real)
        if cls is torch.Tensor:
            return output
        return self.emit(effects.as_subclass, output, self._r.constant_operand(cls))

    def _fill_table(self, table: Table, step: Step) -> None:
        for real in table.real_keys():
            key = self.operand(table.key(real))
            if type(real).__hash__ is not object.__hash__ and real in table.keys:
                self.finish()  # its hash may depend on its attributes
            if table.base is set:
                self.emit(set.add, step, key, required=True)
                continue
            value = table.values[real]
            assert value is not None
            store = steps.SET_ITEM if type(table.real) is dict else table.base.__setitem__
            self.emit(store, step, key, self.operand(value), required=True)

    def _fill_object(self, value: Value, step: Step) -> None:
        for name, owner in (getattr(value, "written", None) or {}).items():
            field = (value.fields or {})[name]
            operands = self._r.constant_operand(owner), name, step
            given = ABSENT if field is None else self.operand(field)
            self.emit(effects.write_field, *operands, given, required=True)
        if value.attributes is not None:
            self.operand(value.attributes)

    def _fill_generator(self, generator: Value) -> None:
        position, slots = generators.flat_state(generator)
        operands = self.operand(generator), position, self.tuple_of(slots)
        self.emit(effects.set_generator, *operands, required=True)
