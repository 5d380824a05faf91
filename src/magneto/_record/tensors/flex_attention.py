"""`flex_attention`, whose `score_mod` and `mask_mod` become subgraphs.

Torch's own function is traced, down the path that it takes for a compiler.
"""

from __future__ import annotations

import operator
from typing import Any

import torch

from magneto._record import nested, pure, sequences, stops, tables
from magneto._record.polyfills import attention as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.tensors import operations, outlining, sizes, subfunctions
from magneto._record.tensors.subfunctions import Parameter, Traced
from magneto._record.values import FALSE, NONE, TRUE, Constant, Result, Value
from magneto._torch import flex, tensors
from magneto._trace.graph import BY_VALUES, SUBGRAPH, Node

_INDICES = 4  # batch, head, query and key


@handles(flex.module.flex_attention)
def _flex_attention(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    with subfunctions.capturing(r, "flex_attention") as transaction:
        transaction.handlers = {
            id(torch.compiler.is_dynamo_compiling): lambda r: TRUE,
            id(flex.unbacked_test()): lambda r, value: FALSE,
            id(flex.warn_once): lambda r, *args, **kwargs: NONE,
            id(flex.mark_static()): _mark_static,
            id(flex.create_empty_block_mask): _empty_block_mask,
            id(flex.operator): _attend,
        }
        function = Constant(flex.module.flex_attention)
        return nested.finish(r, lambda: r.enter(function, list(args), kwargs)).value


def _mark_static(r: Recorder, tensor: Value, dim: Value) -> Value:
    r.pin(sizes.of(r, tensor)[r.pin(dim)])
    return NONE


def _empty_block_mask(r: Recorder, query: Value, key: Value) -> Result:
    module = r.adopt(flex.module)
    return r.run(polyfills.mask_of_one_block, module, Constant(flex.WHOLE_SEQUENCE), query)


def _attend(
    r: Recorder,
    query: Value,
    key: Value,
    value: Value,
    score_mod: Value,
    block_mask: Value,
    scale: Value,
    kernel_options: Value,
) -> Value:
    *layout, mask_mod = sequences.values(r, block_mask)
    query, key, value = (subfunctions.plain_tensor(r, each) for each in (query, key, value))
    score, mask = _trace(r, score_mod, query, True), _trace(r, mask_mod, query, False)
    if mask.results[0].real.dtype is not torch.bool:
        raise Stop(stops.SUBGRAPH_RESULT, "mask_mod returns no bool tensor", place=mask.place)
    free = [subfunctions.lift(r, [each.outline], carries_floats=False) for each in (score, mask)]
    operands = free[0] | free[1]

    def operand(given: Value) -> Any:
        if isinstance(given.real, torch.Tensor):
            given = subfunctions.plain_tensor(r, given)
            found = given.node
        else:
            is_int = r.type_of(given) is int
            found = r.graph.number(r, given) if is_int else pure.literal(r, given)
        if type(found) is Node:
            operands[found] = given
        return found

    entries = tables.entries_of(r, kernel_options)
    options = {r.pin(name): pure.literal(r, option) for name, option in entries}
    args = (
        *map(operand, (query, key, value)),
        score.outline.subgraph(r, list(free[0]), gives_tuple=False),
        (*map(operand, layout), mask.outline.subgraph(r, list(free[1]), gives_tuple=False)),
        pure.literal(r, scale),
        options,
        tuple(free[0]),
        tuple(free[1]),
    )
    rows = sizes.of(r, query)[:-1]
    # Inductor's kernel for the CPU has only the first result, so the others are taken only if used.
    count = 3 if options.get("OUTPUT_MAX") else 2 if options.get("OUTPUT_LOGSUMEXP") else 1
    shapes = [[*rows, sizes.of(r, value)[-1]], rows, rows][:count]
    models = [[outlining.model(r, shape, [query, value])] for shape in shapes]
    outlines = score.outline, mask.outline
    results = subfunctions.call(r, flex.operator, args, operands, outlines, models)
    return sequences.new_tuple([*results, NONE, NONE][:3])


def _trace(r: Recorder, function: Value, query: Value, takes_score: bool) -> Traced:
    index = torch.zeros((), dtype=torch.int32, device=query.real.device)
    score = torch.zeros((), dtype=query.real.dtype, device=query.real.device)
    parameters = [Parameter(score)] * takes_score
    parameters += [Parameter(index.clone()) for _ in range(_INDICES)]
    handlers: Any = {id(tensors.TensorBase.__getitem__): _index}
    traced = subfunctions.trace(
        r, function, list, parameters, may_alias=True, filler=0, handlers=handlers
    )
    leaves = traced.returned.leaves
    if traced.returned.form is not None or getattr(leaves[0].real, "ndim", None) != 0:
        detail = "a function returns something other than one tensor with no dimensions"
        raise Stop(stops.SUBGRAPH_RESULT, detail, place=traced.place)
    if any(node.kind == SUBGRAPH or _is_late(r, node) for node in traced.outline.nodes):
        raise Stop(stops.TENSOR_VALUE, "a number taken from a tensor", place=traced.place)
    return traced


def _is_late(r: Recorder, node: Node) -> bool:
    return node.variance == BY_VALUES and node in r.graph.numbers


def _index(r: Recorder, tensor: Value, index: Value) -> Value:
    """The operator gives each index many values at once, so none may be read as a number."""
    items = sequences.values(r, index) if r.type_of(index) is tuple else [index]
    are_tensors = all(issubclass(r.type_of(item), torch.Tensor) for item in items)
    if are_tensors and not subfunctions.need_gradients([subfunctions.plain_tensor(r, tensor)]):
        gather, operands = torch.ops.aten.index.Tensor, [tensor, sequences.new_list(items)]
        return operations.apply_function(r, gather, operands, name="index")
    getitem = operator.getitem  # which the operator overrides, with its own gradient
    return operations.apply_function(r, getitem, [tensor, index], name="__getitem__")
