"""The graph of a segment, as it grows."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch

from magneto._backends import GraphInput
from magneto._record import stops
from magneto._record.scopes import current_scope
from magneto._record.stops import Stop
from magneto._record.tensors.inputs import DrawnTensor, TensorInput
from magneto._record.tensors.promises import DynamicSizes
from magneto._record.values import Input, Late, Value
from magneto._torch import ambient, borrowed_memory, higher_order, optimizers, tensors
from magneto._torch.ambient import Ambient
from magneto._trace import checks, effects, steps
from magneto._trace.graph import (
    BY_INPUT_SIZES,
    BY_VALUES,
    FIXED,
    FUNCTION,
    INPUT,
    METHOD,
    Graph,
    Node,
    Scope,
    map_nodes,
)
from magneto._trace.naming import is_attribute
from magneto._trace.segment import GraphTraits

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder
    from magneto._record.tensors.inference import SizeInference

_ARITHMETIC: dict[Any, Any] = {max: torch.sym_max, min: torch.sym_min}
for _name in ("add", "sub", "mul", "floordiv", "mod"):
    _ARITHMETIC |= dict.fromkeys(
        (getattr(operator, _name), getattr(operator, f"i{_name}")), getattr(operator, _name)
    )
_ARITHMETIC[operator.neg] = operator.neg
_LATE_ARITHMETIC = _ARITHMETIC | {float: torch.sym_float, operator.itruediv: operator.truediv}
for _name in ("truediv", "lt", "le", "eq", "ne", "gt", "ge"):
    _LATE_ARITHMETIC[getattr(operator, _name)] = getattr(operator, _name)
_LATE_ARITHMETIC |= {int: torch.sym_int, math.sqrt: torch.sym_sqrt, abs: operator.abs}
_LATE_ARITHMETIC |= dict.fromkeys((operator.pow, operator.ipow, pow), operator.pow)
for _function in (operator.abs, round, math.floor, math.ceil, math.trunc, math.exp, math.tanh):
    _LATE_ARITHMETIC[_function] = _function
for _function in (math.log, math.log2, math.log10, math.sin, math.cos, math.atan):
    _LATE_ARITHMETIC[_function] = _function
_SMALL_FACTOR = 1 << 16
_CHEAP_TO_COPY = 1 << 16  # bytes


class GraphBuilder:
    def __init__(self, entry: Ambient) -> None:
        self.nodes: list[Node] = []
        self.sources: dict[Node, TensorInput | Value] = {}  # of the nodes that may become inputs
        self.writes: dict[int, int] = {}  # for each storage, the first node to write to it
        self.write_log: list[int] = []  # the storage of each write
        self.unknown_storages: set[int] = set()  # written with more than constants
        self.last_fallible = -1  # the last node that may raise for some values
        self.fallible: list[Node] = []  # all such nodes that write nothing
        self.writers: list[Node] = []
        self.is_random = False
        self.communicates = False  # with other ranks, so a run that fails cannot be taken back
        self.results: list[torch.Tensor] = []  # the real tensors behind its outputs
        self.keeps_history = False
        self.rebinds_inputs = False  # sets `.data` or `requires_grad` of a tensor from outside
        self.guesses = False
        self.is_closed = False  # a clock has been read since the last node
        self.numbers: dict[Node, Value] = {}
        self.last_checks: list[Callable[[Recorder], None]] = []  # for when all writes are known
        # For when all effects are known, and none has been turned into steps.
        self.last_changes: dict[Callable[[Recorder], None], None] = {}
        self.before_writing: Callable[[torch.Tensor], None] | None = None
        self.sets_up = False
        self.differentiates = False  # it holds a backward pass
        self.has_hooks = False  # on gradients, which effects hand over after the graph
        self.outside_tensors: list[Input] = []
        self.new_leaves: dict[int, Value] = {}  # by the id of the real tensor
        self.hoisted: set[Node] = set()  # effects do the work of these
        self.side_inputs: dict[Node, None] = {}  # tensors read before the graph or written after
        self.precedents: dict[Hashable, tuple[bool, ...] | None] = {}  # by the form of the call
        self.has_varying_sizes = False
        self.dynamic = DynamicSizes()
        self.places: dict[int, Any] = {}  # of the operations behind the nodes, by their index
        # Nodes that no rule sizes, each with those whose sizes it has as far as they agree.
        self.sized_like: dict[Node, list[Node]] = {}
        self.given_sizes: dict[Node, list[Value]] = {}  # of such models that are no operation
        self.rebound: list[tuple[Value, Node | None]] | None = None  # kept while outlining
        self._entry = self._state = entry[:3]
        self._exits: list[tuple[Any, Node]] = []  # of the blocks that are open in the graph
        self._inference: SizeInference | None = None

    @property
    def may_fail(self) -> bool:
        return self.last_fallible >= 0 or any(node.variance != FIXED for node in self.nodes)

    def add(
        self, r: Recorder, kind: str, target: Any, args: Any, kwargs: Any, variance: int
    ) -> Node:
        if r.modes.switched:
            self._follow_modes(r)
        scope = self._scope(r)
        node = Node(kind, target, tuple(args), kwargs, scope, variance)
        if r.frames:
            self.places[len(self.nodes)] = r.frames[-1].routine, r.frames[-1].pc
        self.nodes.append(node)
        r.budget.count_node()
        return node

    def _scope(self, r: Recorder) -> Scope | None:
        return current_scope(r.frames, len(self.nodes)) if r.frames else self.nodes[-1].scope

    def rebind(self, tensor: Value, node: Node) -> None:
        """An operation has given back its operand, which `node` stands for from now on."""
        if self.rebound is not None:
            self.rebound.append((tensor, tensor.node))
        tensor.node = node

    def begin_own_modes(self, r: Recorder) -> tuple[Any, ...]:
        """The nodes that follow switch modes as a graph of their own would."""
        self._follow_modes(r)
        outer = self._entry, self._exits
        self._entry, self._exits = self._state, []
        return outer

    def end_own_modes(self, r: Recorder, outer: tuple[Any, ...]) -> None:
        self._switch(r, self._entry)
        self._entry, self._exits = outer
        r.modes.switched = True

    def close_modes(self, r: Recorder) -> None:
        if self.nodes:
            self._switch(r, self._entry)

    def _follow_modes(self, r: Recorder) -> None:
        r.modes.switched = False
        self._switch(r, ambient.current()[:3])

    def _switch(self, r: Recorder, state: tuple[Any, ...]) -> None:
        scope = self._scope(r)

        def call(target: Any, *args: Any) -> Node:
            self.nodes.append(Node(FUNCTION, target, args, scope=scope))
            return self.nodes[-1]

        (grad, inference, autocast), current_grad = state, self._state[0]
        if state[1:] != self._state[1:]:
            # Leaving inference mode puts grad mode back by itself.
            if current_grad != self._entry[0] and self._state[1] == self._entry[1]:
                call(ambient.set_grad_enabled, self._entry[0])
            while self._exits:
                call(*self._exits.pop())
            current_grad = self._entry[0]
            if inference != self._entry[1]:
                block = call(ambient.enter_inference_mode, inference)
                self._exits.append((ambient.exit_inference_mode, block))
                current_grad = not inference
            for device in ambient.AUTOCAST_DEVICES:
                dtype = dict(autocast).get(device)
                if dtype != dict(self._entry[2]).get(device):
                    block = call(ambient.enter_autocast, device, dtype, dtype is not None, None)
                    self._exits.append((ambient.exit_autocast, block))
        if grad != current_grad:
            call(ambient.set_grad_enabled, grad)
        self._state = state

    def number(self, r: Recorder, value: Value) -> Any:
        """A number that varies, as an operand."""
        if not r.is_varying(value) or (type(value.real) is bool and type(value) is not Late):
            return r.pin(value)
        if value.node is None:
            r.type_of(value)
            value.node = self._late(r, value) if type(value) is Late else self._early(r, value)
            value.node.result = value.real
            self.numbers[value.node] = value
        return value.node

    def _early(self, r: Recorder, value: Value) -> Node:
        if type(value.real) is float:
            r.draws.append(wrapped := steps.Step(steps.CALL, (effects.float_tensor, value.step)))
            wrapped.label = value.step.label if value.step else None
            source = Node(INPUT, wrapped)
            self.sources[source] = value
            return self.add(r, METHOD, "item", (source,), {}, FIXED)
        function, *operands = value.formula if type(value) is Input and value.formula else (None,)
        if (
            function in _ARITHMETIC
            and len(operands) <= 2
            and _are_machine_ints(r, value, *operands)
        ):
            args = [self.number(r, operand) for operand in operands]
            return self.add(r, FUNCTION, _ARITHMETIC[function], args, {}, BY_INPUT_SIZES)
        source = Node(INPUT, value.step, variance=BY_INPUT_SIZES)
        self.sources[source] = value
        return source

    def _late(self, r: Recorder, value: Late) -> Node:
        if not r.hints.concrete:
            if value.maker in (tensors.TensorBase.item, tensors.TensorBase.size):
                args = value.args[0].node, *(arg.real for arg in value.args[1:])
                self.last_fallible = len(self.nodes)
                if r.transaction:
                    r.transaction.note_operands(value.args[:1])
                    if value.birth < r.transaction.start and value.maker is tensors.TensorBase.item:
                        return self.add(r, FUNCTION, higher_order.number_in, args, {}, BY_VALUES)
                return self.add(r, METHOD, value.maker.__name__, args, {}, BY_VALUES)
            listed, index = value, tuple[int, ...]()
            while listed.maker is operator.getitem and type(listed.args[0]) is Late:
                listed, index = listed.args[0], (listed.args[1].real, *index)
            if index and listed.maker is tensors.TensorBase.tolist and not r.transaction:
                whole = listed.args[0]
                part = self.add(r, FUNCTION, operator.getitem, (whole.node, index), {}, FIXED)
                part.result = torch.Size(), whole.real.dtype, whole.real.device
                self.last_fallible = len(self.nodes)
                return self.add(r, METHOD, "item", (part,), {}, BY_VALUES)
            divides = _LATE_ARITHMETIC.get(value.maker) in (operator.mod, operator.floordiv)
            to_decimals = value.maker is round and len(value.args) > 1  # kernels round ties apart
            is_exact = not (to_decimals or (divides and _may_be_huge(value.args[0])))
            if value.maker in _LATE_ARITHMETIC and is_exact:
                operands = [self._beside_late(r, operand) for operand in value.args]
                function = _LATE_ARITHMETIC[value.maker]
                if function is operator.pow and _is_square(value):  # the base may be negative
                    function, operands = operator.mul, [operands[0]] * 2
                elif function is operator.pow and type(operands[0]) is int:
                    operands[0] = type(value.real)(operands[0])  # as a negative exponent makes it
                while len(operands) > 2 and value.maker in (max, min):  # torch's take only two
                    operands[:2] = [self.add(r, FUNCTION, function, operands[:2], {}, BY_VALUES)]
                    operands[0].result = value.real
                return self.add(r, FUNCTION, function, operands, {}, BY_VALUES)
        raise Stop(stops.TENSOR_VALUE, "a number taken from a tensor")

    def _beside_late(self, r: Recorder, value: Value) -> Any:
        """AOTAutograd would compile a float input in, unless it too comes out of a tensor."""
        number = self.number(r, value)
        is_input = type(number) is Node and type(value) is not Late and type(value.real) is float
        if not is_input or not r.hints.fuses_backward or r.transaction:
            return number
        kind = {"dtype": torch.float64, "device": torch.device("cpu")}
        held = self.add(r, FUNCTION, torch.scalar_tensor, (number,), kind, FIXED)
        held.result = torch.Size(), *kind.values()
        again = self.add(r, METHOD, "item", (held,), {}, BY_VALUES)
        again.result = value.real
        return again

    def infer_sizes(self, r: Recorder, node: Node) -> list[Value | None]:
        return self._inferring().sizes(r, node)

    def _inferring(self) -> SizeInference:
        if self._inference is None:
            from magneto._record.tensors.inference import SizeInference

            self._inference = SizeInference()
        return self._inference

    def guard_sizes_suit(self, r: Recorder, node: Node) -> None:
        """Admits only the sizes for which the operation does as it has just done."""
        if not self._inferring().guard_success(r, [node]):
            self.specialise(r)

    def shares_with_input(self, operands: list[Value]) -> bool:
        sources = (each for each in self.sources.values() if isinstance(each, TensorInput))
        outside = {tensors.storage_id(source.example) for source in sources}
        return any(tensors.storage_id(operand.real) in outside for operand in operands)

    def specialise(self, r: Recorder) -> None:
        """Guards every size, stride and int that the graph has used to what it is now."""
        self.dynamic.sizes.clear()  # the need is the recorder's, and no fault of the program
        for source in self.sources.values():
            if isinstance(source, Value):
                if type(source.real) is int:
                    r.pin(source)
            elif source.node.variance != FIXED and source not in r.memo:
                for size in source.sizes:
                    r.pin(size)
                strides = r.read(None, steps.CALL, tensors.TensorBase.stride, source.step)
                r.guard(steps.EQUALS, strides.step, source.example.stride())
                r.memo[source] = True

    def keep_fallible(self, outputs: list[Node]) -> list[Node]:
        """More outputs, without which a compiler would drop an operation that may raise."""
        live, kept = {*outputs, *self.writers}, []
        doubtful = set(self.fallible)
        for node in reversed(self.nodes if doubtful else []):
            is_part = node.target is operator.getitem and type(node.args[0].result) is list
            origin = node.args[0] if is_part else node
            if origin in doubtful and origin not in live and type(node.result) is tuple:
                kept.append(Node(METHOD, "detach", (node,), scope=node.scope))
                live.add(node)
            if node in live or node.result is None:
                map_nodes((node.args, node.kwargs), live.add)
        self.nodes += kept
        return kept

    def finish(
        self, r: Recorder, outputs: list[Node]
    ) -> tuple[Graph | None, GraphTraits, list[GraphInput]]:
        if not self.nodes:
            return None, GraphTraits(), []
        if self.dynamic.sizes:
            self._inferring().find_forced_sizes(r, list(self.nodes))
        for check in self.last_checks:
            check(r)
        if self.rebinds_inputs:
            outside = (each for each in self.sources.values() if isinstance(each, TensorInput))
            r.guard(steps.CALL, checks.distinct, *(each.step for each in outside))
        self._switch(r, self._entry)
        used: dict[Node, None] = {}
        nodes = [node for node in self.nodes if node not in self.hoisted]
        for node in nodes:
            map_nodes((node.args, node.kwargs), used.setdefault)
        used |= dict.fromkeys(outputs)  # a new leaf is an input, and may only be returned
        inputs = [node for node in used if node.kind == INPUT]
        for node in list(inputs):
            if isinstance(source := self.sources[node], TensorInput):
                varying = [self.number(r, size) for size in source.sizes if not size.fixed]
                inputs += [size for size in varying if size not in used]
        inputs.sort(key=lambda node: node.variance == FIXED or type(node.result) is not int)
        examples = [self._example(node, inputs) for node in inputs]
        graph = Graph(inputs, nodes, outputs)
        return graph, self._traits(r, inputs, examples), examples

    def _example(self, node: Node, inputs: list[Node]) -> GraphInput:
        source = self.sources[node]
        if isinstance(source, DrawnTensor):
            written = tensors.storage_id(source.real) in self.writes
            return GraphInput(source.real, requires_grad=source.requires_grad, written=written)
        if isinstance(source, Value):
            is_float = type(source.real) is float
            return GraphInput(
                effects.float_tensor(source.real) if is_float else source.real, is_float=is_float
            )
        varying = [(dim, size.node) for dim, size in enumerate(source.sizes) if not size.fixed]
        written = tensors.storage_id(source.example) in self.writes
        return GraphInput(
            source.example,
            requires_grad=source.requires_grad,
            is_leaf=source.is_leaf,
            is_parameter=source.is_parameter,
            # State that an object updates in place, such as a cache, stays where it is.
            static=source.is_static or (written and is_attribute(source.step)),
            written=written,
            dynamic_dims={dim: inputs.index(size) for dim, size in varying if size},
        )

    def _traits(self, r: Recorder, inputs: list[Node], examples: list[GraphInput]) -> GraphTraits:
        written = tuple(index for index, example in enumerate(examples) if example.written)
        if written or self.side_inputs:
            given = set(inputs)
            side = [node for node in self.side_inputs if node not in given]
            self._guard_sharing(r, inputs + side, examples + [self._example(n, []) for n in side])
        if written:
            self._allow_for_other_sizes(r, [examples[index].example for index in written])
        may_fail = self.may_fail
        saved = tuple(
            index
            for index in written
            if may_fail
            and (
                self.writes[tensors.storage_id(examples[index].example)] < self.last_fallible
                # A compiler is free to move a later write ahead.
                or examples[index].example.nbytes <= _CHEAP_TO_COPY
            )
        )
        chosen = tuple(
            (examples[index].dynamic_dims[dim], mark.specialize_on)
            for index, node in enumerate(inputs)
            if isinstance(source := self.sources[node], TensorInput)
            for dim, mark in source.marks.items()
            if mark.specialize_on and dim in examples[index].dynamic_dims
        )
        is_search = all(optimizers.is_part_of_a_search(node.scope) for node in self.nodes)
        flags = self.keeps_history or is_search, self.guesses, self.communicates, self.sets_up
        return GraphTraits(written, saved, may_fail, self.is_random, chosen, *flags)

    def _allow_for_other_sizes(self, r: Recorder, written: list[torch.Tensor]) -> None:
        """An operation may raise for them, after a write that is too large to save on each run."""
        if any(tensor.nbytes > _CHEAP_TO_COPY for tensor in written):
            first = min(self.writes[tensors.storage_id(tensor)] for tensor in written)
            varying = [node for node in self.nodes[first + 1 :] if node.variance != FIXED]
            if varying and not self._inferring().guard_success(r, varying):
                self.last_fallible = len(self.nodes)

    def _guard_sharing(self, r: Recorder, inputs: list[Node], examples: list[GraphInput]) -> None:
        pairs = [
            (node.target, example)
            for node, example in zip(inputs, examples, strict=True)
            if isinstance(self.sources[node], TensorInput)
        ]
        written = tuple(index for index, (_, example) in enumerate(pairs) if example.written)
        pattern = tensors.sharing_pattern(written, *(example.example for _, example in pairs))
        if len(pairs) > 1:
            operands = [step for step, _ in pairs]
            found = r.read(None, steps.CALL, tensors.sharing_pattern, written, *operands)
            r.guard(steps.EQUALS, found.step, pattern)
            given = [example.example for _, example in pairs]
            if any(given[index].is_cpu for index in written):
                found = r.read(None, steps.CALL, borrowed_memory.overlapped, written, *operands)
                r.guard(steps.FALSE, found.step)
            # If this very call fails that guard, the next recording breaks at the write.
            for index in borrowed_memory.overlapped(written, *given):
                place = self.places[self.writes[tensors.storage_id(given[index])]]
                r.hints.lessons.native_operations[place] = borrowed_memory.CAUSE


def _are_machine_ints(r: Recorder, *values: Value) -> bool:
    """Kernels compute in 64 bits, so what may not fit is left to Python."""
    if not all(type(each.real) is int and checks.fit_64_bits(each.real) for each in values):
        return False
    r.guard(steps.CALL, checks.fit_64_bits, *(each.step for each in values if not each.fixed))
    return True


def _may_be_huge(value: Value) -> bool:
    """Whether an int from a tensor may have outgrown 64 bits, as it does in a hash."""
    if type(value) is not Late or type(value.real) is not int:
        return False
    function = _LATE_ARITHMETIC.get(value.maker)
    is_scaling = any(
        each.fixed and abs(each.real) < _SMALL_FACTOR for each in value.args if function
    )
    grows = function is operator.pow or (function is operator.mul and not is_scaling)
    return grows or any(map(_may_be_huge, value.args))


def _is_square(power: Late) -> bool:
    base, exponent = power.args
    return exponent.fixed and exponent.real == 2 and type(power.real) is type(base.real)
