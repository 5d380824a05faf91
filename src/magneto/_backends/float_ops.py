"""Operations on a Python float, restated for a 0-d float64 tensor that holds it.

A graph calls `call_with_floats`, and AOTAutograd traces through it, so dtypes are known here.
Each restatement keeps the type promotion of a Python number, which a 0-d tensor does not have.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from magneto._backends import fused_updates


@dataclass(frozen=True)
class _Float:
    tensor: Tensor


@dataclass(frozen=True)
class _Rule:
    restated: Callable[..., Any]
    # The parameters that may be run-time floats.
    floats: Collection[str]


def _example(value: Any) -> Any:
    return 1.0 if isinstance(value, _Float | torch.SymFloat) else value


def _widened(dtype: torch.dtype) -> torch.dtype:
    """Kernels compute on narrow floats in float32, and do not round a Python number first."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _cast(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if isinstance(value, _Float):
        return value.tensor.to(device, dtype)
    return value.to(dtype) if isinstance(value, Tensor) else value


def _operands(*values: Any, widen: bool = True) -> tuple[torch.dtype, list[Any]]:
    """The dtype of the result, and the values as they enter the computation."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    first, second, *rest = (_example(value) for value in values if value is not None)
    dtype = torch.result_type(first, second)
    if rest:
        dtype = _promoted([first, second, *rest])
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    computed = _widened(dtype) if widen else dtype
    return dtype, [_cast(value, computed, device) for value in values]


def _promoted(values: Sequence[Any]) -> torch.dtype:
    # `result_type` takes two values. Tensors with dimensions outrank 0-d ones, and those numbers.
    ranked = sorted(values, key=lambda v: 2 if not isinstance(v, Tensor) else int(v.dim() == 0))
    result = ranked[0]
    for value in ranked[1:]:
        result = result.new_empty(
            (0,) * min(result.dim(), 1), dtype=torch.result_type(result, value)
        )
    dtype: torch.dtype = result.dtype
    return dtype


def _arithmetic(function: Callable[..., Tensor], input: Any, other: Any) -> Tensor:
    dtype, operands = _operands(input, other)
    return function(*operands).to(dtype)


def _sum(function: Callable[..., Tensor], input: Any, other: Any, *, alpha: Any = None) -> Tensor:
    dtype, (left, right) = _operands(input, other)
    if alpha is not None:
        device = (left if isinstance(left, Tensor) else right).device
        right = right * _cast(alpha, _widened(dtype), device)
    return function(left, right).to(dtype)


def _comparison(function: Callable[..., Tensor], input: Any, other: Any) -> Tensor:
    return function(*_operands(input, other, widen=False)[1])


def _add_scaled(
    function: Callable[..., Tensor], input: Any, tensor1: Any, tensor2: Any, *, value: Any
) -> Any:
    dtype, (base, left, right, scale) = _operands(input, tensor1, tensor2, value)
    return (base + function(scale * left, right)).to(dtype)


def _lerp(input: Any, end: Any, weight: Any) -> Tensor:
    dtype, operands = _operands(input, end, weight)
    return torch.lerp(*operands).to(dtype)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    _, (result, low, high) = _operands(input, min, max, widen=False)
    low, high = (
        bound if bound is None or isinstance(bound, Tensor) else result.new_full((), bound)
        for bound in (low, high)
    )
    # The tensor overload splits the gradient at a tie; the number overload gives it to the input.
    if low is not None:
        result = torch.where((result < low) | low.isnan(), low, result)
    if high is not None:
        result = torch.where((result > high) | high.isnan(), high, result)
    return result


def _where(condition: Tensor, input: Any, other: Any) -> Tensor:
    dtype = torch.result_type(_example(input), _example(other))
    input, other = (_cast(value, dtype, condition.device) for value in (input, other))
    chosen: Tensor = torch.where(condition, input, other)
    return chosen


def _masked_fill(input: Tensor, mask: Tensor, value: _Float) -> Tensor:
    return torch.where(mask, _cast(value, input.dtype, input.device), input)


def _leaky_relu(input: Tensor, negative_slope: _Float, inplace: bool = False) -> Tensor:
    result = torch.where(input > 0, input, _arithmetic(operator.mul, input, negative_slope))
    return input.copy_(result) if inplace else result


def _full(size: Any, fill_value: _Float, **options: Any) -> Tensor:
    return _filled(torch.empty, size, fill_value, options)


def _full_like(input: Tensor, fill_value: _Float, **options: Any) -> Tensor:
    return _filled(torch.empty_like, input, fill_value, options)


def _new_full(input: Tensor, size: Any, fill_value: _Float, **options: Any) -> Tensor:
    return _filled(input.new_empty, size, fill_value, options)


def _scalar(data: _Float, **options: Any) -> Tensor:
    return _filled(torch.empty, (), data, options)


def _filled(make: Callable[..., Tensor], shape: Any, value: _Float, options: Any) -> Tensor:
    return make(shape, **options).copy_(value.tensor)


def _fill(input: Tensor, value: _Float) -> Tensor:
    return input.copy_(value.tensor)


def _in_place(rule: _Rule) -> _Rule:
    def restated(input: Any, *args: Any, **kwargs: Any) -> Tensor:
        result = rule.restated(input, *args, **kwargs)
        return input.copy_(result) if isinstance(input, Tensor) else result  # `number += tensor`

    restated.__signature__ = inspect.signature(rule.restated)  # type: ignore[attr-defined]
    return _Rule(restated, rule.floats)


def _taking_tensors(function: Callable[..., Any]) -> _Rule:
    """For a function that takes a 0-d tensor for any of its keywords."""

    @wraps(function)
    def restated(*args: Any, **kwargs: Any) -> Any:
        plain = {k: v.tensor if isinstance(v, _Float) else v for k, v in kwargs.items()}
        return function(*args, **plain)

    return _Rule(restated, inspect.getfullargspec(function).kwonlyargs)


_EITHER = ("input", "other")
_BOUNDS = ("min", "max")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_RULES = {
    "add": _Rule(partial(_sum, operator.add), (*_EITHER, "alpha")),
    "sub": _Rule(partial(_sum, operator.sub), (*_EITHER, "alpha")),
    "mul": _Rule(partial(_arithmetic, operator.mul), _EITHER),
    "div": _Rule(partial(_arithmetic, operator.truediv), _EITHER),
    "pow": _Rule(partial(_arithmetic, operator.pow), _EITHER),
    "remainder": _Rule(partial(_arithmetic, operator.mod), _EITHER),
    "floor_divide": _Rule(partial(_arithmetic, operator.floordiv), _EITHER),
    "addcmul": _Rule(partial(_add_scaled, operator.mul), ("value",)),
    "addcdiv": _Rule(partial(_add_scaled, operator.truediv), ("value",)),
    "lerp": _Rule(_lerp, ("weight",)),
    "clamp": _Rule(_clamp, _BOUNDS),
    "clamp_min": _Rule(lambda input, min: _clamp(input, min), _BOUNDS),
    "clamp_max": _Rule(lambda input, max: _clamp(input, None, max), _BOUNDS),
    "masked_fill": _Rule(_masked_fill, ("value",)),
    **{
        name: _Rule(partial(_comparison, getattr(operator, name)), _EITHER) for name in _COMPARISONS
    },
}
_RULES |= {"clip": _RULES["clamp"], "true_divide": _RULES["div"], "divide": _RULES["div"]}
_RULES |= {"multiply": _RULES["mul"], "subtract": _RULES["sub"]}

# The name of the rule for each function, and for each method by its name.
_NAMES: dict[Any, str] = {getattr(torch, name): name for name in _RULES}
_RULES |= {f"{name}_": _in_place(rule) for name, rule in _RULES.items()}
_RULES |= {"new_full": _Rule(_new_full, ("fill_value",)), "fill_": _Rule(_fill, ("value",))}
_NAMES |= {name: name for name in _RULES}
_RULES |= {
    "where": _Rule(_where, _EITHER),
    "leaky_relu": _Rule(_leaky_relu, ("negative_slope",)),
    "full": _Rule(_full, ("fill_value",)),
    "full_like": _Rule(_full_like, ("fill_value",)),
    "scalar": _Rule(_scalar, ("data",)),
}
_NAMES |= {
    torch.where: "where",
    torch.nn.functional.leaky_relu: "leaky_relu",
    torch.full: "full",
    torch.full_like: "full_like",
    torch.tensor: "scalar",
    torch.as_tensor: "scalar",
    torch.scalar_tensor: "scalar",
    **{getattr(operator, name): name for name in _COMPARISONS},
}
for _update in (fused_updates.adam, fused_updates.sgd, fused_updates.adagrad):
    _NAMES[_update] = f"fused_{_update.__name__}"
    _RULES[_NAMES[_update]] = _taking_tensors(_update)
_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
_OPERATORS |= {"mod": "remainder", "floordiv": "floor_divide"}
_NAMES |= {getattr(operator, symbol): name for symbol, name in _OPERATORS.items()}
_NAMES |= {getattr(operator, f"i{symbol}"): f"{name}_" for symbol, name in _OPERATORS.items()}


def find_rule(
    target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_float: Callable[[Any], bool]
) -> str | None:
    """The rule for a call, if it takes each argument that `is_float` as a run-time value."""
    name = _NAMES.get(target)
    if name is None or "out" in kwargs or kwargs.get("requires_grad"):
        return None
    rule = _RULES[name]
    try:
        bound = inspect.signature(rule.restated).bind(*args, **kwargs).arguments
    except TypeError:
        return None
    misplaced = any(is_float(value) for key, value in bound.items() if key not in rule.floats)
    return None if misplaced else name


def call_with_floats(rule: str, floats: Sequence[int | str], *args: Any, **kwargs: Any) -> Any:
    """`floats` has the positions and the keywords of the arguments that stand for floats."""
    return _RULES[rule].restated(
        *(_Float(value) if index in floats else value for index, value in enumerate(args)),
        **{key: _Float(value) if key in floats else value for key, value in kwargs.items()},
    )
