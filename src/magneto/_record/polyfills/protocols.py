"""The steps that CPython takes around a special method."""

from __future__ import annotations

import sys
import types
from typing import Any, NoReturn

from magneto._bytecode.primitives import (
    call_with,
    claims_iteration,
    report_unraisable,
    special_method,
    type_name,
)
from magneto._interp import generators
from magneto._trace.checks import NO_ATTRIBUTE

_CLOSE_GIVES_RESULT = sys.version_info >= (3, 13)


def call_for_effect(function: Any, args: tuple[Any, ...]) -> None:
    function(*args)


def call_special(obj: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return special_method(obj, name)(*args, **kwargs)


def special_for_effect(obj: Any, name: str, args: tuple[Any, ...]) -> None:
    special_method(obj, name)(*args)


def call_natively(function: Any, *args: Any) -> Any:
    """For arguments that the real function has its own complaint about."""
    return function(*args)


def call_with_list(function: Any, *args: Any) -> Any:
    """The last argument is an iterable."""
    return function(*args[:-1], list(args[-1]))


def call_with_iterable(callee: Any, args: Any, kwargs: Any) -> Any:
    if not claims_iteration(args):
        call_natively(call_with, callee, args, kwargs)
    return callee(*tuple(args)) if kwargs is None else callee(*tuple(args), **kwargs)


def call_with_names(function: Any, names: tuple[str, ...], *args: Any) -> Any:
    return function(*args[: -len(names)], **dict(zip(names, args[-len(names) :], strict=True)))


# Attributes


def get_or_fall_back(getter: Any, args: tuple[Any, ...], obj: Any, name: str) -> Any:
    try:
        return getter(*args)
    except AttributeError:
        pass
    return fall_back(obj, name)


def fall_back(obj: Any, name: str) -> Any:
    try:
        return special_method(obj, "__getattr__")(name)
    except AttributeError as error:
        if error.name is None and error.obj is None:
            error.name, error.obj = name, obj
        raise


def attribute_or(obj: Any, name: str, default: Any) -> Any:
    try:
        return getattr(obj, name)
    except AttributeError:
        return default


def has_attribute(obj: Any, name: str) -> bool:
    return getattr(obj, name, NO_ATTRIBUTE) is not NO_ATTRIBUTE


def variables_of(obj: Any) -> Any:
    if (found := getattr(obj, "__dict__", NO_ATTRIBUTE)) is NO_ATTRIBUTE:
        raise TypeError("vars() argument must have __dict__ attribute")
    return found


def apply_itemgetter(obj: Any, keys: tuple[Any, ...]) -> Any:
    return obj[keys[0]] if len(keys) == 1 else tuple([obj[key] for key in keys])


def apply_attrgetter(obj: Any, paths: tuple[str, ...]) -> Any:
    found = []
    for path in paths:
        current = obj
        for name in path.split("."):
            current = getattr(current, name)
        found.append(current)
    return found[0] if len(found) == 1 else tuple(found)


def apply_methodcaller(obj: Any, args: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    return getattr(obj, args[0])(*args[1:], **dict(keywords))


# Classes


def construct(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    obj = cls.__new__(cls, *args, **kwargs)
    if not type.__subclasscheck__(cls, type(obj)) or type(obj).__init__ is object.__init__:
        return obj
    return initialise(obj, args, kwargs)


def initialise(obj: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = special_method(obj, "__init__")(*args, **kwargs)
    if result is not None:
        raise TypeError(f"__init__() should return None, not '{type_name(type(result))}'")
    return obj


def new_tuple(cls: Any, iterable: Any = ()) -> Any:
    return tuple_of_class(cls, tuple(iterable))


def tuple_of_class(cls: Any, items: tuple[Any, ...]) -> Any:
    return tuple.__new__(cls, items)


def subscript_class(cls: Any, key: Any) -> Any:
    return cls.__class_getitem__(key)


def test_any(test: Any, subject: Any, options: tuple[Any, ...]) -> bool:
    for option in options:
        if test(subject, option):
            return True
    return False


def test_by_method(obj: Any, name: str, subject: Any) -> bool:
    return bool(special_method(obj, name)(subject))


def is_disguised_instance(obj: Any, cls: type) -> bool:
    claimed = getattr(obj, "__class__", None)
    return claimed is not type(obj) and isinstance(claimed, type) and issubclass(claimed, cls)


# Operators


def try_methods(attempts: Any, fallback: Any, symbol: str, left: Any, right: Any) -> Any:
    for method, receiver, other in attempts:
        kind = type(method)
        if kind is types.FunctionType or kind is types.WrapperDescriptorType:
            result = method(receiver, other)  # `__get__` would not bind it to None
        elif hasattr(kind, "__get__"):
            try:
                bound = kind.__get__(method, receiver, type(receiver))
            except AttributeError:
                if fallback is not compare_by_default:
                    raise
                continue  # a comparison that cannot be looked up counts as missing
            result = bound(other)
        else:
            result = method(other)
        if result is not NotImplemented:
            return result
    return fallback(symbol, left, right)


def unsupported(symbol: str, left: Any, right: Any) -> NoReturn:
    kinds = f"'{type_name(type(left))}' and '{type_name(type(right))}'"
    raise TypeError(f"unsupported operand type(s) for {symbol}: {kinds}")


def compare_by_default(symbol: str, left: Any, right: Any) -> bool:
    if symbol == "==":
        return left is right
    if symbol == "!=":
        return left is not right
    kinds = f"'{type_name(type(left))}' and '{type_name(type(right))}'"
    raise TypeError(f"'{symbol}' not supported between instances of {kinds}")


def negate_equality(left: Any, right: Any) -> Any:
    equal = special_method(left, "__eq__")(right)
    return equal if equal is NotImplemented else not equal


def negate(value: Any) -> bool:
    return False if value else True


def truth_by_bool(obj: Any) -> bool:
    result = special_method(obj, "__bool__")()
    if type(result) is not bool:
        raise TypeError(f"__bool__ should return bool, returned {type_name(type(result))}")
    return True if result else False


def truth_by_length(obj: Any) -> bool:
    return True if len(obj) else False


def length(obj: Any) -> int:
    result = special_method(obj, "__len__")()
    if type(result) is not int:
        result = range(result).stop  # as `operator.index`, but never a bool
    if result < 0:
        raise ValueError("__len__() should return >= 0")
    if result > sys.maxsize:
        raise OverflowError("cannot fit 'int' into an index-sized integer")
    return result  # type: ignore[no-any-return]


def convert(function: Any, obj: Any, name: str, kind: type) -> Any:
    result = special_method(obj, name)()
    if type(result) is kind:
        return result
    return call_natively(_convert_odd_result, function, type(obj), name, result)


def _convert_odd_result(function: Any, cls: type, name: str, result: Any) -> Any:
    """CPython's own error, or its warning and conversion."""
    return function(type(cls.__name__, (), {name: lambda self: result})())


def format_by_method(obj: Any, spec: str) -> Any:
    result = special_method(obj, "__format__")(spec)
    if not issubclass(type(result), str):
        raise TypeError(f"__format__ must return a str, not {type_name(type(result))}")
    return result


def hash_by_method(obj: Any) -> int:
    result = special_method(obj, "__hash__")()
    if not isinstance(result, int):
        raise TypeError("__hash__ method should return an integer")
    return result if result != -1 and -sys.maxsize - 1 <= result <= sys.maxsize else hash(result)


def hash_of_tuple(items: tuple[Any, ...]) -> int:
    return combine_hashes(tuple([hash(item) for item in tuple.__iter__(items)]))


class _Hashed(int):
    def __hash__(self) -> int:
        return int(self)


def combine_hashes(hashes: tuple[int, ...]) -> int:
    return hash(tuple(map(_Hashed, hashes)))


def contains_by_iterating(container: Any, item: Any) -> bool:
    for member in container:
        if member is item or member == item:
            return True
    return False


def vouch(key: Any) -> Any:
    """Tells the recorder that which entry this key finds has been traced."""
    return key


def call_with_found_key(function: Any, table: Any, key: Any, stored: Any, rest: Any) -> Any:
    wanted = hash(key)
    for candidate in stored:
        if candidate is key or (hash(candidate) == wanted and candidate == key):
            return function(table, vouch(candidate), *rest)
    return function(table, vouch(key), *rest)


# Iterators and generators


def iterate(iterable: Any) -> Any:
    iterator = special_method(iterable, "__iter__")()
    if special_method(iterator, "__next__") is None:
        raise TypeError(f"iter() returned non-iterator of type '{type_name(type(iterator))}'")
    return iterator


def next_or(iterator: Any, default: Any) -> Any:
    try:
        return next(iterator)
    except StopIteration:
        return default


def throw_normalised(generator: Any, kind: Any, value: Any = None, traceback: Any = None) -> Any:
    if traceback is not None and type(traceback) is not types.TracebackType:
        raise TypeError("throw() third argument must be a traceback object")
    if issubclass(type(kind), BaseException):
        if value is not None:
            raise TypeError("instance exception may not have a separate value")
        value = kind
    elif not isinstance(kind, type) or not issubclass(kind, BaseException):
        raise TypeError(
            "exceptions must be classes or instances deriving from BaseException, "
            f"not {type_name(type(kind))}"
        )
    elif not isinstance(value, kind):
        value = kind(*(() if value is None else value if type(value) is tuple else (value,)))
    return generator.throw(value if traceback is None else value.with_traceback(traceback))


def generator_attribute(generator: Any, name: str) -> Any:
    return generators.attribute(generator, name)


def close_generator(generator: Any) -> Any:
    try:
        generator.throw(GeneratorExit())
    except GeneratorExit:
        return None
    except StopIteration as stop:
        return stop.value if _CLOSE_GIVES_RESULT else None
    raise RuntimeError("generator ignored GeneratorExit")


def close_then_call(generator: Any, callee: Any, args: Any, kwargs: Any) -> Any:
    try:
        generator.close()
    except Exception as error:
        report_unraisable(error)
    return callee(*args, **kwargs)


def exception_info(exception: Any) -> tuple[Any, Any, Any]:
    if exception is None:
        return None, None, None
    return type(exception), exception, exception.__traceback__
