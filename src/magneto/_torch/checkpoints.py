"""A checkpoint as one node of a graph, and as a block that is open while its function is traced."""

from __future__ import annotations

import functools
import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import _C, Tensor
from torch.utils import checkpoint as torch_checkpoint
from torch.utils.checkpoint import CheckpointError, CheckpointPolicy

from magneto._torch import ambient, transforms

_SAVING = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_MODES = _C._TorchDispatchModeKey


def checkpoint(
    body: torch.fx.GraphModule,
    arguments: Sequence[Tensor],
    free: Sequence[Any],
    is_random: bool,
    saved_operators: Sequence[Any],
) -> Any:
    """Gives `body(*arguments, *free)`, and saves only the results of `saved_operators`."""
    options: dict[str, Any] = {"use_reentrant": False}
    selective = torch_checkpoint.create_selective_checkpoint_contexts
    contexts = functools.partial(selective, list(saved_operators))
    if _C._get_dispatch_mode(_MODES.FUNCTIONAL) is not None:  # AOTAutograd is tracing
        from torch._higher_order_ops.wrap import tag_activation_checkpoint

        if saved_operators:
            body.meta["_checkpoint_context_fn"] = contexts
        try:
            return tag_activation_checkpoint(body, *arguments, *free, early_stop=False, **options)
        finally:
            body.meta.pop("_checkpoint_context_fn", None)
    if _C._get_dispatch_mode(_MODES.FAKE) is not None:
        return body.forward(*arguments, *free)
    if saved_operators:
        options["context_fn"] = contexts

    def run(free: Sequence[Any], *arguments: Tensor) -> Any:
        # Overrides have been traced, and a backward has them on.
        with _C.DisableTorchFunction(), _closing_blocks():
            return body.forward(*arguments, *free)

    # As in eager, only the arguments are saved. Torch looks into the list for devices that draw.
    return torch_checkpoint.checkpoint(
        run, list(free), *arguments, preserve_rng_state=is_random, **options
    )


@contextmanager
def _closing_blocks() -> Iterator[None]:
    """Torch stops the second run with an exception, and a graph has no `finally`."""
    state, details = ambient.Ambient(*ambient.current()), ambient.autocast_details()
    try:
        with transforms.unwinding():
            yield
    except BaseException:
        ambient.restore(state)
        ambient.set_autocast_details(details)
        raise


class Selection(tuple[Any, Any]):
    """The two contexts of a selective checkpoint, which note the operators that they save for."""

    saved: dict[Any, None]

    def __new__(cls, policy: Any, allows_mutation: bool) -> Selection:
        saved: dict[Any, None] = {}

        def decide(context: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_list = type(policy) is list
            choice = operator in policy if is_list else policy(context, operator, *args, **kwargs)
            if choice is True or choice in _SAVING:
                saved[operator] = None
            return choice

        make: Any = torch_checkpoint.create_selective_checkpoint_contexts
        selection = super().__new__(cls, make(decide, allows_mutation))
        selection.saved = saved
        return selection


def close_those_left_by(error: BaseException) -> None:
    """Torch 2.11 leaves a checkpoint's hooks on while the error lives, and a segment holds it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        if frame.f_globals is vars(torch_checkpoint):
            for value in frame.f_locals.values():
                if inspect.isgenerator(value):
                    value.close()


def is_overload(obj: Any) -> bool:
    return issubclass(type(obj), torch._ops.OpOverload)


class Block:
    """Between `open` and `close`, operations run as if `checkpoint` had called `function`.

    So the call can be finished natively from any point.
    """

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], preserves_draws: bool
    ) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._preserves_draws = preserves_draws
        self._open = ExitStack()
        self._is_reentrant = False
        self.rewind_draws = ambient.save_generators()
        importlib.import_module("torch._dynamo")  # as torch's `checkpoint` does

    def open(self, contexts: Any, determinism_check: str, early_stop: bool) -> None:
        context_fn = torch_checkpoint.noop_context_fn if contexts is None else lambda: contexts
        options = self._preserves_draws, context_fn, determinism_check, False, early_stop
        function = functools.partial(self._function, **self._kwargs)
        steps = torch_checkpoint._checkpoint_without_reentrant_generator  # type: ignore[attr-defined]
        self._open.enter_context(contextmanager(steps)(function, *options, *self._args))
        self._open.enter_context(_surviving_mismatch())

    def open_reentrant(self) -> None:
        self._is_reentrant = True
        self._open.enter_context(torch.no_grad())

    def close(self) -> None:
        self._open.close()

    def result(self, returned: Any) -> Any:
        """What `checkpoint` gives, now that the function has returned this."""
        self.close()
        if not self._is_reentrant:
            return returned
        function, pending = self._function, [(returned, ambient.save_generators())]

        def run(*args: Any) -> Any:
            if not pending:
                return function(*args)
            returned, skip_draws = pending.pop()
            skip_draws()
            return returned

        self.rewind_draws()
        return torch_checkpoint.checkpoint(
            run, *self._args, use_reentrant=True, preserve_rng_state=self._preserves_draws
        )


@contextmanager
def _surviving_mismatch() -> Iterator[None]:
    """Run natively, the function may save other tensors than it did while it was traced."""
    pack: Callable[..., Any]
    pack, unpack = _C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]
    mismatched = False

    def take(packed: tuple[Any, Tensor]) -> Any:
        nonlocal mismatched
        try:
            return packed[1] if mismatched else unpack(packed[0])
        except CheckpointError:
            mismatched = True
            return packed[1]

    @functools.wraps(pack)  # newer releases tell their own hooks from the program's by an attribute
    def keep(tensor: Tensor) -> tuple[Any, Tensor]:
        return pack(tensor), tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, take):
        yield
