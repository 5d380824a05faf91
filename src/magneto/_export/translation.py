"""Turns a recording into an FX graph, in which sizes and what was assumed of them are nodes too."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from magneto._export import places
from magneto._export.forms import Form, Leaf
from magneto._export.layouts import Layout
from magneto._export.numbers import Numbers
from magneto._export.recorder import ExportRecorder
from magneto._export.state import Mirror, Replacement
from magneto._record.tensors import inputs
from magneto._record.values import NUMBER_TYPES, Drawn, Input, Late, Value
from magneto._torch import tensors, transforms
from magneto._trace import effects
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
from magneto._trace.steps import Step

_DIFFERENTIATING = (transforms.enter_grad, transforms.enter_jvp, transforms.enter_dual_level)
_ARITHMETIC = frozenset(
    f"{prefix}{name}"
    for name in ("add", "sub", "mul", "div", "truediv", "pow", "clamp", "lt", "le", "gt", "ge")
    for prefix in ("", "i", "r")
)
_ASSERTIONS = (tensors.assert_true, tensors.assert_number)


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
        self._made: dict[Node, Any] = {}
        int_inputs = {step: self._arguments[ints[slot]] for step, slot in r.int_inputs.items()}
        at_root = {"nn_module_stack": self._modules(None)}
        self._numbers = Numbers(r, self._graph, int_inputs, self._node, at_root)
        self._outside: dict[Node, Input] = {}
        self._replaced: set[Input] = set()
        self._texts: list[Step] = []  # in the result, and made from sizes
        self._trace_of = stack_traces()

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
                self._numbers.add_assumption(pending.pop())
            if node is not None and node not in r.graph.numbers:
                self._node(node)
        for text in self._texts:
            self._numbers.fix_operands(text)
        found = [self._output(each) for each in outputs]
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

    def _output(self, result: Any) -> Any:
        made = self._node(result) if type(result) is Node else self._numbers.of(result)
        return self._numbers.with_pythons_type(made)

    def _node(self, node: Node) -> Any:
        """Arithmetic on numbers is translated only if something uses it."""
        if node not in self._made:
            if node.kind != INPUT:
                self._numbers.line = places.line_of(node.scope) or self._numbers.line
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
            remedy = "Make it in __init__, or leave that flag off."
            raise places.refusal(cause, self._numbers.line, remedy)
        return self._numbers.of(step.args[1] if step.args[0] is effects.float_tensor else step)

    def _call(self, node: Node) -> Any:
        if node.kind == SUBGRAPH:
            name = self._mirror.add_subgraph(self._subgraph(node.target))
            return self._graph.create_node("get_attr", name)
        if node.target == "item" and type(node.args[0].result) is not tuple:
            return self._node(node.args[0])  # a float that reaches a compiled graph as a tensor
        if _takes_any_number(node):
            return self._add(self._graph, node, self._node)
        with_type = self._numbers.with_pythons_type
        return self._add(self._graph, node, lambda operand: with_type(self._node(operand)))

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


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _takes_any_number(node: Node) -> bool:
    """Arithmetic with a floating-point tensor gives the same for 2 as for 2.0."""
    operands: list[Node] = []
    map_nodes((node.args, node.kwargs), operands.append)
    is_arithmetic = str(getattr(node.target, "__name__", node.target)).strip("_") in _ARITHMETIC
    return is_arithmetic and any(
        type(each.result) is tuple and each.result[1].is_floating_point for each in operands
    )


def _typed(made: fx.Node, node: Node) -> fx.Node:
    made.meta["is_tensor"] = type(node.result) is tuple
    return made


def _is_tensor_node(made: Any) -> bool:
    return isinstance(made, fx.Node) and bool(made.meta.get("is_tensor"))
