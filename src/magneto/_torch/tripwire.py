"""Raises an exception from inside whichever tensor operation runs next."""

from __future__ import annotations

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class Tripwire(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, error: BaseException) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.error: BaseException | None = error  # None once it has been raised

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        error, self.error = self.error, None
        if error is not None:
            raise error
        return op(*args, **(kwargs or {}))
