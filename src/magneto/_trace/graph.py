"""A recorded graph of tensor operations, and its FX form."""

from __future__ import annotations

import keyword
import linecache
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from magneto._trace.naming import describe
from magneto._trace.steps import Step, Weak

INPUT, FUNCTION, METHOD = "placeholder", "call_function", "call_method"


class Scope(NamedTuple):
    """A line of the user's code, under the lines that called it."""

    caller: Scope | None
    filename: str
    function: str
    line: int
    module: tuple[Step | None, Weak] | None  # where the running module came from, and its class
    region: int | None = None  # tells the outermost running marked call from the graph's others


class Node:
    """The target of an input is the step that supplies it."""

    __slots__ = ("args", "kind", "kwargs", "result", "scope", "target", "variance")

    def __init__(
        self,
        kind: str,
        target: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        scope: Scope | None = None,
        variance: int = 0,
    ) -> None:
        self.kind = kind
        self.target = target
        self.args = args
        self.kwargs = kwargs or {}
        self.scope = scope
        self.variance = variance
        self.result: Any = None  # as recorded: a number, or a tensor's (shape, dtype, device)


# What a node's sizes, or its value if it is an int, may depend on.
FIXED, BY_INPUT_SIZES, BY_VALUES = range(3)


def map_nodes(arg: Any, convert: Callable[[Any], Any], leaf: type = Node) -> Any:
    kind = type(arg)
    if kind is leaf:
        return convert(arg)
    if kind is tuple or kind is list:
        return kind([map_nodes(item, convert, leaf) for item in arg])
    if kind is slice:
        return slice(*map_nodes((arg.start, arg.stop, arg.step), convert, leaf))
    if kind is dict:
        return {name: map_nodes(item, convert, leaf) for name, item in arg.items()}
    return arg


@dataclass
class Graph:
    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]

    def structure(self) -> Hashable:
        """Equal for graphs that do the same thing, wherever in the code they came from."""
        numbers = {node: f"%{index}" for index, node in enumerate(self.inputs + self.nodes)}
        number = numbers.__getitem__
        calls = [
            (node.target, repr(map_nodes((node.args, node.kwargs), lambda n: {0: number(n)})))
            for node in self.nodes
        ]
        return (*calls, *map(number, self.outputs))

    def regions(self) -> list[int | None]:
        """For each node, the number of the outermost `nested_compile_region` call that made it."""
        calls = [node.scope.region if node.scope else None for node in self.nodes]
        numbers: dict[int, int] = {}
        return [None if call is None else numbers.setdefault(call, len(numbers)) for call in calls]

    def to_fx(self, constants: dict[Node, int] | None = None) -> fx.GraphModule:
        """`constants` are put in the place of some inputs."""
        graph = fx.Graph()
        made: dict[Node, Any] = dict(constants or {})
        for node in self.inputs:
            if node in made:
                continue
            made[node] = placeholder = graph.placeholder(_identifier(describe(node.target)))
            placeholder.target = placeholder.name  # FX has made that one unique
        provenance = _Provenance()
        for node, region in zip(self.nodes, self.regions(), strict=True):
            args, kwargs = map_nodes((node.args, node.kwargs), made.__getitem__)
            made[node] = call = graph.create_node(node.kind, node.target, args, kwargs)
            stack_trace, modules = provenance.of(node.scope)
            call.meta["stack_trace"] = stack_trace
            call.meta["nn_module_stack"] = dict(modules)
            call.meta["source_fn_stack"] = [(call.name, node.target)]
            if region is not None:
                call.meta["region"] = region
        graph.output(tuple(made[node] for node in self.outputs))
        return fx.GraphModule(torch.nn.Module(), graph)


def _identifier(path: str) -> str:
    name = re.sub(r"[^0-9A-Za-z]+", "_", path).strip("_")[-80:].lower()
    if not name.isidentifier() or keyword.iskeyword(name) or name in ("self", "torch", "operator"):
        return f"input_{name}"
    return name


class _Provenance:
    """Stack traces and module stacks, worked out once for each scope."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, dict[str, tuple[str, Any]]]] = {}

    def of(self, scope: Scope | None) -> tuple[str, dict[str, tuple[str, Any]]]:
        if scope is None:
            return "", {}
        if id(scope) not in self._known:
            trace, modules = self.of(scope.caller)
            text = linecache.getline(scope.filename, scope.line).strip()
            trace += f'  File "{scope.filename}", line {scope.line}, in {scope.function}\n'
            trace += f"    {text}\n"
            if scope.module:
                origin, cls = scope.module
                path = describe(origin) if origin else cls.name
                modules = {**modules, path: (path, cls.ref())}
            self._known[id(scope)] = trace, modules
        return self._known[id(scope)]
