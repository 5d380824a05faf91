"""Loads the entries of the registry for torch."""

from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.tensors import (
    assumptions,
    checkpoints,
    constructors,
    copies,
    extensions,
    gradients,
    grouping,
    higher_order,
    hooks,
    indexing,
    leaves,
    metadata,
    methods,
    modules,
    packing,
    squeezing,
    switches,
)
from magneto._record.values import Result, Value
from magneto._torch.tensors import APPLY_FUNCTION

# Imported for the handlers that they register.
__all__ = [
    "assumptions",
    "checkpoints",
    "constructors",
    "copies",
    "extensions",
    "gradients",
    "grouping",
    "higher_order",
    "hooks",
    "indexing",
    "leaves",
    "metadata",
    "methods",
    "modules",
    "packing",
    "squeezing",
    "switches",
]


@handles(APPLY_FUNCTION)
def _apply_custom_function(r: Recorder, cls: Value, /, *args: Value) -> Result:
    from magneto._record.tensors import custom_functions  # slow, as it defines an operator

    return custom_functions.apply(r, cls, *args)
