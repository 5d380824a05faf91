"""What generated code calls to rebuild objects and to write to them."""

from __future__ import annotations

import functools
import itertools
import operator
import random
import types
from collections.abc import Iterator
from typing import Any

import torch

from magneto._interp import generators
from magneto._torch import tensors
from magneto._trace.checks import ABSENT, namespace_of


def read_field(owner: type, name: str, obj: Any) -> Any:
    """A slot or C field, past anything that a subclass puts in its way; ABSENT if it is unset."""
    try:
        return namespace_of(owner)[name].__get__(obj)
    except (AttributeError, ValueError):
        return ABSENT


def write_field(owner: type, name: str, obj: Any, value: Any) -> None:
    descriptor = namespace_of(owner)[name]
    if value is not ABSENT:
        descriptor.__set__(obj, value)
    elif read_field(owner, name, obj) is not ABSENT:
        descriptor.__delete__(obj)


def instance_dict(obj: Any) -> dict[str, Any]:
    return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]


def skip(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    next(itertools.islice(iterator, count, count), None)
    return iterator


def exhausted(iterator: Iterator[Any]) -> Iterator[Any]:
    for _ in iterator:
        pass
    return iterator


def positioned(iterator: Any, index: int) -> Any:
    iterator.__setstate__(index)
    return iterator


def bind(descriptor: Any, obj: Any) -> Any:
    """A C method, bound to an object or, if it is a class method, to a class."""
    if type(descriptor) is types.ClassMethodDescriptorType:
        return descriptor.__get__(None, obj)
    if obj is None:  # which `__get__` takes to mean that there is no instance
        return getattr(None, descriptor.__name__)
    return descriptor.__get__(obj, type(obj))


def new_generator(name: str, qualname: str) -> Any:
    """A generator with nothing left to run, until it is given a frame."""
    state = generators.GeneratorState(generators.FINISHED, ())
    return generators.new_generator(state, name, qualname)


def set_generator(generator: Any, position: Any, slots: tuple[Any, ...]) -> None:
    state = generators.state_of(generator)
    if state is not None:
        state.position, state.slots = position, slots
        if position is generators.FINISHED and not generator.gi_running:
            generator.close()  # so that native code sees it as closed


def as_subclass(tensor: torch.Tensor, cls: type[torch.Tensor]) -> torch.Tensor:
    with tensors.no_overrides():
        return tensor.as_subclass(cls)


def float_tensor(value: float) -> torch.Tensor:
    """How a float that varies gets into a graph."""
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


def shuffled(generator: random.Random, items: tuple[Any, ...]) -> list[Any]:
    random.Random.shuffle(generator, result := list(items))
    return result


def new_partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    made = functools.partial(print)
    made.__setstate__((function, args, keywords, None))  # type: ignore[attr-defined]
    return made


def new_methodcaller(args: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    return operator.methodcaller(*args, **dict(keywords))


def methodcaller_parts(caller: Any) -> tuple[Any, ...]:
    """The inverse of `effects.new_methodcaller`."""
    maker, args = caller.__reduce__()
    if maker is operator.methodcaller:
        return args, ()
    return (*maker.args, *args), tuple(maker.keywords.items())
