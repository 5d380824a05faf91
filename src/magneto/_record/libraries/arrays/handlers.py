"""The entries of the registry for NumPy. What is not listed here runs natively."""

from __future__ import annotations

import importlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from magneto._record import handlers, pure, sequences, stops
from magneto._record.handlers.primitives import loaded_module
from magneto._record.libraries.arrays import conversions, graph, host
from magneto._record.libraries.arrays.host import Traits
from magneto._record.libraries.arrays.values import (
    DTYPE_TYPES,
    SCALAR_TYPES,
    GraphArray,
    is_numpy,
    tensor_under,
)
from magneto._record.recorder import Recorder
from magneto._record.registry import (
    CALLABLE_TYPES,
    HANDLERS,
    calls_instances_of,
    gets,
    handles,
    methods,
)
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, operations, scalars, sizes
from magneto._record.tensors.kinds import OPERATOR_METHODS, OUT_OF_PLACE
from magneto._record.values import (
    FALSE,
    LITERAL_TYPES,
    Arguments,
    Constant,
    Handler,
    Keywords,
    Result,
    Value,
    reals,
)
from magneto._torch import tensors

_Declining = Callable[[Recorder, Any, Arguments, Keywords], Result | None]

LITERAL_TYPES.update(SCALAR_TYPES, DTYPE_TYPES, [np.dtype, np.finfo, np.iinfo])

# They only read their operands, and take no callback. With each name goes the position at which
# `out`, or another argument that makes it write, may be given.
_PURE = """array ascontiguousarray asarray asanyarray copy zeros ones empty full zeros_like
    ones_like empty_like full_like eye identity tri tril triu diag diagflat diagonal linspace
    logspace geomspace meshgrid indices tril_indices triu_indices diag_indices arange reshape ravel
    transpose swapaxes moveaxis rollaxis expand_dims squeeze flip fliplr flipud rot90 roll tile
    broadcast_to atleast_1d atleast_2d atleast_3d hstack vstack dstack column_stack append split
    array_split sort argsort searchsorted digitize interp diff cross kron inner tensordot vdot
    convolve sinc hanning hamming blackman bartlett kaiser isclose allclose array_equal isin
    count_nonzero average real imag angle take_along_axis unravel_index ravel_multi_index ndim shape
    size isscalar result_type promote_types dtype finfo iinfo concatenate:2 stack:2 sum:3 prod:3
    mean:3 std:3 var:3 cumsum:3 cumprod:3 max:2 min:2 amax:2 amin:2 argmax:2 argmin:2 any:2 all:2
    ptp:2 median:2 round:2 around:2 clip:3 dot:2 outer:2 take:3 trace:5 einsum nan_to_num:1 pad"""
_SHAPED_BY_VALUES = "nonzero flatnonzero argwhere unique bincount repeat delete setdiff1d where"
_PURE_METHODS = """__getitem__ __bool__ __int__ __float__ __index__ __contains__ item tolist astype
    copy flatten ravel reshape transpose swapaxes squeeze view diagonal argsort searchsorted conj:1
    sum:3 prod:3 mean:3 std:3 var:3 cumsum:3 cumprod:3 max:2 min:2 argmax:2 argmin:2 any:2 all:2
    round:2 clip:3 dot:2 take:3 trace:5"""
_LINEAR_ALGEBRA = "norm inv pinv det solve cholesky matrix_power"
_ELEMENTWISE = frozenset({"array", "asarray", "clip", "full_like", "astype"})
_ARRAY_PROTOCOL = {name: getattr(torch.Tensor, name) for name in ("__array__", "__array_wrap__")}
_WRITING_KEYWORDS = frozenset({"out", "overwrite_input", "like"})


def _call(r: Recorder, function: Any, traits: Traits, args: Arguments, kwargs: Keywords) -> Value:
    if any(graph.reaches(r, value) for value in (*args, *kwargs.values())):
        return graph.apply(r, function, traits, args, kwargs)
    return host.apply(r, function, traits, args, kwargs)


def _on_tensors(r: Recorder, function: Any, args: Arguments) -> Value:
    """NumPy makes arrays of the tensors, and a tensor of its result."""
    name = function.__name__
    arrays = [_viewed_as_array(r, arg) for arg in args]
    tensor = tensor_under(graph.apply(r, function, Traits(name), arrays, {}))
    assert tensor is not None
    try:
        model = function(*reals(args))
    except Exception:
        raise Stop(stops.RAISES, name) from None
    if type(model) is not torch.Tensor or model.dtype != tensor.real.dtype:
        raise Stop(stops.UNSUPPORTED, f"this form of {name}")
    return tensor


