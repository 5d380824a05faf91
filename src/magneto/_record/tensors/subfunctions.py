"""What the operators that take the user's functions share: tracing one, and making the call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from magneto._interp.standins import Place
from magneto._record import speculation, stops
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, operations, outlining, scalars, trees
from magneto._record.tensors.outlining import Outline, Stretch
from magneto._record.values import Constant, Handler, Late, Produced, Value
from magneto._torch import ambient, higher_order, tensors
from magneto._trace.graph import FIXED, FUNCTION, SUBGRAPH, Node, map_nodes

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder
    from magneto._torch.stand_ins import StandIns

_CARRIER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@contextlib.contextmanager
def capturing(r: Recorder, name: str) -> Iterator[speculation.Transaction]:
    state = ambient.Ambient(*ambient.current())
    is_transformed = state.intercepted and not (r.transaction and r.transaction.stand_ins)
    if r.graph.is_closed:
        raise Stop(stops.TIMED, name)
    if state.saved_tensor_hooks or state.forward_ad_level >= 0 or is_transformed:
        raise Stop(stops.UNSUPPORTED, f"{name}, under hooks or a transform,")
    if r.modes.mode_is_active():
        modes = [mode.real for mode in r.modes.stack(r) if r.type_of(mode)]
        if not higher_order.only_sets_device(modes):
            raise Stop(stops.UNSUPPORTED, f"{name}, under a __torch_function__ mode,")
    with speculation.transaction(r, name) as current:
        yield current


def plain_tensor(r: Recorder, value: Value) -> Value:
    if r.type_of(value) not in operations.PLAIN_TENSORS:
        raise Stop(stops.UNSUPPORTED, f"a {type(value.real).__name__} in place of a tensor")
    return inputs.inspect(r, value)


def carrier(r: Recorder, number: Value) -> Value:
    """A tensor that takes a number into a subgraph or out of one."""
    options: Any = {"dtype": Constant(_CARRIER_TYPES[r.type_of(number)]), "device": Constant("cpu")}
    return operations.apply_function(r, torch.full, [Constant(()), number], options)


class Traced(NamedTuple):
    outline: Outline
    returned: trees.Tree
    results: list[Value]  # stand-ins: a tensor for each leaf of what it returned
    place: Place | None
    stand_ins: StandIns


class Parameter(NamedTuple):
    """An argument that the operator supplies."""

    stand_in: torch.Tensor
    like: Node | None = None
    is_number: bool = False  # the function sees its item


def trace(
    r: Recorder,
    function: Value,
    arguments: Callable[[list[Value]], list[Value]],
    parameters: Sequence[Parameter] = (),
    *,
    may_alias: bool = False,
    filler: int = 1,
    handlers: dict[int, Handler] | None = None,
) -> Traced:
    """`arguments` makes the function's own from the values of the parameters."""
    stretch, given = Stretch(r), list[Value]()
    try:
        with speculation.pretending(r, filler) as stand_ins:
            assert r.transaction is not None
            r.transaction.handlers = handlers or {}
            for real, like, is_number in parameters:
                tensor = Produced(real, stretch.parameter(inputs.metadata_of(real), like))
                given.append(scalars.item(r, tensor) if is_number else tensor)
            value, place = speculation.call(r, function, arguments(given))
            returned = trees.flatten(r, value)
            results = [_result(r, leaf, place) for leaf in returned.leaves]
            r.transaction.note_operands(results)
            if not may_alias:
                _check_unshared(results, stand_ins, place)
            outputs = [result.node for result in results if result.node]
    except BaseException:
        stretch.drop()
        raise
    outline = stretch.cut(outputs)
    outline.written, outline.writes = [], False  # it has written only to tensors of its own
    return Traced(outline, returned, results, place, stand_ins)


def _result(r: Recorder, leaf: Value, place: Place | None) -> Value:
    kind = r.type_of(leaf)
    if kind in (int, bool):
        return carrier(r, leaf)
    if kind not in operations.PLAIN_TENSORS:
        raise Stop(stops.SUBGRAPH_RESULT, f"a function returns a {kind.__name__}", place=place)
    return inputs.inspect(r, leaf)


