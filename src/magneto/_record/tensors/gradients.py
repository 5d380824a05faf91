"""`backward()` and `autograd.grad`: one node of the graph, if the history is all this segment's.

Otherwise they end the segment. A compiled graph is then one node of autograd's own, so if the call
needs the nodes inside, the graph stays uncompiled.
"""

from __future__ import annotations

import operator
from types import GeneratorType
from typing import Any

import torch

from magneto._record import pure, sequences, stops, tables
from magneto._record.polyfills import gradients as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import histories, inputs, operations
from magneto._record.tensors.shape_rules import RULES
from magneto._record.values import (
    FALSE,
    NONE,
    TRUE,
    Constant,
    Made,
    Produced,
    Result,
    Value,
    boolean,
    reals,
)
from magneto._torch import backward, tensors, traced_backward
from magneto._trace.graph import FIXED, FUNCTION, Node, map_nodes


def _tensor_backward(
    r: Recorder,
    tensor: Value,
    /,
    gradient: Value = NONE,
    retain_graph: Value = NONE,
    create_graph: Value = FALSE,
    inputs: Value = NONE,
) -> Result:
    return _backward(r, tensor, gradient, retain_graph, create_graph, NONE, inputs)


def _backward(
    r: Recorder,
    /,
    tensors: Value,
    grad_tensors: Value = NONE,
    retain_graph: Value = NONE,
    create_graph: Value = FALSE,
    grad_variables: Value = NONE,
    inputs: Value = NONE,
) -> Result:
    if _flag(r, create_graph) or not r.is_object(grad_variables, None):
        raise Stop(stops.BACKWARD, "it has create_graph=True or grad_variables")
    outputs, seeds = _outputs_and_seeds(r, tensors, grad_tensors)
    chosen = None if r.is_object(inputs, None) else _listed(r, inputs)
    retains = bool(_flag(r, retain_graph))
    leaves = histories.leaves_to_fill(r, outputs, chosen, retains)
    lists = map(sequences.new_list, (outputs, seeds, leaves))
    return r.run(polyfills.accumulate, *lists, boolean(retains))


def _grad(
    r: Recorder,
    /,
    outputs: Value,
    inputs: Value,
    grad_outputs: Value = NONE,
    retain_graph: Value = NONE,
    create_graph: Value = FALSE,
    only_inputs: Value = TRUE,
    allow_unused: Value = NONE,
    is_grads_batched: Value = FALSE,
    materialize_grads: Value = FALSE,
) -> Result:
    creates, fills = bool(_flag(r, create_graph)), bool(_flag(r, materialize_grads))
    retains, allows = _flag(r, retain_graph), _flag(r, allow_unused)
    if _flag(r, is_grads_batched) or not _flag(r, only_inputs) or (fills and allows is False):
        raise Stop(stops.BACKWARD, "it has is_grads_batched=True, or options that are refused")
    roots, seeds = _outputs_and_seeds(r, outputs, grad_outputs)
    wanted = _listed(r, inputs)
    histories.check_differentiable(r, roots, wanted)
    options = creates if retains is None else retains, creates, bool(allows) or fills
    lists = map(sequences.new_list, (roots, seeds, wanted))
    return r.run(polyfills.differentiate, *lists, Constant(options), boolean(fills))


def _flag(r: Recorder, value: Value) -> bool | None:
    if (flag := pure.literal(r, value)) is None or type(flag) is bool:
        return flag
    raise Stop(stops.BACKWARD, "an option is no bool")


def _outputs_and_seeds(r: Recorder, outputs: Value, seeds: Value) -> tuple[list[Value], ...]:
    entry = r.modes.entry
    if r.modes.mode_is_active() or entry.saved_tensor_hooks or entry.forward_ad_level >= 0:
        raise Stop(stops.BACKWARD, "a mode, saved-tensor hooks or forward AD watch it")
    if r.graph.is_closed or r.ask(torch.is_anomaly_enabled) or torch.is_inference_mode_enabled():
        raise Stop(stops.BACKWARD, "it is timed, or under anomaly detection or inference mode")
    if r.graph.has_hooks:
        raise Stop(stops.BACKWARD, "a tensor of the graph has a hook, or retains its gradient")
    roots = _listed(r, outputs)
    given: list[Value] = [NONE] * len(roots)
    if not r.is_object(seeds, None):
        given = _listed(r, seeds, or_none=True)
    if len(given) != len(roots) or not all(root.real.requires_grad for root in roots):
        raise Stop(stops.RAISES, "the backward pass")
    return roots, given


