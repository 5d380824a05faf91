"""The result sizes of the commonest operations. Any other is left to torch's fake tensors.

Those are a thousand times slower, and assume that no size is 1. A rule takes the arithmetic and the
operation's arguments, with a Shape for each tensor. It need only be right if the operation
succeeds. It raises NoRule for a form that it does not cover, and its answer is checked against the
real result.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from magneto._record.tensors.arithmetic import Arithmetic, Size, sample
from magneto._record.values import Value

RULES: dict[str, Callable[..., Any]] = {}


class Shape(tuple[Size, ...]):
    """The sizes of a tensor, as against any other tuple. None is a size that depends on values."""


class NoRule(Exception):
    pass


def _rule(names: str) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _is_int(size: Any) -> bool:
    return type(sample(size)) is int


def _listed(sizes: Sequence[Any]) -> list[Size]:
    """Sizes that were given either one by one or as a sequence."""
    if len(sizes) == 1 and type(sizes[0]) in (tuple, list):
        sizes = sizes[0]
    if not all(map(_is_int, sizes)):
        raise NoRule
    return list(sizes)


def _dim(dim: Any, rank: int) -> int:
    if type(dim) is not int or rank == 0:
        raise NoRule
    return dim % rank


@_rule(
    """contiguous clone detach to type type_as float half double bfloat16 long int bool byte cpu
    cuda alias _get_data_attr softmax log_softmax layer_norm rms_norm group_norm batch_norm
    normalize dropout gelu silu relu relu6 leaky_relu elu mish softplus hardswish cumsum cumprod
    triu tril flip roll zeros_like ones_like empty_like full_like rand_like randn_like index_copy
    scatter scatter_add index_add index_put"""
)
def _same(a: Arithmetic, tensor: Shape, /, *args: Any, **kwargs: Any) -> Shape:
    return tensor


@_rule(
    """add sub rsub mul div rdiv truediv floordiv mod remainder pow eq ne lt le gt ge and and_ or
    or_ xor iadd isub imul itruediv iand ior neg abs invert exp log log1p sqrt rsqrt square
    reciprocal sin cos tanh sigmoid erf floor ceil round sign isnan isinf isfinite nan_to_num
    maximum minimum logical_and logical_or logical_not clamp clamp_min clamp_max masked_fill lerp
    addcmul addcdiv __rsub__ __rdiv__ __rtruediv__ __pow__ __rpow__"""
)
def _elementwise(a: Arithmetic, /, *args: Any, **kwargs: Any) -> Shape:
    return _broadcast(a, [arg for arg in (*args, *kwargs.values()) if type(arg) is Shape])


@_rule("wrap_for_grad unwrap_for_grad make_differentiable make_dual")
def _rewrapped(a: Arithmetic, tensor: Shape, /, *args: Any) -> Shape:
    return tensor


@_rule("unpack_dual")
def _unpack_dual(a: Arithmetic, tensor: Shape, /) -> list[Shape]:
    return [tensor, tensor]


@_rule("differentiate")
def _differentiate(a: Arithmetic, outputs: Any, inputs: Any, /, *args: Any, **options: Any) -> Any:
    return list(inputs)


@_rule("add_batch_dim")
def _add_batch_dim(a: Arithmetic, tensor: Shape, dim: int, level: int, /) -> Shape:
    dim = _dim(dim, len(tensor))
    return Shape((*tensor[:dim], *tensor[dim + 1 :]))


@_rule("remove_batch_dim")
def _remove_batch_dim(a: Arithmetic, tensor: Shape, level: int, size: Size, dim: int, /) -> Shape:
    dim = _dim(dim, len(tensor) + 1)
    return Shape((*tensor[:dim], size, *tensor[dim:]))


@_rule("where")
def _where(a: Arithmetic, condition: Any, chosen: Any, other: Any, /) -> Shape:
    return _elementwise(a, condition, chosen, other)  # type: ignore[no-any-return]


def _broadcast(a: Arithmetic, shapes: Sequence[Sequence[Size]]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for index, size in enumerate(shape, len(result) - len(shape)):
            result[index] = _broadcast_size(a, result[index], size)
    return Shape(result)


def _broadcast_size(a: Arithmetic, one: Size, other: Size) -> Size:
    if not isinstance(one, Value):
        return other if one == 1 else one
    if not isinstance(other, Value):
        return one if other == 1 else other
    if sample(one) == sample(other):
        a.holds(operator.eq, one, other)
        return one
    larger, unit = (other, one) if sample(one) == 1 else (one, other)
    a.holds(operator.eq, unit, 1)
    return larger


@_rule("view reshape")
def _reshape(a: Arithmetic, tensor: Shape, /, *sizes: Any) -> Shape:
    wanted = _listed(sizes)
    free = [index for index, size in enumerate(wanted) if _is_minus_one(a, size)]
    for index in free:
        wanted[index] = a.quotient(tensor, wanted[:index] + wanted[index + 1 :])
    return Shape(wanted)


def _is_minus_one(a: Arithmetic, size: Size) -> bool:
    return not a.is_size(size) and a.holds(operator.eq, size, -1)


@_rule("expand broadcast_to")
def _expand(a: Arithmetic, tensor: Shape, /, *sizes: Any) -> Shape:
    wanted = _listed(sizes)
    aligned = enumerate(wanted, len(tensor) - len(wanted))
    return Shape(tensor[index] if _is_minus_one(a, size) else size for index, size in aligned)


@_rule("view_as reshape_as expand_as")
def _as_other(a: Arithmetic, tensor: Shape, other: Shape, /) -> Shape:
    return other


@_rule("transpose swapaxes")
def _transpose(a: Arithmetic, tensor: Shape, /, dim0: int, dim1: int) -> Shape:
    sizes, first, second = list(tensor), _dim(dim0, len(tensor)), _dim(dim1, len(tensor))
    sizes[first], sizes[second] = sizes[second], sizes[first]
    return Shape(sizes)


@_rule("permute")
def _permute(a: Arithmetic, tensor: Shape, /, *dims: Any) -> Shape:
    return Shape(tensor[_dim(dim, len(tensor))] for dim in _listed(dims))


@_rule("unsqueeze")
def _unsqueeze(a: Arithmetic, tensor: Shape, /, dim: int) -> Shape:
    dim = _dim(dim, len(tensor) + 1)
    return Shape((*tensor[:dim], 1, *tensor[dim:]))


@_rule("flatten")
def _flatten(a: Arithmetic, tensor: Shape, /, start_dim: int = 0, end_dim: int = -1) -> Shape:
    start, end = _dim(start_dim, len(tensor)), _dim(end_dim, len(tensor)) + 1
    return Shape((*tensor[:start], a.product(tensor[start:end]), *tensor[end:]))


@_rule("getitem __getitem__")
def _index(a: Arithmetic, tensor: Shape, key: Any, /) -> Shape:
    parts = list(key) if type(key) is tuple else [key]
    indices = [part for part in parts if type(part) is Shape]
    if indices and len(indices) == len(parts):  # a mask would have made its sizes unknown
        return Shape((*_broadcast(a, indices), *tensor[len(parts) :]))
    if not all(
        part is None or part is ... or type(part) is slice or _is_int(part) for part in parts
    ):
        raise NoRule
    skipped = len(tensor) - sum(part is not None and part is not ... for part in parts)
    remaining, result = list(tensor), []
    for part in parts:
        if part is None:
            result.append(1)
        elif part is ...:
            result += [remaining.pop(0) for _ in range(skipped)]
        elif type(part) is slice:
            result.append(_slice(a, remaining.pop(0), part))
        else:
            remaining.pop(0)
    return Shape(result + remaining)


def _slice(a: Arithmetic, size: Size, part: slice) -> Size:
    start, stop, step = part.start or 0, part.stop, 1 if part.step is None else part.step
    if type(step) is not int or not _is_int(start) or not (stop is None or _is_int(stop)):
        raise NoRule
    if stop is None and a.holds(operator.lt, start, 0):
        wanted = a.apply(operator.neg, start)
        length = wanted if a.holds(operator.le, wanted, size) else size
    else:
        start, stop = _clamp(a, start, size), size if stop is None else _clamp(a, stop, size)
        length = a.subtract(stop, start) if start == 0 or a.holds(operator.le, start, stop) else 0
    return length if step == 1 else a.apply(operator.floordiv, a.add(length, step - 1), step)


def _clamp(a: Arithmetic, index: Size, size: Size) -> Size:
    if index != 0 and not a.is_size(index) and a.holds(operator.lt, index, 0):
        index = a.add(index, size)
        return index if a.holds(operator.ge, index, 0) else 0
    return index if index == 0 or a.holds(operator.le, index, size) else size


@_rule("cat concat concatenate")
def _cat(a: Arithmetic, tensors: Any, /, dim: int = 0) -> Shape:
    rank = max(map(len, tensors))
    shapes = [shape for shape in tensors if len(shape) == rank]  # any other is empty, and skipped
    if rank == 1 and dim not in (0, -1):
        raise NoRule
    dim, total = _dim(dim, rank), 0
    for shape in shapes:
        total = a.add(total, shape[dim])
    return Shape(
        total if index == dim else _common(sizes)
        for index, sizes in enumerate(zip(*shapes, strict=True))
    )


def _common(sizes: Sequence[Size]) -> Size:
    """Of sizes that have to be equal, the one that says most."""
    return next((size for size in sizes if not isinstance(size, Value)), sizes[-1])


@_rule("stack")
def _stack(a: Arithmetic, tensors: Any, /, dim: int = 0) -> Shape:
    sizes = [_common(each) for each in zip(*tensors, strict=True)]
    sizes.insert(_dim(dim, len(sizes) + 1), len(tensors))
    return Shape(sizes)


@_rule("split")
def _split(a: Arithmetic, tensor: Shape, amount: Any, /, dim: int = 0) -> list[Shape]:
    dim = _dim(dim, len(tensor))
    if type(amount) is int and amount > 0 and type(size := tensor[dim]) is int:
        amount = [min(amount, size - start) for start in range(0, size, amount)]
    if type(amount) not in (tuple, list):
        raise NoRule
    return [Shape((*tensor[:dim], part, *tensor[dim + 1 :])) for part in _listed(amount)]


@_rule("linear")
def _linear(a: Arithmetic, tensor: Shape, weight: Shape, /, bias: Any = None) -> Shape:
    return Shape((*tensor[:-1], *weight[:-1]))


@_rule("matmul mm bmm")
def _matmul(a: Arithmetic, left: Shape, right: Shape, /) -> Shape:
    if len(left) < 2 or len(right) < 2:
        raise NoRule
    return Shape((*_broadcast(a, (left[:-2], right[:-2])), left[-2], right[-1]))


@_rule("addmm")
def _addmm(a: Arithmetic, bias: Shape, left: Shape, right: Shape, /, **scales: Any) -> Shape:
    return Shape((left[0], right[1]))


@_rule("scaled_dot_product_attention")
def _attention(
    a: Arithmetic, query: Shape, key: Shape, value: Shape, /, *args: Any, **kwargs: Any
) -> Shape:
    if kwargs.get("enable_gqa"):
        key, value = (Shape((*shape[:-3], 1, *shape[-2:])) for shape in (key, value))
    batch = _broadcast(a, [shape[:-2] for shape in (query, key, value)])
    return Shape((*batch, query[-2], value[-1]))


@_rule("sum mean amax amin all any logsumexp")
def _reduction(
    a: Arithmetic, tensor: Shape, /, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Shape:
    dims = (
        range(len(tensor)) if dim is None else [_dim(each, len(tensor)) for each in _listed([dim])]
    )
    if not dims:
        raise NoRule
    return Shape(
        1 if d in dims else size for d, size in enumerate(tensor) if keepdim or d not in dims
    )


def _max_pool(
    count: int,
    a: Arithmetic,
    tensor: Shape,
    /,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Shape | list[Shape]:
    settings = [_listed([each]) for each in (kernel_size, stride or kernel_size, padding, dilation)]
    if type(ceil_mode) is not bool or any(type(n) is not int for each in settings for n in each):
        raise NoRule
    sizes = list(tensor)
    for dim in range(-count, 0):
        kernel, step, pad, spacing = (each[dim % len(each)] for each in settings)
        slack = 2 * pad - spacing * (kernel - 1) - 1
        if ceil_mode:  # the last window may overhang, but may not start in the padding
            slack = min(slack + step - 1, pad - 1)
        sizes[dim] = a.apply(operator.floordiv, a.add(sizes[dim], slack + step), step)
    return [Shape(sizes)] * 2 if return_indices else Shape(sizes)


def _avg_pool(
    count: int,
    a: Arithmetic,
    tensor: Shape,
    /,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    return _max_pool(count, a, tensor, kernel_size, stride, padding, 1, ceil_mode)


for _count in (1, 2, 3):
    _rule(f"max_pool{_count}d")(functools.partial(_max_pool, _count))
    _rule(f"avg_pool{_count}d")(functools.partial(_avg_pool, _count))


@_rule("pad constant_pad_nd")
def _pad(a: Arithmetic, tensor: Shape, /, pad: Any, *args: Any, **kwargs: Any) -> Shape:
    sizes = list(tensor)
    for index, amount in enumerate(_listed([pad])):
        sizes[-1 - index // 2] = a.add(sizes[-1 - index // 2], amount)
    return Shape(sizes)


@_rule("zeros ones empty rand randn")
def _factory(a: Arithmetic, /, *sizes: Any, **kwargs: Any) -> Shape:
    if not sizes:
        raise NoRule
    return Shape(_listed(sizes))


@_rule("new_zeros new_ones new_empty")
def _new(a: Arithmetic, tensor: Shape, /, *sizes: Any, **kwargs: Any) -> Shape:
    return _factory(a, *sizes)  # type: ignore[no-any-return]


@_rule("full")
def _full(a: Arithmetic, sizes: Any, /, *args: Any, **kwargs: Any) -> Shape:
    return Shape(_listed([sizes]))


@_rule("arange")
def _arange(a: Arithmetic, first: Size, second: Size = None, /, **kwargs: Any) -> Shape:
    if not kwargs.keys() <= {"dtype", "device"}:
        raise NoRule
    start, end = _listed((0, first) if second is None else (first, second))
    return Shape((a.subtract(end, start),))
