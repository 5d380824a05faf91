"""Turns a recording into an FX graph, in which sizes and what was assumed of them are nodes too."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from magneto._export import places
from magneto._export.forms import Form, Leaf
from magneto._export.layouts import Layout
from magneto._export.places import Line
from magneto._export.recorder import Assumption, ExportRecorder
from magneto._export.state import Mirror, Replacement
from magneto._record import stops
from magneto._record.tensors import inputs
from magneto._record.values import NUMBER_TYPES, Drawn, Input, Late, Value
from magneto._torch import tensors, transforms
from magneto._trace import checks, effects, steps
from magneto._trace.graph import (
    INPUT,
    METHOD,
    SUBGRAPH,
    Graph,
    Node,
    Scope,
    map_nodes,
    stack_traces,
)
from magneto._trace.steps import Step, Weak

_OPERATORS = """add sub mul truediv floordiv mod pow and_ or_ lshift rshift neg pos abs
    lt le eq ne gt ge"""
# What gives the same on symbolic numbers. Any other function needs its operands as constants.
_SYMBOLIC: dict[Any, Any] = {max: torch.sym_max, min: torch.sym_min, abs: operator.abs}
for _name in _OPERATORS.split():
    _function = getattr(operator, _name)
    _SYMBOLIC |= dict.fromkeys(
        (_function, getattr(operator, f"i{_name.strip('_')}", _function)), _function
    )
_SYMBOLIC |= {
    int: torch.sym_int,
    float: torch.sym_float,
    math.sqrt: torch.sym_sqrt,
    pow: operator.pow,
}
_SYMBOLIC |= {each: each for each in (math.trunc, round)}
_SYMBOLIC[operator.index] = operator.pos
_TESTS = {bool: operator.ne, operator.truth: operator.ne, operator.not_: operator.eq}
_COMPARING = {steps.SAME_VALUE: True, steps.EQUALS: True, steps.IS: True, steps.IS_NOT: False}
_DIFFERENTIATING = (transforms.enter_grad, transforms.enter_jvp, transforms.enter_dual_level)
_ASSERTIONS = (tensors.assert_true, tensors.assert_number)


def assume(holds: Any, message: str) -> None:
    """Stands in a graph for what the recording took for granted."""
    if not holds:
        raise RuntimeError(message)


@dataclass
class Captured:
    """`graph` takes the leaves of the arguments, and gives those of the result."""

    graph: fx.Graph
    root: torch.nn.Module  # what its `get_attr` nodes name
    result: Form
    model_class: type | None
    compared: set[tuple[int, int]]  # the pairs of leaves that `is` told apart
    layouts: dict[int, Layout] = field(default_factory=dict)  # of the leaves that the code asked


class Translator:
    """A node's `meta["line"]` is the user's, and `meta["is_asserted"]` is that of an assumption."""

    def __init__(
        self, r: ExportRecorder, mirror: Mirror, leaves: list[Leaf], ints: dict[Any, int]
    ) -> None:
        self._r, self._mirror = r, mirror
        self._graph = fx.Graph()
        self._arguments = [self._graph.placeholder(f"leaf_{at}") for at in range(len(leaves))]
        self._leaves = {
            id(leaf.value): at for at, leaf in enumerate(leaves) if _is_tensor(leaf.value)
        }
        self._made: dict[Node | Step, Any] = {
            step: self._arguments[ints[slot]] for step, slot in r.int_inputs.items()
        }
        self._outside = {each.content.node: each for each in r.graph.outside_tensors}
        self._replaced: set[Input] = set()
        self._texts: list[Step] = []  # in the result, and made from sizes
        self._ints: set[Any] = set()
        self._trace_of = stack_traces()
        self._line: Line | None = None

    def finish(self, form: Form, results: list[Value], replaced: list[Replacement]) -> Captured:
        r = self._r
        self._replaced = {each.before for each in replaced}
        outputs = [self._result(value) for value in results]
        updates = [
            (each.before.content.node, inputs.inspect(r, each.after).node) for each in replaced
        ]
        r.graph.close_modes(r)
        self._outside = {each.content.node: each for each in r.graph.outside_tensors}
        pending = r.assumptions[::-1]
        for position, node in enumerate([*r.graph.nodes, None]):
            while pending and (pending[-1].position <= position or node is None):
                self._assume(pending.pop())
            if node is not None and node not in r.graph.numbers:
                self._node(node)
        for text in self._texts:
            self._fix_operands(text)
        found = [self._operand(each) for each in outputs]
        self._graph.output(tuple(self._update_buffers(updates, found)))
        model = self._mirror.original
        at = self._leaves
        compared = {(at[a], at[b]) for a, b in r.compared if a in at and b in at}
        cls = None if model is None else model.__class__
        return Captured(self._graph, self._mirror.root, form, cls, compared)

    def _result(self, value: Value) -> Any:
        if _is_tensor(value.real):
            return inputs.inspect(self._r, value).node
        if isinstance(value, Drawn) or (
            type(value) is Late and type(value.real) not in NUMBER_TYPES
        ):
            cause = "the result holds text made from tensors, or a value from `random` or a clock"
            raise places.refusal(cause, None, "Return tensors, and work it out from them.")
        if type(value.real) is str:
            if value.step and self._r.is_symbolic(value.step):
                self._texts.append(value.step)
            return None
        if type(value) is Late:
            return self._r.graph.number(self._r, value)
        return value.step if value.step and self._r.is_symbolic(value.step) else value.real

    def _update_buffers(self, updates: list[tuple[Node, Any]], results: list[Any]) -> list[Any]:
        """An assignment becomes a write, which must not show in what else had the old tensor."""
        if not updates:
            return results
        call, detach = self._graph.call_method, "detach"
        news = [call("clone", (call(detach, (self._node(new),)),)) for _, new in updates]
        results = [call("clone", (each,)) if _is_tensor_node(each) else each for each in results]
        for (old, _), new in zip(updates, news, strict=True):
            call("copy_", (self._node(old), new))
        return results

    def _operand(self, operand: Any) -> Any:
        if type(operand) is Node:
            return self._node(operand)
        if type(operand) is Step:
            return self._step(operand)
        return operand.ref() if type(operand) is Weak else operand

    def _node(self, node: Node) -> Any:
        """Arithmetic on numbers is translated only if something uses it."""
        if node not in self._made:
            if node.kind != INPUT:
                self._line = places.line_of(node.scope) or self._line
            self._made[node] = self._input(node) if node.kind == INPUT else self._call(node)
        return self._made[node]

    def _input(self, node: Node) -> Any:
        if tensor := self._outside.get(node):
            if id(tensor.real) in self._leaves:
                return _typed(self._arguments[self._leaves[id(tensor.real)]], node)
            is_written = tensors.storage_id(tensor.content.example) in self._r.graph.writes
            name = self._mirror.name_for(tensor, is_written or tensor in self._replaced)
            return _typed(self._graph.create_node("get_attr", name), node)
        step = node.target
        if step.args[0] in (tensors.leaf_over, tensors.empty_leaf):
            cause = "the call makes a tensor that requires grad"
            raise places.refusal(cause, self._line, "Make it in __init__, or leave that flag off.")
        return self._step(step.args[1] if step.args[0] is effects.float_tensor else step)

    def _call(self, node: Node) -> Any:
        if node.kind == SUBGRAPH:
            name = self._mirror.add_subgraph(self._subgraph(node.target))
            return self._graph.create_node("get_attr", name)
        if node.target == "item" and type(node.args[0].result) is not tuple:
            return self._node(node.args[0])  # a float that reaches a compiled graph as a tensor
        return self._add(self._graph, node, self._node)

    def _add(self, graph: fx.Graph, node: Node, translate: Any) -> fx.Node:
        args, kwargs = map_nodes((node.args, node.kwargs), translate)
        line = places.line_of(node.scope)
        kind, target = (
            (METHOD, "detach") if node.target is tensors.data_of else (node.kind, node.target)
        )
        if any(target is each for each in _DIFFERENTIATING):
            cause = "the call takes derivatives, and the program format has no operator for that"
            raise places.refusal(cause, line, "Write the derivative out as a formula.")
        if any(target is each for each in _ASSERTIONS) and line:
            args = args[0], f"The exported code assumes otherwise of its values here:\n{line}"
        made = _typed(graph.create_node(kind, target, args, kwargs), node)
        made.meta |= {"line": line, "nn_module_stack": self._modules(node.scope)}
        if node.scope:
            made.meta["stack_trace"] = self._trace_of(node.scope)
        return made

    def _subgraph(self, inner: Graph) -> fx.GraphModule:
        graph, children = fx.Graph(), dict[str, Any]()
        made = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(inner.inputs)}
        for node in inner.nodes:
            if node.kind == SUBGRAPH:
                children[name := f"subgraph_{len(children)}"] = self._subgraph(node.target)
                made[node] = graph.create_node("get_attr", name)
            else:
                made[node] = self._add(graph, node, made.__getitem__)
        outputs = tuple(made[node] for node in inner.outputs)
        graph.output(outputs if inner.gives_tuple else outputs[0])
        return fx.GraphModule(children, graph)

    def _modules(self, scope: Scope | None) -> dict[str, tuple[str, str]]:
        """As `torch.export` has them: the model first, and each with its class's full name."""
        paths, found = self._mirror.module_paths, []
        while scope:
            origin = scope.module and scope.module[0]
            if origin and id(module := self._r.reals.get(origin)) in paths:
                found.append(module)
            scope = scope.caller
        found.append(self._mirror.root if self._mirror.original is None else self._mirror.original)
        stack = {}
        for module in reversed(found):
            path, cls = paths.get(id(module), ""), module.__class__
            stack[f"L__self__{path}"] = path, f"{cls.__module__}.{cls.__qualname__}"
        return stack

    def _step(self, step: Step) -> Any:
        if step not in self._made:
            self._made[step] = made = self._compute(step)
            if type(self._r.reals[step]) is int:
                self._ints.add(made)
        return self._made[step]

    def _compute(self, step: Step) -> Any:
        r = self._r
        if step not in r.reals:
            cause = stops.CHANGEABLE.cause.format("`random`, NumPy's generator or a clock")
            raise places.refusal(cause, self._line, stops.CHANGEABLE.remedy)
        if not r.is_symbolic(step):
            return r.reals[step]
        if step.expression == steps.SIZE:
            tensor = r.objects[id(r.reals[step.args[0]])]
            return self._number("size", self._node(tensor.content.node), step.args[1])
        function, *operands = step.args
        if operands and type(operands[0]) is Node:
            return self._number(function.__name__, self._node(operands[0]), operands[1])
        reals = [r.reals.get(each) if type(each) is Step else each for each in operands]
        if step.expression == steps.CALL and NUMBER_TYPES.issuperset(map(type, reals)):
            given = list(map(self._operand, operands))
            if function in (math.floor, math.ceil):
                return self._rounded(function is math.ceil, given[0])
            if function in _TESTS:
                return self._number(_TESTS[function], given[0], type(reals[0])())
            if function in (max, min) and not step.keywords:
                return functools.reduce(functools.partial(self._number, _SYMBOLIC[function]), given)
            if function in _SYMBOLIC and not step.keywords and len(given) <= 2:
                return self._number(_SYMBOLIC[function], *given)
        self._fix_operands(step)
        return r.reals[step]

    def _rounded(self, is_upward: bool, number: Any) -> Any:
        """torch cannot save `floor` or `ceil`."""
        if not isinstance(number, fx.Node):
            return (math.ceil if is_upward else math.floor)(number)
        make = self._number
        if number.target is operator.truediv and all(
            type(e) is int or e in self._ints for e in number.args
        ):
            top, bottom = number.args
            quotient = make(
                operator.floordiv, make(operator.neg, top) if is_upward else top, bottom
            )
            return make(operator.neg, quotient) if is_upward else quotient
        if is_upward:
            return make(operator.neg, self._rounded(False, make(operator.neg, number)))
        whole = make(math.trunc, number)
        return make(
            operator.sub, whole, make(torch.sym_ite, make(operator.lt, number, whole), 1, 0)
        )

    def _fix_operands(self, step: Step) -> None:
        for operand in step.args:
            if type(operand) is Step and self._r.is_symbolic(operand):
                if isinstance(made := self._step(operand), fx.Node):
                    self._require(self._number(operator.eq, made, self._r.reals[operand]), False)

    def _number(self, target: Any, *args: Any) -> Any:
        if not any(isinstance(each, fx.Node) for each in args):
            return target(*args)
        node = self._graph.create_node(
            METHOD if type(target) is str else "call_function", target, args
        )
        node.meta |= {"line": self._line, "nn_module_stack": self._modules(None)}
        return node

    def _assume(self, assumption: Assumption) -> None:
        guard, place = assumption.guard, assumption.place
        self._line = place and Line(place.filename, place.line)
        if guard.expression == steps.CALL and guard.args[0] is checks.fit_64_bits:
            return
        if guard.expression in (steps.TRUE, steps.FALSE):
            left, right, is_equal = guard.args[0], 0, guard.expression == steps.FALSE
        elif guard.expression in _COMPARING:
            (left, right), is_equal = guard.args, _COMPARING[guard.expression]
        else:
            return self._fix_operands(guard)
        real, other = (self._r.reals.get(e) if type(e) is Step else e for e in (left, right))
        if guard.expression in (steps.IS, steps.IS_NOT) and type(real) is not type(other):
            return
        if type(real) not in NUMBER_TYPES or type(other) not in NUMBER_TYPES:
            return self._fix_operands(guard)
        left, right = self._operand(left), self._operand(right)
        if type(real) is bool and not isinstance(right, fx.Node):
            holds = left if real else self._number(torch.sym_not, left)
        else:
            holds = self._number(operator.eq if is_equal else operator.ne, left, right)
        self._require(holds, assumption.is_asserted)

    def _require(self, holds: Any, is_asserted: bool) -> None:
        if isinstance(holds, fx.Node):
            message = f"The exported code assumes otherwise of its sizes here:\n{self._line}"
            self._number(assume, holds, message).meta["is_asserted"] = is_asserted


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _typed(made: fx.Node, node: Node) -> fx.Node:
    made.meta["is_tensor"] = type(node.result) is tuple
    return made


def _is_tensor_node(made: Any) -> bool:
    return isinstance(made, fx.Node) and bool(made.meta.get("is_tensor"))
