"""NumPy calls on arrays that come from tensors, for which torch has the same meaning.

NumPy's real result decides the dtype, and the graph's result has to agree with it.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from magneto._record import pure, sequences, stops
from magneto._record.libraries.arrays import conversions, host
from magneto._record.libraries.arrays.host import Traits
from magneto._record.libraries.arrays.values import (
    SCALAR_TYPES,
    GraphArray,
    graph_scalar,
    tensor_under,
)
from magneto._record.recorder import Recorder
from magneto._record.registry import HandlerT
from magneto._record.stops import Stop
from magneto._record.tensors import sizes
from magneto._record.values import (
    FALSE,
    NONE,
    Arguments,
    Constant,
    Keywords,
    Late,
    Made,
    Value,
    named_reals,
    reals,
)
from magneto._torch import tensors
from magneto._trace import arrays as replay

# With half precision, or unsigned ints, the two libraries take different routes.
_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
}
_PROMOTES_BY_TYPE = int(np.__version__.partition(".")[0]) >= 2
_ROUNDING = {"float32": 1e-4, "float64": 1e-11}

_FOR_ANY_DTYPE = """add subtract multiply negative absolute square maximum minimum equal=eq
    not_equal=ne less=lt less_equal=le greater=gt greater_equal=ge logical_and logical_or
    logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert=bitwise_not isnan isinf
    isfinite"""
_FOR_FLOATS = """true_divide sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh
    arcsin arccos arctan arctan2 floor ceil trunc rint=round fabs=abs power=pow matmul"""


def _ufuncs(names: str) -> dict[Any, Any]:
    pairs = (name.partition("=") for name in names.split())
    return {getattr(np, name): getattr(torch, other or name) for name, _, other in pairs}


_FLOAT_UFUNCS = _ufuncs(_FOR_FLOATS)
_UFUNCS = _ufuncs(_FOR_ANY_DTYPE) | _FLOAT_UFUNCS
_TRANSLATIONS: dict[Any, Any] = {}


class _Translator:
    def __init__(self, r: Recorder, name: str, wanted: Any) -> None:
        self.r = r
        self.name = name
        self.wanted = wanted
        self.operands: list[tuple[Any, Value]] = []  # the arrays, each with its tensor

    def refuse(self) -> Stop:
        return Stop(stops.ONLY_NUMPY, self.name)

    def require(self, condition: Any) -> None:
        if not condition:
            raise self.refuse()

    def tensor(self, value: Value, dtype: Any = None) -> Value:
        """An operand, in this dtype or else in that of the result."""
        dtype = self.wanted.dtype if dtype is None else dtype
        self.require(dtype in _DTYPES)
        found = tensor_under(value)
        if _is_late_number(value):
            return self._from_number(value, dtype)
        if type(value.real) in (tuple, list) and reaches(self.r, value):
            parts = [self.tensor(part, dtype) for part in sequences.values(self.r, value)]
            return self.call(torch.stack, sequences.new_list(parts))
        if found is None:
            traits = Traits(self.name, elementwise=True)
            array = host.apply(self.r, np.array, traits, [value, Constant(dtype)], {})
            return conversions.to_tensor(self.r, torch.from_numpy, [array], {})
        given = value.real.dtype
        self.operands.append((value.real, found))
        if given == dtype:
            return found
        # What becomes of a float that no int can hold is up to the processor.
        self.require(given.kind != "f" or dtype.kind in "fb")
        self.require(given in _DTYPES or given == np.float16)
        return self.call("to", found, Constant(_DTYPES[dtype]))

    def _from_number(self, number: Value, dtype: Any) -> Value:
        """NumPy checks that a number fits a narrower type, which the graph would not do."""
        is_float = type(number.real) is float
        self.require(dtype.kind == "f" or (dtype == np.int64 and not is_float))
        wide = self.call(
            torch.scalar_tensor,
            number,
            dtype=Constant(torch.float64 if is_float else torch.int64),
            device=Constant("cpu"),
        )
        return self.call("to", wide, Constant(_DTYPES[dtype]))

    def own_tensor(self, value: Value) -> Value:
        self.require(tensor_under(value))
        return self.tensor(value, value.real.dtype)

    def call(self, target: Any, /, *args: Value, **kwargs: Value) -> Value:
        """A function, or a method by its name."""
        function = getattr(tensors.TensorBase, target) if type(target) is str else target
        try:  # an error here would not be the program's own
            function(*reals(args), **named_reals(kwargs))
        except Exception:
            raise self.refuse() from None
        return conversions.add_node(self.r, target, *args, **kwargs)

    def axes(self, array: Value, axis: Value) -> Value:
        given = pure.literal(self.r, axis)
        rank = np.ndim(array.real)
        self.require(rank and given != ())
        return Constant(tuple(range(rank)) if given is None else given)

    def finish(self, result: Value) -> Value:
        wanted = self.wanted
        got = result.real.numpy()
        self.require((got.dtype, got.shape) == (wanted.dtype, wanted.shape))
        tolerance = _ROUNDING.get(wanted.dtype.name, 0)
        with np.errstate(all="ignore"):
            if tolerance:
                scale = np.abs(wanted, where=np.isfinite(wanted), out=np.zeros_like(wanted))
                slack = tolerance * scale.max(initial=0)
                self.require(np.allclose(got, wanted, tolerance, slack, equal_nan=True))
            else:
                self.require(np.array_equal(got, wanted))
        is_view = any(np.may_share_memory(array, wanted) for array, _ in self.operands)
        is_alias = any(
            tensors.storage_id(tensor.real) == tensors.storage_id(result.real)
            for _, tensor in self.operands
        )
        if is_alias and not is_view and wanted.size:
            result = self.call("clone", result)
        if type(wanted) is not np.ndarray:
            return graph_scalar(result)
        self.require(is_alias or not is_view)
        if not is_view and wanted.flags.c_contiguous and not result.real.is_contiguous():
            result = self.call("contiguous", result)
        array = GraphArray(result)
        pairs = zip(wanted.shape, wanted.strides, array.real.strides, strict=True)
        self.require(not wanted.size or all(size == 1 or a == b for size, a, b in pairs))
        return array


def _is_late_number(value: Value) -> bool:
    """An int that has been computed with may outgrow 64 bits, and change NumPy's dtype."""
    if type(value) is not Late:
        return False
    is_read = value.maker in (tensors.TensorBase.item, tensors.TensorBase.size)
    return type(value.real) is float or (type(value.real) is int and is_read)


