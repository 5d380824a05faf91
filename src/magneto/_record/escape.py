"""Turns what outlives a segment into steps: its effects, and the new objects that they reach."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode.instructions import NULL
from magneto._bytecode.primitives import FROZEN_TABLES
from magneto._record import generators
from magneto._record.cursors import Cursor
from magneto._record.sequences import Items
from magneto._record.tables import Table
from magneto._record.tensors import histories, levels
from magneto._record.values import NONE, Constant, Made, Produced, Value
from magneto._torch import dispatch, history, tensors
from magneto._trace import effects, steps
from magneto._trace.checks import ABSENT, inherited
from magneto._trace.graph import Node
from magneto._trace.steps import Step

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class _NotYet(Exception):
    """A part is the result of an effect that is still to come."""


Fill = Callable[[], None]


class Builder:
    """An object is built once, in its final state.

    It is made empty and filled afterwards, which lets cycles close.
    """

    def __init__(self, r: Recorder) -> None:
        self._r = r
        self.steps: list[Step] = []
        self.outputs: dict[Node, Step] = {}
        self._built: dict[Value, Any] = {}
        self._results = {effect.result for effect in r.effects}
        self._objects: deque[Fill] = deque()
        self._hashing: deque[Fill] = deque()  # tables whose keys need their own attributes first
        self._after_effects: deque[Fill] = deque()

    def replay_effects(self) -> None:
        for action, args, result in self._r.effects:
            operands = list(map(self.operand, args))
            self._fill_pending()  # the effect may hash or print them
            step = self.emit(action, *operands, required=True)
            if result is not None:
                self._built[result] = step
        for generator in generators.touched(self._r):
            if type(generator) is not generators.NewGenerator:
                self._fill_generator(generator)
            elif generator.content.has_cleanup():
                self.operand(generator)  # so that it is closed, if only when it is dropped

    def finish(self) -> None:
        self._fill_pending()
        while self._after_effects:
            self._after_effects.popleft()()
            self._fill_pending()

    def _fill_pending(self) -> None:
        while pending := self._objects or self._hashing:
            self._attempt(pending.popleft())

    def _attempt(self, fill: Fill) -> None:
        """A fill finds all its operands before it emits a store, so it can be tried again."""
        try:
            fill()
        except _NotYet:
            self._after_effects.append(fill)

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
            if value in self._results:
                raise _NotYet
            step = self._output(value) if isinstance(value, Produced) else self._make(value)
            if step is not None:
                self._built[value] = step
                self._fill(value, step)
        return self._built[value]

    def _output(self, tensor: Produced) -> Step:
        levels.check_output(self._r, tensor)
        spent = self._r.graph.differentiates and histories.spent_result(self._r, tensor)
        if (node := spent or tensor.node) not in self.outputs:
            self.outputs[node] = Step(steps.OUTPUT, ())
            self._r.graph.results.append(tensor.real)
        output, cls = self.outputs[node], type(tensor.real)
        if spent:
            name = tensors.history_name(tensor.real)
            sources = map(self.operand, histories.still_reached(self._r, tensor))
            output = self.emit(history.with_spent_history, output, name, *sources)
        if not self._r.modes.entry.inference and tensors.is_inference(tensor.real):
            output = self.emit(tensors.as_inference_tensor, output)
        if cls is torch.Tensor or dispatch.is_wrapper_subclass(tensor.real):
            return output
        return self.emit(effects.as_subclass, output, self._r.constant_operand(cls))

    def _make(self, value: Value) -> Step | None:
        """None if one of its parts holds it, and so has built it."""
        assert isinstance(value, Made)
        content, maker, args = value.content, value.maker, list(value.args)
        if type(content) is Table and (instance := content.instance and content.instance()):
            maker, args = effects.instance_dict, [instance]
        elif isinstance(content, Cursor):
            maker, *args = content.recipe()
        operands = list(map(self.operand, args))
        if maker in FROZEN_TABLES or any(type(arg.content) is Table for arg in args):
            self._fill_pending()  # it hashes its parts, or counts them
        if value in self._built:
            return None
        if maker is effects.positioned:
            # The position has to fit the list, whose length later effects may change.
            self._after_effects.append(partial(self._call, maker, *operands))
            return operands[0]  # type: ignore[no-any-return]
        return self.emit(steps.LIST if maker is list else maker, *operands)

    def _call(self, action: Any, *operands: Any) -> None:
        self.emit(action, *operands, required=True)

    def _fill(self, value: Value, step: Step) -> None:
        content = value.content
        if isinstance(value, Made):
            for action, args, kwargs in value.later:
                call = self.emit(action, step, *map(self.operand, (*args, *kwargs.values())))
                call.keywords, call.required = tuple(kwargs), True
            for name, owner in (value.written or {}).items():
                self._objects.append(partial(self._fill_field, value, step, owner, name))
        if value.attributes is not None:
            self._objects.append(partial(self.operand, value.attributes))
        if type(content) is Items and content.base is not tuple and content.values:
            self._attempt(partial(self._fill_sequence, content, step))
        elif type(content) is Table and content.base is not frozenset:
            fill = partial(self._fill_table, content, step)
            if all(inherited(type(key), "__hash__") is object.__hash__ for key in content.keys):
                self._attempt(fill)
            else:
                self._hashing.append(fill)
        elif type(content) is generators.Activity:
            self._objects.append(partial(self._fill_generator, value))

    def _fill_sequence(self, items: Items, step: Step) -> None:
        self._call(items.base.extend, step, self.emit(steps.LIST, *map(self.operand, items.values)))

    def _fill_table(self, table: Table, step: Step) -> None:
        entries = [
            (self.operand(table.key(real)), self.operand(table.values[real] or NONE))
            for real in table.real_keys()
        ]
        if table.keys:
            while self._objects:
                self._attempt(self._objects.popleft())
        for key, value in entries:
            if table.base is set:
                self._call(set.add, step, key)
            else:
                store = steps.SET_ITEM if type(table.real) is dict else table.base.__setitem__
                self._call(store, step, key, value)

    def _fill_field(self, value: Value, step: Step, owner: type, name: str) -> None:
        field = (value.fields or {})[name]
        given = ABSENT if field is None else self.operand(field)
        self._call(effects.write_field, self._r.constant_operand(owner), name, step, given)

    def _fill_generator(self, generator: Value) -> None:
        position, slots = generators.flat_state(generator)
        self._call(effects.set_generator, self.operand(generator), position, self.tuple_of(slots))