def _listed(r: Recorder, value: Value, or_none: bool = False) -> list[Value]:
    items = sequences.values(r, value) if r.type_of(value) in (tuple, list) else [value]
    if not items:
        raise Stop(stops.RAISES, "the backward pass")
    found: list[Value] = []
    for item in items:
        if or_none and r.is_object(item, None):
            found.append(NONE)
        elif r.type_of(item) in operations.PLAIN_TENSORS:
            found.append(inputs.inspect(r, item))
        else:
            raise Stop(stops.BACKWARD, f"it is given a {type(item.real).__name__}")
    return found


def _node_handler(function: Any) -> None:
    def handler(r: Recorder, outputs: Value, seeds: Value, wanted: Value, /, *rest: Value) -> Value:
        if type(wanted) is not Made:
            raise Stop(stops.BACKWARD, "there was a break in it")
        roots, given, sources = (sequences.values(r, each) for each in (outputs, seeds, wanted))
        options = [r.pin(option) for option in rest]
        try:
            found = function(reals(roots), reals(given), reals(sources), *options)
        except Exception as error:
            operations.operation_raised(r, "the backward pass", error)
        if not all(each is None or tensors.is_ordinary(each) for each in found):
            raise Stop(stops.BACKWARD, "it gives a sparse gradient", found)
        if traced_backward.supply in (node.target for node in r.graph.nodes):
            # The real `backward` may have given a tensor that lives on.
            found = [each if each is None else each.clone() for each in found]
        targets = [histories.node_of(r, source) for source in sources]
        operands = [each.node for each in roots], [each.node for each in given], targets, *options
        return sequences.new_list(_add_node(r, function, operands, targets, found))

    handles(function)(handler)
    RULES[function.__name__] = lambda arithmetic, outputs, seeds, wanted, *options: list(wanted)


def _add_node(
    r: Recorder, function: Any, operands: Any, targets: list[Node], found: backward.Gradients
) -> list[Value]:
    graph = r.graph
    variance = max((target.variance for target in targets), default=FIXED)
    node = graph.add(r, FUNCTION, function, operands, {}, variance)
    graph.differentiates = True
    graph.last_changes[histories.keep_if_an_input_is_spent] = None
    if any("linalg" in str(each.target) for each in graph.fallible):
        graph.last_fallible = len(graph.nodes) - 1
    node.result = [None if each is None else inputs.metadata_of(each) for each in found]
    results: list[Value] = [NONE] * len(found)
    for index, (target, gradient) in enumerate(zip(targets, found, strict=True)):
        if gradient is not None:
            part = graph.add(r, FUNCTION, operator.getitem, (node, index), {}, target.variance)
            part.result = node.result[index]
            results[index] = Produced(gradient, part)
    return results


_node_handler(backward.gradients)
_node_handler(backward.leaf_gradients)


def _register(function: Any, handler: Any, wanted_at: int, create_graph_at: int) -> None:
    def handle(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        wanted = args[wanted_at] if wanted_at < len(args) else kwargs.get("inputs", NONE)
        if function is torch.autograd.grad and r.type_of(wanted) is GeneratorType:
            given = sequences.new_tuple(args), tables.new_namespace(kwargs)
            return r.run(polyfills.grad_of_listed, *given)
        try:
            return handler(r, *args, **kwargs)  # type: ignore[no-any-return]
        except Stop as refusal:
            stop = refusal
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            stop = Stop(stops.UNSUPPORTED, f"this form of {name_of(function)}")
        twice = args[create_graph_at] if create_graph_at < len(args) else kwargs.get("create_graph")
        # A compiled graph gives second derivatives by running again.
        is_repeatable = not (r.graph.is_random or r.graph.writes)
        if has_inner_uses(r, wanted) or not (is_repeatable or r.is_object(twice or FALSE, False)):
            r.graph.keeps_history = True
        raise stop

    handles(function)(handle)


def has_inner_uses(r: Recorder, wanted: Value) -> bool:
    is_new_sequence = type(wanted) is Made and type(wanted.real) in (tuple, list)
    every = sequences.values(r, wanted) if is_new_sequence else [wanted]
    inner = {v.node for v in every if type(v) is Produced and v.real.grad_fn is not None}
    used: set[Node] = set()
    for node in r.graph.nodes if inner else ():
        map_nodes((node.args, node.kwargs), used.add)
    return not inner.isdisjoint(used)


# Each with the positions of the tensors whose gradients it asks for, and of `create_graph`.
_register(torch.autograd.grad, _grad, 1, 4)
_register(torch.autograd.backward, _backward, 5, 3)
_register(torch.Tensor.backward, _tensor_backward, 4, 3)