def reaches(r: Recorder, value: Value, depth: int = 8) -> bool:
    """Whether it is, or holds, an array or scalar that comes from a tensor."""
    if (
        depth
        and type(value.real) in (tuple, list)
        and (type(value) is Made or host.holds(value.real))
    ):
        return any(reaches(r, item, depth - 1) for item in sequences.values(r, value))
    return tensor_under(value) is not None or _is_late_number(value)


def apply(r: Recorder, function: Any, traits: Traits, args: Arguments, kwargs: Keywords) -> Value:
    translator = _Translator(r, traits.name, None)
    translation = _TRANSLATIONS.get(function)
    translator.require(translation and _PROMOTES_BY_TYPE and not r.modes.mode_is_active())
    assert translation is not None
    operands = tuple(reals((*args, *kwargs.values())))
    translator.require(not host.holds(operands, _may_run_code))
    try:
        inspect.signature(translation).bind(translator, *args, **kwargs)
    except TypeError:
        raise translator.refuse() from None
    try:
        named = named_reals(kwargs)
        wanted = translator.wanted = replay.strictly(function, *reals(args), **named)
    except Exception:
        raise Stop(stops.RAISES, traits.name) from None
    translator.require(type(wanted) is np.ndarray or type(wanted) in SCALAR_TYPES)
    for value in (*args, *kwargs.values()):
        r.type_of(value)
    result = translation(translator, *args, **kwargs)
    same = next((arg for arg in args if type(arg) is GraphArray and arg.real is wanted), None)
    return same or translator.finish(result)


def _may_run_code(real: Any) -> bool:
    if type(real) is np.ndarray:
        return real.dtype.type not in SCALAR_TYPES
    return not pure.is_plain(real)


def _translates(*functions: Any) -> Callable[[HandlerT], HandlerT]:
    def register(translation: HandlerT) -> HandlerT:
        _TRANSLATIONS.update(dict.fromkeys(functions, translation))
        return translation

    return register


