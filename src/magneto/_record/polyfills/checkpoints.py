"""`torch.utils.checkpoint` where a backward can follow. No segment ends inside these frames.

If the recording is dropped, CPython finishes them, and the hooks below run as they are written.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from magneto._torch.checkpoints import Block


def call(function: Any, args: Any, kwargs: Any, options: Any, context_fn: Any) -> Any:
    block = begin(function, args, kwargs, options, None if context_fn is None else context_fn())
    try:
        returned = function(*args, **kwargs)
    except BaseException:
        abort(block)
        raise
    return end(block, returned)


def call_reentrant(function: Any, args: Any, options: Any) -> Any:
    """Eager runs the function with gradients off, and in the backward with them on."""
    block = begin(function, args, {}, options, None)
    try:
        returned = function(*args)
    except BaseException:
        abort(block)
        raise
    return end_reentrant(block, returned, function(*args) if start_again(block) else None)


def call_in_segments(functions: Any, segments: int, value: Any, options: Any) -> Any:
    """All but the last of the segments are checkpointed, and that one has the remainder too."""
    layers = list(functions.children() if isinstance(functions, torch.nn.Sequential) else functions)
    length = len(layers) // segments
    for index in range(segments - 1):
        segment = layers[index * length : (index + 1) * length]
        value = checkpoint(_in_order, segment, value, **options)
    return _in_order(layers[(segments - 1) * length :], value)


def _in_order(layers: Any, value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def begin(function: Any, args: Any, kwargs: Any, options: Any, contexts: Any) -> Block:
    is_reentrant, preserves_draws, determinism_check, early_stop = options
    block = Block(function, args, kwargs, preserves_draws)
    if is_reentrant:
        block.open_reentrant()
    else:
        block.open(contexts, determinism_check, early_stop)
    return block


def abort(block: Block) -> None:
    block.close()


def end(block: Block, returned: Any) -> Any:
    return block.result(returned)


def start_again(block: Block) -> bool:
    return False


def end_reentrant(block: Block, returned: Any, again: Any) -> Any:
    return block.result(returned)
