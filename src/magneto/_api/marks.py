"""Telling Magneto about a tensor before it is passed in. Tensors computed from it are unmarked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from magneto._torch import marks

if TYPE_CHECKING:
    from torch import Tensor


def mark_dynamic(
    t: Tensor,
    dim: int | Sequence[int],
    *,
    min: int | None = None,
    max: int | None = None,
    specialize_on: Sequence[int | Callable[[int], bool]] | None = None,
) -> None:
    """Makes the size of `dim` symbolic from the first call on.

    That call raises ShapeMarkError if the size is outside `min` to `max`, or if the code works for
    this one size only. `specialize_on` lists sizes, or predicates of a size, that get kernels of
    their own when they turn up.
    """
    for name, bound in (("min", min), ("max", max)):
        if bound is not None and (type(bound) is not int or bound < 0):
            raise ValueError(f"{name} must be None or an int of 0 or more, not {bound!r}")
    if min is not None and max is not None and min > max:
        raise ValueError(f"min={min} is greater than max={max}; swap them")
    chosen = specialize_on or ()
    if not isinstance(chosen, (list, tuple)) or not all(
        type(c) is int or callable(c) for c in chosen
    ):
        raise TypeError(f"specialize_on must be a list of sizes or predicates, not {chosen!r}")
    _mark(t, dim, (marks.DYNAMIC, min, max, tuple(chosen)))


def maybe_mark_dynamic(t: Tensor, dim: int | Sequence[int]) -> None:
    """Like `mark_dynamic`, but it is no error if the code needs the size to be a constant."""
    _mark(t, dim, (marks.MAYBE_DYNAMIC,))


def mark_static(t: Tensor, dim: int | Sequence[int] | None = None) -> None:
    """Keeps the size of `dim`, or of every dimension, a constant: each value gets its own graph."""
    _mark(t, range(_checked(t).ndim) if dim is None else dim, (marks.STATIC,))


def mark_static_address(t: Tensor, guard: bool = False) -> None:
    """Says that this very tensor is passed each time, so that CUDA graphs need not copy it.

    Passing another one is still right, so `guard`, which is torch's argument, changes nothing.
    """
    vars(_checked(t))[marks.STATIC_ADDRESS] = True


def _checked(t: Any) -> Tensor:
    import torch

    if not isinstance(t, torch.Tensor):
        raise TypeError(f"only a tensor can be marked, not a {type(t).__name__}")
    return t


def _mark(t: Tensor, dims: Any, mark: tuple[Any, ...]) -> None:
    ndim, marked = _checked(t).ndim, {}
    for dim in dims if isinstance(dims, (list, tuple, range)) else [dims]:
        if type(dim) is not int:
            raise TypeError(f"dim must be an int or a list of ints, not {dim!r}")
        if not -ndim <= dim < ndim:
            raise IndexError(f"cannot mark dimension {dim} of a tensor with {ndim} dimensions")
        marked[dim % ndim] = mark
    vars(t)[marks.DIMS] = vars(t).get(marks.DIMS, {}) | marked
