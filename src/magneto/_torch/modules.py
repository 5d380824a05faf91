"""The private parts of `nn.Module` that every module call goes through."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch.distributions import utils
from torch.nn.modules import lazy, transformer
from torch.nn.modules import module as _source
from torch.nn.modules.module import Module

from magneto._marks import DISABLED_MODULE
from magneto._torch import tensors

CALL = Module.__dict__["__call__"]
CALL_IMPL = Module.__dict__["_call_impl"]
GETATTR = Module.__dict__["__getattr__"]
LAZY_PROPERTY_OF_CLASS = utils._lazy_property_and_property
INITIALIZE_LAZY_MODULE = lazy.LazyModuleMixin._infer_parameters
DETECT_CAUSAL_MASK = transformer._detect_is_causal_mask
# Once `torch.compile` has run, closures of these names wrap `__init__` and `__setstate__`. All that
# they add is a note for Dynamo, and each holds just the original.
DYNAMO_WRAPPERS = "install_generation_tagging_init.<locals>.patched_"
TABLES = ("_parameters", "_buffers", "_modules")
CALL_IMPL_NAME = "_call_impl"
COMPILED_CALL_NAME = "_compiled_call_impl"
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
HOOK_TABLE_TYPES = (dict, OrderedDict)
CALL_ATTRIBUTES = (*HOOK_TABLES, CALL_IMPL_NAME, COMPILED_CALL_NAME, DISABLED_MODULE)
GLOBALS = vars(_source)
_GLOBAL_TABLES = tuple(f"_global{name}" for name in HOOK_TABLES)


def has_no_hooks(namespace: dict[str, Any]) -> bool:
    """Whether the module with this `__dict__` goes straight from `__call__` to `forward`."""
    return not (
        namespace["_forward_hooks"]
        or namespace["_forward_pre_hooks"]
        or namespace["_backward_hooks"]
        or namespace["_backward_pre_hooks"]
        or CALL_IMPL_NAME in namespace
        or COMPILED_CALL_NAME in namespace
        or DISABLED_MODULE in namespace
    )


def hook_tables(namespace: dict[str, Any]) -> list[Any]:
    return [namespace[name] for name in HOOK_TABLES]


def has_no_global_hooks() -> bool:
    return not any(map(GLOBALS.__getitem__, _GLOBAL_TABLES))


def global_hook_tables() -> list[Any]:
    return [GLOBALS[name] for name in _GLOBAL_TABLES]


def has_flat_weights(rnn: Any) -> bool:
    """Whether `flatten_parameters` has nothing left to do."""
    weights = [weight for weight in rnn._flat_weights if weight is not None]
    with tensors.no_overrides():
        return len({tensors.storage_id(weight) for weight in weights if weight.is_cuda}) <= 1
