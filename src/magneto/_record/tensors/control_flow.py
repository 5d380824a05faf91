"""`torch.cond` and `torch.while_loop`, whose functions become subgraphs."""

from __future__ import annotations

import operator

import torch

from magneto._record import sequences, stops
from magneto._record.polyfills import control_flow as polyfills
from magneto._record.recorder import Recorder
from magneto._record.stops import Stop
from magneto._record.tensors import operations, scalars, sizes, subfunctions, trees
from magneto._record.tensors.subfunctions import Parameter, Traced
from magneto._record.values import Late, Result, Value
from magneto._torch import higher_order
from magneto._trace.graph import Node


def cond(r: Recorder, pred: Value, true_fn: Value, false_fn: Value, operands: Value) -> Result:
    if issubclass(r.type_of(pred), (int, float)):
        return r.run(polyfills.choose, pred, true_fn, false_fn, operands)
    with subfunctions.capturing(r, "torch.cond"):
        pred = subfunctions.plain_tensor(r, pred)
        if any(size.real != 1 for size in sizes.of(r, pred)):
            raise Stop(stops.INNER_ERROR, "RuntimeError")
        for size in sizes.of(r, pred):
            r.pin(size)
        for leaf in _flatten_arguments(r, operands).leaves:
            subfunctions.plain_tensor(r, leaf)
        given = list(sequences.values(r, operands))
        arms = [subfunctions.trace(r, fn, lambda _: list(given)) for fn in (true_fn, false_fn)]
        _check_arms(r, *arms)
        outlines = [arm.outline for arm in arms]
        free = _free_variables(r, arms, [])
        kinds = {result.real.is_floating_point() for result in arms[0].results}
        if len(kinds) > 1 and subfunctions.need_gradients([pred, *free.values()]):
            raise Stop(stops.SUBGRAPH_GRADIENT, "only some results are floats", place=arms[0].place)
        graphs = [outline.subgraph(r, list(free)) for outline in outlines]
        models = [list(pair) for pair in zip(*(each.outputs for each in outlines), strict=True)]
        passed = _unshared(r, free)
        results = subfunctions.call(
            r,
            higher_order.cond,
            (pred.node, *graphs, tuple(passed)),
            {**passed, _node_of(pred): pred},
            outlines,
            models,
        )
        returned = zip(arms[0].returned.leaves, arms[1].returned.leaves, results, strict=True)
        leaves = [_merged(r, *each) for each in returned]
        return arms[0].returned.rebuilt(r, leaves)


def _check_arms(r: Recorder, first: Traced, second: Traced) -> None:
    if not first.results or not first.returned.is_like(r, second.returned):
        raise Stop(stops.SUBGRAPH_RESULT, "the arms return unlike containers", place=second.place)
    for arm in (first, second):
        if any(type(leaf.real) is bool for leaf in arm.returned.leaves):
            raise Stop(stops.SUBGRAPH_RESULT, "a function returns a bool", place=arm.place)
    leaves = zip(first.returned.leaves, second.returned.leaves, strict=True)
    for (left, right), *results in zip(leaves, first.results, second.results, strict=True):
        is_alike = (type(left.real) is int) == (type(right.real) is int)
        if not is_alike or not first.stand_ins.can_merge(*(each.real for each in results)):
            detail = "the arms return tensors of unlike rank, dtype, device or layout"
            raise Stop(stops.SUBGRAPH_RESULT, detail, place=second.place)


def _merged(r: Recorder, left: Value, right: Value, result: Value) -> Value:
    if type(left.real) is not int:
        return result
    is_same = left is right or (left.fixed and right.fixed and left.real == right.real)
    return left if is_same and type(left) is not Late else scalars.item(r, result)


