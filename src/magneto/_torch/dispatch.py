"""Watches the ATen operators under one torch call, to learn what it reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import _C
from torch._library import custom_ops, simple_registry, utils
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from magneto._torch import distributed, transforms
from magneto._torch.tensors import storage_id

_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
ITEM = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These read values, and no tag says so.
_UNTAGGED_READS = _names(
    """tensor_split _pack_padded_sequence _pad_packed_sequence _to_sparse to_sparse _to_sparse_csr
    _nested_tensor_from_mask _nested_tensor_from_mask_left_aligned nonzero_numpy _ctc_loss _unique
    unique_dim unique_consecutive unique_dim_consecutive linalg_lstsq"""
)
# These update their running statistics, and their schemas do not say so.
_UNDECLARED_WRITES = frozenset({"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"})
# Operators that raise for some values. Any that takes an integer tensor is presumed to as well.
_VALIDATING = _names(
    """linalg cholesky assert multinomial binary_cross_entropy bernoulli normal poisson histc lu_
    inverse quantile"""
)
_DIVIDING = ("div", "remainder", "fmod", "floor_divide", "pow")
_NEVER_FAILING = _names(
    """_to_copy copy_ clone cat stack sum cumsum max min any all fill_ zero_ detach alias where
    _local_scalar_dense lift_fresh sort argmax argmin repeat _unsafe_view"""
)


class _Facts(NamedTuple):
    written: tuple[tuple[int, str], ...]
    reads_values: bool
    random: bool
    reshapes_in_place: bool
    validates: bool
    uses_indices: bool
    composite: bool
    uninitialised: bool


@functools.cache
def _facts(op: Any) -> _Facts:
    name, tags = op._opname, op.tags
    arguments = list(enumerate(op._schema.arguments))
    written = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    pointwise = torch.Tag.pointwise in tags and not name.startswith(_DIVIDING)
    return _Facts(
        written=tuple(written),
        reads_values=torch.Tag.dynamic_output_shape in tags
        or torch.Tag.data_dependent_output in tags
        or name in _UNTAGGED_READS,
        # What other ranks send is no more to be known, or repeated, than a draw.
        random=torch.Tag.nondeterministic_seeded in tags or op.namespace in distributed.NAMESPACES,
        reshapes_in_place=torch.Tag.inplace_view in tags,
        validates=op.namespace != "aten" or any(word in name for word in _VALIDATING),
        uses_indices=not (pointwise or op.is_view or name in _NEVER_FAILING or "_like" in name),
        composite=_C._dispatch_has_kernel(op.name())
        and _C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE),
        uninitialised="empty" in name,
    )


def _tensors(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _tensors(value)
    return found


def _inner_tensors(tensors: list[Any]) -> tuple[torch.Tensor, ...]:
    """What the wrapper subclasses among them keep their elements in, at any depth."""
    wrappers = filter(is_wrapper_subclass, tensors)
    inner = _tensors(getattr(each, n) for each in wrappers for n in each.__tensor_flatten__()[0])
    return (*inner, *_inner_tensors(inner)) if inner else ()


class Probe(TorchDispatchMode):
    """Use each one for a single call."""

    supports_higher_order_operators = True
    ran = False  # some operator did
    reads_values = False  # sizes or Python results may depend on the values in tensors
    random = False
    uninitialised = False
    reshaped: tuple[torch.Tensor, ...] = ()  # their sizes, strides or storage changed
    written: tuple[torch.Tensor, ...] = ()
    may_fail = False  # it raises for some values
    before_writing: Callable[[torch.Tensor], None] | None = None
    numbers: tuple[torch.Tensor, ...] = ()  # operands that stood for Python numbers

    def __init__(self, operands: list[torch.Tensor], indexing: bool) -> None:
        # The base class only sets up `with`, which is too slow to use for every operation.
        self._operands, self._indexing = operands, indexing

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports Dynamo

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        _C._push_on_torch_dispatch_stack(self)
        try:
            return function(*args, **kwargs)
        finally:
            _C._pop_torch_dispatch_stack(None)

    def check(self, result: Any) -> None:
        """A subclass may object to what the call has done."""

    def precedent(self) -> tuple[bool, ...] | None:
        """What it found, unless the call did more than compute a result."""
        if self.reads_values or self.random or self.written or self.numbers:
            return None
        return self.ran, self.may_fail, self.uninitialised

    def follow(self, precedent: tuple[bool, ...]) -> None:
        self.ran, self.may_fail, self.uninitialised = precedent

    def _note_writes(self, targets: list[torch.Tensor]) -> None:
        self.written += tuple(targets)
        for target in targets if self.before_writing else ():
            self.before_writing(target)  # type: ignore[misc]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in ITEM and (self._indexing or not self.ran):
            # Before any other operator, it is the parser of the arguments that asks.
            if any(args[0] is operand for operand in self._operands):
                self.numbers += (args[0],)
                return op(*args)
        self.ran = True
        if not isinstance(op, torch._ops.OpOverload):
            self.reads_values = self.may_fail = self.random = True
            return op(*args, **kwargs)
        facts = _facts(op)
        if facts.composite and not facts.reads_values and op.namespace == "aten":
            # It comes whole only in inference mode, and would hide what it reads.
            return self.run(op._op_dk, (_COMPOSITE, *args), kwargs)
        if facts.reads_values and not _sizes_are_given(op._opname, args, kwargs):
            self.reads_values = self.may_fail = True
        self.random |= facts.random and _dropout_of(op, args, kwargs) != 0
        self.uninitialised |= facts.uninitialised
        if facts.validates:
            self.may_fail = True
        elif facts.uses_indices and not self.may_fail:
            # On a GPU, a bad index is a fatal assertion and no exception.
            self.may_fail = any(
                tensor.is_cpu and not tensor.is_floating_point() and tensor.dtype is not torch.bool
                for tensor in _tensors(args)
            )
        if not facts.written:
            if op._opname in _UNDECLARED_WRITES:
                self._note_writes(written_by(op, args, kwargs))
            return op(*args, **kwargs)
        targets = written_by(op, args, kwargs)
        shapes = [target.shape for target in targets]
        was_dense = op._opname == "resize_" and args[0].is_contiguous() and not kwargs
        self._note_writes([*targets, *_inner_tensors(targets)])
        result = op(*args, **kwargs)
        for target, shape in zip(targets, shapes, strict=True):
            if (facts.reshapes_in_place and not was_dense) or target.shape != shape:
                self.reshaped += (target,)
        return result


class ClosedProbe(Probe):
    """Also notices a tensor that is no operand, and was not made during the call."""

    uses_others = False

    def __init__(self, operands: list[torch.Tensor]) -> None:
        super().__init__([], indexing=False)  # no operand stands for a number
        self._storages = set(map(_storage_of, operands))

    def knows(self, tensor: torch.Tensor) -> bool:
        return _storage_of(tensor) in self._storages

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.lift_fresh.default:  # as `torch.tensor` calls on its result
            given = _tensors((*args, *(kwargs or {}).values()))
            self.uses_others |= not all(map(self.knows, given))
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self._storages.update(map(_storage_of, _tensors([result])))
        return result


def _storage_of(tensor: torch.Tensor) -> int:
    has_storage = transforms.is_wrapped(tensor) or _C._has_storage(tensor)
    return storage_id(tensor) if has_storage else id(tensor)


def is_composite(op: Any) -> bool:
    return op.namespace == "aten" and _facts(op).composite


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    declared = (args[i] if i < len(args) else kwargs.get(n) for i, n in _facts(op).written)
    statistics = args[3:5] if op._opname in _UNDECLARED_WRITES and args[5] else ()
    return _tensors((*declared, *statistics))


def _dropout_of(op: Any, args: Any, kwargs: Any) -> Any:
    """Attention is tagged as random, and draws nothing when this is 0."""
    for index, argument in enumerate(op._schema.arguments):
        if argument.name == "dropout_p":
            return args[index] if index < len(args) else kwargs.get("dropout_p", 0)
    return None


def gives_the_same_again(op: Any, args: Any, kwargs: Any) -> bool:
    facts = _facts(op)
    draws = facts.random and _dropout_of(op, args, kwargs) != 0
    return not (draws or facts.written or facts.reads_values)


def _sizes_are_given(name: str, args: Any, kwargs: Any) -> bool:
    """Sees through tags that are true only of some calls."""
    if name == "index":
        return not any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    if name == "one_hot":
        return len(args) > 1 and args[1] >= 0
    return name == "repeat_interleave" and kwargs.get("output_size") is not None


is_wrapper_subclass = is_traceable_wrapper_subclass


def is_operator(obj: Any) -> bool:
    return issubclass(type(obj), OPERATOR_TYPES)


def is_builtin_operator(op: Any) -> bool:
    namespace, name, *_ = str(op).split(".")
    return namespace in ("aten", "prims") or distributed.is_functional_operator(namespace, name)


def is_compliant(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether the overload that this call picks has the tag."""
    tagged = [torch.Tag.pt2_compliant_tag in each.tags for each in _overloads(op)]
    if len(set(tagged)) < 2:
        return all(tagged)
    try:
        name = _C._jit_resolve_packet(op._qualified_op_name, *args, **kwargs)
    except RuntimeError:
        return False
    return torch.Tag.pt2_compliant_tag in getattr(op, name).tags


def can_be_compiled(op: Any) -> bool:
    """Whether a compiler can work out a custom operator's results without running it."""
    return all(map(_has_fake_kernel, _overloads(op)))


def _has_fake_kernel(op: Any) -> bool:
    name = op.name()
    if op.namespace in distributed.NAMESPACES:  # those that a graph can hold have handlers
        return False
    if (definition := custom_ops.OPDEFS.get(name)) is not None:
        # These all register a fake kernel, which raises if the user gave none.
        return bool(definition._abstract_fn or utils.can_generate_trivial_fake_impl(op))
    return simple_registry.singleton.find(name).fake_impl.kernel is not None or (
        _C._dispatch_has_kernel(name)
        and any(_C._dispatch_has_kernel_for_dispatch_key(name, key) for key in ("Meta", _COMPOSITE))
    )


def _overloads(op: Any) -> list[Any]:
    if isinstance(op, torch._ops.OpOverload):
        return [op]
    return [getattr(op, name) for name in op.overloads()]


OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
OPERATOR_OF_DEFINITION = "_opoverload"
