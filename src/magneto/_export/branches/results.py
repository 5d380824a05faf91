"""Adds the `cond` for two recorded arms, in the form that torch takes: no aliases and no writes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from magneto._export import places
from magneto._export.branches import arms
from magneto._export.branches.arms import NAME, Arm
from magneto._export.places import Line
from magneto._record.tensors import inputs, operations, outlining, scalars, subfunctions
from magneto._record.tensors.outlining import Outline, Stretch
from magneto._record.values import TRUE, Constant, Late, Produced, Value
from magneto._torch import higher_order, tensors
from magneto._trace.graph import FIXED, FUNCTION, METHOD, Node, map_nodes

if TYPE_CHECKING:
    from magneto._export.recorder import ExportRecorder

ASSERTED = "a test of tensor values came out differently"
Pair = tuple[Value, Value]


class Decision(NamedTuple):
    condition: Value  # a bool tensor, or a comparison of numbers from tensors
    negated: bool
    actual: bool | None  # the outcome for the example, if it can be read

    def prepare(self, r: ExportRecorder) -> Node:
        """The condition's node, which must come before the arms."""
        is_number = type(self.condition) is Late
        return r.graph.number(r, self.condition) if is_number else _node(self.condition)


def flag(r: ExportRecorder, condition: Value, negated: bool) -> Value:
    """The condition as a Python bool."""
    if type(condition) is Late:
        return r.compute(operator.not_, condition) if negated else condition
    return number_in(
        r, operations.apply_method(r, "logical_not", condition) if negated else condition
    )


def number_in(r: ExportRecorder, tensor: Value) -> Value:
    if not tensor.real.is_meta:
        return scalars.item(r, tensor)
    example = torch.ones((), dtype=tensor.real.dtype, device="cpu").item()
    return Late(example, tensors.TensorBase.item, operations.apply_method(r, "clone", tensor))


def require(r: ExportRecorder, holds: Value) -> None:
    r.graph.add(r, FUNCTION, tensors.assert_true, (holds.node, ASSERTED), {}, FIXED)


def write_back(r: ExportRecorder, target: Value, value: Value) -> None:
    if target.real.requires_grad and target.real.is_leaf:
        target, value = (operations.apply_method(r, "detach", each) for each in (target, value))
    operations.apply_method(r, "copy_", target, value)


def add_cond(
    r: ExportRecorder,
    decision: Decision,
    both: tuple[Arm, Arm],
    pairs: list[Pair],
    line: Line | None,
) -> tuple[list[Value], list[Pair]]:
    """Gives a value for each pair, and each older tensor that an arm writes with its new value."""
    targets = list(dict.fromkeys(each for arm in both for each in _targets(r, arm)))
    wanted = [*pairs, *((target, target) for target in targets)]
    # An assertion lasts only if something depends on the `cond` that holds it.
    asserts = any(_is_assertion(node) for arm in both for node in arm.outline.nodes)
    wanted += [(TRUE, TRUE)] * asserts
    if not wanted and not any(arm.outline.is_random for arm in both):
        return [], []
    wanted = wanted or [(TRUE, TRUE)]
    formats = [_memory_format(*pair) for pair in wanted]
    outputs = [
        _close(r, arm, values, formats, line)
        for arm, values in zip(both, zip(*wanted, strict=True), strict=True)
    ]
    given = _call(r, decision, [arm.outline for arm in both], outputs)
    if asserts:
        require(r, given[-1])
    merged = [
        result if isinstance(left.real, torch.Tensor) else scalars.item(r, result)
        for (left, _), result in zip(pairs, given, strict=False)
    ]
    return merged, list(zip(targets, given[len(pairs) :], strict=False))


def _is_assertion(node: Node) -> bool:
    return "assert" in getattr(node.target, "__name__", "")


def _free_tensors(r: ExportRecorder, outline: Outline) -> dict[Node, Value]:
    assert r.transaction is not None
    found = {node: r.transaction.operands.get(node) for node in outline.free}
    return {node: v for node, v in found.items() if v and isinstance(v.real, torch.Tensor)}


def _targets(r: ExportRecorder, arm: Arm) -> list[Value]:
    free = _free_tensors(r, arm.outline).values()
    return [each for each in free if tensors.storage_id(each.real) in arm.written]


