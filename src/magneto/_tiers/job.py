"""All that one compile depends on: what a worker is sent, and the key of what it builds."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from magneto._backends.inputs import GraphInput
from magneto._store.environment import environment_key
from magneto._tiers import layouts
from magneto._tiers.listing import Listing
from magneto._tiers.names import NotPortable, describe
from magneto._torch import ambient, backward
from magneto._torch.ambient import Ambient
from magneto._torch.kernels import settings
from magneto._workers.process import Launch

GPU_VARIABLE = "MAGNETO_WORKER_GPU"  # the one that a new worker is likely to need


@dataclass
class Job:
    listing: Listing
    inputs: list[GraphInput]  # without their memory
    ambient: Ambient
    options: dict[str, Any]
    process: settings.ProcessSettings
    cuda_device: int | None  # the current one, if the graph uses any
    # Of some inputs, for the trial run on a GPU. They are no part of the key.
    values: dict[int, bytes] = field(default_factory=dict)

    @staticmethod
    def of(
        listing: Listing,
        inputs: Sequence[GraphInput],
        state: Ambient,
        options: Mapping[str, Any],
        *,
        must_repeat: bool,
    ) -> Job:
        """Raises NotPortable."""
        process = settings.current()
        if settings.caches_are_disabled(process):
            raise NotPortable("torch's caches are disabled, and a worker's result comes by them")
        if not settings.default_tensor_type_is_cpu():
            raise NotPortable("the default tensor type is a GPU's, which a worker does not adopt")
        described = layouts.without_memory(inputs)
        uses_cuda = any(device.type == "cuda" for device in layouts.devices_of(described)) or (
            "cuda" in listing.identity and torch.cuda.is_available()
        )
        device = torch.cuda.current_device() if uses_cuda else None
        if uses_cuda and must_repeat and not any("tun" in name for name in options):
            options = {"deterministic": True, **options}  # no timing that could change rounding
        job = Job(listing, described, state, dict(options), process, device)
        assert job.key
        return job

    @cached_property
    def key(self) -> str:
        """Shared by the variants of a graph whose sizes or numbers vary."""
        identity, state = self.listing.identity, self.ambient
        devices = layouts.devices_of(self.inputs)
        if self.cuda_device is not None:
            devices.add(torch.device("cuda", self.cuda_device))
        offsets_matter = "as_strided" in identity
        parts = [
            identity,
            *(layouts.input_identity(each, offsets_matter) for each in self.inputs),
            repr((state.grad, state.inference, state.autocast, state.default_dtype)),
            repr((int(state.deterministic), state.threads, self.cuda_device)),
            describe((sorted(self.options.items()), tuple(self.process))),
            repr((settings.variables_that_shape_code(), environment_key(devices))),
        ]
        return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()

    @property
    def is_whole_step(self) -> bool:
        return any(call.target is backward.leaf_gradients for call in self.listing.calls)

    @property
    def may_train(self) -> bool:
        """Whether a backward pass is likely to follow the graph. A whole step holds its own."""
        if self.is_whole_step:
            return False
        switches_grad = self.listing.calls_with(ambient.set_grad_enabled, True)
        leaves_inference = self.listing.calls_with(ambient.enter_inference_mode, False)
        has_grad = self.ambient.grad or switches_grad or leaves_inference
        return has_grad and any(each.requires_grad for each in self.inputs)

    @property
    def name(self) -> str:
        """Equal only for jobs that would build the same variant."""
        varying = [
            each.example
            for each in self.inputs
            if type(each.example) in (int, float) or each.dynamic_dims
        ]
        return f"{self.key} {varying}"


def worker_launch(in_background: bool = False) -> Launch:
    variables = settings.variables()
    for name in ("CUDA_VISIBLE_DEVICES", "PATH"):
        if name in os.environ:
            variables[name] = os.environ[name]
    gpu = str(torch.cuda.current_device()) if torch.cuda.is_initialized() else ""
    return Launch(
        "magneto._tiers.service",
        worker_identity(),
        tuple(variables.items()),
        settings.wants_logs(),
        os.environ | {GPU_VARIABLE: gpu},
        # OpenMP's threads wait for each other, so sharing a core slows calls many times over.
        gives_way=in_background and not gpu,
    )


def worker_identity() -> bytes:
    return repr(environment_key()).encode()
