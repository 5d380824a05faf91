"""`torch.utils.checkpoint`: a subgraph, or a plain call where no backward can follow."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from magneto._bytecode import instructions as ops
from magneto._bytecode.decode import decode
from magneto._record import fields, holdings, pure, sequences, spans, stops, tables
from magneto._record.handlers.deferred import defer
from magneto._record.polyfills import checkpoints as polyfills
from magneto._record.polyfills import history
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, kinds
from magneto._record.tensors.checkpointed import Checkpointed
from magneto._record.values import FALSE, NONE, TRUE, Constant, Made, Result, Value, boolean, reals
from magneto._torch import checkpoints

_NO_CONTEXTS, _USUAL_CHECK = Constant(torch_checkpoint.noop_context_fn), Constant("default")


@handles(torch_checkpoint.checkpoint)
def _checkpoint(
    r: Recorder,
    function: Value,
    /,
    *args: Value,
    use_reentrant: Value = NONE,
    preserve_rng_state: Value = TRUE,
    context_fn: Value = _NO_CONTEXTS,
    determinism_check: Value = _USUAL_CHECK,
    debug: Value = FALSE,
    early_stop: Value = TRUE,
    **kwargs: Value,
) -> Result:
    choice = pure.literal(r, use_reentrant)
    reentrant = choice is None or bool(choice)
    options = [
        pure.literal(r, each) for each in (preserve_rng_state, determinism_check, early_stop)
    ]
    is_selective = not r.is_object(context_fn, torch_checkpoint.noop_context_fn)
    if (
        (reentrant and (kwargs or is_selective))
        or not r.is_object(debug, False)
        or options[1] not in ("default", "none")
        or "respect_saved_tensors_hooks" in kwargs
        or (is_selective and r.is_object(context_fn, None))
    ):
        raise Stop(stops.UNSUPPORTED, "this form of checkpoint")
    given = [inputs.inspect(r, arg) for arg in args if issubclass(r.type_of(arg), torch.Tensor)]
    wanted = any(tensor.real.requires_grad for tensor in given)
    makes_history = torch.is_grad_enabled() and (wanted or not reentrant)
    if r.modes.entry.forward_ad_level >= 0 or (makes_history and torch.is_inference_mode_enabled()):
        raise Stop(stops.AUTOGRAD, "checkpoint")
    if makes_history and (r.graph.is_closed or r.transaction):
        raise Stop(stops.AUTOGRAD, "checkpoint")
    if choice is None or (reentrant and not wanted):
        # A checkpoint of nothing gives the warnings that this one would.
        idle: list[Value] = [Constant(choice), boolean(wanted)]
        defer(r, history.idle_checkpoint, idle, idle, {}, 1)
    positional, chosen = sequences.new_tuple(args), Constant((reentrant, *options))
    if makes_history and reentrant:
        return r.run(polyfills.call_reentrant, function, positional, chosen)
    if makes_history:
        named, contexts = tables.new_namespace(kwargs), context_fn if is_selective else NONE
        return r.run(polyfills.call, function, positional, named, chosen, contexts)
    if reentrant:
        return r.run(history.call_without_history, function, positional)
    return r.call(function, list(args), kwargs)


@handles(torch_checkpoint.checkpoint_sequential)
def _checkpoint_sequential(
    r: Recorder,
    /,
    functions: Value,
    segments: Value,
    input: Value,
    use_reentrant: Value = NONE,
    *,
    preserve_rng_state: Value = TRUE,
) -> Result:
    layers = functions.real
    is_listed = r.type_of(functions) in (list, tuple, torch.nn.Sequential, torch.nn.ModuleList)
    count = pure.literal(r, segments)
    if not is_listed or type(count) is not int or type(pure.literal(r, use_reentrant)) is not bool:
        raise Stop(stops.UNSUPPORTED, "this form of checkpoint_sequential")
    if (
        not 0
        < count
        <= len(list(layers.children() if type(layers) is torch.nn.Sequential else layers))
    ):
        raise Stop(stops.RAISES, "checkpoint_sequential")
    options = {"use_reentrant": use_reentrant, "preserve_rng_state": preserve_rng_state}
    arguments = functions, segments, input, tables.new_namespace(options)
    return r.run(polyfills.call_in_segments, *arguments)


@handles(torch_checkpoint.create_selective_checkpoint_contexts)
def _select(r: Recorder, policy: Value, /, allow_cache_entry_mutation: Value = FALSE) -> Value:
    """What the policy reads decides only what is saved, and so needs no guard."""
    if not any(spans.kind_of(frame) is spans.CHECKPOINT for frame in r.frames):
        raise Stop(stops.UNKNOWN_CALL, "create_selective_checkpoint_contexts")
    if r.type_of(policy) is list:
        if not all(checkpoints.is_overload(r.pin(each)) for each in sequences.values(r, policy)):
            raise Stop(stops.UNSUPPORTED, "this list of operators")
    elif r.type_of(policy) is not types.FunctionType or _may_have_effects(r, policy):
        raise Stop(stops.UNSUPPORTED, "a policy that makes calls or changes objects")
    real = checkpoints.Selection(policy.real, pure.literal(r, allow_cache_entry_mutation))
    return Made(real, checkpoints.Selection, policy, allow_cache_entry_mutation)


def _may_have_effects(r: Recorder, function: Value) -> bool:
    code = r.pin(fields.of_function(r, function, "__code__"))
    return any(
        each.op in (ops.CALL, ops.CALL_EX) or (each.op == ops.APPLY and _is_writing(each.arg[0]))
        for each in decode(code).instructions
    )


def _is_writing(operation: Any) -> bool:
    return operation in kinds.UPDATING or operation.__name__.startswith(("set", "del", "store"))


@handles(polyfills.begin)
def _begin(r: Recorder, /, *given: Value) -> Value:
    function, args, kwargs, options, contexts = given
    if not r.is_object(contexts, None) and r.type_of(contexts) is not checkpoints.Selection:
        raise Stop(stops.UNSUPPORTED, "a context_fn that gives contexts of its own")
    checkpointed = Checkpointed(r, [function, args, kwargs], sequences.values(r, args))
    checkpointed.real = polyfills.begin(*reals(given))
    checkpointed.preserves_draws = options.real[1]
    checkpointed.selection = contexts.real
    r.modes.switched = True
    r.modes.first_passes += options.real[0]
    return checkpointed


@handles(polyfills.abort)
def _abort(r: Recorder, block: Value, /) -> Value:
    raise Stop(stops.RAISES, "the function")


@handles(polyfills.end)
def _end(r: Recorder, block: Checkpointed, returned: Value, /) -> Value:
    block.real.close()
    block.finish(r, returned)
    return returned


@handles(polyfills.start_again)
def _start_again(r: Recorder, block: Checkpointed, /) -> Value:
    block.real.close()
    r.modes.switched = True
    r.modes.first_passes -= 1
    block.start_again(r)
    return TRUE


@handles(polyfills.end_reentrant)
def _end_reentrant(r: Recorder, block: Checkpointed, first: Value, returned: Value, /) -> Value:
    """Eager gives history to each float tensor in a tuple, and to nothing that lies deeper."""
    for item in sequences.values(r, returned) if r.type_of(returned) is tuple else [returned]:
        if issubclass(r.type_of(item), torch.Tensor):
            real = inputs.inspect(r, item).real
            if not real.requires_grad and (real.is_floating_point() or real.is_complex()):
                raise Stop(stops.UNSUPPORTED, "a reentrant function's result with no gradient")
        elif any(isinstance(each.real, torch.Tensor) for each in holdings.reachable([item])):
            raise Stop(stops.UNSUPPORTED, "a reentrant function's result in a container")
    block.finish(r, returned)
    return returned
