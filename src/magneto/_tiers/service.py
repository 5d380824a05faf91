"""What a worker process does: it compiles a job, and sends back the leanest form that is right."""

from __future__ import annotations

import gc
import os
import pickle
import traceback
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from magneto._backends.attempt import Attempt, NeedsConcreteValues
from magneto._backends.inputs import GraphInput
from magneto._backends.torch_compilers import Inductor
from magneto._backends.variants import SavedGraph, compile_variant
from magneto._tiers import layouts, names, trial
from magneto._tiers.built import Built, Failure, Form, load_lean
from magneto._tiers.job import GPU_VARIABLE, Job, worker_identity
from magneto._tiers.listing import Listing
from magneto._torch.inductor import CUDA_GRAPHS, setting_in_force
from magneto._torch.kernels import settings, startup
from magneto._torch.kernels.lean import LeanKernels
from magneto._torch.kernels.rewriting import NotLean

if TYPE_CHECKING:
    from magneto._torch.kernels.exporting import Export

identity = worker_identity
# Inductor adds operators when it is imported, and the user's process will not have those.
_PLAIN_OPERATORS = startup.registered_operators()
_SHARE_OF_FREE_MEMORY = 0.5


def prepare() -> None:
    gpu = os.environ.get(GPU_VARIABLE)
    startup.import_compiler(int(gpu) if gpu else None)


def work(request: bytes) -> tuple[bytes, bool]:
    try:
        job: Job = pickle.loads(request)
    except Exception:  # such as an operator that the user has added to one of torch's namespaces
        return names.dumps(Built(Form.LOCAL, [], remark=traceback.format_exc())), True
    try:
        with settings.adopted(job.process, job.ambient):
            reply = names.dumps(_build(job))
    except Exception as error:
        text = f"{type(error).__name__}: {str(error).strip()}"
        needs_values = isinstance(error, NeedsConcreteValues)
        reply = names.dumps(Failure(text, traceback.format_exc(), needs_values))
    return reply, job.cuda_device is None or _release_gpu()


def _build(job: Job) -> Built:
    from magneto._torch.kernels import exporting

    on_gpu = job.cuda_device is not None
    try:
        if on_gpu:
            torch.cuda.set_device(job.cuda_device)
            _leave_memory_to_the_user(layouts.devices_of(job.inputs))
        inputs = layouts.stand_ins(job.inputs, job.values if on_gpu else None)
    except RuntimeError:  # the GPU is full, or admits one process
        return Built(Form.LOCAL, [], remark=traceback.format_exc(), is_makeshift=True)
    # Inductor's own CUDA graphs are kept for training. They are set up by the compile itself.
    is_local = on_gpu and bool(setting_in_force(CUDA_GRAPHS, job.options)) and job.may_train
    options = job.options if is_local else {**job.options, CUDA_GRAPHS: False}
    with exporting.watching(bundle=not is_local) as modules:
        compiler, rebuild = partial(Inductor(), options=options), job.listing.to_fx
        variant = compile_variant(compiler, rebuild(), rebuild, inputs, may_run=False)
    attempt, conditions = variant.attempt, variant.conditions
    if attempt.product is None:
        return Built(Form.UNCOMPILED, conditions)
    if is_local:
        return Built(Form.LOCAL, [], remark="it trains under Inductor's CUDA graphs")

    try:
        export = exporting.Export(*attempt.product, modules)
        layers = pickle.loads(_LayerPickler.dumps(attempt.layers))
    except Exception:
        return Built(Form.LOCAL, [], remark=traceback.format_exc())
    try:
        lean = _lean_kernels(export, attempt, inputs, on_gpu)
        return Built(Form.LEAN, conditions, pickle.dumps(lean), layers)
    except NotLean as reason:
        remark, is_makeshift = f"The cause: {reason}.", False
    except Exception as error:
        remark, is_makeshift = traceback.format_exc(), isinstance(error, torch.OutOfMemoryError)
    try:
        kernels = pickle.dumps(export.bundled())
        return Built(Form.BUNDLED, conditions, kernels, layers, remark, is_makeshift)
    except Exception:
        return Built(Form.LOCAL, [], remark=traceback.format_exc())


def _lean_kernels(
    export: Export, attempt: Attempt, inputs: Sequence[GraphInput], on_gpu: bool
) -> LeanKernels:
    export.check_is_inference()
    if not on_gpu:
        lean = export.lean(_PLAIN_OPERATORS)
        load_lean(lean, use_cache=False)
        return lean
    assert attempt.product is not None
    expected = trial.run(attempt.product.compiled, attempt.layers, inputs)  # it tunes the kernels
    lean = export.lean(_PLAIN_OPERATORS)
    found = trial.run(load_lean(lean, use_cache=False), attempt.layers, inputs)
    trial.check_same(found, expected)
    return lean


class _LayerPickler(names.Pickler):
    """An FX graph would come back by tracing its own source."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, SavedGraph):
            return Listing.of_fx(value.rebuild().graph).__reduce__()
        return super().reducer_override(value)


def _leave_memory_to_the_user(devices: set[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            torch.cuda.set_per_process_memory_fraction(_SHARE_OF_FREE_MEMORY * free / total, device)


def _release_gpu() -> bool:
    """False if a failed assertion on the device has made it unusable for this process."""
    try:
        torch.cuda.synchronize()
        gc.collect()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