def _viewed_as_array(r: Recorder, value: Value) -> Value:
    if type(value.real) not in operations.PLAIN_TENSORS:
        return value
    for name, original in _ARRAY_PROTOCOL.items():
        inherited = r.lookup(r.type_of(value), name)
        if inherited is None or not r.is_object(inherited, original):
            raise Stop(stops.UNKNOWN_CALL, f"a replaced Tensor.{name}")
    return conversions.to_array(r, value)


def _register(function: Any, traits: Traits, positional: int | None = None) -> None:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
        writes = not _WRITING_KEYWORDS.isdisjoint(kwargs) or (
            traits.name == "nan_to_num" and "copy" in kwargs
        )
        if writes or (positional is not None and len(args) > positional):
            raise Stop(stops.UNSUPPORTED, f"this form of {traits.name}")
        if type(function) is np.ufunc and not kwargs:
            if any(type(arg.real) in operations.PLAIN_TENSORS for arg in args):
                return _on_tensors(r, function, list(args))
        if traits.name == "where" and len(args) == 3:
            return _call(r, function, Traits("where", elementwise=True), list(args), kwargs)
        return _call(r, function, traits, list(args), kwargs)

    handles(function)(handler)


def _register_all(owner: Any, names: str, **traits: bool) -> None:
    for name, _, positional in (each.partition(":") for each in names.split()):
        if hasattr(owner, name):
            described = Traits(name, elementwise=name in _ELEMENTWISE, **traits)
            _register(getattr(owner, name), described, int(positional) if positional else None)


_register_all(np, _PURE)
_register_all(np, _SHAPED_BY_VALUES, shaped_by_values=True)
_register_all(np, "issubdtype")
_register_all(np.linalg, _LINEAR_ALGEBRA)
_register_all(np.ndarray, _PURE_METHODS)
_register_all(np.ndarray, "nonzero repeat", shaped_by_values=True)
_register_all(np.ndarray, "__setitem__ fill sort", writes=True)
_register_all(np.generic, "item tolist astype")
for _kind in SCALAR_TYPES:
    _register(_kind, Traits(_kind.__name__, elementwise=True))
for _function in vars(np).values():
    if type(_function) is np.ufunc:
        _register(_function, Traits(_function.__name__, elementwise=True), _function.nin)


@handles(type(np.mgrid).__getitem__, type(np.r_).__getitem__)
def _by_index_notation(r: Recorder, maker: Value, key: Value, /) -> Value:
    known = any(maker.real is each for each in (np.mgrid, np.ogrid, np.r_, np.c_))
    if not known or isinstance(key.real, str):  # a string names the caller's variables
        raise Stop(stops.UNKNOWN_CALL, f"indexing a {type(maker.real).__name__}")
    return host.apply(r, r.pin(maker).__getitem__, Traits("index notation"), [key], {})


def _before(*functions: Any) -> Callable[[_Declining], _Declining]:
    """The handler takes the callable and its arguments, and may decline by giving None."""

    def register(handler: _Declining) -> _Declining:
        for function in functions:
            handles(function)(_chained(handler, function, HANDLERS[id(function)]))
        return handler

    return register


