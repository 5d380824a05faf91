"""Where a tensor's metadata lies in memory, found by looking at one."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import _C

from magneto._torch import tensors

_WORD = 8
_OBJECT_WORDS = 22  # a TensorImpl has at least this many
_FIELD_WORDS = 14  # between the number of dimensions and the dispatch keys
_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
_PLAIN_DEVICES = ("cpu", "cuda", "meta", "mps", "xpu")


class Layout(NamedTuple):
    base: type
    object_offset: int  # of the pointer to the C++ object, in the Python one
    fields_offset: int  # of the number of dimensions, in the C++ object
    requires_grad: int  # the address of the C++ method


def find_layout() -> Layout | None:
    """None for a build of torch that differs from those we know."""
    with _plain_modes():
        probe = torch.empty_strided((3, 5), (77, 11), device="cpu")
        keys = _C._dispatch_keys(probe).raw_repr()  # type: ignore[attr-defined]
    try:
        library = next(Path(torch.__file__).with_name("lib").glob("libc10.*"))
        method = getattr(ctypes.CDLL(str(library)), _REQUIRES_GRAD)
        pointer = _words(id(probe), tensors.TensorBase.__basicsize__ // _WORD).index(probe._cdata)
        words = _words(probe._cdata, _OBJECT_WORDS)
        start = words.index(3) - 1
    except (StopIteration, OSError, AttributeError, ValueError):
        return None
    fields = _words(probe._cdata + start * _WORD, _FIELD_WORDS + 1)
    if [*fields[:3], *fields[6:8], fields[12], fields[14]] != [2, 3, 5, 77, 11, 15, keys]:
        return None
    address = ctypes.cast(method, ctypes.c_void_p).value or 0
    return Layout(tensors.TensorBase, pointer * _WORD, start * _WORD, address)


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def tells_tensors_apart(make_check: Callable[[Callable[[Any], bool]], Any]) -> bool:
    """Whether a check that has passed one tensor passes its like, and no other."""
    with _plain_modes():
        first = torch.empty(2, 2, dtype=torch.cfloat, device="cpu")
        like, trained = torch.empty_like(first), torch.empty_like(first).requires_grad_()
        others = [first.t(), first[:1], first.conj(), first._neg_view(), trained]
        others += [torch.empty_like(first, dtype=torch.long)]
        others += [torch.empty(2, 2, dtype=torch.cfloat, device="meta")]
    matches = make_check(lambda tensor: tensor is first)
    return bool(matches(first) and matches(like) and not any(map(matches, others)))


def is_stored_plainly(spec: tensors.TensorSpec) -> bool:
    """Other tensors may compute their metadata when they are asked for it."""
    dispatch = getattr(spec.cls(), "__torch_dispatch__", None)
    return dispatch is tensors.NO_DISPATCH_OVERRIDE and spec.device.type in _PLAIN_DEVICES


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    no_dispatch, no_transforms = _C._DisableTorchDispatch(), _C._DisableFuncTorch()
    with tensors.no_overrides(), no_dispatch, no_transforms, torch.inference_mode(False):
        yield
