"""Which mark a callable has: one of Magneto's, or one left by `torch.compiler` or Dynamo.

Guards call this, so it runs no code of the user's and imports nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch

from magneto import _marks
from magneto._config import config

# Libraries leave this mark to get round Dynamo, on functions that fit no graph as well.
ALLOWED_BY_TORCH = "allowed by torch"
WRAPPER_NAMES = frozenset(
    {"_fn", "nonrecursive_disable_wrapper", "wrapped", "inner"}
    | {_marks.DISABLED_CODE.co_name, _marks.SKIPPED_CODE.co_name}
)
TORCH_GLOBALS = vars(torch)  # it gains `_dynamo` once that has been imported whole

_ID_SETS = {
    "_disallowed_callable_ids": _marks.DISALLOWED,
    "_nonstrict_trace_callable_ids": None,  # its wrapper is traced through
    "_allowed_callable_ids": ALLOWED_BY_TORCH,
    "_polyfilled_function_ids": _marks.SUBSTITUTED,
}
_id_sets: list[tuple[set[int], str | None]] = []
dynamo_changes = {"count": 0}  # guards can watch a dict, and not a set


class Wrapper(NamedTuple):
    """The cells that hold its parts, by name."""

    kind: str | None  # DISALLOWED for a break, SKIPPED, or None to trace what it wraps
    function: str
    reason: str | None = None


_OWN_WRAPPERS = {
    _marks.DISABLED_CODE: Wrapper(_marks.DISALLOWED, "function", "reason"),
    _marks.SKIPPED_CODE: Wrapper(_marks.SKIPPED, "function"),
}
_DYNAMO_WRAPPERS = {
    "DisableContext.__call__.<locals>._fn": Wrapper(_marks.DISALLOWED, "fn"),
    "get_nonrecursive_disable_wrapper.<locals>.nonrecursive_disable_wrapper": Wrapper(
        _marks.SKIPPED, "fn"
    ),
    "nonstrict_trace.<locals>.wrapped": Wrapper(None, "traceable_fn"),
    # Such as `dont_skip_tracing`, which sets something of Dynamo's own for the call.
    "wrap_dunder_call_ctx_manager.<locals>.inner": Wrapper(None, "func"),
}
# The frames between a caller and a module's `forward`, or a tensor operation's kernel.
_PLUMBING = frozenset(
    {"torch._tensor", "torch.functional", "torch.nn.functional", "torch._jit_internal"}
    | {"torch.nn.modules.module"}
)


def wrapper_of(function: FunctionType) -> Wrapper | None:
    """By its code, as `functools.wraps` copies the attributes to any other wrapper."""
    code = function.__code__
    if _is_dynamos(function):
        found = _DYNAMO_WRAPPERS.get(code.co_qualname)
        return found if found and found.function in code.co_freevars else None
    return _OWN_WRAPPERS.get(code)


def without_disable(function: Any) -> Any:
    """What `disable` was given, if this is its wrapper."""
    while type(function) is FunctionType and (wrapper := wrapper_of(function)) and wrapper.kind:
        index = function.__code__.co_freevars.index(wrapper.function)
        function = (function.__closure__ or ())[index].cell_contents
    return function


def reason_of(wrapper: FunctionType) -> Any:
    return wrapper.__dict__.get("_torchdynamo_disable_msg")


def is_plumbing(function: FunctionType) -> bool:
    return function.__globals__.get("__name__") in _PLUMBING


def has_kind(target: Any, kind: str | None) -> bool:
    return kind_of(target) == kind


def kind_of(target: Any) -> str | None:
    key = id(target)
    if key in _marks.table:
        return _marks.table[key].kind
    if _id_sets or ("_dynamo" in TORCH_GLOBALS and _find_id_sets()):
        for ids, kind in _id_sets:
            if key in ids:
                return _kind_in_dynamo(target, kind)
    if type(target) is FunctionType and (attributes := target.__dict__):
        if "_torchdynamo_orig_callable" in attributes:  # a wrapper, with copies of the others
            return None
        if attributes.get("_torchdynamo_disable") is True:
            return _marks.SKIPPED
        if attributes.get("_dynamo_marked_constant") is True and not wrapper_of(target):
            return _marks.CONSTANT
    return None


def substitute_of(target: Any) -> Any:
    """Raises LookupError or AttributeError if it has none."""
    if id(target) in _marks.table:
        return _marks.table[id(target)].substitute
    return _polyfill_of(target).__torch_dynamo_polyfill__


def _polyfill_of(target: Any) -> Any:
    variable = sys.modules["torch._dynamo.variables"].PolyfilledFunctionVariable
    return variable._get_polyfill_handlers()[target]


def _kind_in_dynamo(target: Any, kind: str | None) -> str | None:
    """The marks that Dynamo makes for its own tracer do not count."""
    if kind != _marks.SUBSTITUTED:
        return None if _is_dynamos(target) else kind
    try:
        polyfill = _polyfill_of(target)
        if _is_dynamos(polyfill.__torch_dynamo_polyfill__):
            return None
        return _marks.FOLDED if polyfill.__torch_dynamo_can_constant_fold_through__ else kind
    except (LookupError, AttributeError):
        return None


def _is_dynamos(function: Any) -> bool:
    home = function.__globals__.get("__name__") if type(function) is FunctionType else None
    return type(home) is str and home.startswith("torch._dynamo.")


def _find_id_sets() -> bool:
    rules, found = sys.modules.get("torch._dynamo.trace_rules"), []
    for name, kind in _ID_SETS.items():
        ids: Any = getattr(rules, name, None)
        if hasattr(ids, "function_ids"):
            ids.add, ids.remove = _counting(ids.add), _counting(ids.remove)
            found.append((ids(), kind))
    _id_sets[:] = found or [(set(), None)]
    return True


def _counting(change: Callable[[int], None]) -> Callable[[int], None]:
    def counted(key: int) -> None:
        change(key)
        dynamo_changes["count"] += 1

    return counted


def wants_compliant_operators() -> bool:
    return config.only_allow_pt2_compliant_ops


def dynamo_wants_them() -> bool:
    """Too slow for a guard."""
    settings = sys.modules.get("torch._dynamo.config")
    return bool(getattr(settings, "only_allow_pt2_compliant_ops", False))
