"""What has to be known about tensor operations by name, since running one does not show it."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = _names("add sub mul truediv floordiv mod pow matmul and or xor lshift rshift")
_MIRRORS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}

# The method behind an operator when the tensor is on its left, and when only on its right.
OPERATOR_METHODS: dict[Any, tuple[str, str]] = {}
OUT_OF_PLACE: dict[Any, Any] = {}
for _name in _ARITHMETIC:
    _plain, _in_place = getattr(operator, f"__{_name}__"), getattr(operator, f"__i{_name}__")
    OPERATOR_METHODS[_plain] = f"__{_name}__", f"__r{_name}__"
    OPERATOR_METHODS[_in_place] = f"__i{_name}__", f"__r{_name}__"
    OUT_OF_PLACE[_in_place] = _plain
for _name, _mirror in _MIRRORS.items():
    OPERATOR_METHODS[getattr(operator, _name)] = f"__{_name}__", f"__{_mirror}__"
UPDATING = frozenset(OUT_OF_PLACE)
BINARY_METHODS = frozenset(name for pair in OPERATOR_METHODS.values() for name in pair)
for _name in ("neg", "pos", "invert", "abs"):
    OPERATOR_METHODS[getattr(operator, _name)] = f"__{_name}__", ""

# As torch defines them: one that the program has replaced is traced like any other Python.
ORIGINAL_METHODS = {
    name: method
    for pair in OPERATOR_METHODS.values()
    for name in pair
    if (method := getattr(torch.Tensor, name, None))
    and getattr(method, "__globals__", {"__name__": "torch"})["__name__"].startswith("torch")
}

_ELEMENTWISE = _names(
    """add sub rsub subtract mul multiply div rdiv divide true_divide truediv floordiv floor_divide
    mod remainder fmod pow eq ne lt le gt ge clamp clamp_min clamp_max clip where masked_fill fill
    lerp addcmul addcdiv full_like and or xor lshift rshift"""
)


@functools.cache
def is_elementwise(name: str) -> bool:
    """Whether its numbers have no bearing on the sizes of its result."""
    bare = name.strip("_").removeprefix("foreach_")
    is_variant = name.startswith(("__r", "__i", "i"))  # `__rand__` is one, and `rand` is not
    return bare in _ELEMENTWISE or (is_variant and bare[1:] in _ELEMENTWISE)


# A float can be a run-time input of these too. Elsewhere it might decide a size.
TAKING_VALUES = _names("full new_full scalar_tensor __setitem__ _assert_scalar")
TAKING_VALUES |= _names("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_")
# And of these if it comes from a tensor. Any other float is better off as a constant there.
TAKING_LATE_VALUES = _names("threshold _threshold hardtanh leaky_relu softshrink hardshrink")
# An int decides the rank, the number of results or the device.
RANK_BY_NUMBER = _names(
    """flatten squeeze squeeze_ unbind tensordot linalg_tensorinv combinations einsum to cuda
    gradient"""
)
NEVER_VARYING = _names("dim dims axis device")
# A size decides the rank or the number of results.
SHAPED_BY_SIZE = _names(
    """squeeze squeeze_ squeeze_copy unbind unbind_copy split unsafe_split split_copy chunk
    unsafe_chunk tensor_split hsplit vsplit dsplit"""
)
# Whether these give their operand back does not depend on its sizes or strides.
KEEPING_BY_TYPE = _names(
    """float double half bfloat16 long int bool byte cpu cuda type type_as as_tensor flatten
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout attach_backward"""
)
KEEPING_BY_LAYOUT = _names("contiguous")
ATTENDING = _names(
    """scaled_dot_product_attention multi_head_attention_forward _native_multi_head_attention
    _transformer_encoder_layer_fwd"""
)
FILLING = _names("fill_ zero_")
# Which of their tensors gives the result its sizes, dtype or device, and none of its values.
TEMPLATE_PLACES = dict.fromkeys(
    FILLING | _names("new_zeros new_ones new_full new_tensor zeros_like ones_like full_like"), 0
) | dict.fromkeys(_names("to type_as expand_as view_as"), 1)
INDEXING = _names("__getitem__ __setitem__")
MOVING_STORAGE = _names("set_ resize_ resize_as_")
FROM_DATA = _names("tensor as_tensor asarray new_tensor")
# With a tensor for their sizes, they read it before any operator is dispatched.
READING_VALUES = _names("tensor_split call_with_lengths")
# Under a dispatch mode these pick other kernels than eager does. They only compute a result.
UNPROBED = _names("linear matmul __matmul__ __rmatmul__ linalg_svdvals linalg_eigvalsh")
