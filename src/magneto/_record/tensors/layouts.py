"""The strides of an intermediate whose sizes vary, where they follow from those of the inputs.

A tensor is plain if each stride is the product of the sizes after it, also for a size of 1, where
another stride can make a kernel choose channels-last. Fake tensors are not asked, since their
strides can differ from the kernels'.
"""

from __future__ import annotations

import operator
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

import torch

from magneto._record.tensors import inputs, kinds
from magneto._record.tensors.arithmetic import Arithmetic, Size, as_value, plain, sample
from magneto._record.values import Value
from magneto._torch import tensors
from magneto._trace import steps
from magneto._trace.graph import BY_VALUES, FIXED, METHOD, Node, map_nodes

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

Order = tuple[int, ...]  # the dimensions of a permuted plain tensor, outermost first

_KEEPING_PLAIN = """abs neg invert exp log log1p sqrt rsqrt square reciprocal sin cos tanh sigmoid
    erf floor ceil round sign maximum minimum gelu silu relu relu6 leaky_relu elu mish softplus
    hardswish softmax log_softmax dropout layer_norm rms_norm group_norm batch_norm clone detach to
    float half double bfloat16 long int bool type_as view reshape view_as reshape_as flatten
    unflatten squeeze unsqueeze cat stack sum mean amax amin cumsum linear embedding mm bmm addmm
    matmul conv1d conv2d conv_transpose2d max_pool2d avg_pool2d adaptive_avg_pool2d interpolate
    zeros ones empty full rand randn arange zeros_like ones_like empty_like rand_like randn_like
    new_zeros new_ones new_empty new_full"""
_PLAIN_FROM_PLAIN = frozenset(_KEEPING_PLAIN.split())
_DEFAULT_FORMATS = (torch.contiguous_format, torch.preserve_format)
_ORDERS, _FORMULAS = object(), object()  # keys in the memo


def strides(r: Recorder, tensor: Value) -> list[Value] | None:
    """None if they cannot be proved."""
    assert tensor.node is not None
    if tensor.node.variance == BY_VALUES:
        return None
    layouts = _Layouts(r)
    order = layouts.order(tensor.node)
    if order is None:
        return None
    sizes = layouts.sizes(tensor.node)
    found = [
        layouts.arithmetic.product(sizes[inner] for inner in order[order.index(dim) + 1 :])
        for dim in range(len(order))
    ]
    agrees = tuple(map(sample, found)) == tensor.real.stride()
    return list(map(as_value, found)) if agrees else None


def settle_contiguity(r: Recorder, tensor: Value, in_any_format: bool) -> bool:
    """Whether the guards could be made to imply what `is_contiguous` gives."""
    node = tensor.node
    assert node is not None
    if not in_any_format and _name(node) == "contiguous" and _has_default_format(node):
        return True
    if strides(r, tensor) is None:
        return False
    layouts = _Layouts(r)
    if in_any_format or not _is_ascending(layouts.order(node) or ()):
        layouts.wide_dims(node)
    return True


class _Layouts:
    def __init__(self, r: Recorder) -> None:
        self._r = r
        self._orders: dict[Node, Order | None] = r.memo.setdefault(_ORDERS, {})
        self.arithmetic = Arithmetic(r, r.memo.setdefault(_FORMULAS, {}))

    def sizes(self, node: Node) -> list[Size]:
        return [size and plain(size) for size in self._r.graph.infer_sizes(self._r, node)]

    def wide_dims(self, node: Node) -> set[int]:
        """Those whose size is not 1, which is guarded."""
        sizes = enumerate(self.sizes(node))
        return {dim for dim, size in sizes if self.arithmetic.holds(operator.ne, size, 1)}

    def order(self, last: Node) -> Order | None:
        pending = [last]
        while pending:
            missing = [each for each in _operands(pending[-1]) if each not in self._orders]
            if missing:
                pending += missing
            elif (node := pending.pop()) not in self._orders:
                found = self._infer(node)
                self._orders[node] = found if found is None or self._has_elements(node) else None
        return self._orders[last]

    def _has_elements(self, node: Node) -> bool:
        return all(self.arithmetic.holds(operator.gt, size, 0) for size in self.sizes(node))

    def _infer(self, node: Node) -> Order | None:
        if type(node.result) is not tuple or node.result[2].type not in ("cpu", "cuda"):
            return None
        ascending, name = tuple(range(len(node.result[0]))), _name(node)
        if isinstance(source := self._r.graph.sources.get(node), inputs.TensorInput):
            if not tensors.has_plain_strides(source.example):
                return None
            if node.variance != FIXED:
                self._r.guard(steps.CALL, tensors.has_plain_strides, source.step)
            return ascending
        if not name or node.variance == BY_VALUES or not _has_default_format(node):
            return None
        operands = _operands(node)
        orders = [self._orders[operand] for operand in operands]
        if name == "contiguous" and len(operands) == 1:
            return ascending if self._becomes_plain(operands[0]) else None
        if name in ("transpose", "permute", "t") and len(orders) == 1 and orders[0]:
            dims = _permutation(name, node, len(ascending))
            return tuple(map(dims.index, orders[0])) if dims else None
        if name == "matmul" and len(operands) == 2:
            if len(operands[0].result[0]) < len(operands[1].result[0]) or node.kwargs:
                return None  # it may be computed transposed
        keeps_plain = name in _PLAIN_FROM_PLAIN or kinds.is_elementwise(name)
        are_plain = all(order is not None and _is_ascending(order) for order in orders)
        return ascending if keeps_plain and are_plain and "out" not in node.kwargs else None

    def _becomes_plain(self, operand: Node) -> bool:
        """`contiguous` gives back an operand that is only off in the stride of a size of 1."""
        order = self._orders[operand]
        if order is not None and _is_ascending(order):
            return True
        wide = self.wide_dims(operand)
        is_copied = order is not None and not _is_ascending([d for d in order if d in wide])
        return is_copied or len(wide) == len(operand.result[0])


def _name(node: Node) -> str:
    if node.kind == METHOD:
        return str(node.target)
    is_function = isinstance(node.target, (BuiltinFunctionType, FunctionType))
    return node.target.__name__ if is_function else ""


def _operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_nodes((node.args, node.kwargs), found.append)
    return [each for each in found if type(each.result) in (tuple, list)]


def _has_default_format(node: Node) -> bool:
    given = (*node.args, *node.kwargs.values())
    return all(each in _DEFAULT_FORMATS for each in given if type(each) is torch.memory_format)


def _is_ascending(dims: Any) -> bool:
    return list(dims) == sorted(dims)


def _permutation(name: str, node: Node, rank: int) -> list[int] | None:
    """For each dimension of the result, the operand's."""
    given = (0, -1) if name == "t" else node.args[1:]
    if len(given) == 1 and type(given[0]) in (tuple, list):
        given = given[0]
    if node.kwargs or not all(type(dim) is int for dim in given):
        return None
    dims = [dim % rank for dim in given]
    if name == "permute":
        return dims
    swapped = dict(zip(dims, reversed(dims), strict=True))
    return [swapped.get(dim, dim) for dim in range(rank)]