def _chained(handler: _Declining, function: Any, earlier: Handler) -> Handler:
    def chained(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        for arg in args:
            if type(arg.real) in _INVOLVED:
                if found := handler(r, function, list(args), kwargs):
                    return found
                break
        try:
            return earlier(r, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:
                raise Stop(stops.UNSUPPORTED, f"this form of {function.__name__}") from None
            raise

    return chained


_LEFT_TO_NUMPY = (operator.add, operator.sub, operator.mul, operator.truediv)
_INVOLVED = SCALAR_TYPES | {np.ndarray}


@_before(*OPERATOR_METHODS, abs)
def _operator(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result | None:
    kinds = [type(arg.real) for arg in args]
    if kwargs or not 1 <= len(args) <= 2:
        return None
    if any(kind in operations.PLAIN_TENSORS for kind in kinds):
        # torch takes a NumPy scalar for a Python number, and NumPy leaves the operation to torch.
        if kinds[1:] == [np.ndarray] and function in _LEFT_TO_NUMPY:
            return _on_tensors(r, function, args)
        if np.ndarray in kinds or r.modes.mode_is_active():
            return None
        numbers = [_as_number(r, arg) for arg in args]
        return None if numbers == args else r.apply(function, numbers)
    if np.ndarray not in kinds and any(kind in (list, tuple, str, bytes) for kind in kinds):
        if function in (operator.mul, operator.imul):  # an int repeats a sequence
            counts = [_as_number(r, a) if isinstance(a.real, np.integer) else a for a in args]
            return None if counts == args else r.apply(function, counts)
        return None
    if not all(is_numpy(arg.real) or pure.is_plain(arg.real) for arg in args):
        return None
    writes = function in OUT_OF_PLACE and kinds[0] is np.ndarray
    if function in OUT_OF_PLACE and not writes:
        if kinds[0] is list:
            return None
        function = OUT_OF_PLACE[function]
    return _call(r, function, Traits(function.__name__, writes, elementwise=True), args, {})


def _as_number(r: Recorder, value: Value) -> Value:
    if type(value.real) not in SCALAR_TYPES or value.real.dtype.kind not in "iuf":
        return value
    if tensor := tensor_under(value):
        with conversions.as_a_part():
            return scalars.item(r, tensor)
    return host.apply(r, np.generic.item, Traits("item"), [value], {})


@_before(int, float, bool, operator.truth, operator.not_, operator.index, round)
@_before(math.floor, math.ceil)
def _convert(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result | None:
    if kwargs or not is_numpy(args[0].real):
        return None
    if tensor := tensor_under(args[0]):
        if function not in (int, float) or len(args) > 1 or args[0].real.ndim:
            raise Stop(stops.TENSOR_VALUE, f"{function.__name__}() of an array")
        with conversions.as_a_part():
            return r.apply(function, [scalars.item(r, tensor)])
    found = host.apply(r, function, Traits(function.__name__), args, {})
    return Constant(r.pin(found)) if function is operator.truth else found


def _reading_values(method: Any, read: Handler) -> None:
    earlier = HANDLERS[id(method)]

    @handles(method)
    def handler(r: Recorder, array: Value, /, *args: Value) -> Result:
        if args or (tensor := tensor_under(array)) is None:
            return earlier(r, array, *args)
        with conversions.as_a_part():
            return read(r, tensor)


for _owner in (np.ndarray, np.generic):
    _reading_values(_owner.item, scalars.item)
    _reading_values(_owner.tolist, scalars.to_list)


# Metadata


def _sizes(r: Recorder, array: Value) -> list[Value]:
    if type(array) is GraphArray:
        return sizes.of(r, array.args[0])
    return list(map(Constant, _exact(r, array).real.shape))


def _exact(r: Recorder, array: Value) -> Value:
    if r.type_of(array) is not np.ndarray:
        raise Stop(stops.UNSUPPORTED, f"a {type(array.real).__name__}")
    return array if type(array) is GraphArray else host.as_host_array(r, array)


_FIELDS = vars(np.ndarray)
gets(_FIELDS["shape"])(lambda r, array: sequences.new_tuple(_sizes(r, array)))
gets(_FIELDS["size"])(lambda r, array: sizes.product(r, _sizes(r, array)))
gets(_FIELDS["T"])(lambda r, array: r.call(Constant(np.ndarray.transpose), [array], {}))
for _name in ("dtype", "ndim", "itemsize"):
    gets(_FIELDS[_name])(lambda r, array, n=_name: Constant(getattr(_exact(r, array).real, n)))
for _name in ("real", "imag"):
    gets(_FIELDS[_name])(lambda r, array, n=_name: r.call(Constant(getattr(np, n)), [array], {}))


@handles(np.ndarray.__len__)
def _length(r: Recorder, array: Value, /) -> Value:
    every = _sizes(r, array)
    return every[0] if every else r.fail(len, array)


def _rows(array: Any, count: int) -> Iterator[Any]:
    for index in range(count):
        yield array[index]


@handles(np.ndarray.__iter__)
def _iterate(r: Recorder, array: Value, /) -> Result:
    every = _sizes(r, array)
    if not every:
        raise Stop(stops.RAISES, "iterating over an array")
    return r.run(_rows, array, every[0])


for _name in ("min", "max"):
    handles(vars(np.iinfo)[_name].fget)(
        lambda r, limits, /, n=_name: r.compute(getattr, limits, Constant(n))
    )


@handles(vars(np)["__getattr__"])
def _submodule(r: Recorder, name: Value, /) -> Value:
    """NumPy imports some of its parts when they are first named."""
    if pure.literal(r, name) != "random":
        raise Stop(stops.UNKNOWN_CALL, f"numpy.{name.real}")
    importlib.import_module("numpy.random")
    handlers.load()
    return loaded_module(r, "numpy.random")


# Tensors


@handles(torch.from_numpy)
def _from_numpy(r: Recorder, array: Value, /) -> Value:
    if r.type_of(array) is not np.ndarray:
        raise Stop(stops.UNKNOWN_CALL, "torch.from_numpy")
    return conversions.to_tensor(r, torch.from_numpy, [array], {})


@handles(*methods("numpy", tensors.TensorBase))
def _numpy(r: Recorder, tensor: Value, /, *, force: Value = FALSE) -> Value:
    return conversions.to_array(r, tensor, pure.literal(r, force))


def _taking_tensors(function: Any) -> None:
    earlier = HANDLERS[id(function)]

    @handles(function)
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        return earlier(r, *(_viewed_as_array(r, arg) for arg in args[:1]), *args[1:], **kwargs)


_taking_tensors(np.array)
_taking_tensors(np.asarray)


def _is_numpy_data(args: Arguments) -> bool:
    return (
        len(args) == 1
        and host.holds(args[0].real)
        and not host.holds(args[0].real, lambda item: isinstance(item, torch.Tensor))
    )


def _special(table: dict[str, Any], names: str) -> Callable[[_Declining], _Declining]:
    """The handler may decline by giving None."""

    def chained(handler: Any, earlier: Any) -> Any:
        return lambda *call: handler(*call) or (earlier and earlier(*call))

    def register(handler: _Declining) -> _Declining:
        table.update({name: chained(handler, table.get(name)) for name in names.split()})
        return handler

    return register


@_special(operations.SPECIAL_FUNCTIONS, "tensor as_tensor asarray")
def _from_data(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    return conversions.to_tensor(r, function, args, kwargs) if _is_numpy_data(args[:1]) else None


@_special(operations.SPECIAL_METHODS, "new_tensor")
def _new_tensor(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    if not _is_numpy_data(args[1:]):
        return None
    model = inputs.inspect(r, args[0]).real
    options: Keywords = {"dtype": Constant(model.dtype), "device": Constant(model.device)}
    options |= {name: value for name, value in kwargs.items() if not r.is_object(value, None)}
    return conversions.to_tensor(r, torch.tensor, args[1:], options)


@_special(operations.SPECIAL_METHODS, "new")
def _new(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    """Like the legacy constructors, it shares the array's memory if it can."""
    if kwargs or len(args) != 2 or r.type_of(args[1]) is not np.ndarray:
        return None
    model = inputs.inspect(r, args[0]).real
    options: Keywords = {"dtype": Constant(model.dtype), "device": Constant(model.device)}
    return conversions.to_tensor(r, torch.as_tensor, args[1:], options)


@_special(operations.SPECIAL_METHODS, "__getitem__ __setitem__")
def _index(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Result | None:
    if len(args) < 2 or not host.holds(args[1].real, lambda item: type(item) is np.ndarray):
        return None
    index = conversions.index_with_tensors(r, args[1])
    if host.holds(index.real, lambda item: type(item) is np.ndarray):
        return None
    return operations.call_method(r, method, method.__name__, [args[0], index, *args[2:]], kwargs)


_legacy_type, _tensor_class = CALLABLE_TYPES[tensors.LegacyTensorType], HANDLERS[id(torch.Tensor)]


@calls_instances_of(tensors.LegacyTensorType)
def _legacy(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    if kwargs or not _is_numpy_data(args):
        return _legacy_type(r, callee, args, kwargs)
    return _from_legacy(r, r.pin(callee), args[0])


@handles(torch.Tensor)
def _plain_legacy(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
    if kwargs or not _is_numpy_data(list(args)):
        return _tensor_class(r, *args, **kwargs)
    r.ask(tensors.default_device_type)
    return _from_legacy(r, torch.Tensor, args[0])


def _from_legacy(r: Recorder, cls: Any, data: Value) -> Value:
    if r.modes.mode_is_active():
        raise Stop(stops.UNSUPPORTED, "a legacy tensor constructor under a mode")
    if type(data.real) in SCALAR_TYPES:  # a size, which gives uninitialised memory
        r.pin(data)
    return conversions.to_tensor(r, cls, [data], {})


@handles(np.ndindex)
def _indices(r: Recorder, /, *shape: Value) -> Result:
    lengths = [pure.literal(r, each) for each in shape]
    if len(lengths) == 1 and isinstance(lengths[0], tuple):
        lengths = list(lengths[0])
    if not all(type(length) is int and length >= 0 for length in lengths):
        raise Stop(stops.UNSUPPORTED, "this form of ndindex")
    return r.call(Constant(itertools.product), [Constant(range(n)) for n in lengths], {})
