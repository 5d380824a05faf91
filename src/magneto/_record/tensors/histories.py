"""What the real autograd graph says about a backward pass that is to go into the recorded one.

A replay makes the same history, as the guards fix which inputs are leaves that require grad.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from magneto._record import stops
from magneto._record.stops import Stop
from magneto._record.tensors import operations
from magneto._record.values import Input, Produced, Value
from magneto._torch import history, tensors
from magneto._trace import steps
from magneto._trace.graph import METHOD, Node

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_CUSTOM_BACKWARD = "magneto._torch.custom_backward"  # which is slow to import
_OUTSIDE = "some of its history was made before a break, or outside the call"
_PARTLY = "a custom autograd.Function joins it only in a plain backward(), which is its last"


def leaves_to_fill(
    r: Recorder, outputs: list[Value], chosen: list[Value] | None, retains: bool
) -> list[Value]:
    """The leaves whose `.grad` a backward pass adds to."""
    reached, leaves_segment, custom = _reach(r, outputs)
    if custom and (retains or chosen is not None):
        raise Stop(stops.BACKWARD, _PARTLY)
    if leaves_segment:
        raise Stop(stops.BACKWARD, _OUTSIDE)
    known = {id(each.real): each for each in r.graph.outside_tensors} | r.graph.new_leaves
    leaves = [known.get(id(leaf)) for leaf in reached if leaf.requires_grad]
    found = [leaf for leaf in leaves if leaf and type(leaf.real) in operations.PLAIN_TENSORS]
    if len(found) < len(leaves):
        raise Stop(stops.BACKWARD, "it reaches a leaf that is no plain tensor of this graph")
    _guard_leaves(r, found)
    if chosen is not None:
        if not all(each.real.is_leaf and each.real.requires_grad for each in chosen):
            raise Stop(stops.BACKWARD, "its `inputs` are not all leaves")
        _guard_leaves(r, chosen)
        found = [leaf for leaf in found if any(leaf.real is each.real for each in chosen)]
    if not found:
        raise Stop(stops.BACKWARD, "it reaches no leaf")
    if custom:
        from magneto._record.tensors import custom_backwards

        custom_backwards.trace_all(r, custom)
    return found


def check_differentiable(r: Recorder, outputs: list[Value], wanted: list[Value]) -> None:
    reached, leaves_segment, custom = _reach(r, outputs)
    if custom:
        raise Stop(stops.BACKWARD, _PARTLY)
    outside = [each for each in wanted if type(each) is Input]
    if outside and (leaves_segment or not all(each.real.is_leaf for each in outside)):
        raise Stop(stops.BACKWARD, _OUTSIDE)
    if outside:  # any other leaf could, on a replay, have been computed from these
        ids = set(map(id, reached))
        others = [each for each in r.graph.outside_tensors if id(each.real) in ids]
        _guard_leaves(r, [*outside, *others])


def node_of(r: Recorder, wanted: Value) -> Node:
    """A leaf itself, where its value may have gone on as a stand-in."""
    node = wanted.content.node if type(wanted) is Input else wanted.node
    assert isinstance(node, Node)
    return node


def _entrances(r: Recorder) -> set[Any]:
    """The nodes by which history leads out of the segment."""
    return {each.real.grad_fn for each in r.graph.outside_tensors if not each.content.is_leaf}


def _reach(r: Recorder, outputs: list[Value]) -> tuple[list[torch.Tensor], bool, list[Any]]:
    """The leaves behind `outputs`, whether their history leaves the segment, and custom nodes."""
    for each in r.graph.outside_tensors:
        if each.real.grad_fn and tensors.storage_id(each.real) in r.graph.writes:
            raise Stop(stops.BACKWARD, "a tensor from outside was written with gradients on")
    entrances, leaves_segment, custom = _entrances(r), False, []
    leaves = [each.real for each in outputs if each.real.is_leaf]
    for node in history.nodes_behind([each.real.grad_fn for each in outputs], entrances):
        if node in entrances:
            leaves_segment = True
        elif (leaf := history.leaf_of(node)) is not None:
            leaves.append(leaf)
        elif (function := history.untraceable_function(node)) is not None:
            if function.__module__ != _CUSTOM_BACKWARD:
                raise Stop(stops.BACKWARD, f"it runs {function.__name__}")
            custom.append(node)
    return list({id(leaf): leaf for leaf in leaves}.values()), leaves_segment, custom


def _guard_leaves(r: Recorder, leaves: list[Value]) -> None:
    outside = [each for each in dict.fromkeys(leaves) if type(each) is Input]
    if not outside or (key := (_guard_leaves, *outside)) in r.memo:
        return
    for each in outside:
        r.tell_apart(each)  # one tensor in two places would get both gradients
    check = history.are_unhooked_leaves
    answer = check(*(each.real for each in outside))
    found = r.read(answer, steps.CALL, check, *(each.step for each in outside))
    r.guard(steps.TRUE if answer else steps.FALSE, found.step)
    if not answer:
        raise Stop(stops.BACKWARD, "a leaf has hooks or a grad_dtype")
    r.memo[key] = True


def spent_result(r: Recorder, tensor: Produced) -> Node | None:
    """If a backward pass has used up the tensor's history, a node for it that has none."""
    if tensor.real.grad_fn is None or not history.is_spent(tensor.real, _entrances(r)):
        return None
    if (key := (spent_result, tensor.node)) not in r.memo:
        node = r.memo[key] = Node(METHOD, "detach", (tensor.node,), scope=tensor.node.scope)
        node.variance, node.result = tensor.node.variance, tensor.node.result
        r.graph.nodes.append(node)
    return r.memo[key]  # type: ignore[no-any-return]


def still_reached(r: Recorder, tensor: Produced) -> list[Value]:
    """The tensors from outside that a spent result leads to by paths that are still whole."""
    behind = set(history.nodes_behind([tensor.real.grad_fn], _entrances(r), only_whole=True))
    leaves = {id(history.leaf_of(node)) for node in behind}
    outside = r.graph.outside_tensors
    return [each for each in outside if id(each.real) in leaves or each.real.grad_fn in behind]


def keep_if_an_input_is_spent(r: Recorder) -> None:
    """Only eager kernels can leave a tensor from outside with such a history."""
    r.graph.keeps_history |= any(
        each.real.grad_fn is not None
        and tensors.storage_id(each.real) in r.graph.writes
        and history.is_spent(each.real, ())
        for each in r.graph.outside_tensors
    )


def keep_if_results_mix_spent_and_whole(r: Recorder) -> None:
    """As a running total of losses does, beside the loss.

    A compiled graph is one node, so the loss's backward pass would go on into the total's past.
    """
    graph = r.graph
    if all(each.content.is_leaf for each in graph.outside_tensors):
        return
    written = [
        each.real for each in graph.outside_tensors if tensors.storage_id(each.real) in graph.writes
    ]
    linked = [each for each in (*graph.results, *written) if each.grad_fn is not None]
    if graph.differentiates:  # what it has spent itself leaves it detached
        linked = [each for each in linked if not history.is_spent(each, _entrances(r))]
    graph.keeps_history |= len(linked) > 1 and history.only_some_are_spent(linked)