def _both(name: str) -> list[Any]:
    return [getattr(np, name), getattr(np.ndarray, name)]


def _ufunc(ufunc: Any) -> Callable[..., Value]:
    def translation(t: _Translator, /, *args: Value) -> Value:
        t.require(len(args) == ufunc.nin)
        kinds = [type(a) if type(a) in (int, float) else np.asarray(a).dtype for a in reals(args)]
        dtypes = ufunc.resolve_dtypes((*kinds, None))[:-1]
        t.require(ufunc not in _FLOAT_UFUNCS or dtypes[0].kind == "f")
        operands = [t.tensor(*pair) for pair in zip(args, dtypes, strict=True)]
        return t.call(_UFUNCS[ufunc], *operands)

    return translation


_TRANSLATIONS.update({ufunc: _ufunc(ufunc) for ufunc in _UFUNCS})
_OPERATORS = """add sub=subtract mul=multiply truediv=true_divide pow=power matmul and_=bitwise_and
    or_=bitwise_or xor=bitwise_xor eq=equal ne=not_equal lt=less le=less_equal gt=greater
    ge=greater_equal neg=negative abs=absolute invert"""
for _name, _, _other in (name.partition("=") for name in _OPERATORS.split()):
    _TRANSLATIONS[getattr(operator, _name)] = _TRANSLATIONS[getattr(np, _other or _name)]
_TRANSLATIONS[abs] = _TRANSLATIONS[np.absolute]


def _reduction(target: Any, keeps_dtype: bool = False, **fixed: Any) -> Callable[..., Value]:
    def translation(
        t: _Translator, a: Value, /, axis: Value = NONE, *, keepdims: Value = FALSE
    ) -> Value:
        tensor = t.own_tensor(a) if keeps_dtype else t.tensor(a)
        # Ints that no float can hold would cancel differently in another order.
        t.require(t.wanted.dtype.kind != "f" or getattr(a.real, "dtype", None) != np.int64)
        options = {name: Constant(value) for name, value in fixed.items()}
        keep = Constant(bool(pure.literal(t.r, keepdims)))
        one_axis = target in (torch.argmax, torch.argmin)
        dim = Constant(pure.literal(t.r, axis)) if one_axis else t.axes(a, axis)
        return t.call(target, tensor, dim=dim, keepdim=keep, **options)

    return translation


for _name, _target in {"max": torch.amax, "min": torch.amin}.items():
    _translates(*_both(_name), getattr(np, f"a{_name}"))(_reduction(_target))
for _name in ("sum", "mean", "any", "all"):
    _translates(*_both(_name))(_reduction(getattr(torch, _name)))
for _name in ("std", "var"):
    _translates(*_both(_name))(_reduction(getattr(torch, _name), correction=0))
for _name in ("argmax", "argmin"):
    _translates(*_both(_name))(_reduction(getattr(torch, _name), keeps_dtype=True))
_translates(np.linalg.norm)(
    lambda t, x, /, *, axis=NONE, keepdims=FALSE: _reduction(torch.linalg.vector_norm)(
        t, x, axis, keepdims=keepdims
    )
)


@_translates(*_both("cumsum"))
def _cumsum(t: _Translator, a: Value, /, axis: Value = NONE) -> Value:
    if (dim := pure.literal(t.r, axis)) is None:
        return t.call(torch.cumsum, t.call("flatten", t.tensor(a)), Constant(0))
    return t.call(torch.cumsum, t.tensor(a), Constant(dim))


@_translates(*_both("dot"))
def _dot(t: _Translator, a: Value, b: Value, /) -> Value:
    left, right = t.tensor(a), t.tensor(b)
    t.require(t.wanted.dtype.kind == "f" and right.real.ndim <= 2)
    return t.call(torch.matmul, left, right)


@_translates(np.bincount)
def _count(t: _Translator, a: Value, /, *, minlength: Value = Constant(0)) -> Value:
    return t.call(torch.bincount, t.tensor(a), minlength=Constant(pure.literal(t.r, minlength)))


@_translates(np.where)
def _where(t: _Translator, condition: Value, x: Value, y: Value, /) -> Value:
    return t.call(torch.where, t.tensor(condition, np.dtype(bool)), t.tensor(x), t.tensor(y))


