"""Loads the entries of the registry for torch."""

from magneto._record.tensors import (
    assumptions,
    checkpoints,
    constructors,
    copies,
    custom_functions,
    extensions,
    gradients,
    indexing,
    leaves,
    metadata,
    methods,
    modules,
    packing,
    squeezing,
    switches,
)

# Imported for the handlers that they register.
__all__ = [
    "assumptions",
    "checkpoints",
    "constructors",
    "copies",
    "custom_functions",
    "extensions",
    "gradients",
    "indexing",
    "leaves",
    "metadata",
    "methods",
    "modules",
    "packing",
    "squeezing",
    "switches",
]
