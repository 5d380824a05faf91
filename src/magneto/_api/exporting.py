"""`export`. It checks its arguments, and loads the rest only then."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Example = tuple[Sequence[Any], Mapping[str, Any] | None]


def export(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    examples: Sequence[Example] | None = None,
) -> ExportedProgram:
    """Records `model(*args, **kwargs)` as one graph that runs without Magneto or the model's code.

    `dynamic_shapes` declares with `torch.export.Dim`s which sizes may vary. Or else `examples`,
    more pairs of `(args, kwargs)`, shows it. Raises ExportError if one graph cannot hold the call.
    """
    if not callable(model):
        raise TypeError(f"export takes a module or a function, not a {type(model).__name__}.")
    if dynamic_shapes is not None and examples:
        raise ValueError("Pass either dynamic_shapes or examples, not both.")
    others = []
    for index, example in enumerate(examples or ()):
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise TypeError(f"examples[{index}] must be a pair (args, kwargs), as in ((x,), {{}}).")
        others.append(_checked(*example, f" of examples[{index}]"))
    from magneto._export import program

    return program.export(model, _checked(args, kwargs, ""), dynamic_shapes, others)


def _checked(args: Any, kwargs: Any, where: str) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args{where} must be a tuple such as (x,), not a {type(args).__name__}.")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs{where} must be a dict or None, not a {type(kwargs).__name__}.")
    return args, kwargs or {}
