"""The backward pass that is under way, in autograd's engine or in compiled autograd.

The engine does not say what it was asked for, and compiled autograd does not even say what it will
run. The frames of the calls that started the passes do.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import Variable, graph

from magneto._torch.history import nodes_behind


class _CompiledPass:
    """It lives in the frame of its call, and so ends with it."""

    def __init__(self, call: dict[str, Any]) -> None:
        self.nodes = set(nodes_behind(map(_node_of, call["t_outputs"])))
        self.asked_for = list(map(_node_of, call["args"][3]))
        self.keeps_graph = bool(call["args"][1])


def is_compiled() -> bool:
    return _compiled_pass() is not None


def _compiled_pass() -> _CompiledPass | None:
    """Only the engine says which node is running. None also for a node that is called by hand."""
    if _C._current_autograd_node() is None:
        for call in _calls(sys._getframe(1)):
            if "magneto" not in call["kwargs"]:  # a copy of it has been passed on by now
                call["kwargs"]["magneto"] = _CompiledPass(call)
            return call["kwargs"]["magneto"]  # type: ignore[no-any-return]
    return None


def _calls(frame: FrameType | None) -> Iterator[dict[str, Any]]:
    while frame is not None:
        if frame.f_code is graph._engine_run_backward.__code__:
            yield frame.f_locals
        frame = frame.f_back


def _node_of(operand: Any) -> Any:
    return operand.grad_fn if isinstance(operand, Tensor) else operand.node


def identity() -> int:
    return _C._current_graph_task_id()


def keeps_graph() -> bool:
    if compiled := _compiled_pass():
        return compiled.keeps_graph
    return _C._autograd._get_current_graph_task_keep_graph()


def will_reach(node: Any) -> bool:
    """Whether it runs the node, or hands the node's gradient to the caller."""
    if compiled := _compiled_pass():
        return node in compiled.nodes
    if node is _C._current_autograd_node():  # the engine does not count a single root
        return True
    try:
        return bool(_C._will_engine_execute_node(node))  # type: ignore[attr-defined]
    except RuntimeError:  # for a leaf whose gradient `autograd.grad` asks for
        return True


def at_its_end(callback: Callable[[], None]) -> None:
    if compiled := _compiled_pass():
        weakref.finalize(compiled, callback)
    elif identity() >= 0:
        Variable._execution_engine.queue_callback(callback)


def nodes_asked_for() -> list[Any] | None:
    """Of the `inputs` that it was given, or more. None if they are not known."""
    if compiled := _compiled_pass():
        return compiled.asked_for
    if torch.autograd._is_checkpoint_valid():  # it has no `inputs`
        return []
    frames = sys._current_frames()  # the engine may be running on a thread of its own
    frames[threading.get_ident()] = sys._getframe(1)  # this very frame would be in a cycle
    calls = [call["args"] for frame in frames.values() for call in _calls(frame)]
    if not calls or not all(len(args) > 3 for args in calls):
        return None
    return [_node_of(each) for args in calls for each in args[3]]