def _is_dense(tensor: torch.Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous() if order else True


def _memory_format(left: Value, right: Value) -> torch.memory_format:
    """Both arms must give one layout."""
    if isinstance(real := left.real, torch.Tensor) and not real.is_contiguous():
        if real.stride() == right.real.stride() and _is_dense(real):
            return torch.preserve_format
    return torch.contiguous_format


def _close(
    r: ExportRecorder, arm: Arm, values: Sequence[Value], formats: list[Any], line: Line | None
) -> list[Value]:
    """Ends the arm's outline with a tensor of its own for each value, and gives those."""
    outline, outputs = arm.outline, []
    own = set(outline.nodes)
    taken = {tensors.storage_id(each.real) for each in _free_tensors(r, outline).values()}
    stretch = Stretch(r)
    with arms.pretending(r):
        for value, memory_format in zip(values, formats, strict=True):
            real = value.real
            if not isinstance(real, torch.Tensor):
                value = _carrier(r, value)
            elif (
                value.node not in own
                or tensors.storage_id(real) in taken
                or getattr(value, "may_be_operand", None)
                or real.storage_offset()
                or not real.is_contiguous()
            ):
                options: Any = {"memory_format": Constant(memory_format)}
                clone = tensors.TensorBase.clone
                value = operations.record(r, METHOD, "clone", clone, "clone", [value], options)
            taken.add(tensors.storage_id(value.real))
            outputs.append(value)
    ending = stretch.cut([])
    outline.nodes += ending.nodes
    outline.free += [node for node in ending.free if node not in own and node not in outline.free]
    outline.outputs = list(map(_node, outputs))
    _write_to_copies(r, arm, line)
    outline.written, outline.writes = [], False
    return outputs


def _carrier(r: ExportRecorder, number: Value) -> Value:
    if (
        type(number) is Late
        and type(number.real) is bool
        and number.maker is tensors.TensorBase.item
    ):
        scalar = operations.apply_method(r, "reshape", number.args[0], Constant(()))
        return operations.apply_method(r, "clone", operations.apply_method(r, "cpu", scalar))
    return subfunctions.carrier(r, number)


def _write_to_copies(r: ExportRecorder, arm: Arm, line: Line | None) -> None:
    targets, outline = _targets(r, arm), arm.outline
    if any(subfunctions.sharing(targets)) or not all(_is_dense(each.real) for each in targets):
        raise places.refusal(
            f"an arm of {NAME} writes in place to a view that was made before it",
            line,
            "Take the view inside the arm, or use the out-of-place form: x = x + 1 for x += 1.",
        )
    copies: dict[Node, Node] = {}
    for node in map(_node, targets):
        copies[node] = Node(METHOD, "clone", (node,), {}, outline.nodes[0].scope, node.variance)
        copies[node].result = node.result
    for node in outline.nodes if copies else ():
        node.args, node.kwargs = map_nodes((node.args, node.kwargs), lambda n: copies.get(n, n))
    outline.nodes[:0] = copies.values()


def _call(
    r: ExportRecorder, decision: Decision, outlines: list[Outline], outputs: list[list[Value]]
) -> list[Value]:
    free = subfunctions.lift(r, outlines, carries_floats=True)
    free |= subfunctions.base_sizes(r, free)
    passed = []
    for (node, value), shares in zip(
        free.items(), subfunctions.sharing([*free.values()]), strict=True
    ):
        passed.append(_node(operations.apply_method(r, "clone", value)) if shares else node)
    graphs = [outline.subgraph(r, list(free)) for outline in outlines]
    if decision.actual is None:
        reals = [torch.ones_like(each.real) for each in outputs[0]]
    else:
        reals = graphs[not decision.actual].target.to_fx()(*(each.real for each in free.values()))
    args = decision.prepare(r), *graphs[:: -1 if decision.negated else 1], tuple(passed)
    models = [list(pair) for pair in zip(*(each.outputs for each in outlines), strict=True)]
    if type(decision.condition) is not Late and r.transaction:
        r.transaction.note_operands([decision.condition])
    parts = outlining.add_call(r, higher_order.cond, args, {}, outlines, models)
    for part, real in zip(parts, reals, strict=True):
        part.result = inputs.metadata_of(real)
    return list(map(Produced, reals, parts))


def _node(tensor: Value) -> Node:
    assert tensor.node is not None
    return tensor.node
