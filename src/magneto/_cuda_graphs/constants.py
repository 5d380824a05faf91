"""Serves `torch.tensor(data, device=gpu)` under capture, where no copy from the CPU may happen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

MAKERS = (torch.tensor, torch.as_tensor)


class Constant(NamedTuple):
    """A call of one of the makers, with no argument that varies."""

    maker: Callable[..., torch.Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Constants(TorchFunctionMode):
    """Make it before the capture, enter it during, and keep it for as long as the graph."""

    def __init__(self, calls: Sequence[Constant]) -> None:
        distinct = {repr(call): call for call in calls}
        self._made = {key: c.maker(*c.args, **c.kwargs) for key, c in distinct.items()}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in MAKERS and not isinstance(args[0] if args else None, torch.Tensor):
            if (made := self._made.get(repr(Constant(function, args, kwargs)))) is not None:
                return made.clone()
        return function(*args, **kwargs)
