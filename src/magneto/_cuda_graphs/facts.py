"""Reads from a recorded graph whether a CUDA graph could stand for it."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from magneto._cuda_graphs.constants import MAKERS, Constant
from magneto._torch import ambient, backward, cuda
from magneto._torch.ambient import Ambient
from magneto._trace.graph import BY_VALUES, INPUT, METHOD, Graph, Node, map_nodes
from magneto._trace.segment import GraphTraits


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MODE_SWITCHES = (
    ambient.set_grad_enabled,
    ambient.enter_autocast,
    ambient.exit_autocast,
    ambient.enter_inference_mode,
    ambient.exit_inference_mode,
)
_PLAIN_ARGUMENTS = (int, float, complex, str, type(None), type(...))
_PLAIN_ARGUMENTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
# Capturing these may succeed, and replay something else than they do.
_UNREPEATABLE = _names(
    """backward grad register_hook retain_grad record_stream pin_memory as_strided as_strided_copy
    as_strided_scatter set resize resize_as stft istft cholesky cholesky_solve cholesky_inverse
    inverse pinverse det logdet slogdet svd qr geqrf orgqr ormqr lu lu_solve triangular_solve
    matrix_exp matrix_power"""
)
# Libraries that work on the host, on streams of their own, or with plans that they may free.
_UNREPEATABLE_FAMILIES = ("fft_", "linalg_")
_PLAIN_LINALG = _names("linalg_norm linalg_vector_norm linalg_cross linalg_vecdot linalg_matmul")
_RECURRENT = _names("lstm gru rnn_tanh rnn_relu")  # cuDNN seeds their dropout on the host
_LAUNCHING_NOTHING = _names(
    """view view_as reshape transpose permute t unsqueeze squeeze expand expand_as flatten unflatten
    split chunk unbind narrow select getitem getattr detach size"""
)


class GraphFacts(NamedTuple):
    device: int = 0  # the index of the GPU
    operations: int = 0  # about how many kernels eager launches
    is_random: bool = False
    attends: bool = False  # the choice of attention kernels matters
    has_own_kernels: bool = False  # which may read memory beyond a view that they are given
    constants: tuple[Constant, ...] = ()  # the tensors that it makes on the GPU from Python data
    trains: bool = False  # it is a whole step, so the program may well need no other kernels
    may_time: bool = False  # measured times may decide whether a capture is kept
    obstacle: str | None = None  # why it must never be captured


def graph_facts(graph: Graph, traits: GraphTraits, modes: Ambient, *, may_time: bool) -> GraphFacts:
    """From a segment's `graph`, `traits` and `ambient`. It needs each node's recorded `result`."""
    devices = {device for node in graph.inputs + graph.nodes for device, _ in _tensors(node.result)}
    gpus = [device for device in devices if device.type == cuda.DEVICE_TYPE]
    if len(gpus) != 1 or any(device.type != "cpu" for device in devices - set(gpus)):
        return GraphFacts(obstacle="it does not run on exactly one GPU")
    if modes.saved_tensor_hooks or modes.forward_ad_level >= 0 or modes.intercepted:
        return GraphFacts(obstacle="hooks or transforms watch its operations")
    if traits.keeps_history:
        return GraphFacts(obstacle="it records autograd history")
    if traits.guesses:
        return GraphFacts(obstacle="it asserts on values")
    if obstacle := next(_obstacles(graph, traits, gpus[0]), None):
        return GraphFacts(obstacle=obstacle)
    names = [_name(node) for node in graph.nodes if _may_launch(node)]
    return GraphFacts(
        device=gpus[0].index or 0,
        operations=sum(name not in _LAUNCHING_NOTHING for name in names),
        is_random=traits.is_random,
        attends=any("attention" in name or "transformer" in name for name in names),
        has_own_kernels=any(cuda.is_triton_launch(node.target) for node in graph.nodes),
        constants=tuple(_constants(graph, gpus[0])),
        trains=any(node.target is backward.leaf_gradients for node in graph.nodes),
        may_time=may_time and not modes.deterministic,
    )


def _obstacles(graph: Graph, traits: GraphTraits, gpu: torch.device) -> Iterator[str]:
    """Work on the CPU is fine while it follows from scalars: a capture is for one value of each."""
    on_host: set[Node] = set()
    for node in graph.inputs + graph.nodes:
        for device, shape in _tensors(node.result):
            if device != gpu:
                on_host.add(node)
                if traits.is_random or (len(shape) and node.kind == INPUT):
                    yield "it computes on the CPU"
    if on_host.intersection([*graph.outputs, *(graph.inputs[index] for index in traits.written)]):
        yield "it has results on the CPU"
    for node in graph.nodes:
        if any(node.target is switch for switch in _MODE_SWITCHES):
            continue
        name, operands = _name(node), _operands(node)
        given = [each for each in operands if each not in on_host and _has_tensors(each)]
        if node.variance == BY_VALUES or (node in on_host and given):
            yield f"{name} reads values from the GPU, or is a custom operator"
        if not _is_repeatable(node, name) or (traits.is_random and name in _RECURRENT):
            yield f"{name} cannot be replayed"
        if not operands and not _has_tensors(node):
            yield f"{name} acts on the host"
        if name in ("to", "cuda", "copy") and on_host.intersection(operands):
            if any(value is True for value in (*node.args, *node.kwargs.values())):
                yield f"{name} may copy from pinned memory"


def _constants(graph: Graph, gpu: torch.device) -> Iterator[Constant]:
    for node in graph.nodes:
        if node.target in MAKERS and not _operands(node):
            if any(device == gpu and all(shape) for device, shape in _tensors(node.result)):
                yield Constant(node.target, node.args, node.kwargs)


def _is_repeatable(node: Node, name: str) -> bool:
    if node.kind != METHOD and not cuda.is_torch_operator(node.target):
        return False
    if name.startswith(_UNREPEATABLE_FAMILIES) and name not in _PLAIN_LINALG:
        return False
    if name in _UNREPEATABLE or node.kwargs.get("pin_memory"):
        return False
    return _is_plain((node.args, node.kwargs))


def _is_plain(argument: Any) -> bool:
    if isinstance(argument, tuple | list):
        return all(map(_is_plain, argument))
    if isinstance(argument, dict):
        return all(map(_is_plain, argument.values()))
    return isinstance(argument, (Node, slice, *_PLAIN_ARGUMENTS))


def _name(node: Node) -> str:
    if node.target is ambient.attend:
        return str(node.args[1])
    name = node.target if node.kind == METHOD else getattr(node.target, "__name__", "an operation")
    return str(name).partition(".")[0].strip("_")


def _operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_nodes((node.args, node.kwargs), found.append)
    return found


def _may_launch(node: Node) -> bool:
    return (
        _has_tensors(node) or node.target is operator.setitem or cuda.is_triton_launch(node.target)
    )


def _has_tensors(node: Node) -> bool:
    return isinstance(node.result, tuple | list)


def _tensors(result: Any) -> Iterator[tuple[torch.device, Any]]:
    if isinstance(result, list):
        for part in result:
            yield from _tensors(part)
    elif isinstance(result, tuple):
        yield result[2], result[0]
