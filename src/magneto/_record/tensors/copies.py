"""`copy.copy` and `copy.deepcopy` of tensors, which work on storages."""

from __future__ import annotations

import copy

import torch

from magneto._record import attributes, limits, pure, sequences, stops, tables
from magneto._record.polyfills import tensors as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs, layouts, metadata, operations, sizes
from magneto._record.values import Constant, Input, Produced, Result, Value
from magneto._torch import tensors
from magneto._trace import steps

_ROOT = object()  # with the memo of a deep copy, the key for what is being copied
_APART = object()  # the same, for whether no two tensors in it share a storage
_NESTING = 8


def _is_bare(r: Recorder, tensor: Value) -> bool:
    """A plain tensor with no attributes."""
    if r.type_of(tensor) is not torch.Tensor:
        return False
    own = attributes.instance_table(r, inputs.inspect(r, tensor), torch.Tensor, create=False)
    return own is None or tables.is_empty(r, own)


def _sources(r: Recorder, storages: set[int]) -> list[inputs.TensorInput]:
    """The inputs that lie on these storages."""
    given = (each for each in r.graph.sources.values() if isinstance(each, inputs.TensorInput))
    return [source for source in given if tensors.storage_id(source.example) in storages]


@handles(torch.Tensor.__reduce_ex__)
def _reduce(r: Recorder, tensor: Value, protocol: Value, /) -> Value:
    """Only `copy.copy` is known to do nothing with the parts but put them together."""
    if r.frames[-1].function.real is not copy.copy or not _is_bare(r, tensor):
        reason = stops.TENSOR_VALUE._replace(inspects_stack=True)
        raise Stop(reason, name_of(torch.Tensor.__reduce_ex__))
    real = tensor.real
    if real.is_inference() or torch.is_inference_mode_enabled() or r.modes.mode_is_active():
        raise Stop(stops.UNSUPPORTED, "a copy of a tensor in this mode")
    for source in _sources(r, {tensors.storage_id(real)}):
        r.guard(steps.FALSE, r.read(None, steps.CALL, torch.is_inference, source.step).step)
    return sequences.new_tuple((Constant(polyfills.shallow_copy), sequences.new_tuple((tensor,))))


@handles(copy.deepcopy)
def _deepcopy(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
    if len(args) == 1 and not kwargs:
        memo = tables.new_dict(r, [])
        r.memo[_ROOT, memo] = args[0]
        args = (args[0], memo)
    return r.enter(Constant(copy.deepcopy), list(args), kwargs)


@handles(torch.Tensor.__deepcopy__)
def _deep_copy(r: Recorder, tensor: Value, memo: Value, /) -> Value:
    """Tensors that share storage, and are copied together, share the copy's storage too."""
    tensor = inputs.inspect(r, tensor)
    is_unshared = type(tensor) is Produced and tensors.is_sole_owner(tensor.real)
    if not _copies_as_clone(r, tensor) or not (is_unshared or _are_apart(r, memo)):
        raise Stop(stops.UNSUPPORTED, "a deep copy of this tensor")
    return operations.apply_method(r, "clone", tensor)


def _copies_as_clone(r: Recorder, tensor: Value) -> bool:
    if not _is_bare(r, tensor):
        return False
    tensor = inputs.inspect(r, tensor)
    if type(tensor) is not Input or layouts.strides(r, tensor) is None:
        sizes.settle_layout(r, tensor)  # which also decides what it is a view of
    return (
        tensor.real.is_contiguous()
        and not tensor.real.requires_grad
        and r.is_object(metadata.autograd_field(r, tensor, "grad"), None)
    )


def _are_apart(r: Recorder, memo: Value) -> bool:
    """Decided for the whole copy at once, since a later break could not undo a clone."""
    if (_APART, memo) not in r.memo:
        root, found = r.memo.get((_ROOT, memo)), dict[int, Value]()
        known = root is not None and _find_tensors(r, root, found, _NESTING)
        storages = {tensors.storage_id(tensor.real) for tensor in found.values()}
        apart = r.memo[_APART, memo] = known and len(storages) == len(found)
        if apart and len(sources := _sources(r, storages)) > 1:
            every = tuple(range(len(sources)))
            pattern = tensors.sharing_pattern(every, *(source.example for source in sources))
            operands = [source.step for source in sources]
            r.guard_answer(pattern, tensors.sharing_pattern, every, *operands)
    return bool(r.memo[_APART, memo])


def _find_tensors(r: Recorder, value: Value, found: dict[int, Value], depth: int) -> bool:
    """False if it holds more than builtin containers, scalars, and tensors that can be cloned."""
    kind = r.type_of(value)
    if kind is torch.Tensor:
        tensor = inputs.inspect(r, value)
        is_same = found.setdefault(id(tensor.real), tensor) is tensor
        return is_same and _copies_as_clone(r, tensor)
    if kind not in (list, tuple, dict):
        return pure.is_scalar(value.real)
    if not depth or len(value.real) > limits.CONTAINER_LENGTH:
        return False
    parts = tables.keys_and_values(r, value) if kind is dict else sequences.values(r, value)
    return all(_find_tensors(r, part, found, depth - 1) for part in parts)