@_translates(*_both("clip"))
def _clip(t: _Translator, a: Value, low: Value, high: Value, /) -> Value:
    result = t.tensor(a)
    for bound, target in ((low, torch.maximum), (high, torch.minimum)):
        if bound.real is not None:
            result = t.call(target, result, t.tensor(bound))
    return result


def _joining(target: Any) -> Callable[..., Value]:
    def translation(t: _Translator, arrays: Value, /, axis: Value = Constant(0)) -> Value:
        t.require(type(arrays.real) in (tuple, list))
        parts = [t.tensor(part) for part in sequences.values(t.r, arrays)]
        return t.call(target, sequences.new_list(parts), Constant(pure.literal(t.r, axis)))

    return translation


_translates(np.concatenate)(_joining(torch.cat))
_translates(np.stack)(_joining(torch.stack))


@_translates(np.ndarray.reshape)
@_translates(np.reshape)
def _reshape(t: _Translator, a: Value, shape: Value, /, *rest: Value) -> Value:
    return t.call("reshape", t.own_tensor(a), shape, *rest)


@_translates(*_both("ravel"), np.ndarray.flatten)
def _flatten(t: _Translator, a: Value, /) -> Value:
    sizes.settle_layout(t.r, tensor := t.own_tensor(a))  # which decides whether it is a view
    return t.call("view", t.call("contiguous", tensor), Constant(-1))


@_translates(*_both("transpose"))
def _transpose(t: _Translator, a: Value, /, *axes: Value) -> Value:
    order = [pure.literal(t.r, axis) for axis in axes]
    if order in ([], [None]):
        order = list(reversed(range(a.real.ndim)))
    elif not pure.is_scalar(order[0]):
        order = order[0]
    return t.call("permute", t.own_tensor(a), Constant(tuple(order)))


@_translates(*_both("swapaxes"))
def _swap(t: _Translator, a: Value, first: Value, second: Value, /) -> Value:
    dims = (Constant(pure.literal(t.r, axis)) for axis in (first, second))
    return t.call("transpose", t.own_tensor(a), *dims)


@_translates(np.expand_dims)
def _expand(t: _Translator, a: Value, /, axis: Value) -> Value:
    return t.call("unsqueeze", t.own_tensor(a), Constant(pure.literal(t.r, axis)))


@_translates(*_both("squeeze"))
def _squeeze(t: _Translator, a: Value, /, axis: Value = NONE) -> Value:
    dim = pure.literal(t.r, axis)
    return t.call("squeeze", t.own_tensor(a), *([] if dim is None else [Constant(dim)]))


@_translates(np.ndarray.astype, np.array, np.asarray)
def _convert(t: _Translator, a: Value, /, dtype: Value = NONE) -> Value:
    pure.literal(t.r, dtype)
    return _copy(t, a)


@_translates(*_both("copy"), *SCALAR_TYPES)
def _copy(t: _Translator, a: Value, /) -> Value:
    t.require(reaches(t.r, a))
    return t.tensor(a)


@_translates(np.ascontiguousarray)
def _contiguous(t: _Translator, a: Value, /) -> Value:
    sizes.settle_layout(t.r, tensor := t.own_tensor(a))
    return t.call("contiguous", tensor)


def _filled(target: Any) -> Callable[..., Value]:
    return lambda t, a, /: t.call(target, t.own_tensor(a))


_translates(np.zeros_like)(_filled(torch.zeros_like))
_translates(np.ones_like)(_filled(torch.ones_like))


@_translates(np.ndarray.__getitem__)
def _index(t: _Translator, a: Value, index: Value, /) -> Value:
    keys = sequences.values(t.r, index) if type(index.real) is tuple else [index]
    if len(keys) == 1 and type(keys[0].real) is np.ndarray and keys[0].real.ndim:
        kind = keys[0].real.dtype.kind
        key = t.tensor(keys[0], np.dtype(bool if kind == "b" else np.int64))
        return t.call(operator.getitem, t.tensor(a), key)
    # The libraries differ on how arrays mix with other indices.
    t.require(all(type(key.real) in (int, slice, type(None), type(...)) for key in keys))
    return t.call(operator.getitem, t.own_tensor(a), index)
