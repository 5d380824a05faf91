"""Joins the results of a custom function's `forward`, traced without history, to its `backward`.

The `backward` is never traced: it runs as Python when autograd reaches it, so nothing that it
reads needs a guard. Each call's `ctx` rides on the storage of a token, which is a graph input.
A compiler sees one opaque operator, which takes the token.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import _C
from torch.fx.experimental.proxy_tensor import get_proxy_mode

Tensors = Sequence[torch.Tensor | None]


class _Call(NamedTuple):
    function: Any
    context: Any
    held_names: tuple[str, ...]  # attributes of `context` whose tensors go through the graph
    parameters: Tensors  # of the saved tensors, those whose identity `backward` may rely on


def new_token() -> torch.Tensor:
    with _C.DisableTorchFunction():
        return torch.empty(1, dtype=torch.uint8, device="cpu")


def entrust(token: torch.Tensor, *call: Any) -> None:
    with _C.DisableTorchFunction():
        token.untyped_storage().magneto_call = _Call(*call)  # type: ignore[attr-defined]


def _call_of(token: torch.Tensor) -> _Call:
    with _C.DisableTorchFunction():
        call: _Call | None = getattr(token.untyped_storage(), "magneto_call", None)
    if call is None:
        raise RuntimeError(
            "The backward of a custom autograd.Function needs the graph's own inputs, and the "
            "backend ran it on copies. Pass the inputs on as they are, or use another backend."
        )
    return call


def attach_backward(
    token: torch.Tensor,
    inputs: Tensors,
    outputs: Tensors,
    saved: Tensors,
    held: Tensors,
    dirty: Tensors,
    constant: Tensors,
    materialise: bool,
    reached: int | None,
) -> Any:
    """Gives `outputs` their history. None stands for anything that is no tensor.

    Only the first `reached` inputs can get a gradient. A compiled backward gives each of those one,
    with zeros in place of None.
    """
    details = token, outputs, saved, held, dirty, constant, materialise, reached
    return CustomFunction.apply(details, *inputs)  # type: ignore[no-untyped-call]


class CustomFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, details: Any, *inputs: Any) -> Any:
        ctx.token, outputs, saved, ctx.held, dirty, constant, materialise, ctx.reached = details
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(*dirty)
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(materialise)
        ctx.saves = bool(saved)
        ctx.layouts = [x if x is None else (x.shape, x.dtype, x.device) for x in inputs]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved = ctx.saved_tensors if ctx.saves else ()
        if type(ctx.token) is torch.Tensor and get_proxy_mode() is None:
            return None, *_run_backward(_call_of(ctx.token), grads, saved, ctx.held)
        needs = ctx.needs_input_grad[1:][: ctx.reached]
        wanted = [index for index, needed in enumerate(needs) if needed]
        templates = [
            torch.empty((), dtype=dtype, device=device).expand(shape)
            for shape, dtype, device in (ctx.layouts[index] for index in wanted)
        ]
        kept = [*saved, *ctx.held]
        flags = [each is not None and each.requires_grad for each in kept]
        found = torch.ops.magneto.custom_backward(ctx.token, grads, kept, flags, wanted, templates)
        by_index = dict(zip(wanted, found, strict=True))
        return None, *map(by_index.get, range(len(ctx.layouts)))


def _run_backward(call: _Call, grads: Tensors, saved: Tensors, held: Tensors) -> tuple[Any, ...]:
    function, attributes = call.function, vars(call.context)
    lent = dict(zip(call.held_names, held, strict=True), saved_tensors=tuple(saved))
    has_vjp = function.vjp is not torch.autograd.Function.vjp
    attributes.update(lent)
    try:
        found = (function.vjp if has_vjp else function.backward)(call.context, *grads)
    finally:
        for name in lent:
            attributes.pop(name, None)
    found = found if isinstance(found, tuple) else (found,)
    count = len(call.context.needs_input_grad)
    if len(found) < count or any(extra is not None for extra in found[count:]):
        raise RuntimeError(
            f"function {function.__name__}Backward returned an incorrect number of gradients "
            f"(expected {count}, got {len(found)})"
        )
    return found[:count]


def _opaque_backward(
    token: torch.Tensor,
    grads: Tensors,
    kept: Tensors,
    flags: Sequence[bool],
    wanted: Sequence[int],
    templates: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    call = _call_of(token)
    # An operator runs below autograd, and a `backward` may use autograd itself.
    with (
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False),
        torch.no_grad(),
    ):
        kept = [
            each if each is None else each.detach().requires_grad_(flag)
            for each, flag in zip(kept, flags, strict=True)
        ]
        saved = [b if a is None else a for a, b in zip(call.parameters, kept, strict=False)]
        grads = [each if each is None else each.clone() for each in grads]  # it may write to them
        found = _run_backward(call, grads, saved, kept[len(saved) :])
    results = _fresh_results(templates)
    for result, index in zip(results, wanted, strict=True):
        if found[index] is None:
            result.zero_()
        else:
            result.copy_(found[index].detach().sum_to_size(result.shape))
    return results


def _fresh_results(templates: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [each.new_empty(each.shape) for each in templates]


_library = torch.library.Library("magneto", "FRAGMENT")
_library.define(
    "custom_backward(Tensor token, Tensor?[] grads, Tensor?[] kept, bool[] flags, int[] wanted,"
    " Tensor[] templates) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides),
)
_library.impl("custom_backward", _opaque_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "magneto::custom_backward", lambda *args: _fresh_results(args[-1]), lib=_library
)