def while_loop(r: Recorder, cond_fn: Value, body_fn: Value, carried_inputs: Value) -> Value:
    from magneto._torch import stand_ins

    with subfunctions.capturing(r, "torch.while_loop"):
        state = _flatten_arguments(r, carried_inputs)
        are_numbers = [r.type_of(leaf) is int for leaf in state.leaves]
        carried = [
            subfunctions.carrier(r, leaf) if is_number else subfunctions.plain_tensor(r, leaf)
            for leaf, is_number in zip(state.leaves, are_numbers, strict=True)
        ]
        parameters = [
            Parameter(stand_ins.like(each.real), each.node, is_number)
            for each, is_number in zip(carried, are_numbers, strict=True)
        ]

        def arguments(values: list[Value]) -> list[Value]:
            return list(sequences.values(r, state.rebuilt(r, values)))

        test, body = (subfunctions.trace(r, fn, arguments, parameters) for fn in (cond_fn, body_fn))
        _check_test(test)
        _check_body(r, body, carried, are_numbers)
        free = _free_variables(r, [test, body], carried)
        if any(are_numbers) and subfunctions.need_gradients([*carried, *free.values()]):
            raise Stop(stops.SUBGRAPH_GRADIENT, "an int is carried")
        passed = _unshared(r, free)
        is_shared = subfunctions.sharing([*passed.values(), *carried])[len(passed) :]
        carried = [
            operations.apply_method(r, "clone", each) if shares else each
            for each, shares in zip(carried, is_shared, strict=True)
        ]
        nodes = tuple(map(_node_of, carried))
        graphs = test.outline.subgraph(r, list(free), False), body.outline.subgraph(r, list(free))
        results = subfunctions.call(
            r,
            higher_order.while_loop,
            (*graphs, nodes, tuple(passed)),
            passed | dict(zip(nodes, carried, strict=True)),
            [test.outline, body.outline],
            [[node] for node in nodes],
        )
        # With gradients each is a view of all the rounds' values, which AOTAutograd cannot return.
        results = [
            operations.apply_method(r, "clone", each) if each.real.requires_grad else each
            for each in results
        ]
        leaves = [
            scalars.item(r, result) if is_number else result
            for result, is_number in zip(results, are_numbers, strict=True)
        ]
        return body.returned.rebuilt(r, leaves)


def _check_test(test: Traced) -> None:
    real = test.results[0].real if test.returned.form is None else None
    if real is None or real.ndim or real.dtype is not torch.bool:
        detail = "the condition is not a bool, or a bool tensor with no dimensions"
        raise Stop(stops.SUBGRAPH_RESULT, detail, place=test.place)


def _check_body(r: Recorder, body: Traced, carried: list[Value], are_numbers: list[bool]) -> None:
    unlike = Stop(stops.SUBGRAPH_RESULT, "the body returns unlike what it takes", place=body.place)
    if not carried or [type(leaf.real) is int for leaf in body.returned.leaves] != are_numbers:
        raise unlike
    for before, after in zip(carried, body.results, strict=True):
        if len({(t.shape, t.stride(), t.dtype, t.device) for t in (before.real, after.real)}) > 1:
            raise unlike
        for pair in zip(sizes.of(r, before), sizes.of(r, after), strict=True):
            if pair[0] is not pair[1]:
                r.pin(r.compute(operator.eq, *pair))


def _flatten_arguments(r: Recorder, arguments: Value) -> trees.Tree:
    if not issubclass(r.type_of(arguments), (tuple, list)):
        raise Stop(stops.INNER_ERROR, "RuntimeError")
    return trees.flatten(r, arguments)


def _free_variables(
    r: Recorder, functions: list[Traced], carried: list[Value]
) -> dict[Node, Value]:
    free = subfunctions.lift(r, [each.outline for each in functions], carries_floats=True)
    return free | subfunctions.base_sizes(r, [*free, *map(_node_of, carried)])


def _unshared(r: Recorder, free: dict[Node, Value]) -> dict[Node, Value]:
    """Compilers take no two operands on one storage, and with gradients on neither does eager."""
    passed = {}
    for (node, value), shares in zip(
        free.items(), subfunctions.sharing(list(free.values())), strict=True
    ):
        if shares and torch.is_grad_enabled():
            raise Stop(stops.SUBGRAPH_SHARING, "")
        if shares:
            value = operations.apply_method(r, "clone", value)
            node = _node_of(value)
        passed[node] = value
    return passed


def _node_of(tensor: Value) -> Node:
    assert tensor.node is not None
    return tensor.node
