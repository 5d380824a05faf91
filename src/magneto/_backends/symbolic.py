"""Calls a backend with symbolic sizes, and finds out what it assumed of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from magneto._backends.inputs import GraphInput, placeholders, require_grad, written_groups
from magneto._backends.layers import add_layer, passing_strides
from magneto._torch.fake_inputs import FakeScope, example_value_of, is_being_traced


class _Term(NamedTuple):
    """A size or a stride, and the source that computes it from a call's `args`."""

    value: Any
    source: str


def compile_symbolic(
    compiler: Callable[..., Any], gm: GraphModule, inputs: Sequence[GraphInput], examples: list[Any]
) -> tuple[Any, list[str]]:
    """Returns the backend's result and its conditions, as source over the tuple `args`."""
    symbolic = _SymbolicInputs(inputs, examples)
    scope, free_strides = symbolic.scope, symbolic.free_strides
    if free_strides:
        _add_stride_placeholders(gm, free_strides)
    for node, fake in zip(placeholders(gm), symbolic.fakes, strict=True):
        node.meta["example_value"] = fake
    examples = [
        fake if isinstance(fake, int | torch.SymInt) else examples[index]
        for index, fake in enumerate(symbolic.fakes)
    ]

    scope.start_watching()
    with scope.activate(), _runnable_on(examples, gm) as forward:
        compiled = compiler(gm, examples)
    if compiled is forward or compiled is gm:
        compiled = gm.forward if compiled is forward else gm
        relies_on_symbols = scope.gained_guards
    else:
        # A trace takes sizes to be at least 2, and strides to be as given, with no guard to say so.
        relies_on_symbols = scope.gained_guards or scope.was_traced

    if free_strides and callable(compiled):
        compiled = add_layer(passing_strides, compiled, free_strides)
    return compiled, symbolic.conditions() if relies_on_symbols else []


class _SymbolicInputs:
    def __init__(self, inputs: Sequence[GraphInput], examples: Sequence[Any]) -> None:
        self.scope = FakeScope()
        self.fakes: list[Any] = list(examples)
        # (input, dimension) of each stride that the sizes do not explain. It becomes an input,
        # because a cache hit restores guards only for symbols that are inputs.
        self.free_strides: list[tuple[int, int]] = []
        self._symbols: dict[str, torch.SymInt] = {}
        self._assumed: list[str] = []

        sizes = {index for described in inputs for index in described.dynamic_dims.values()}
        for index, example in enumerate(examples):
            if type(example) is int:
                self.fakes[index] = self._symbol(f"args[{index}]", example, index in sizes)
        aliased = {index for group in written_groups(inputs) if len(group) > 1 for index in group}
        for index, described in enumerate(inputs):
            if described.dynamic_dims and index not in aliased:
                self.fakes[index] = self._symbolic_tensor(index, described, examples[index])
            elif isinstance(examples[index], torch.Tensor):
                self.fakes[index] = self.scope.fake(examples[index])
                if described.dynamic_dims:
                    self._fix_layout(index, described, examples[index])

    def conditions(self) -> list[str]:
        guards = self.scope.guard_source(self._symbols) if self._symbols else None
        return self._assumed + ([guards] if guards else [])

    def _symbol(self, source: str, value: int, is_size: bool) -> Any:
        symbol = self.scope.symbol(f"number{len(self._symbols)}", value, is_size=is_size)
        if not isinstance(symbol, torch.SymInt):
            self._assumed.append(f"{source} == {value}")
            return value
        self._symbols[source] = symbol
        if is_size:
            self._assumed.append(f"{source} >= 2")
        return symbol

    def _fix_layout(self, index: int, described: GraphInput, example: torch.Tensor) -> None:
        """AOTAutograd works out how written aliases overlap from concrete sizes alone."""
        for holder in described.dynamic_dims.values():
            int(self.fakes[holder])
        self._assumed.append(f"args[{index}].stride() == {example.stride()}")

    def _symbolic_tensor(self, index: int, described: GraphInput, example: torch.Tensor) -> Any:
        sizes = [_Term(size, str(size)) for size in example.shape]
        for dim, holder in described.dynamic_dims.items():
            sizes[dim] = _Term(self.fakes[holder], f"args[{holder}]")
        strides = self._strides(index, example, sizes)
        fake = self.scope.stand_in(example, [size.value for size in sizes], strides)
        if described.requires_grad:
            require_grad(fake, described.is_leaf)
        return fake

    def _strides(self, index: int, example: torch.Tensor, sizes: list[_Term]) -> list[Any]:
        """Explains each stride as the extent of an inner dimension, where it is one."""
        extents = {0: _Term(0, "0"), 1: _Term(1, "1")}
        strides: list[Any] = list(example.stride())
        for dim in sorted(range(example.dim()), key=lambda dim: (example.stride(dim), -dim)):
            stride, size = example.stride(dim), example.size(dim)
            actual = f"args[{index}].stride({dim})"
            term = extents.get(stride)
            if size <= 1:  # Nothing steps along it, so any stride will do.
                strides[dim] = stride if term is None else term.value
                continue
            if term is None:
                term = _Term(self._symbol(actual, stride, is_size=True), actual)
                self.free_strides.append((index, dim))
                self.fakes.append(term.value)
            else:
                self._assumed.append(f"{actual} == {term.source}")
            strides[dim] = term.value
            if stride:
                extent = _Term(term.value * sizes[dim].value, f"{term.source}*{sizes[dim].source}")
                extents[stride * size] = extent
        return strides


def _add_stride_placeholders(gm: GraphModule, free_strides: list[tuple[int, int]]) -> None:
    nodes = placeholders(gm)
    with gm.graph.inserting_before(nodes[-1].next):
        for index, dim in free_strides:
            node = gm.graph.placeholder(f"{nodes[index].name}_stride{dim}")
            node.target = node.name
    gm.recompile()


@contextmanager
def _runnable_on(examples: Sequence[Any], gm: GraphModule) -> Iterator[Callable[..., Any]]:
    forward = gm.__dict__["forward"] = _TolerantForward(gm, examples)
    try:
        yield forward
    finally:
        gm.__dict__.pop("forward", None)


class _TolerantForward:
    """Real kernels refuse symbols, so this `forward` swaps them for their example values."""

    def __init__(self, gm: GraphModule, examples: Sequence[Any]) -> None:
        self._gm = gm
        self._symbols = [i for i, value in enumerate(examples) if isinstance(value, torch.SymInt)]

    def __call__(self, *args: Any) -> Any:
        has_symbols = any(type(args[i]) is torch.SymInt for i in self._symbols if i < len(args))
        if has_symbols and not is_being_traced(args):
            args = tuple(map(example_value_of, args))
        return self.__wrapped__(*args)

    @property
    def __wrapped__(self) -> Any:
        return type(self._gm).forward.__get__(self._gm)

    def __reduce__(self) -> Any:
        # Cache keys and copies of the graph are made from its `__dict__`. This is no part of them.
        return tuple, ()
