"""How an argument has to lie in memory, once the code has asked how the example does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from magneto._torch import tensors


class Layout(NamedTuple):
    """With neither an order nor strides, it is the contiguous one."""

    order: tuple[int, ...] = ()  # of the dimensions, from the outermost, if it has no gaps
    strides: tuple[int, ...] = ()

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        if tensor.is_contiguous():
            return Layout()
        order = tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        is_dense = tensor.permute(order).is_contiguous()
        return Layout(order=order) if is_dense else Layout(strides=tensor.stride())

    def fits(self, tensor: torch.Tensor) -> bool:
        if self.order:
            return not tensor.is_contiguous() and tensor.permute(self.order).is_contiguous()
        if self.strides:
            return not tensor.is_contiguous() and tensor.stride() == self.strides
        return tensor.is_contiguous()

    def condition(self, source: str) -> str:
        """`fits`, as Python."""
        is_contiguous = f"{source}.is_contiguous()"
        if self.order:
            return f"(not {is_contiguous} and {source}.permute({self.order}).is_contiguous())"
        if self.strides:
            return f"(not {is_contiguous} and {source}.stride() == {self.strides})"
        return is_contiguous

    def description(self) -> str:
        if self.order:
            kind = f"a tensor that is contiguous only after permute{self.order}"
        elif self.strides:
            kind = f"a tensor that is not contiguous, with the strides {self.strides}"
        else:
            kind = "a contiguous tensor"
        return f"{kind}, as the code asks about its layout"


def asked_of(values: Sequence[Any], storages: set[int]) -> dict[int, Layout]:
    """By position, for the values that lie on one of the storages."""
    return {
        index: Layout.of(value)
        for index, value in enumerate(values)
        if storages and isinstance(value, torch.Tensor) and tensors.is_ordinary(value)
        if tensors.storage_id(value) in storages
    }
