"""Tensor operations that seem to run. Importing this imports sympy.

Each result has the metadata that the operation gives on fake tensors, and meaningless contents. It
is otherwise a plain tensor, so that views, autograd and the recorder treat it like any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import _C
from torch._higher_order_ops.cond import _merge_output
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_map_only

from magneto._torch.dispatch import ITEM, is_composite, written_by
from magneto._torch.patching import quiet_fakes
from magneto._torch.tensors import storage_id

_FILLED_ELEMENTS = 1024  # Python reads no values from a larger tensor
_SIZE_BY_VALUES = 2  # stands for a size that depends on values
_LIFT = torch.ops.aten.lift_fresh.default


class OutsideWrite(Exception):
    """An operation was about to change a tensor that is not its to change."""


class StandIns(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        self._env = ShapeEnv()
        self._fakes = FakeTensorMode(shape_env=self._env)
        self._own: dict[int, StorageWeakRef] = {}  # a reference keeps the address from reuse
        self._filler = 1
        self._is_active = self._may_write_anywhere = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def running(self, filler: int, may_write_anywhere: bool = False) -> Iterator[None]:
        """Only what is made in this block may be written in it. `filler` is what values read as."""
        outer = self._own, self._filler, self._is_active, self._may_write_anywhere
        self._own, self._filler, self._is_active = {}, filler, True
        self._may_write_anywhere = may_write_anywhere
        if not outer[2]:
            _C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            if not outer[2]:
                _C._pop_torch_dispatch_stack(None)
            self._own, self._filler, self._is_active, self._may_write_anywhere = outer
            torch.clear_autocast_cache()  # it may have stand-ins for the casts of weights

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        before, self._is_active = self._is_active, False
        try:
            yield
        finally:
            self._is_active = before

    def owns(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) in self._own

    def can_merge(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Whether `cond` takes these as the results of its two arms."""
        try:
            with self._on_fakes():
                _merge_output(_fake_like(first), _fake_like(second), self._fakes)
        except Exception:
            return False
        return True

    def results_of(self, operator: Any, args: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        """For an operator that takes graphs. Its results need gradients if any operand does."""
        with self.suspended():
            results = self._imitate(operator, args, {})
        is_tracked = tree_any_only(torch.Tensor, lambda each: each.requires_grad, args)
        return tuple(map(_with_history, results) if is_tracked else results)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_active or _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs)
        if not isinstance(op, torch._ops.OpOverload):
            raise NotImplementedError(f"{op} has no stand-in")
        if is_composite(op):  # it comes whole in inference mode
            _C._push_on_torch_dispatch_stack(self)
            try:
                return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            finally:
                _C._pop_torch_dispatch_stack(None)
        if not self._may_write_anywhere and not all(map(self.owns, written_by(op, args, kwargs))):
            raise OutsideWrite
        if op is _LIFT:  # just made from Python's data
            self._adopt(args[0])
        if op.is_view or torch.Tag.inplace_view in op.tags or op in ITEM:
            return op(*args, **kwargs)
        return self._imitate(op, args, kwargs)

    def _imitate(self, op: Any, args: Any, kwargs: Any) -> Any:
        given: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def to_fake(real: torch.Tensor) -> torch.Tensor:
            fake = _fake_like(real)
            given[id(fake)] = fake, real
            return fake

        def to_stand_in(fake: torch.Tensor) -> torch.Tensor:
            shape = list(map(_sample, fake.shape))
            if id(fake) in given:
                real = given[id(fake)][1]
                return real if list(real.shape) == shape else real.resize_(shape)
            strides = list(map(_sample, fake.stride()))
            made = torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
            self._adopt(made)
            return made.fill_(self._filler) if made.numel() <= _FILLED_ELEMENTS else made

        with self._on_fakes():
            fake_args, fake_kwargs = tree_map_only(torch.Tensor, to_fake, (args, kwargs))
            result = op(*fake_args, **fake_kwargs)
        return tree_map_only(torch.Tensor, to_stand_in, result)

    def _adopt(self, tensor: torch.Tensor) -> None:
        self._own[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage())

    @contextlib.contextmanager
    def _on_fakes(self) -> Iterator[None]:
        with quiet_fakes(), self._fakes, self._env.ignore_fresh_unbacked_symbols():
            yield


def _fake_like(real: torch.Tensor) -> torch.Tensor:
    fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)
    if not (offset := real.storage_offset()) or not real.numel():
        return fake
    span = offset + fake.untyped_storage().nbytes() // real.itemsize
    return fake.new_empty(span).as_strided(real.shape, real.stride(), offset)


def _sample(size: Any) -> int:
    if type(size) is int:
        return size
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _SIZE_BY_VALUES)))


def like(model: torch.Tensor) -> torch.Tensor:
    """A stand-in that shares nothing with the model."""
    made = torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device=model.device)
    if made.numel() <= _FILLED_ELEMENTS:
        made.fill_(1)
    return _with_history(made) if model.requires_grad else made


def _with_history(made: torch.Tensor) -> torch.Tensor:
    """A leaf would refuse to be written."""
    can_have_it = torch.is_grad_enabled() and (made.is_floating_point() or made.is_complex())
    return made.add_(made.new_zeros(()).requires_grad_()) if can_have_it else made
