"""Fake tensors, symbols and the tracing context that PyTorch's compilers expect of a front end."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo.source import LocalSource
from torch._functorch import config as functorch_config
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

from magneto._torch.storages import with_signs_of

GUARD_GLOBALS: Mapping[str, Any] = SYMPY_INTERP


class _Entries(list[Any]):
    """Notices a mode being entered. A subclass of the mode would lose its higher-order rules."""

    grew = False

    def append(self, entry: Any) -> None:
        self.grew = True
        super().append(entry)


class FakeScope:
    """One compile's fake mode and shape environment."""

    def __init__(self, context: TracingContext | None = None) -> None:
        if context is None:
            shape_env = ShapeEnv(duck_shape=False)
            with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
                context = TracingContext(FakeTensorMode(shape_env=shape_env))
        self._context = context
        self._mode: Any = context.fake_mode
        self._guards_before = 0

    @classmethod
    def existing(cls, examples: Sequence[Any]) -> FakeScope | None:
        """The scope that a front end has already set up for these inputs, if there is one."""
        mode = detect_fake_mode(examples)
        return None if mode is None else cls(TracingContext.try_get() or TracingContext(mode))

    def activate(self) -> AbstractContextManager[Any]:
        return tracing(self._context)

    def symbol(self, name: str, value: int, *, is_size: bool) -> Any:
        """A size is taken to be at least 2: the sizes 0 and 1 come back as plain ints."""
        shape_env, source = self._mode.shape_env, LocalSource(name)
        create = shape_env.create_symbol if is_size else shape_env.create_unspecified_symbol
        symbol = create(value, source, dynamic_dim=DimDynamic.DYNAMIC)
        return shape_env.create_symintnode(symbol, hint=value, source=source)

    def fake(self, example: Any) -> Any:
        """The fake that stands for `example`: a static one, unless `stand_in` gave another."""
        if isinstance(example, FakeTensor) or not isinstance(example, torch.Tensor):
            return example
        return self._mode.from_tensor(example, static_shapes=True)

    def stand_in(
        self, example: torch.Tensor, sizes: Sequence[Any], strides: Sequence[Any]
    ) -> torch.Tensor:
        """Makes a symbolic fake for `example`. It stays in force while the caller holds it."""
        with self._mode, torch.inference_mode(False):
            fake = torch.empty_strided(sizes, strides, dtype=example.dtype, device=example.device)
        self._mode.fake_tensor_converter.set_tensor_memo(example, with_signs_of(example, fake))
        return fake

    def annotate(self, gm: torch.fx.GraphModule, fakes: Sequence[Any]) -> None:
        """Gives every node an `example_value`, by running the graph on fakes."""
        runner = torch.fx.Interpreter(gm, garbage_collect_values=False)
        with self._mode, self._mode.shape_env.ignore_fresh_unbacked_symbols():
            runner.run(*fakes)
        for node, value in runner.env.items():
            node.meta["example_value"] = value

    def start_watching(self) -> None:
        self._mode.enter_stack = _Entries(self._mode.enter_stack)
        self._guards_before = len(self._mode.shape_env.guards)

    @property
    def was_traced(self) -> bool:
        return bool(self._mode.enter_stack.grew)

    @property
    def gained_guards(self) -> bool:
        return len(self._mode.shape_env.guards) > self._guards_before

    def guard_source(self, symbols: Mapping[str, torch.SymInt]) -> str | None:
        """What was assumed of the symbols, as Python over their keys and `GUARD_GLOBALS`."""
        names = list(symbols)
        source = self._mode.shape_env.produce_guards_expression(
            list(symbols.values()), ignore_static=False
        )
        return source and re.sub(r"L\['t(\d+)'\]", lambda found: names[int(found[1])], source)


def example_value_of(value: Any) -> Any:
    """The number that a symbol was made from, read without adding a guard."""
    return value.node.hint if isinstance(value, torch.SymInt) else value


def is_being_traced(arguments: Sequence[Any]) -> bool:
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or any(isinstance(value, FakeTensor) for value in arguments)
