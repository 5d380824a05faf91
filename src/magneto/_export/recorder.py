"""The recorder as export needs it: sizes stay symbolic, and each change can be undone."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from magneto._export import native_calls
from magneto._export.branches import conditions
from magneto._export.branches.aliases import Aliases
from magneto._export.branches.forking import Forks
from magneto._export.handlers import HANDLERS
from magneto._export.journal import Journal
from magneto._interp.standins import Place
from magneto._record import stops
from magneto._record.recorder import Recorder
from magneto._record.stops import Stop
from magneto._record.tensors import assumptions
from magneto._record.tensors.builder import GraphBuilder
from magneto._record.tensors.inference import SizeInference
from magneto._record.tensors.shape_rules import Shape
from magneto._record.values import Input, Result, Value
from magneto._torch import tensors
from magneto._torch.ambient import Ambient
from magneto._trace import effects, steps
from magneto._trace.graph import INPUT, Node
from magneto._trace.hints import Hints, Lessons
from magneto._trace.steps import Step


class Assumption(NamedTuple):
    guard: Step
    position: int  # how many nodes there were
    place: Place | None
    is_asserted: bool  # the program raises if it does not hold


class ExportRecorder(Recorder):
    graph: _Builder
    is_export = True

    def __init__(self, journal: Journal, dynamic_ints: set[tuple[int, Any]]) -> None:
        """`dynamic_ints` has the id of each one's container, and its key there."""
        super().__init__(Hints(Lessons(), fullgraph=True, dynamic=None))
        self.journal = journal
        self.graph = _Builder(self.modes.entry, journal)
        self.tables, self.sequences = journal.tables, journal.sequences
        self.reals: dict[Step, Any] = {}
        self.int_inputs: dict[Step, tuple[int, Any]] = {}
        self.assumptions: list[Assumption] = []
        self.forks, self.aliases = Forks(), Aliases(self)
        self.compared: set[tuple[int, int]] = set()  # the ids of objects that `is` told apart
        self._dynamic_ints = dynamic_ints
        self._symbolic: set[Step] = set()

    def read(self, real: Any, expression: str, *operands: Any, required: bool = True) -> Input:
        found = super().read(real, expression, *operands, required=required)
        self.reals[found.step] = real
        if self._dynamic_ints and type(real) is int and len(operands) >= 2:
            container, key = operands[-2:]
            slot = id(self.reals.get(container)), key if type(key) in (int, str) else None
            if slot in self._dynamic_ints:
                self.int_inputs[found.step], found.varies = slot, True
        is_measure = expression == steps.SIZE or (operands and operands[0] in _MEASURES)
        if is_measure or found.varies or self._has_symbols(operands):
            self._symbolic.add(found.step)
        return found

    def is_symbolic(self, step: Step) -> bool:
        return step in self._symbolic

    def _has_symbols(self, operands: tuple[Any, ...]) -> bool:
        return any(type(each) is Step and each in self._symbolic for each in operands)

    def guard(self, expression: str, *operands: Any) -> None:
        super().guard(expression, *operands)
        if expression != steps.TYPE_IS and self._has_symbols(operands):
            outcome = self.reals.get(operands[0]) if type(operands[0]) is Step else None
            is_asserted = type(outcome) is bool and assumptions.is_expected(self, outcome)
            place = stops.user_place((frame.routine, frame.pc) for frame in self.frames)
            position = self.graph.count_outside_subgraphs()
            self.assumptions.append(Assumption(self.checks[-1], position, place, is_asserted))

    def presume(self, value: Value) -> Any:
        first, real = len(self.assumptions), self.pin(value)
        for index in range(first, len(self.assumptions)):
            self.assumptions[index] = self.assumptions[index]._replace(is_asserted=True)
        return real

    def effect(self, action: Any, *args: Value, result: Value | None = None) -> None:
        if action is effects.skip:
            raise Stop(stops.UNSUPPORTED, "taking items from an iterator that was made before")
        self.aliases.check_effect(args)
        if action is tensors.set_data:
            raise Stop(stops.NOT_EXPORTABLE, "setting .data of a tensor from outside")
        super().effect(action, *args, result=result)
        if action is type.__setattr__:
            self.journal.note_class(args[0].real, args[1].real)

    def before_write(self, birth: int) -> None:
        super().before_write(birth)
        self.aliases.check_change(birth)

    def is_same(self, left: Value, right: Value) -> bool:
        self.aliases.check_identity(left, right)
        if left.real is not right.real:
            self.compared.add((id(left.real), id(right.real)))
        return super().is_same(left, right)

    def before_field_write(self, obj: Value, owner: type, name: str) -> None:
        super().before_field_write(obj, owner, name)
        if type(obj) is Input:
            self.journal.note_field(owner, name, obj.real)

    def own(self, value: Value) -> Value:
        if id(value.real) not in self.objects:
            self.journal.note_generator(value.real)
        return super().own(value)

    def apply(self, function: Callable[..., Any], args: list[Value]) -> Result:
        if function is operator.truth and (found := conditions.test(self, args[0])):
            return found
        try:
            return super().apply(function, args)
        except Stop as stop:
            return self.instead_of(stop, self.constant(function), args, {})

    def call(self, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Result:
        if handler := HANDLERS.get(id(callee.real)):
            if (found := handler(self, *args, **kwargs)) is not None:
                return found  # type: ignore[no-any-return]
        if len(args) == 1 and (found := conditions.answer(self, callee.real, args[0])):
            return found
        try:
            return super().call(callee, args, kwargs)
        except Stop as stop:
            return self.instead_of(stop, callee, args, kwargs)

    def instead_of(
        self, stop: Stop, callee: Value, args: list[Value], kwargs: dict[str, Value]
    ) -> Result:
        """A graph cannot break, so the operation is done some other way or the export fails."""
        if found := native_calls.as_constant(self, stop, callee, args, kwargs):
            return found
        raise stop

    def measure(self, method: Any, node: Node, dim: int, real: int) -> Value:
        """The size or stride of a node's result, as the graph will give it."""
        if (key := (method, node, dim)) not in self.memo:
            found = self.memo[key] = self.read(real, steps.CALL, method, node, dim)
            found.typed = found.varies = True
        return self.memo[key]  # type: ignore[no-any-return]


class _Identities(tuple[Any, ...]):
    def __contains__(self, item: object) -> bool:
        return any(item is each for each in self)


_MEASURES = _Identities((tensors.TensorBase.size, tensors.TensorBase.stride))


class _Builder(GraphBuilder):
    def __init__(self, entry: Ambient, journal: Journal) -> None:
        super().__init__(entry)
        self.outside_tensors = journal.tensors
        self.before_writing = journal.before_writing
        self._inference = _Measuring()
        self._subgraph_starts: list[int] = []

    def count_outside_subgraphs(self) -> int:
        return self._subgraph_starts[0] if self._subgraph_starts else len(self.nodes)

    def begin_own_modes(self, r: Recorder) -> tuple[Any, ...]:
        outer = super().begin_own_modes(r)
        self._subgraph_starts.append(len(self.nodes))
        return outer

    def end_own_modes(self, r: Recorder, outer: tuple[Any, ...]) -> None:
        self._subgraph_starts.pop()
        super().end_own_modes(r, outer)


class _Measuring(SizeInference):
    """Asks the graph itself for sizes. Only those inside a subgraph have to be inferred."""

    def _known_outright(self, r: Recorder, node: Node) -> Any:
        assert isinstance(r, ExportRecorder)
        if type(node.result) is not tuple or node.kind == INPUT:
            return None
        if r.graph.count_outside_subgraphs() < len(r.graph.nodes) or r.transaction:
            if node not in r.graph.nodes[: r.graph.count_outside_subgraphs()]:
                return None
        sizes = enumerate(node.result[0])
        return Shape(r.measure(tensors.TensorBase.size, node, dim, size) for dim, size in sizes)
