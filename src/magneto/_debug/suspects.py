"""Whether values that differ from eager's differ by no more than rounding."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_TIMES_WORSE = 3  # than the uncompiled graph's own error, which still counts as rounding
# A relative error that needs no explanation, by the size of a number in bytes.
_EPSILONS = {1: 1, 2: 2, 4: 128, 8: 1 << 16}


def _is_inexact(values: Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


def _tolerance(dtype: torch.dtype) -> float:
    return _EPSILONS[dtype.to_real().itemsize] * torch.finfo(dtype).eps


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _close(got: Tensor, want: Tensor) -> Tensor:
    if not _is_inexact(want):
        return got == want
    return torch.isclose(_wide(got), _wide(want), _tolerance(want.dtype), 0, equal_nan=True)


def are_close(got: Tensor, want: Tensor) -> bool:
    if got.shape != want.shape:
        return False
    return (want.itemsize > 1 and torch.equal(got, want)) or bool(_close(got, want).all())


def _largest(errors: Tensor) -> float:
    return float(errors.max()) if errors.numel() else 0.0


class Suspect:
    """The values of a compiled run, beside eager's and those of a float64 run, all of one shape.

    It is excused once some uncompiled run is about as far from the float64 one.
    """

    def __init__(self, got: Tensor, want: Tensor, exact: Tensor) -> None:
        self._got, self._want, self._exact = got, want, exact
        self._is_open = ~_close(got, want)
        self._worst = self._total = 0.0

    def compare_with(self, uncompiled: Tensor) -> None:
        if uncompiled.shape != self._want.shape:  # even its shape hangs on rounding
            self._is_open = torch.zeros_like(self._is_open)
            return
        errors = self._errors(uncompiled, 1 / _TIMES_WORSE)
        is_erratic = errors.isinf() if _is_inexact(self._want) else errors > 0
        self._is_open &= ~is_erratic
        errors = errors[errors.isfinite()]
        self._worst = max(self._worst, _largest(errors))
        self._total = max(self._total, self._sum(errors))

    @property
    def is_excused(self) -> bool:
        errors = self._errors(self._got, 1)[self._is_open]
        worst, total = _largest(errors), self._sum(errors)
        return worst <= _TIMES_WORSE * self._worst and total <= _TIMES_WORSE * self._total

    def _sum(self, errors: Tensor) -> float:
        return float(errors.norm() if _is_inexact(self._want) else errors.sum())

    def _errors(self, values: Tensor, tolerances: float) -> Tensor:
        """Less the tolerance, so that huge elements hide nothing. Infinite for a stray NaN."""
        if not _is_inexact(values):
            return (values != self._exact).double()
        wide, exact = _wide(values), _wide(self._exact)
        allowed = tolerances * _tolerance(values.dtype) * exact.abs()
        errors = ((wide - exact).abs() - allowed).clamp(min=0)
        rounded = _wide(exact.to(values.dtype))
        is_same = (wide == rounded) | (wide.isnan() & rounded.isnan())
        errors = errors.where(wide.isfinite() & rounded.isfinite(), math.inf)
        return errors.masked_fill(is_same, 0)

    @property
    def gap(self) -> float:
        """The largest difference from eager's values that rounding does not explain."""
        if not _is_inexact(self._want):
            return 0.0
        gaps = (_wide(self._got) - _wide(self._want)).abs()[self._is_open]
        return _largest(gaps.nan_to_num(math.inf, math.inf))

    def describe(self, has_reference: bool) -> str:
        errors = self._errors(self._got, 1).masked_fill(~self._is_open, 0)
        at = tuple(int(each) for each in torch.unravel_index(errors.argmax(), errors.shape or (1,)))
        at = at[: errors.dim()]
        got, want, exact = (each[at].item() for each in (self._got, self._want, self._exact))
        place = f" at {list(at)}" if at else ""
        if not _is_inexact(self._want):
            count = f"{int(errors.sum())} of {errors.numel()} elements differ"
            return f"is {got}{place}, and {want} uncompiled ({count})"
        text = f"is {got:.7g}{place}, and {want:.7g} uncompiled"
        if not has_reference:
            return text
        compiled, uncompiled = abs(got - exact), abs(want - exact)
        return f"{text} (errors against a float64 run: {compiled:.2g} and {uncompiled:.2g})"
