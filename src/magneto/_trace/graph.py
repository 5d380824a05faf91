"""A recorded graph of tensor operations, and its FX form."""

from __future__ import annotations

import keyword
import linecache
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from magneto._collector import collecting_seldom
from magneto._torch.higher_order import as_subgraph
from magneto._trace.naming import describe
from magneto._trace.steps import Step, Weak

INPUT, FUNCTION, METHOD = "placeholder", "call_function", "call_method"
SUBGRAPH = "get_attr"  # its target is a closed Graph, for an operator to take as an argument

_Modules = dict[str, tuple[str, Any]]  # as FX has them in `nn_module_stack`


class Scope(NamedTuple):
    """A line of the user's code, under the lines that called it."""

    caller: Scope | None
    filename: str
    function: str
    line: int
    module: tuple[Step | None, Weak] | None  # where the running module came from, and its class
    region: int | None = None  # tells the outermost running marked call from the graph's others


class Node:
    """The target of an input is the step that supplies it, or None in a subgraph."""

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

_NESTING = frozenset({tuple, list, slice, dict})


def map_nodes(arg: Any, convert: Callable[[Any], Any], leaf: type = Node) -> Any:
    kind = type(arg)
    if kind is tuple or kind is list:
        mapped = []
        for item in arg:  # most are leaves or constants, and not worth a call
            if type(item) is leaf:
                item = convert(item)
            elif type(item) in _NESTING:
                item = map_nodes(item, convert, leaf)
            mapped.append(item)
        return mapped if kind is list else tuple(mapped)
    if kind is leaf:
        return convert(arg)
    if kind is slice:
        return slice(*map_nodes((arg.start, arg.stop, arg.step), convert, leaf))
    if kind is dict:
        return {name: map_nodes(item, convert, leaf) for name, item in arg.items()} if arg else {}
    return arg


@dataclass(eq=False, repr=False)
class Graph:
    """Its nodes are in the order in which they ran."""

    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]
    gives_tuple: bool = True  # or else its one output, as some operators want of a subgraph

    def all_nodes(self) -> Iterator[Node]:
        """Its own, and those of its subgraphs at any depth."""
        for node in self.nodes:
            if node.kind == SUBGRAPH:
                yield from node.target.all_nodes()
            yield node

    def structure(self) -> Hashable:
        """Equal for graphs that do the same thing, wherever in the code they came from."""
        numbers = {node: f"%{index}" for index, node in enumerate(self.inputs + self.nodes)}
        number = numbers.__getitem__
        calls = [
            (node.target, repr(map_nodes((node.args, node.kwargs), lambda n: {0: number(n)})))
            if node.kind != SUBGRAPH
            else (len(node.target.inputs), node.target.gives_tuple, node.target.structure())
            for node in self.nodes
        ]
        return (*calls, *map(number, self.outputs))

    def regions(self) -> list[int | None]:
        """For each node, the number of the outermost `nested_compile_region` call that made it."""
        calls = [node.scope.region if node.scope else None for node in self.nodes]
        numbers: dict[int, int] = {}
        return [None if call is None else numbers.setdefault(call, len(numbers)) for call in calls]

    @collecting_seldom()
    def to_fx(self, constants: dict[Node, int] | None = None) -> fx.GraphModule:
        """`constants` are put in the place of some inputs."""
        graph = fx.Graph()
        made: dict[Node, Any] = dict(constants or {})
        for node in self.inputs:
            if node in made:
                continue
            name = _identifier(describe(node.target)) if node.target else "operand"
            made[node] = placeholder = graph.placeholder(name)
            placeholder.target = placeholder.name  # FX has made that one unique
        provenance = _Provenance()
        names: dict[Any, str] = {}  # FX is slow to derive one, and quick to number it
        children: dict[str, fx.GraphModule] = {}
        for node, region in zip(self.nodes, self.regions(), strict=True):
            target = node.target
            if node.kind == SUBGRAPH:
                children[target := f"subgraph_{len(children)}"] = as_subgraph(node.target.to_fx())
            made[node] = call = graph.create_node(node.kind, target, name=names.get(target))
            names.setdefault(target, call.name)
            # Given to `create_node`, the arguments would be searched for symbolic numbers.
            call.args = map_nodes(node.args, made.__getitem__)
            if node.kwargs:
                call.kwargs = map_nodes(node.kwargs, made.__getitem__)
            stack_trace, modules = provenance.of(node.scope)
            call.meta["stack_trace"] = stack_trace
            call.meta["nn_module_stack"] = dict(modules)
            call.meta["source_fn_stack"] = [(call.name, target)]
            if region is not None:
                call.meta["region"] = region
        outputs = tuple(made[node] for node in self.outputs)
        graph.output(outputs if self.gives_tuple else outputs[0])
        return fx.GraphModule(children, graph)


def _identifier(path: str) -> str:
    name = re.sub(r"[^0-9A-Za-z]+", "_", path).strip("_")[-80:].lower()
    if not name.isidentifier() or keyword.iskeyword(name) or name in ("self", "torch", "operator"):
        return f"input_{name}"
    return name


def stack_traces() -> Callable[[Scope], str]:
    provenance = _Provenance()
    return lambda scope: provenance.of(scope)[0]


class _Provenance:
    """Stack traces and module stacks. Like layers share the text of their traces."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, _Modules]] = {}
        self._traces: dict[tuple[str, str, int, str], str] = {}
        self._modules: dict[tuple[int, int], _Modules] = {}
        self._outermost: _Modules = {}

    def of(self, scope: Scope | None) -> tuple[str, _Modules]:
        if scope is None:
            return "", self._outermost
        if (known := self._known.get(id(scope))) is None:
            above, modules = self.of(scope.caller)
            place = above, scope.filename, scope.line, scope.function
            trace = self._traces.get(place) or self._traces.setdefault(place, _trace(*place))
            if scope.module:
                modules = self._entering(modules, scope.module)
            known = self._known[id(scope)] = trace, modules
        return known

    def _entering(self, outer: _Modules, module: tuple[Step | None, Weak]) -> _Modules:
        key = id(outer), id(module)
        if key not in self._modules:
            origin, cls = module
            path = describe(origin) if origin else cls.name
            self._modules[key] = {**outer, path: (path, cls.ref())}
        return self._modules[key]


def _trace(above: str, filename: str, line: int, function: str) -> str:
    text = linecache.getline(filename, line).strip()
    return f'{above}  File "{filename}", line {line}, in {function}\n    {text}\n'