def _check_unshared(results: list[Value], stand_ins: StandIns, place: Place | None) -> None:
    if not all(stand_ins.owns(result.real) for result in results):
        raise Stop(stops.SUBGRAPH_ALIAS, "a tensor from outside it, or a view of one", place=place)
    if len({tensors.storage_id(result.real) for result in results}) < len(results):
        raise Stop(stops.SUBGRAPH_ALIAS, "two tensors that share memory", place=place)


def lift(r: Recorder, outlines: Sequence[Outline], *, carries_floats: bool) -> dict[Node, Value]:
    """The free variables of the outlines, as the tensors and ints that operators take."""
    assert r.transaction is not None
    lifted: dict[Node, Value] = {}
    for node in outlining.operands_of(outlines):
        value = r.graph.numbers.get(node) or r.transaction.operands.get(node)
        if value is None:
            raise Stop(stops.UNSUPPORTED, "this use of a tensor from outside")
        is_float = type(value.real) is float
        if not is_float and type(value.real) is not bool:
            lifted[node] = value if type(value.real) is int else plain_tensor(r, value)
        elif carries_floats and (type(value) is Late or not r.hints.concrete):
            # A backend packs all floats into one tensor, and no two operands may share memory.
            tensor = operations.apply_method(r, "clone", carrier(r, value))
            assert tensor.node is not None
            lifted[tensor.node] = tensor
            reader = higher_order.float_in if is_float else higher_order.number_in
            item = Node(FUNCTION, reader, (tensor.node,), variance=node.variance)
            item.result = node.result
            for outline in outlines:
                outline.substitute(node, item)
        else:
            for outline in outlines:
                outline.substitute(node, r.pin(value))
    return lifted


def base_sizes(r: Recorder, nodes: Iterable[Node]) -> dict[Node, Value]:
    """The graph's own varying ints that these nodes' sizes are made of.

    Inductor cannot size a subgraph's operand by a formula unless it is given the formula's terms.
    """
    graph, found = r.graph, dict[Node, Value]()
    pending = list(nodes)
    seen = set(pending)
    while pending:
        node, earlier = pending.pop(), list[Node]()
        source = graph.sources.get(node)
        if isinstance(source, inputs.TensorInput):
            found |= {graph.number(r, size): size for size in source.sizes if not size.fixed}
        elif isinstance(source, Value) and type(source.real) is int:
            found[node] = source
        elif node.variance != FIXED:
            map_nodes((node.args, node.kwargs, graph.sized_like.get(node)), earlier.append)
            pending += (new := [each for each in dict.fromkeys(earlier) if each not in seen])
            seen.update(new)
    return found


def sharing(values: Sequence[Value]) -> list[bool]:
    """For each, whether it is a tensor on the storage of an earlier one."""
    storages = [
        tensors.storage_id(each.real) if isinstance(each.real, torch.Tensor) else object()
        for each in values
    ]
    return [storages.index(storage) < index for index, storage in enumerate(storages)]


def run(r: Recorder, operator: Any, args: Sequence[Any], operands: dict[Node, Value]) -> Any:
    """What the operator gives. `operands` has the value of each node in `args`."""

    def real(node: Node) -> Any:
        if node.kind == SUBGRAPH:
            return higher_order.as_subgraph(node.target.to_fx())
        return operands[node].real

    assert r.transaction is not None
    r.transaction.operands.update(operands)
    given = map_nodes(tuple(args), real)
    try:
        if r.transaction.stand_ins:
            return r.transaction.stand_ins.results_of(operator, given)
        with ambient.for_compiling(ambient.Ambient(*ambient.current())):
            return operator(*given)
    except Exception as error:
        raise Stop(stops.INNER_ERROR, type(error).__name__) from None


def call(
    r: Recorder,
    operator: Any,
    args: Sequence[Any],
    operands: dict[Node, Value],
    outlines: Sequence[Outline],
    models: Sequence[list[Node]],
) -> list[Value]:
    """Runs the operator and adds it to the graph. Gives a result for each list of models."""
    results = run(r, operator, args, operands)
    results = results[: len(models)]
    parts = outlining.add_call(r, operator, args, {}, outlines, models)
    for part, result in zip(parts, results, strict=True):
        part.result = inputs.metadata_of(result)
    parts[0].args[0].result = [part.result for part in parts]
    return list(map(Produced, results, parts))


def need_gradients(operands: Iterable[Value]) -> bool:
    tracked = (getattr(each.real, "requires_grad", False) for each in operands)
    return torch.is_grad_enabled() and any(tracked)
