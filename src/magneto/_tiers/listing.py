"""A graph as plain data. It can be run, named and sent to a worker without building an FX graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from keyword import iskeyword
from typing import Any, NamedTuple

from torch import fx

from magneto._tiers.names import NotPortable, describe
from magneto._torch.higher_order import as_subgraph
from magneto._trace.graph import FUNCTION, METHOD, SUBGRAPH, Graph, Node, map_nodes

_LITERALS = frozenset({type(None), bool, int, str})


class Ref(int):
    """The position of a value, among the inputs and then the results of the calls."""

    __slots__ = ()


class Call(NamedTuple):
    target: Any  # a function, the name of a method of the first argument, or a subgraph
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    region: int | None = None  # which call of a function marked as a nested compile region


class Listing:
    def __init__(self, inputs: int, calls: list[Call], outputs: tuple[Any, ...] | Ref) -> None:
        self.inputs, self.calls, self.outputs = inputs, calls, outputs

    def __reduce__(self) -> tuple[Any, ...]:
        return Listing, (self.inputs, self.calls, self.outputs)

    @staticmethod
    def of(graph: Graph, constants: Mapping[Node, int]) -> Listing:
        """`constants` are put in the place of some inputs."""
        inputs = [node for node in graph.inputs if node not in constants]
        values = {node: Ref(index) for index, node in enumerate(inputs + graph.nodes)}
        value = {**constants, **values}.__getitem__
        calls = [
            Call(node.target, map_nodes(node.args, value), map_nodes(node.kwargs, value), region)
            if node.kind != SUBGRAPH
            else Call(Listing.of(node.target, {}), (), {}, region)
            for node, region in zip(graph.nodes, graph.regions(), strict=True)
        ]
        outputs = tuple(map(value, graph.outputs))
        return Listing(len(inputs), calls, outputs if graph.gives_tuple else Ref(outputs[0]))

    @staticmethod
    def of_fx(graph: fx.Graph) -> Listing:
        inputs = list(graph.find_nodes(op="placeholder"))
        nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        values = {node: Ref(index) for index, node in enumerate(inputs + nodes)}

        def plain(arg: Any) -> Any:
            if isinstance(arg, dict):
                return {name: plain(item) for name, item in arg.items()}
            if isinstance(arg, list) or type(arg) is tuple:
                return (list if isinstance(arg, list) else tuple)(map(plain, arg))
            return map_nodes(arg, values.__getitem__, fx.Node)

        def target(node: fx.Node) -> Any:
            if node.op in (FUNCTION, METHOD):
                return node.target
            held = getattr(graph.owning_module, str(node.target), None)
            if node.op != SUBGRAPH or not isinstance(held, fx.GraphModule):
                raise NotPortable("the graph holds a module or a tensor")
            return Listing.of_fx(held.graph)

        calls = [Call(target(node), plain(node.args), plain(node.kwargs)) for node in nodes]
        outputs = plain(graph.output_node().args[0])
        return Listing(len(inputs), calls, outputs if type(outputs) is Ref else tuple(outputs))

    def to_fx(self) -> fx.GraphModule:
        graph = fx.Graph()
        nodes = [graph.placeholder(f"input{index}") for index in range(self.inputs)]
        children: dict[str, fx.GraphModule] = {}
        for target, *arguments, region in self.calls:
            kind = METHOD if type(target) is str else FUNCTION
            if type(target) is Listing:
                children[name := f"subgraph_{len(children)}"] = as_subgraph(target.to_fx())
                kind, target = SUBGRAPH, name
            args, kwargs = map_nodes(arguments, nodes.__getitem__, Ref)
            node = graph.create_node(kind, target, args, kwargs)
            node.meta["source_fn_stack"] = [(node.name, target)]
            if region is not None:
                node.meta["region"] = region
            nodes.append(node)
        graph.output(map_nodes(self.outputs, nodes.__getitem__, Ref))
        return fx.GraphModule(children, graph)

    def calls_with(self, target: Any, *args: Any) -> bool:
        return any(
            call.target.calls_with(target, *args)
            if type(call.target) is Listing
            else call.target is target and call.args == args
            for call in self.calls
        )

    @cached_property
    def identity(self) -> str:
        """Equal in any two processes for graphs that do the same. Raises NotPortable."""
        writer = self._written
        regions = [call.region for call in self.calls]
        inner = "".join(f"<{each.identity}>" for each in writer.subgraphs.values())
        return f"{writer.source}{describe(list(writer.constants.values()))}{regions}{inner}"

    @cached_property
    def forward(self) -> Callable[..., Sequence[Any]]:
        namespace = dict(self._written.constants)
        # Operators look into the graphs that they are given.
        namespace |= {
            name: as_subgraph(each.to_fx()) for name, each in self._written.subgraphs.items()
        }
        exec(compile(self._written.source, "<magneto graph>", "exec"), namespace)
        function: Callable[..., Sequence[Any]] = namespace.pop("forward")
        return function

    @cached_property
    def _written(self) -> _Writer:
        return _Writer(self)


class _Writer:
    """Writes the Python function that runs a listing, and frees each value after its last use."""

    def __init__(self, listing: Listing) -> None:
        self.constants: dict[str, Any] = {}
        self.subgraphs: dict[str, Listing] = {}
        self._names: dict[int, str] = {}
        self._last_uses: dict[int, int] = {}
        lines = []
        for self._position, call in enumerate(listing.calls, listing.inputs):
            self._last_uses[self._position] = self._position
            lines.append(f"v{self._position} = {self._call(call)}")
        self._position = -1
        lines.append(f"return {self._operand(listing.outputs)}")
        for value, position in self._last_uses.items():
            if value >= listing.inputs and position >= 0:
                lines[position - listing.inputs] += f"; del v{value}"
        parameters = ", ".join(f"v{index}" for index in range(listing.inputs))
        self.source = "\n    ".join([f"def forward({parameters}):", *lines]) + "\n"

    def _call(self, call: Call) -> str:
        target, args, kwargs, _ = call
        if type(target) is Listing:
            self.subgraphs[name := f"g{len(self.subgraphs)}"] = target
            return name
        parts = list(map(self._operand, args))
        if all(name.isidentifier() and not iskeyword(name) for name in kwargs):
            parts += [f"{name}={self._operand(value)}" for name, value in kwargs.items()]
        else:
            parts.append(f"**{self._operand(kwargs)}")
        callee = f"({parts.pop(0)}).{target}" if type(target) is str else self._constant(target)
        return f"{callee}({', '.join(parts)})"

    def _operand(self, value: Any) -> str:
        kind = type(value)
        if kind is Ref:
            self._last_uses[value] = self._position
            return f"v{value}"
        if kind in _LITERALS or (kind is float and math.isfinite(value)):
            return repr(value)
        if kind is tuple or kind is list:
            items = "".join([f"{self._operand(item)}, " for item in value])
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is slice:
            return self._constant(slice) + self._operand((value.start, value.stop, value.step))
        if kind is dict:
            pairs = (f"{self._operand(key)}: {self._operand(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        # Whether two equal values are one object can differ from run to run, so only callables
        # share a name.
        if not callable(value) or id(value) not in self._names:
            self._names[id(value)] = f"c{len(self.constants)}"
            self.constants[self._names[id(value)]] = value
        return self._names[id(value)]
