"""One call of a backend: what it is given, and the conditions under which its result holds."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from magneto._backends.adapters import Compiled
from magneto._backends.inputs import GraphInput, label_placeholders, make_examples
from magneto._backends.isolation import isolated
from magneto._backends.layers import Layer, noting_layers
from magneto._torch.compile_errors import asks_for_values, headline

Compiler = Callable[..., Any]
Accepts = Callable[[Sequence[Any]], bool]


class NeedsConcreteValues(Exception):
    """The backend cannot compile a size or a number that depends on the values in a tensor."""


class Product(NamedTuple):
    """What one of PyTorch's compilers returned, inside any layers of ours."""

    compiled: Compiled
    fakes: Sequence[Any]
    ambient: tuple[Any, ...]


@dataclass
class Attempt:
    """What the backends of ours report from inside a compile, however deep in a user's backend."""

    # Positions of the number inputs whose values were compiled in.
    pinned: set[int] = field(default_factory=set)
    floats_were_rewritten: bool = False
    communicates: bool = False  # with other ranks, so the graph may not be run a second time
    product: Product | None = None
    layers: list[Layer] = field(default_factory=list)  # the innermost first


@dataclass(frozen=True)
class Variant:
    compiled: Compiled
    conditions: list[str]  # source over `args`, the tuple of a call's arguments
    attempt: Attempt


current_attempt: ContextVar[Attempt | None] = ContextVar("current_attempt", default=None)


def is_symbolic(inputs: Sequence[GraphInput]) -> bool:
    return any(type(described.example) is int or described.dynamic_dims for described in inputs)


def call_backend(
    compiler: Compiler,
    gm: GraphModule,
    inputs: Sequence[GraphInput],
    attempt: Attempt,
    *,
    may_run_examples: bool,
) -> Variant:
    label_placeholders(gm, inputs)
    token = current_attempt.set(attempt)
    try:
        with isolated([described.example for described in inputs]), noting_layers(attempt.layers):
            examples = make_examples(inputs, may_be_run=may_run_examples)
            if is_symbolic(inputs):
                from magneto._backends.symbolic import compile_symbolic

                compiled, conditions = compile_symbolic(compiler, gm, inputs, examples)
            else:
                compiled, conditions = compiler(gm, examples), []
    except NeedsConcreteValues:
        raise
    except Exception as error:
        if asks_for_values(error):
            raise NeedsConcreteValues(headline(error)) from error
        raise
    finally:
        current_attempt.reset(token)
    if not callable(compiled):
        raise TypeError(
            f"The backend returned {type(compiled).__name__}, not a callable. "
            "Return a function that runs the graph, such as gm.forward."
        )
    conditions += [_same_value(index, inputs[index]) for index in sorted(attempt.pinned)]
    return Variant(compiled, conditions, attempt)


def _same_value(index: int, described: GraphInput) -> str:
    if described.is_float:
        # Unlike `==`, this tells -0.0 from 0.0 and matches NaN.
        return f"args[{index}].item().hex() == {described.example.item().hex()!r}"
    return f"args[{index}] == {described.example}"


def predicate(conditions: list[str]) -> Accepts | None:
    """None if any arguments will do."""
    if not conditions:
        return None
    source = (
        "def accepts(args):\n"
        "    try:\n"
        f"        return {' and '.join(f'({condition})' for condition in conditions)}\n"
        "    except (ArithmeticError, ValueError):\n"  # Such as a division by a size of 0.
        "        return False\n"
    )
    namespace = _GuardGlobals(vars(builtins), math=math, torch=torch)
    exec(compile(source, "<backend guards>", "exec"), namespace)
    accepts: Accepts = namespace["accepts"]
    return accepts


class _GuardGlobals(dict[str, Any]):
    """Few conditions need torch's helpers, and importing those takes seconds."""

    def __missing__(self, name: str) -> Any:
        from magneto._torch.fake_inputs import GUARD_GLOBALS

        return GUARD_GLOBALS[name]
