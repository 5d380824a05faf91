"""Fake tensors with symbolic sizes, and `make_fx` on them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from magneto._torch import export_state

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Layout(NamedTuple):
    """All that a fake has of a tensor, but for its sizes."""

    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    order: tuple[int, ...]  # of the dimensions in memory, outermost first

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        order = list(range(tensor.ndim))
        if tensor.layout is torch.strided and not tensor.is_contiguous():
            order.sort(key=lambda dim: -known(tensor.stride(dim)))
        return Layout(tensor.dtype, tensor.device, tensor.requires_grad, tuple(order))


def known(size: Any) -> Any:
    """The value that a size has in the example, with no guard on it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not _python_dispatch.is_traceable_wrapper_subclass(tensor)


def without_symbols(value: Any) -> Any:
    """For an example that comes from some other tracing."""
    if export_state.is_fake(value) and symbolic_shapes.has_free_symbols(value):
        with Fakes().running() as fakes:
            return fakes.tensor(Layout.of(value), list(map(known, value.shape)))
    return known(value)


class Fakes:
    def __init__(self) -> None:
        self._env = symbolic_shapes.ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[Fakes]:
        others_off = _python_dispatch._disable_current_modes()
        with others_off, export_state.keeping_modes(), enable_python_dispatcher(), self._mode:
            yield self

    def symbol(self, name: str, value: int, is_size: bool) -> Any:
        source, kind = LocalSource(name), symbolic_shapes.DimDynamic.DYNAMIC
        create = self._env.create_symbol if is_size else self._env.create_unspecified_symbol
        return self._env.create_symintnode(create(value, source, kind), hint=value, source=source)

    def tensor(self, layout: Layout, sizes: Sequence[Any]) -> torch.Tensor:
        strides, stride = [1] * len(sizes), 1
        for dim in reversed(layout.order):
            size = sizes[dim]
            strides[dim], stride = stride, stride * (max(size, 1) if type(size) is int else size)
        made = torch.empty_strided(sizes, strides, dtype=layout.dtype, device=layout.device)
        return made.requires_grad_(layout.requires_grad)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_plain(tensor):
            with _python_dispatch._disable_current_modes():
                return self._mode.from_tensor(tensor, static_shapes=True)
        sizes, strides = (list(map(known, each)) for each in (tensor.shape, tensor.stride()))
        made = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)
        return made.requires_grad_(tensor.requires_grad)

    def conditions(self, start: int = 0) -> list[Any]:
        """What tracing has taken for granted of the symbols, in order."""
        return [guard.expr for guard in self._env.guards[start:]]

    def trace(
        self, function: Callable[..., Any], values: Sequence[Any], table: Any, pre_dispatch: bool
    ) -> fx.GraphModule:
        """The values are fake already, so for `make_fx` they are the real ones."""
        traced = proxy_tensor.make_fx(function, table, "real", pre_dispatch=pre_dispatch)(*values)
        if any(self._env.deferred_runtime_asserts.values()):
            insert_deferred_runtime_asserts(traced, self._env, "the captured graph", export=True)
        return traced


def snapshot(value: Any) -> Any:
    """A later `t_()` does not show in it, and tracing does not see it being made."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return proxy_tensor.snapshot_fake(tensor)  # type: ignore[return-value]

    with proxy_tensor.disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        return pytree.tree_map_only(torch.Tensor, copy, value)


def depends_on_values(value: Any) -> bool:
    leaves = pytree.tree_leaves(value)
    symbolic = [each for each in leaves if isinstance(each, (torch.Tensor, *_SYMBOLIC))]
    return bool(symbolic_shapes.free_unbacked_symbols(symbolic))


def formulas_in(value: Any) -> list[Any]:
    """Each number in the value, and each size of a tensor in it."""
    found: list[Any] = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found += [] if leaf.is_nested else leaf.shape
        elif isinstance(leaf, (int, float, *_SYMBOLIC)):
            found.append(leaf)
    return [each.node.expr if isinstance(each, _SYMBOLIC) else each for each in found]


def value_of(formula: Any, values: Mapping[Any, int]) -> Any:
    """A plain value, if every symbol has one."""
    if not isinstance(formula, sympy.Basic):
        return formula
    found = sympy.sympify(formula.xreplace({k: sympy.Integer(v) for k, v in values.items()}))
    if found.free_symbols:
        return found
    return int(found) if found.is_Integer else float(found) if found.is_number else bool(found)


def text_of(formula: Any, names: Mapping[Any, str]) -> str:
    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return names.get(symbol, str(symbol))

    return str(Printer().doprint(formula))


def predicate_of(conditions: Sequence[Any], symbols: Sequence[Any]) -> Callable[..., Any]:
    """It takes a value for each symbol, and is much quicker than sympy."""
    body = " and ".join(f"({text_of(each, {})})" for each in conditions) or "True"
    source = f"lambda {', '.join(map(str, symbols))}: {body}"
    return eval(source, dict(symbolic_shapes.SYMPY_INTERP))  # type: ignore[no-any-return]


def writes_or_reads_memory(module: fx.GraphModule) -> bool:
    """Whether a copy of an input, laid out otherwise, could give another outcome."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    schemas = (getattr(node.target, "_schema", None) for graph in graphs for node in graph.nodes)
    return any(
        schema.is_mutable or "stride" in schema.name or "storage" in schema.name
        for schema in schemas
        if schema
    )
