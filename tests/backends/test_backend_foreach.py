"""Foreach operations, as optimizers make them when compiled."""

import contextlib
import copy
import itertools

import pytest
import torch

import magneto
from magneto._torch import foreach_races
from support import assert_same, check


@pytest.mark.parametrize("name", ["addcdiv", "addcdiv_", "addcmul", "addcmul_"])
def test_a_tensor_of_scalars(name):
    operation = getattr(torch, f"_foreach_{name}")

    def update(tensors, scalars):
        return operation(tensors, [t.cos() for t in tensors], [t.exp() for t in tensors], -scalars)

    check(update, [torch.randn(3), torch.randn(2, 2)], torch.randn(2), backend="aot_eager")


@pytest.mark.parametrize(
    ("backend", "device"),
    [("aot_eager", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)],
)
def test_a_foreach_optimizer(backend, device):
    def train(model, wrap):
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        step = wrap(optimizer.step)
        for _ in range(5):
            model(torch.ones(4, device=device)).square().sum().backward()
            step()
        return list(model.parameters())

    model = torch.nn.Linear(4, 4, device=device)
    wanted = train(copy.deepcopy(model), lambda step: step)
    assert_same(train(model, magneto.compile(backend=backend)), wanted, loose=True)
    assert magneto.stats().graph_runs >= 3


@pytest.mark.parametrize("repaired", [True, False])
def test_no_part_of_a_foreach_kernel_reads_what_another_writes(repaired, monkeypatch):
    """Triton's kernels can be planned without a GPU. The compile stops once they are."""
    kernels = []

    def stop(planned):
        kernels.extend(kernel for kernel in planned if kernel.is_foreach())
        raise RuntimeError("planned")

    if not repaired:
        monkeypatch.setattr(foreach_races, "keeping_parts_independent", contextlib.nullcontext)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu")

    def step(x):
        scaler.scale(model(x).square().sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step(torch.randn(8, 4))
    compiled = magneto.compile(
        step, options={"cpu_backend": "triton", "_post_fusion_custom_pass": stop}
    )
    with pytest.raises(Exception, match="planned"):
        for _ in range(2):
            compiled(torch.randn(8, 4))
    races = [
        read.name
        for kernel in kernels
        for reader, writer in itertools.permutations(kernel.snodes, 2)
        for read in reader.read_writes.reads
        if read.name in writer.get_buffer_names()
    ]
    if not repaired and not races:
        pytest.skip("this torch does not need the repair here")
    assert kernels and bool(races) != repaired
