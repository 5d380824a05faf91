"""The entries of the registry, one module for each family of callables."""

from __future__ import annotations

import importlib
import sys

from magneto._torch import distributed

_FAMILIES = [
    "handlers.primitives",
    "handlers.objects",
    "handlers.frames",
    "handlers.listing",
    "handlers.classes",
    "handlers.type_expressions",
    "handlers.callables",
    "handlers.library",
    "handlers.operators",
    "handlers.conversions",
    "handlers.formatting",
    "handlers.reductions",
    "handlers.lists",
    "handlers.dicts",
    "handlers.frozendicts",
    "handlers.sets",
    "handlers.iteration",
    "handlers.exceptions",
    "handlers.deferred",
    "handlers.state",
    "handlers.draws",
    "handlers.clocks",
    "polyfills.builtins",
    "polyfills.copying",
    "polyfills.dicts",
    "polyfills.itertools",
    "polyfills.library",
    "polyfills.sequences",
    "polyfills.sets",
    "polyfills.text",
    "polyfills.iterators",
    "tensors.assumptions",
    "tensors.checkpoints",
    "tensors.constructors",
    "tensors.copies",
    "tensors.extensions",
    "tensors.gradients",
    "tensors.grouping",
    "tensors.higher_order",
    "tensors.hooks",
    "tensors.indexing",
    "tensors.leaves",
    "tensors.metadata",
    "tensors.methods",
    "tensors.modules",
    "tensors.packing",
    "tensors.squeezing",
    "tensors.switches",
    "tensors.transforms",  # last, since it keeps some of the others out of transforms
]
# Loaded only if the program has imported the library.
_LIBRARIES = {
    "numpy": "libraries.arrays.handlers",
    "numpy.random": "libraries.arrays.draws",
    "einops": "libraries.einops",
    "triton": "libraries.triton",
    "torch.nn.attention.flex_attention": "tensors.flex_attention",
    "torch._dynamo": "tensors.optimizers",  # which any optimizer imports as it is made
    "magneto._torch.custom_backward": "tensors.custom_functions",  # as a stored trace may have
}
_WITH_PROCESS_GROUP = {
    "torch.nn.parallel": "distributed.data_parallel",
    "torch.distributed": "distributed.collectives",
    "torch.distributed.fsdp": "distributed.sharding",
    "torch.distributed.tensor": "distributed.dtensors",
}


def load() -> None:
    wanted = [*_FAMILIES, *(family for name, family in _LIBRARIES.items() if name in sys.modules)]
    if distributed.is_initialized():
        wanted += (family for name, family in _WITH_PROCESS_GROUP.items() if name in sys.modules)
    for family in wanted:
        name = f"magneto._record.{family}"
        if name not in sys.modules or getattr(sys.modules[name].__spec__, "_initializing", False):
            importlib.import_module(name)
